"""The search for better labels without kernels: labels that messages suggest, and fusion."""

from collections.abc import Generator

import numpy as np

from meshplan.solver.choose.arrays import Ints
from meshplan.solver.choose.core import Core
from meshplan.solver.choose.diving import dive
from meshplan.solver.choose.dual import Ascent, Dual, first_dual
from meshplan.solver.choose.fusing import fuse
from meshplan.solver.choose.lanes import Lane, Report, Search

GROWTH = 1.5
MARKUPS = 0.03 * 2.0 ** np.arange(8)


def round_off(core: Core, lane: Lane) -> Search:
    ascent = Ascent(core, first_dual(core))
    yield from ascent.cool(lane, 0.1, 0.01, 12)
    own_dual, effort = Dual(ascent.messages.copy(), ascent.prices), 8 * ascent.round_work
    while True:
        parents = yield from _economise(ascent)
        if lane.labels is not None:
            parents.append(lane.labels)
        rows = ascent.prices.dearest(core.network, 0.01).rows
        yield from fuse(core, lane, parents, rows, effort)
        effort *= GROWTH
        ascent = yield from dive(core, lane, lane.dual or own_dual, effort)


def _economise(ascent: Ascent) -> Generator[Report, None, list[Ints]]:
    """The ascent's labels at ever higher prices, until they fit."""
    network, found = ascent.core.network, []
    for markup in MARKUPS:
        yield from ascent.settle(4)
        found.append(ascent.labels.copy())
        excess = network.memory.excess(ascent.labels)
        if excess.max(initial=0) <= 0:
            yield Report(0.0, found[-1])
            break
        prices = ascent.prices.watching(network, excess)
        ascent.prices = prices.times(np.where(excess[prices.rows] > 0, markup, 0.0))
    return found
