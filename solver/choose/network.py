"""The working form of a problem: costs as floats, and the memory limit as rows.

Costs are not negative, and infinite where forbidden. There is a row for each moment at which the
limit could be broken.
"""

from typing import NamedTuple

import numpy as np

from meshplan.solver.choose.problem import Problem
from meshplan.solver.engines.arrays import (
    Bools,
    Floats,
    Ints,
    least_of,
    most_of,
    owners_of,
    profile,
    ranges,
    starts_of,
)

EXACT = 2**53
"""Floats hold every whole number up to this."""


class Memory(NamedTuple):
    """Memory rows, as terms sorted by node. A term is a usage over a half-open span of rows.

    Term `t` has an entry of `usages` per label of `nodes[t]`, from `first_usage[t]`, and `labels`
    says which label each entry is for. What a node needs under any label is already taken from
    `room`. All sizes are whole numbers whose sums are exact.
    """

    nodes: Ints
    spans: Ints
    first_usage: Ints
    usages: Floats
    labels: Ints
    room: Floats

    def excess(self, labels: Ints) -> Floats:
        """By how much each row is over its limit."""
        held = self.usages[self.first_usage[:-1] + labels[self.nodes]]
        return self._over(held)

    def mean_excess(self, shares: Floats) -> Floats:
        """The same for a fractional choice, with a share per label."""
        held = np.add.reduceat(self.usages * shares[self.labels], self.first_usage[:-1])
        return self._over(held)

    def _over(self, held: Floats) -> Floats:
        excess: Floats = profile(self.spans, held, len(self.room)) - self.room
        return excess

    def charges(self, prices: Floats, label_count: int) -> Floats:
        """What each label pays, at a price per row."""
        total = np.concatenate([[0.0], np.cumsum(prices)])
        begins, ends = self.spans.T
        rates = np.repeat(total[ends] - total[begins], np.diff(self.first_usage))
        return np.bincount(self.labels, rates * self.usages, label_count).astype(np.float64)

    def row(self, index: int, label_count: int) -> Floats:
        """Each label's usage in one row."""
        return self.charges((np.arange(len(self.room)) == index).astype(np.float64), label_count)

    def overflowing_labels(self) -> Ints:
        """The labels that break a row even if all other nodes use their least."""
        if not len(self.nodes):
            return self.labels
        tight = np.flatnonzero(self.room < self.usages.max())
        rooms = np.append(self.room[tight], np.inf)
        begins, ends = np.searchsorted(tight, self.spans.T)
        least = np.full(len(self.nodes), np.inf)
        width = 1
        while (wide := np.flatnonzero(ends - begins >= width)).size:  # A sparse table of minima.
            least[wide] = np.minimum(rooms[begins[wide]], rooms[ends[wide] - width])
            rooms = np.minimum(rooms[:-width], rooms[width:])
            width *= 2
        return self.labels[self.usages > np.repeat(least, np.diff(self.first_usage))]


def memory_of(
    first_label: Ints, nodes: Ints, spans: Ints, usages: Floats, room: Floats, *, prune: bool
) -> Memory:
    """Memory rows from terms in any order. `prune` drops the rows that cannot bind."""
    counts = np.diff(first_label)
    first_usage = starts_of(counts[nodes])
    least, most = least_of(usages, first_usage), most_of(usages, first_usage)
    room = room - profile(spans, least, len(room))
    varies = most > least
    if prune:
        is_kept = _needed_rows(spans[varies], room, profile(spans, most - least, len(room)) > room)
        spans, room = starts_of(is_kept)[spans], room[is_kept]

    terms = np.flatnonzero(varies & (spans[:, 0] < spans[:, 1]))
    keys = np.ravel_multi_index(
        (nodes[terms], *spans[terms].T), (len(counts) + 1, len(room) + 1, len(room) + 1)
    )
    _, examples, merged = np.unique(keys, return_index=True, return_inverse=True)
    new_nodes = nodes[terms[examples]]
    new_first = starts_of(counts[new_nodes])
    lengths = counts[nodes[terms]]
    extra = (usages - least[owners_of(first_usage)])[ranges(first_usage[terms], lengths)]
    summed = np.bincount(ranges(new_first[merged], lengths), extra, new_first[-1])
    labels = ranges(first_label[new_nodes], counts[new_nodes])
    return Memory(
        new_nodes, spans[terms[examples]], new_first, summed.astype(np.float64), labels, room
    )


