"""The working form of a problem: costs are floats, not negative, and infinite where forbidden."""

from typing import NamedTuple

import numpy as np

from meshplan.solver.choose.memory import Memory, memory_of
from meshplan.solver.choose.problem import Problem
from meshplan.solver.engines.arrays import Floats, Ints

EXACT = 2**53
"""Floats hold every whole number up to this."""


class Network(NamedTuple):
    """The fields are those of `Problem`. Every labelling also pays `constant`."""

    first_label: Ints
    costs: Floats
    edges: Ints
    first_pair: Ints
    pair_costs: Floats
    memory: Memory
    constant: float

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
        spans = np.searchsorted(rows, memory.spans)
        return self._replace(
            memory=memory_of(
                self.first_label, memory.nodes, spans, memory.usages, memory.room[rows], prune=False
            )
        )

    def edge_costs(self, labels: Ints) -> Floats:
        tails, heads = self.edges.T
        pairs = self.first_pair + labels[tails] * self.counts[heads] + labels[heads]
        return np.asarray(self.pair_costs[pairs])

    def cost_of(self, labels: Ints, forbidden: float = np.inf) -> float:
        own = self.costs[self.first_label[:-1] + labels]
        return float(
            self.constant + own.sum() + np.minimum(self.edge_costs(labels), forbidden).sum()
        )


def offset_of(problem: Problem) -> int:
    """What a labelling costs in the problem, less what it costs in its network."""
    node_shift, pair_shift = _shifts(problem)
    return node_shift * len(problem.intervals) + pair_shift * len(problem.edges)


def network_of(problem: Problem) -> Network:
    node_shift, pair_shift = _shifts(problem)
    costs = np.where(problem.is_allowed, problem.costs - node_shift, np.inf)
    pair_costs = np.where(problem.is_pair_allowed, problem.pair_costs - pair_shift, np.inf)
    return Network(
        problem.first_label,
        costs,
        problem.edges,
        problem.first_pair,
        pair_costs,
        _memory(problem),
        0.0,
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
