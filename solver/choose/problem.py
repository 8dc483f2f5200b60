"""What the engine is given, and what it gives back."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshplan.solver.engines.arrays import Bools, Ints, profile, starts_of

CostRow = Sequence[int | None] | NDArray[Any]
"""Whole numbers. None in a list, or infinity in an array of floats, marks what is forbidden."""


class Problem(NamedTuple):
    """A choice of one label per node, at the least total cost, with usage never above `limit`.

    Node `v` owns the entries `first_label[v]` to `first_label[v + 1]` of `costs`, `is_allowed` and
    `usages`. It holds its label's usage, which is not negative, over the half-open `intervals[v]`.

    Edge `e` joins the nodes `edges[e] = (tail, head)`. Its table has a row per label of the tail,
    and starts at `first_pair[e]` in `pair_costs` and `is_pair_allowed`. Edges may share a table,
    repeat, or join a node to itself. The cost of an entry that is not allowed is ignored.
    """

    first_label: Ints
    costs: Ints
    is_allowed: Bools
    usages: Ints
    intervals: Ints
    edges: Ints
    first_pair: Ints
    pair_costs: Ints
    is_pair_allowed: Bools
    limit: int | None

    @classmethod
    def of(
        cls,
        costs: Sequence[CostRow],
        edges: Sequence[tuple[int, int]] | Ints = (),
        tables: Sequence[CostRow] = (),
        *,
        usages: Sequence[Sequence[int] | Ints] | None = None,
        intervals: Sequence[tuple[int, int]] | Ints | None = None,
        limit: int | None = None,
    ) -> "Problem":
        """Builds a problem from lists or arrays.

        Args:
            costs: For each node, a whole number per label. None or infinity forbids a label.
            edges: Pairs of nodes.
            tables: For each edge, a cost per pair of labels, row-major. A table that is passed
                for several edges, as the same object, is stored once.
            usages: For each node, the memory that each label holds. Without it, none.
            intervals: For each node, the half-open span over which it holds its usage. Without
                it, all nodes hold theirs at once.
            limit: The most memory at any moment, or None for no limit.

        Raises:
            ValueError: The lengths do not match.
        """
        counts = np.array([len(row) for row in costs], dtype=np.int64)
        ends = np.array(edges, dtype=np.int64).reshape(-1, 2)
        spans = [(0, 1)] * len(counts) if intervals is None else intervals
        if not counts.all() or len(spans) != len(counts):
            raise ValueError("Every node needs a label and an interval.")
        if usages is not None and [len(row) for row in usages] != counts.tolist():
            raise ValueError("Every label needs one usage.")
        held = np.zeros(counts.sum(), np.int64) if usages is None else _flatten(usages)[0]

        tables = list(tables)
        distinct = {id(table): table for table in tables}
        places = {key: place for place, key in enumerate(distinct)}
        table_of = np.array([places[id(table)] for table in tables], dtype=np.int64)
        sizes = np.array([_size(table) for table in distinct.values()], dtype=np.int64)
        if not np.array_equal(sizes[table_of], counts[ends].prod(axis=1)):
            raise ValueError("Every edge needs a table, with an entry per pair of labels.")
        return cls(
            starts_of(counts),
            *_flatten(costs),
            held,
            np.array(spans, dtype=np.int64).reshape(-1, 2),
            ends,
            starts_of(sizes)[table_of],
            *_flatten(list(distinct.values())),
            limit,
        )

    def cost_of(self, labels: Ints) -> int | None:
        """The exact cost, or None if a label or a pair is forbidden."""
        chosen = self.first_label[:-1] + labels
        tails, heads = self.edges.T
        pairs = self.first_pair + labels[tails] * np.diff(self.first_label)[heads] + labels[heads]
        if not (self.is_allowed[chosen].all() and self.is_pair_allowed[pairs].all()):
            return None
        return int(widened(np.concatenate([self.costs[chosen], self.pair_costs[pairs]])).sum())

    def peak_of(self, labels: Ints) -> int:
        spans, length = self.timeline()
        held = widened(self.usages[self.first_label[:-1] + labels])
        return int(profile(spans, held, length).max(initial=0))

    def timeline(self) -> tuple[Ints, int]:
        """The intervals over moments that are numbered from 0, and the number of moments."""
        moments, ranks = np.unique(self.intervals, return_inverse=True)
        return np.maximum.accumulate(ranks.reshape(-1, 2), axis=1), len(moments)


class Choice(NamedTuple):
    """The best labels found, if any, with their cost and peak usage.

    No labelling that fits costs less than `bound`. `is_infeasible` says that none fits, by proof.
    """

    labels: Ints | None
    cost: int | None
    bound: int
    peak: int | None
    is_infeasible: bool = False


def widened(values: Ints) -> NDArray[Any]:
    """The values, as Python's integers if their sum could overflow."""
    return values.astype(object) if np.abs(values, dtype=float).sum() >= 2**62 else values


def _size(table: CostRow) -> int:
    return table.size if isinstance(table, np.ndarray) else len(table)


def _flatten(rows: Sequence[CostRow]) -> tuple[Ints, Bools]:
    """The entries end to end, and which are allowed."""
    if not any(isinstance(row, np.ndarray) for row in rows):
        entries = np.fromiter(chain.from_iterable(rows), dtype=object)
        is_allowed = np.not_equal(entries, np.array(None))
        return np.where(is_allowed, entries, 0).astype(np.int64), is_allowed
    parts = [_entries(row) for row in rows]
    return np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])


def _entries(row: CostRow) -> tuple[Ints, Bools]:
    if not isinstance(row, np.ndarray):
        return _flatten([row])
    is_allowed = np.isfinite(row).ravel()
    return np.where(is_allowed, row.ravel(), 0).astype(np.int64), is_allowed
