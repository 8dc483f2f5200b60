import gc
import os
from collections import Counter

import pytest

# Idle OpenMP threads would spin on the cores that the other test process needs.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# On some CPUs, importing bitsandbytes asks the hub for a kernel.
os.environ["HF_HUB_OFFLINE"] = "1"
# A solver in a child process must also fail where a bound is refuted.
os.environ["PYTHONWARNINGS"] = "error:A bound of"

GROUPS = {
    "tests/runtime/distributed/": "ranks",
    "tests/service/": "service",
    "tests/runtime/compiling/": "compiler",
    "tests/benchmarks/test_race.py": "compiler",
}
"""Under `--dist loadgroup` one worker runs a group, and so starts what it shares only once."""
FIRST = (*GROUPS, "tests/runtime/", "tests/manual/", "tests/benchmarks/", "tests/adapters/")
"""The groups, and then the long files, so that no worker ends alone."""


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Spares the collector a walk through PyTorch's million objects, again and again."""
    gc.collect()
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="Run every test and every case.")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("thorough"):
        _thin_out(config, items)
    if config.getoption("loadgroup", False):
        _group(items)


def _group(items):
    def start_of(item, starts):
        return next(filter(item.nodeid.startswith, starts), "")

    items.sort(key=lambda item: (*FIRST, "").index(start_of(item, FIRST)))
    for item in items:
        name = GROUPS.get(start_of(item, GROUPS), item.nodeid.partition("::")[0])
        item.add_marker(pytest.mark.xdist_group(name))


def _thin_out(config, items):
    """Leaves out `thorough` tests, and keeps every n-th case of one that is `sampled(n)`."""
    seen, kept, dropped = Counter(), [], []
    for item in items:
        mark, test = item.get_closest_marker("sampled"), item.nodeid.partition("[")[0]
        is_left_out = item.get_closest_marker("thorough") or (mark and seen[test] % mark.args[0])
        (dropped if is_left_out else kept).append(item)
        seen[test] += 1
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept
