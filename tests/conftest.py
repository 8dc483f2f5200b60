import os

# Idle OpenMP threads would spin on the cores that the other test process needs.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# A solver in a child process must also fail where a bound is refuted.
os.environ["PYTHONWARNINGS"] = "error:A bound of"
