"""`python -m meshplan.solver.precompile` fills numba's cache, so that no solve has to wait for it.

Each engine gets a small problem that it cannot settle without its kernels.
"""

import math

import numpy as np

from meshplan.solver.choose.search import load_kernels
from meshplan.solver.engines import sequence
from meshplan.solver.engines.first_order import Iterate, LinearProgram
from meshplan.solver.engines.pack import pack_within

WORK = 0.3


def precompile() -> None:
    load_kernels().result()

    zero, one = np.zeros(1, dtype=np.int64), np.ones(1)
    iterate = Iterate(typical=1.0)
    iterate.resize(1, 1)
    iterate.advance(LinearProgram(zero, zero, one, one, one > 0, one, one), one)

    rng = np.random.default_rng(0)
    nodes = np.arange(30)
    sizes, read = rng.integers(1, 99, len(nodes)), rng.integers(nodes[1:])
    runs = sequence.SequencingProblem(
        np.ones(len(nodes)), np.ones_like(nodes), nodes, sizes, nodes[1:], read
    )
    sequence.sequence(runs, 0, seconds=math.inf, work_limit=WORK)

    stacked = sizes.cumsum() - sizes
    pack_within(nodes, nodes + 3, sizes, None, seconds=math.inf, work_limit=WORK, start=stacked)


if __name__ == "__main__":
    precompile()
