"""The search for better labels: dive, anneal and fuse, each time for longer."""

from collections import deque
from collections.abc import Generator, Iterable

import numpy as np

from meshplan.solver.choose.arcs import PROHIBITIVE
from meshplan.solver.choose.dual import REPORT_EVERY, Ascent, Core
from meshplan.solver.choose.exact import solve_exactly
from meshplan.solver.choose.lanes import Lane, Report, Reports
from meshplan.solver.choose.moves import Scratch, Terms, WalkState, walk
from meshplan.solver.choose.multipliers import Dual, Multipliers
from meshplan.solver.choose.pruning import prune_and_merge
from meshplan.solver.engines.arrays import Ints, best_of, most_of, ranges

# Each turn gets this many times the work of the last.
GROWTH = 1.25
# So many of the latest annealings are fused with the best labels.
PARENTS = 2
MOST_BATCHES = 16
# The least and the greatest temperature, as powers of ten.
HEATS = (-2.5, -1.5)
# The first temperature, in units of a node's mean cost.
HEAT = 0.1
# While no labels are known to fit, a run may take this many times its work.
OVERTIME = 3.0
# Over one run, the temperature and the width of the memory penalty shrink by these factors.
COOLING = 0.01
WIDEST, NARROWING = 0.02, 0.02
# Multipliers rise faster than they fall, so that the search often passes through labels that fit.
PACE, PUSH, EASE = 0.1, 0.3, 0.5
WORK_PER_STEP = 2e-9
WORK_PER_BATCH = 3e-4


def improve(core: Core, lane: Lane) -> Reports:
    ascent = Ascent(core)
    yield from ascent.cool(lane, 0.01, 0.01, 4)
    yield from ascent.settle(2)
    yield Report(0.0, bound=ascent.bound)
    own_dual, effort = Dual(ascent.messages, ascent.multipliers), 7 * ascent.round_work
    latest: deque[Ints] = deque(maxlen=PARENTS)
    while True:
        latest.append((yield from anneal(ascent, lane, effort)))
        rows = ascent.multipliers.dearest(core.network, 0.01).rows
        yield from _fuse(core, lane, latest, rows, effort)
        effort *= GROWTH
        ascent = yield from dive(core, lane, lane.dual or own_dual, effort)


def _fuse(core: Core, lane: Lane, parents: Iterable[Ints], rows: Ints, work: float) -> Reports:
    """Looks for the best mixture of a few labellings and the best one."""
    network = core.network
    is_kept = np.zeros(len(network.costs), dtype=bool)
    for labels in (*parents, lane.labels):
        if labels is not None:
            is_kept[network.first_label[:-1] + labels] = True
    mixtures = network._replace(costs=np.where(is_kept, network.costs, np.inf))
    yield from solve_exactly(mixtures, rows, lane, work / 2, prune_and_merge)


def dive(core: Core, lane: Lane, dual: Dual, work: float) -> Generator[Report, None, Ascent]:
    """Fixes undecided nodes, a few at first, and lets messages and multipliers adapt to each batch.

    Nodes with many edges go first: they set the style of whole regions, and local search cannot
    move them. The first few draw their labels by lot, so that dives differ.
    """
    ascent, random = Ascent(core, dual), lane.random
    first, counts = core.network.first_label, core.network.counts
    weights = (np.diff(core.links.first) + 1) * random.uniform(0.5, 1, len(counts))
    heat = 10 ** random.uniform(*HEATS)
    rounds = int(np.clip(work / ascent.round_work, 4, 400))
    batches = min(rounds // 3, MOST_BATCHES)
    yield from ascent.cool(lane, heat, heat, 2)
    for batch in np.geomspace(1, len(counts) / 8 + 1, batches).astype(int):
        odds = ascent.shares
        nodes = np.argsort((most_of(odds, first) - 1) * weights, kind="stable")[:batch]
        if batch < 3:
            odds = odds / random.exponential(size=len(odds))
        chosen = first[nodes] + best_of(odds, first)[nodes]
        ascent.costs[ranges(first[nodes], counts[nodes])] = np.inf
        ascent.costs[chosen] = core.network.costs[chosen]
        weights[nodes] = 0
        yield from ascent.cool(lane, heat, heat, rounds // batches)
    yield from ascent.settle(4)
    return ascent


def anneal(ascent: Ascent, lane: Lane, work: float) -> Generator[Report, None, Ints]:
    """Anneals from an ascent's labels and multipliers to the best that fit, or else the last."""
    core, network = ascent.core, ascent.core.network
    multipliers = ascent.multipliers.dearest(network, 0.01)
    labels, best, best_cost = ascent.labels.copy(), None, PROHIBITIVE / 2
    terms, scratch = _workspace(core, multipliers, labels)
    moves = int(np.clip(work * 500, 20, 300))
    spent = reported = 0.0
    is_reported = True
    while spent < work or (best is None and lane.labels is None and spent < OVERTIME * work):
        progress = min(spent / work, 1.0)
        width = core.unit * WIDEST * NARROWING**progress
        temperature = HEAT * COOLING**progress * core.scale(lane) / len(labels)
        totals = np.array([network.cost_of(labels, PROHIBITIVE), best_cost])
        state = WalkState(
            labels, labels.copy(), totals, multipliers.memory.excess(labels), multipliers.values
        )
        draws = 1 - lane.random.random((moves, 5))
        steps = walk(core.links, network.costs, terms, state, scratch, draws, width, temperature)
        spent += steps * WORK_PER_STEP + WORK_PER_BATCH

        over = np.clip(state.excess / width, -1, 1)
        pace = PACE if best is not None or lane.labels is not None else 4 * PACE
        multipliers = multipliers.times(
            pace * np.where(over > 0, np.maximum(over, PUSH), over * EASE)
        )
        has_found = totals[1] < best_cost
        candidate = state.best_labels if has_found else labels
        excess = network.memory.excess(candidate)
        if excess.max(initial=0) <= 0 and (cost := network.cost_of(candidate)) < best_cost:
            best, best_cost, is_reported = candidate.copy(), cost, cost >= lane.cost
        wider = multipliers.with_violated(network, excess, 0.0 if has_found else width)
        if wider is not multipliers:
            multipliers = wider
            terms, scratch = _workspace(core, multipliers, labels)
            spent += 3e-8 * len(network.memory.usages)
        if spent > reported + REPORT_EVERY or spent >= work:
            yield Report(spent - reported, None if is_reported else best)
            reported, is_reported = spent, True
    ascent.multipliers = multipliers
    return labels if best is None else best


def _workspace(core: Core, multipliers: Multipliers, labels: Ints) -> tuple[Terms, Scratch]:
    memory, network = multipliers.memory, core.network
    first_term = np.searchsorted(memory.nodes, np.arange(len(labels) + 1))
    begins, ends = memory.spans.T.copy()
    tree, parent_arcs, touches, frontier = np.zeros((4, len(labels)), dtype=np.int64)
    values, least = np.zeros((2, len(network.costs)))
    change, rates = np.zeros((2, len(multipliers.rows) + 1))
    return (
        Terms(first_term, begins, ends, memory.first_usage, memory.usages),
        Scratch(tree, parent_arcs, touches, frontier, labels.copy(), values, least, change, rates),
    )