def _needed_rows(spans: Ints, room: Floats, can_break: Bools) -> Bools:
    """The rows that can break, less those that a neighbour with all their terms implies."""
    is_kept = can_break.copy()
    for _ in range(8):
        rooms = room[is_kept]
        begins, ends = starts_of(is_kept)[spans].T
        is_live = begins < ends
        has_start = np.bincount(begins[is_live], minlength=len(rooms) + 1)[1:-1] > 0
        has_end = np.bincount(ends[is_live], minlength=len(rooms) + 1)[1:-1] > 0
        by_previous = ~has_start & (rooms[1:] >= rooms[:-1])
        by_next = ~has_end & (rooms[:-1] >= rooms[1:]) & ~by_previous
        if not (by_previous.any() or by_next.any()):
            break
        is_kept[is_kept] = ~(np.append(False, by_previous) | np.append(by_next, False))
    return is_kept


class Network(NamedTuple):
    """A problem in working form, with the same fields. Every labelling also pays `constant`."""

    first_label: Ints
    costs: Floats
    edges: Ints
    first_pair: Ints
    pair_costs: Floats
    memory: Memory
    constant: float = 0.0

    @property
    def counts(self) -> Ints:
        return np.diff(self.first_label)

    @property
    def node_count(self) -> int:
        return len(self.first_label) - 1

    @property
    def size(self) -> int:
        """The number of labels and pairs."""
        return len(self.costs) + int(self.counts[self.edges].prod(axis=1).sum())

    def with_rows(self, rows: Ints) -> "Network":
        """The relaxation that keeps only these memory rows, given in rising order."""
        memory = self.memory
        spans, room = np.searchsorted(rows, memory.spans), memory.room[rows]
        kept = memory_of(self.first_label, memory.nodes, spans, memory.usages, room, prune=False)
        return self._replace(memory=kept)

    def edge_costs(self, labels: Ints) -> Floats:
        tails, heads = self.edges.T
        pairs = self.first_pair + labels[tails] * self.counts[heads] + labels[heads]
        return np.asarray(self.pair_costs[pairs])

    def cost_of(self, labels: Ints, forbidden: float = np.inf) -> float:
        own = self.costs[self.first_label[:-1] + labels]
        paired = np.minimum(self.edge_costs(labels), forbidden)
        return float(self.constant + own.sum() + paired.sum())


def offset_of(problem: Problem) -> int:
    """What a labelling costs in the problem, less what it costs in its network."""
    node_shift, pair_shift = _shifts(problem)
    return node_shift * len(problem.intervals) + pair_shift * len(problem.edges)


def network_of(problem: Problem) -> Network:
    node_shift, pair_shift = _shifts(problem)
    costs = np.where(problem.is_allowed, problem.costs - node_shift, np.inf)
    pair_costs = np.where(problem.is_pair_allowed, problem.pair_costs - pair_shift, np.inf)
    return Network(
        problem.first_label, costs, problem.edges, problem.first_pair, pair_costs, _memory(problem)
    )


def _shifts(problem: Problem) -> tuple[int, int]:
    return (
        int(problem.costs.min(initial=0, where=problem.is_allowed)),
        int(problem.pair_costs.min(initial=0, where=problem.is_pair_allowed)),
    )


def _memory(problem: Problem) -> Memory:
    spans, length = problem.timeline()
    usages, room = np.zeros(len(problem.usages)), np.zeros(length)
    if problem.limit is not None:
        capped = np.minimum(problem.usages, min(problem.limit + 1, np.iinfo(np.int64).max))
        # Rounding down loses no labelling that fits, and answers are checked in exact numbers.
        unit = int(2 * capped.sum(dtype=float) / EXACT) + 1
        usages += capped // unit
        room += problem.limit // unit
    return memory_of(problem.first_label, np.arange(len(spans)), spans, usages, room, prune=True)
