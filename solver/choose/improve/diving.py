"""Turns an ascent's fractional choice into labels."""

from collections.abc import Generator

import numpy as np

from meshplan.solver.choose.bound.dual import Ascent, Dual
from meshplan.solver.choose.core import Core
from meshplan.solver.choose.lanes import Lane, Report
from meshplan.solver.engines.arrays import best_of, most_of, ranges

STAGES = 16
# The least and the greatest temperature, as powers of ten.
HEATS = (-2.5, -1.5)


def dive(core: Core, lane: Lane, dual: Dual, work: float) -> Generator[Report, None, Ascent]:
    """Fixes undecided nodes, a few at first, and lets messages and prices adapt to each batch.

    Nodes with many edges go first: they set the style of whole regions, and local search cannot
    move them. The first few draw their labels by lot, so that dives differ.
    """
    ascent, random = Ascent(core, dual), lane.random
    first, counts = core.network.first_label, core.network.counts
    weights = (np.diff(core.links.first) + 1) * random.uniform(0.5, 1, len(counts))
    heat = 10 ** random.uniform(*HEATS)
    rounds = int(np.clip(work / ascent.round_work, 4, 400))
    stages = min(rounds // 3, STAGES)
    yield from ascent.cool(lane, heat, heat, 2)
    for batch in np.geomspace(1, len(counts) / 8 + 1, stages).astype(int):
        odds = ascent.shares
        nodes = np.argsort((most_of(odds, first) - 1) * weights, kind="stable")[:batch]
        if batch < 3:
            odds = odds / random.exponential(size=len(odds))
        chosen = first[nodes] + best_of(odds, first)[nodes]
        ascent.costs[ranges(first[nodes], counts[nodes])] = np.inf
        ascent.costs[chosen] = core.network.costs[chosen]
        weights[nodes] = 0
        yield from ascent.cool(lane, heat, heat, rounds // stages)
    yield from ascent.settle(4)
    return ascent
