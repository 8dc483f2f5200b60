"""The search for a bound: ever slower ascents, each followed by CP-SAT on what it leaves open."""

import itertools

import numpy as np

from meshplan.solver.choose.bound.dual import Ascent, Dual, first_dual
from meshplan.solver.choose.bound.slacks import Slacks
from meshplan.solver.choose.core import Core
from meshplan.solver.choose.exact import solve_exactly
from meshplan.solver.choose.lanes import Lane, Report, Search

# An ascent ends at this temperature over its number of rounds.
COLDEST = 0.3
# CP-SAT is given no more pairs than it could hope to settle.
PAIRS_PER_WORK, MOST_PAIRS = 20_000, 200_000


def prove(core: Core, lane: Lane) -> Search:
    ascent = Ascent(core, first_dual(core))
    rows = ascent.prices.rows
    pairs = min(3 * len(core.network.edges) + 1000, MOST_PAIRS)
    for stage in itertools.count():
        began, rounds = lane.work, 12 * 3 ** min(stage, 5)
        yield from ascent.cool(lane, 0.1, COLDEST / rounds, rounds)
        messages = yield from ascent.settle(4 + rounds // 10)
        yield Report(0.0, bound=ascent.bound, dual=Dual(ascent.messages.copy(), ascent.prices))
        if stage < 2 and core.network.size > 2 * pairs:
            continue
        slacks = ascent.slacks(messages)
        rows = np.union1d(rows, ascent.prices.dearest(core.network, 0.03).rows)
        end = lane.work + max(lane.work - began, 0.5 * 3 ** max(stage - 2, 0))
        while lane.work < end and pairs <= PAIRS_PER_WORK * (end - lane.work + 1):
            level = _level(slacks, pairs, lane.cost)
            network = core.network._replace(
                costs=np.where(slacks.labels <= level, core.network.costs, np.inf),
                pair_costs=np.where(slacks.pairs <= level, core.network.pair_costs, np.inf),
            )
            exact = yield from solve_exactly(
                network, rows, lane, end - lane.work, compiles=core.compiles
            )
            rows = exact.rows
            is_final = exact.is_finished and slacks.bound + level >= lane.cost
            yield Report(0.0, bound=min(exact.bound, slacks.bound + level), is_final=is_final)
            if not exact.is_finished:
                break
            if pairs >= MOST_PAIRS:
                break
            pairs = min(2 * pairs, MOST_PAIRS)


def _level(slacks: Slacks, pairs: int, cost: float) -> float:
    """The slack that admits about so many pairs, or all that could lead to a lower cost."""
    gap = cost - slacks.bound + 1
    entries = np.concatenate([slacks.labels, slacks.pairs])
    entries = entries[entries <= gap]
    return gap if len(entries) < 2 * pairs else float(np.partition(entries, pairs)[pairs])
