"""Another order for the ops, in which whatever frees memory runs as soon as it can."""

import heapq
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, pairwise

import numpy as np

from meshplan.schemas.graph import GIVEN_ROLES, Graph, Op
from meshplan.solver.engines import LEAST_SECONDS_TO_COMPILE
from meshplan.solver.engines.sequence import SequencingProblem, sequence
from meshplan.solver.engines.sequence.bounds import CutBounds

# An order is worth a second search if it takes this much off the peak of what the step makes.
LEAST_SAVING = 0.01


def leaner_order(graph: Graph, seconds: float, work_limit: float) -> tuple[Op, ...] | None:
    """An order that lowers the peak, if one is found. Phases, and ops with effects, keep theirs.

    The sequence engine improves on a greedy order, unless its bound leaves nothing to gain.
    """
    usual, tally = graph.ordered_ops, _Tally(graph)
    order: list[Op] = []
    for _, ops in groupby(usual, key=lambda op: op.phase):
        order += _greedy(list(ops), tally)
    peak_bytes = tally.peak_bytes
    if seconds >= LEAST_SECONDS_TO_COMPILE:
        problem, nodes = _problem(graph, order, tally)
        if CutBounds(problem).peak < peak_bytes * (1 - LEAST_SAVING):
            found = sequence(problem, 0, seconds=seconds, work_limit=work_limit)
            peak_bytes, order = found.peak, [op for run in found.runs if (op := nodes[run])]
    usual_tally = _Tally(graph)
    for op in usual:
        usual_tally.run(op)
    return tuple(order) if peak_bytes < usual_tally.peak_bytes * (1 - LEAST_SAVING) else None


class _Tally:
    """The bytes of results that are still to be read, at global shapes."""

    def __init__(self, graph: Graph) -> None:
        self._tensors, self._base = graph.tensor_by_name, graph.base_of_view
        self.unread = Counter(name for op in graph.ordered_ops for name in self.bases(op))
        self.kept = [
            self._base.get(tensor.name, tensor.name)
            for tensor in graph.tensors
            if tensor.role in GIVEN_ROLES or tensor.role in ("gradient", "output")
        ]
        self.unread.update(self.kept)
        self._held_bytes = self.peak_bytes = 0

    def bases(self, op: Op) -> set[str]:
        return {self._base.get(name, name) for name in op.inputs}

    def growth_bytes(self, op: Op) -> int:
        kept = [name for name in op.outputs if self.unread[name] and not op.view]
        freed = [name for name in self.bases(op) if self.unread[name] == 1]
        return self._bytes(kept) - self._bytes(freed)

    def run(self, op: Op) -> None:
        made_bytes = 0 if op.view else self._bytes(op.outputs) + op.workspace_bytes
        self.peak_bytes = max(self.peak_bytes, self._held_bytes + made_bytes)
        self._held_bytes += self.growth_bytes(op)
        self.unread.subtract(self.bases(op))

    def _bytes(self, names: Sequence[str]) -> int:
        return sum(self._tensors[name].size_bytes for name in names)


def _effects(ops: list[Op], tally: _Tally) -> list[int]:
    """The ops of a phase that must keep their order."""
    changed = {op.inputs[slot] for op in ops for slot in op.updates}
    return [
        index
        for index, op in enumerate(ops)
        if op.random or op.impure or not changed.isdisjoint(tally.bases(op))
    ]


def _greedy(ops: list[Op], tally: _Tally) -> list[Op]:
    """Takes a ready op that holds no more than it frees, or else the earliest ready op."""
    writer = {name: index for index, op in enumerate(ops) for name in op.outputs}
    waits_for = [{writer[name] for name in op.inputs if name in writer} for op in ops]
    followers: list[list[int]] = [[] for _ in ops]
    readers: dict[str, list[int]] = {}
    for earlier, later in pairwise(_effects(ops, tally)):
        waits_for[later].add(earlier)
    for index, op in enumerate(ops):
        for earlier in waits_for[index]:
            followers[earlier].append(index)
        for name in tally.bases(op):
            readers.setdefault(name, []).append(index)

    ready: list[tuple[bool, int]] = []
    done: dict[int, None] = {}

    def consider(index: int) -> None:
        if not waits_for[index] and index not in done:
            # An early update would change what a recompute reads.
            can_wait = bool(ops[index].updates) or tally.growth_bytes(ops[index]) > 0
            heapq.heappush(ready, (can_wait, index))

    for index in range(len(ops)):
        consider(index)
    while ready:
        _, index = heapq.heappop(ready)
        if index in done:
            continue
        done[index] = None
        tally.run(ops[index])
        for follower in followers[index]:
            waits_for[follower].discard(index)
            consider(follower)
        for name in tally.bases(ops[index]):
            for reader in readers[name] if tally.unread[name] == 1 else ():
                consider(reader)
    return [ops[index] for index in done]


def _problem(
    graph: Graph, order: list[Op], tally: _Tally
) -> tuple[SequencingProblem, list[Op | None]]:
    """A node per op, and one that ends each phase. Value i is node i's workspace."""
    phases = [list(ops) for _, ops in groupby(order, key=lambda op: op.phase)]
    nodes = [op for ops in phases for op in (*ops, None)]
    # After the workspaces come empty values, which only put a node before others; then tensors.
    count = len(nodes)
    makers, sizes = [*range(count)] * 2, [op.workspace_bytes if op else 0 for op in nodes]
    sizes += [0] * count
    value_of: dict[str, int] = {}
    reads: set[tuple[int, int]] = set()
    start = 0
    for ops in phases:
        end, fence = start + len(ops), start
        effects = pairwise(start + index for index in _effects(ops, tally))
        reads.update((later, count + earlier) for earlier, later in effects)
        for node, op in enumerate(ops, start):
            names = {*op.inputs, *tally.bases(op)}
            reads.update((node, value_of[name]) for name in names if name in value_of)
            for name in op.outputs:
                value_of[name] = len(makers)
                makers.append(node)
                sizes.append(0 if op.view else graph.tensor_by_name[name].size_bytes)
            if op.updates:  # As in the greedy order, an update never comes early.
                reads.update((node, count + earlier) for earlier in range(fence, node))
                fence = node
            reads.add((end, count + node))
            if start:
                reads.add((node, count + start - 1))
        start = end + 1
    reads.update((count - 1, value_of[name]) for name in tally.kept if name in value_of)
    reader, read = np.array(sorted(reads), np.int64).T.copy()
    once = np.ones(count, np.int64)
    maker, size = np.array(makers), np.array(sizes)
    return SequencingProblem(np.ones(count), once, maker, size, reader, read), nodes
