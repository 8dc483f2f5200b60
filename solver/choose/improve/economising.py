"""Repairs labels without a kernel, by raising the prices of the rows that they break."""

from collections.abc import Generator

import numpy as np

from meshplan.solver.choose.bound.dual import Ascent
from meshplan.solver.choose.lanes import Lane, Report
from meshplan.solver.engines.arrays import Ints

MOST_RISES = 8
# The logarithm of the first rise is this many times the row's excess, as a share of its room.
FIRST_RISE, LEAST_RISE = 2.0, 0.03


def economise(ascent: Ascent, lane: Lane, work: float) -> Generator[Report, None, list[Ints]]:
    """The ascent's labels at ever higher prices, until they fit."""
    network, found = ascent.core.network, []
    for step in range(MOST_RISES):
        found.append(ascent.labels.copy())
        excess = network.memory.excess(ascent.labels)
        if excess.max(initial=0) <= 0:
            yield Report(0.0, found[-1])
            break
        prices = ascent.prices.watching(network, excess)
        over = excess[prices.rows] / ascent.core.unit
        rises = np.clip(FIRST_RISE * over, LEAST_RISE, 1.0) * 2**step
        ascent.prices = prices.times(np.where(over > 0, np.minimum(rises, 3.0), 0.0))
        ascent.messages = yield from ascent.settle(2)
    return found
