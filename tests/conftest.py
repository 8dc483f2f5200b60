import os
from collections import Counter

# Idle OpenMP threads would spin on the cores that the other test process needs.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# On some CPUs, importing bitsandbytes asks the hub for a kernel.
os.environ["HF_HUB_OFFLINE"] = "1"
# A solver in a child process must also fail where a bound is refuted.
os.environ["PYTHONWARNINGS"] = "error:A bound of"


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="Run every test and every case.")


def pytest_collection_modifyitems(config, items):
    """Leaves out `thorough` tests, and keeps every n-th case of one that is `sampled(n)`."""
    if config.getoption("thorough"):
        return
    seen, kept, dropped = Counter(), [], []
    for item in items:
        mark, test = item.get_closest_marker("sampled"), item.nodeid.partition("[")[0]
        is_left_out = item.get_closest_marker("thorough") or (mark and seen[test] % mark.args[0])
        (dropped if is_left_out else kept).append(item)
        seen[test] += 1
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept
