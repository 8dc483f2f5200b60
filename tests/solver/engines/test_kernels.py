"""Numba's cache on disk serves a kernel for as long as its sources stay the same, and no longer."""

import subprocess
import sys

import pytest

KERNEL = """
from meshplan.solver.engines.kernels import entry
from parts import STEP, Pair, scaled

@entry
def kernel(pair):
    return scaled(pair.left) + STEP

print(kernel(Pair(left=1, right=2)), len(kernel.stats.cache_hits))
"""
PARTS = """
from collections import namedtuple
from meshplan.solver.engines.kernels import inner

STEP = 100
Pair = namedtuple("Pair", "left right")

@inner
def scaled(number):
    return 10 * number
"""


@pytest.mark.parametrize(
    ("old", "new", "result"),
    [("10 *", "20 *", 120), ("= 100", "= 200", 210), ("left right", "right left", 110)],
    ids=["callee", "constant", "fields"],
)
@pytest.mark.sampled(2)
def test_a_change_in_another_file_renews_the_cache(tmp_path, old, new, result):
    def result_and_hits(parts):
        (tmp_path / "parts.py").write_text(parts)
        printed = subprocess.check_output([sys.executable, "-B", tmp_path / "kernel.py"])
        return tuple(map(int, printed.split()))

    (tmp_path / "kernel.py").write_text(KERNEL)
    assert result_and_hits(PARTS) == (110, 0)
    assert result_and_hits(PARTS.replace(old, new)) == (result, 0)
    assert result_and_hits(PARTS.replace(old, new)) == (result, 1)
