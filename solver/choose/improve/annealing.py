"""Steers the local search: its temperature, its memory prices and the rows that it watches."""

from collections.abc import Generator

import numpy as np

from meshplan.solver.choose.arcs import PROHIBITIVE
from meshplan.solver.choose.bound.dual import Ascent
from meshplan.solver.choose.bound.prices import Prices
from meshplan.solver.choose.core import Core
from meshplan.solver.choose.improve.moves import Scratch, Terms, Walk, walk
from meshplan.solver.choose.lanes import Lane, Report
from meshplan.solver.engines.arrays import Ints

LARGEST_TREE = 200.0
# The first temperature, in units of a node's mean cost.
HEAT = 0.1
# While no labels are known to fit, a run may take this many times its work.
OVERTIME = 3.0
# Over one run, the temperature and the width of the memory penalty shrink by these factors.
COOLING = 0.01
WIDEST, NARROWING = 0.02, 0.02
# Prices rise faster than they fall, so that the search often passes through labels that fit.
PACE, PUSH, EASE = 0.1, 0.3, 0.5
WORK_PER_STEP = 2e-9
WORK_PER_BATCH = 3e-4
REPORT_EVERY = 0.02


def anneal(ascent: Ascent, lane: Lane, work: float) -> Generator[Report, None, list[Ints]]:
    """From the ascent's labels to the best that fit, or else the last. Moves its prices too."""
    core, network = ascent.core, ascent.core.network
    prices = ascent.prices.dearest(network, 0.01)
    labels, best, best_cost = ascent.labels.copy(), None, PROHIBITIVE / 2
    terms, scratch = _workspace(core, prices, labels)
    moves = int(np.clip(work * 500, 20, 300))
    spent = reported = 0.0
    is_reported = True
    while spent < work or (best is None and lane.labels is None and spent < OVERTIME * work):
        progress = min(spent / work, 1.0)
        width = core.unit * WIDEST * NARROWING**progress
        temperature = HEAT * COOLING**progress * core.scale(lane) / len(labels)
        totals = np.array([network.cost_of(labels, PROHIBITIVE), best_cost])
        state = Walk(labels, labels.copy(), totals, prices.memory.excess(labels), prices.values)
        draws = 1 - lane.random.random((moves, 5))
        steps = walk(
            core.links,
            network.costs,
            terms,
            state,
            scratch,
            draws,
            LARGEST_TREE,
            width,
            temperature,
        )
        spent += steps * WORK_PER_STEP + WORK_PER_BATCH

        over = np.clip(state.excess / width, -1, 1)
        pace = PACE if best is not None or lane.labels is not None else 4 * PACE
        prices = prices.times(pace * np.where(over > 0, np.maximum(over, PUSH), over * EASE))
        has_found = totals[1] < best_cost
        candidate = state.best_labels if has_found else labels
        excess = network.memory.excess(candidate)
        if excess.max(initial=0) <= 0 and (cost := network.cost_of(candidate)) < best_cost:
            best, best_cost, is_reported = candidate.copy(), cost, cost >= lane.cost
        wider = prices.watching(network, excess, 0.0 if has_found else width)
        if wider is not prices:
            prices = wider
            terms, scratch = _workspace(core, prices, labels)
            spent += 3e-8 * len(network.memory.usages)
        if spent > reported + REPORT_EVERY or spent >= work:
            yield Report(spent - reported, None if is_reported else best)
            reported, is_reported = spent, True
    ascent.prices = prices
    return [labels if best is None else best]


def _workspace(core: Core, prices: Prices, labels: Ints) -> tuple[Terms, Scratch]:
    memory, network = prices.memory, core.network
    first_term = np.searchsorted(memory.nodes, np.arange(len(labels) + 1))
    begins, ends = memory.spans.T.copy()
    tree, parent_arcs, touches, frontier = np.zeros((4, len(labels)), dtype=np.int64)
    values, least = np.zeros((2, len(network.costs)))
    change, rates = np.zeros((2, len(prices.rows) + 1))
    return (
        Terms(first_term, begins, ends, memory.first_usage, memory.usages),
        Scratch(tree, parent_arcs, touches, frontier, labels.copy(), values, least, change, rates),
    )
