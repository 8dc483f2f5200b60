"""Another order for the ops, in which whatever frees memory runs as soon as it can."""

import heapq
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from meshplan.schemas.graph import GIVEN_ROLES, Graph, Op

# An order is worth a second search if it takes this much off the peak of what the step makes.
LEAST_SAVING = 0.01


def leaner_order(graph: Graph) -> tuple[Op, ...] | None:
    """None unless it lowers the peak. Ops with effects, and phases, keep their order."""
    usual, tally = graph.ordered_ops, _Tally(graph)
    order: list[Op] = []
    for _, ops in groupby(usual, key=lambda op: op.phase):
        order += _greedy(list(ops), tally)
    usual_tally = _Tally(graph)
    for op in usual:
        usual_tally.run(op)
    return tuple(order) if tally.peak_bytes < usual_tally.peak_bytes * (1 - LEAST_SAVING) else None


class _Tally:
    """The bytes of results that are still to be read, at global shapes."""

    def __init__(self, graph: Graph) -> None:
        self._tensors = graph.tensor_by_name
        self.base: dict[str, str] = {}
        self.unread: Counter[str] = Counter()
        for op in graph.ordered_ops:
            bases = self.bases(op)
            self.unread.update(bases)
            if op.view:
                self.base.update(dict.fromkeys(op.outputs, next(iter(bases))))
        for tensor in graph.tensors:
            if tensor.role in GIVEN_ROLES or tensor.role in ("gradient", "output"):
                self.unread[self.base.get(tensor.name, tensor.name)] += 1
        self._held_bytes = self.peak_bytes = 0

    def bases(self, op: Op) -> set[str]:
        return {self.base.get(name, name) for name in op.inputs}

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


def _greedy(ops: list[Op], tally: _Tally) -> list[Op]:
    """Takes a ready op that holds no more than it frees, or else the earliest ready op."""
    writer = {name: index for index, op in enumerate(ops) for name in op.outputs}
    changed = {op.inputs[slot] for op in ops for slot in op.updates}
    waits_for = [{writer[name] for name in op.inputs if name in writer} for op in ops]
    followers: list[list[int]] = [[] for _ in ops]
    readers: dict[str, list[int]] = {}
    last_effect = None
    for index, op in enumerate(ops):
        if op.random or op.impure or not changed.isdisjoint(tally.bases(op)):
            waits_for[index] |= set() if last_effect is None else {last_effect}
            last_effect = index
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
