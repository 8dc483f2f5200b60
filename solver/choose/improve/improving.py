"""The search for better labels: dive, repair and fuse, each time for longer."""

from collections import deque
from collections.abc import Iterable

import numpy as np

from meshplan.solver.choose.bound.dual import Ascent, Dual, first_dual
from meshplan.solver.choose.core import Core
from meshplan.solver.choose.exact import solve_exactly
from meshplan.solver.choose.improve.diving import dive
from meshplan.solver.choose.improve.economising import economise
from meshplan.solver.choose.lanes import Lane, Report, Search
from meshplan.solver.engines.arrays import Ints

GROWTH = 1.25
# So many of the latest repairs are fused with the best labels.
PARENTS = 2


def improve(core: Core, lane: Lane) -> Search:
    repair = economise
    if core.compiles:
        from meshplan.solver.choose.improve.annealing import anneal

        repair = anneal
    ascent = Ascent(core, first_dual(core))
    yield from ascent.cool(lane, 0.01, 0.01, 4)
    yield from ascent.settle(2)
    yield Report(0.0, bound=ascent.bound)
    own_dual, effort = Dual(ascent.messages, ascent.prices), 7 * ascent.round_work
    latest: deque[list[Ints]] = deque(maxlen=PARENTS)
    while True:
        latest.append((yield from repair(ascent, lane, effort)))
        rows = ascent.prices.dearest(core.network, 0.01).rows
        yield from _fuse(core, lane, (labels for found in latest for labels in found), rows, effort)
        effort *= GROWTH
        ascent = yield from dive(core, lane, lane.dual or own_dual, effort)


def _fuse(core: Core, lane: Lane, parents: Iterable[Ints], rows: Ints, work: float) -> Search:
    """Looks for the best mixture of a few labellings and the best one."""
    network = core.network
    is_kept = np.zeros(len(network.costs), dtype=bool)
    for labels in (*parents, lane.labels):
        if labels is not None:
            is_kept[network.first_label[:-1] + labels] = True
    mixtures = network._replace(costs=np.where(is_kept, network.costs, np.inf))
    yield from solve_exactly(mixtures, rows, lane, work / 2, compiles=core.compiles)
