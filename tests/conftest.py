import os

# Idle OpenMP threads would spin on the cores that the other test process needs.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
