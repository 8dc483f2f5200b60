"""Mixes labellings that are each good in some places."""

from collections.abc import Sequence

import numpy as np

from meshplan.solver.choose.arrays import Ints
from meshplan.solver.choose.core import Core
from meshplan.solver.choose.exact import solve_exactly
from meshplan.solver.choose.lanes import Lane, Search


def fuse(core: Core, lane: Lane, parents: Sequence[Ints], rows: Ints, work: float) -> Search:
    """Looks for the best mixture of a few labellings."""
    network = core.network
    is_kept = np.zeros(len(network.costs), dtype=bool)
    is_kept[network.first_label[:-1] + np.array(parents)] = True
    mixtures = network._replace(costs=np.where(is_kept, network.costs, np.inf))
    yield from solve_exactly(mixtures, rows, lane, work, compiles=core.compiles)
