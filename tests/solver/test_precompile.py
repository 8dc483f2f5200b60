import subprocess
import sys

LIST_KERNELS = """
import importlib, pkgutil
from numba.core.dispatcher import Dispatcher
import meshplan.solver.precompile

meshplan.solver.precompile.precompile()
for module in pkgutil.walk_packages(meshplan.solver.__path__, "meshplan.solver."):
    for name, value in vars(importlib.import_module(module.name)).items():
        if isinstance(value, Dispatcher) and value.targetoptions.get("nogil"):
            print(name, len(value.signatures))
"""


def test_precompiling_reaches_every_kernel_that_python_calls():
    run = subprocess.run([sys.executable, "-c", LIST_KERNELS], capture_output=True, text=True)
    counts = dict(line.split() for line in run.stdout.splitlines())
    assert {"anneal", "descend", "walk"} <= counts.keys(), run.stderr
    assert [name for name, count in counts.items() if count == "0"] == []
