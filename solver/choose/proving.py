"""The search for a bound: ever slower ascents, each followed by CP-SAT on what it leaves open."""

import itertools
from typing import NamedTuple

import numpy as np

from meshplan.solver.choose.arcs import Links
from meshplan.solver.choose.dual import Ascent, Core
from meshplan.solver.choose.exact import solve_exactly
from meshplan.solver.choose.lanes import Lane, Report, Reports
from meshplan.solver.choose.multipliers import Dual
from meshplan.solver.choose.pruning import prune_and_merge
from meshplan.solver.engines.arrays import (
    Floats,
    Ints,
    chunks,
    least_of,
    owners_of,
    ranges,
    starts_of,
)

# An ascent ends at this temperature over its number of rounds.
COLDEST = 0.3
# CP-SAT is given no more pairs than it could hope to settle.
PAIRS_PER_WORK, MOST_PAIRS = 20_000, 200_000


class Slacks(NamedTuple):
    """Reduced costs: a labelling that fits costs at least `bound` plus any one of its own."""

    bound: float
    labels: Floats
    pairs: Floats


def prove(core: Core, lane: Lane) -> Reports:
    ascent = Ascent(core)
    rows = ascent.multipliers.rows
    pairs = min(3 * len(core.network.edges) + 1000, MOST_PAIRS)
    for turn in itertools.count():
        began, rounds = lane.work, 12 * 3 ** min(turn, 5)
        yield from ascent.cool(lane, 0.1, COLDEST / rounds, rounds)
        messages = yield from ascent.settle(4 + rounds // 10)
        yield Report(0.0, bound=ascent.bound, dual=Dual(ascent.messages.copy(), ascent.multipliers))
        if turn < 2 and core.network.size > 2 * pairs:
            continue
        slacks = slacks_of(ascent, messages)
        rows = np.union1d(rows, ascent.multipliers.dearest(core.network, 0.03).rows)
        end = lane.work + max(lane.work - began, 0.5 * 3 ** max(turn - 2, 0))
        while lane.work < end and pairs <= PAIRS_PER_WORK * (end - lane.work + 1):
            level = _level(slacks, pairs, lane.cost)
            network = core.network._replace(
                costs=np.where(slacks.labels <= level, core.network.costs, np.inf),
                pair_costs=np.where(slacks.pairs <= level, core.network.pair_costs, np.inf),
            )
            exact = yield from solve_exactly(network, rows, lane, end - lane.work, prune_and_merge)
            rows = exact.rows
            is_final = exact.is_finished and slacks.bound + level >= lane.cost
            yield Report(0.0, bound=min(exact.bound, slacks.bound + level), is_final=is_final)
            if not exact.is_finished or pairs >= MOST_PAIRS:
                break
            pairs = min(2 * pairs, MOST_PAIRS)


def _level(slacks: Slacks, pairs: int, cost: float) -> float:
    """The slack that admits about so many pairs, or all that could lead to a lower cost."""
    gap = cost - slacks.bound + 1
    entries = np.concatenate([slacks.labels, slacks.pairs])
    entries = entries[entries <= gap]
    return gap if len(entries) < 2 * pairs else float(np.partition(entries, pairs)[pairs])


def slacks_of(ascent: Ascent, messages: Floats) -> Slacks:
    """What an ascent's bound says of each label and pair, for the messages that it settled last."""
    links, costs = ascent.core.links, ascent.priced_costs()
    slots, least = _Slots.of(links), np.empty_like(messages)
    for group in chunks(slots.heights):
        starts, pairs, facing = _Columns.of(links, slots, group)
        least[group] = least_of(links.pair_costs[pairs] - messages[facing], starts)
    left = costs + np.bincount(slots.labels, messages, len(costs))
    left -= np.repeat(least_of(left, links.first_label), np.diff(links.first_label))
    labels = left + np.bincount(slots.labels, least - messages, len(costs))

    beyond = labels[slots.labels] - least
    by_pair = np.empty(len(links.pair_costs) // 2)
    at_heads = np.flatnonzero(links.tables[slots.arcs] >= len(by_pair))
    for group in chunks(slots.heights[at_heads]):
        starts, pairs, facing = _Columns.of(links, slots, at_heads[group])
        own = np.repeat(beyond[at_heads[group]], np.diff(starts))
        by_pair[pairs - len(by_pair)] = links.pair_costs[pairs] + own + beyond[facing]
    return Slacks(ascent.bound, labels, by_pair)


class _Slots(NamedTuple):
    """For each slot: its arc and its label, and how many labels the other node has."""

    arcs: Ints
    labels: Ints
    heights: Ints

    @classmethod
    def of(cls, links: Links) -> "_Slots":
        counts, owners = np.diff(links.first_label), owners_of(links.first)
        arcs = owners_of(links.first_slot)
        labels = ranges(links.first_label[owners], counts[owners])
        return cls(arcs, labels, counts[links.others[arcs]])


class _Columns(NamedTuple):
    """Some slots' columns of their tables, end to end from `starts`.

    An entry is `pair_costs[pairs[k]]`, and the label at its other end has the slot `facing[k]`.
    """

    starts: Ints
    pairs: Ints
    facing: Ints

    @classmethod
    def of(cls, links: Links, slots: _Slots, chosen: Ints) -> "_Columns":
        arcs, heights = slots.arcs[chosen], slots.heights[chosen]
        rows, begins = ranges(np.zeros_like(arcs), heights), links.first_slot[arcs]
        widths = links.first_slot[arcs + 1] - begins
        return cls(
            starts_of(heights),
            np.repeat(links.tables[arcs] + chosen - begins, heights)
            + rows * np.repeat(widths, heights),
            np.repeat(links.first_slot[links.twins[arcs]], heights) + rows,
        )
