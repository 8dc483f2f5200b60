"""Pairs the tasks of the new graph with those of the old plan.

A plan names its ops but does not describe them, so scope and kind are read from the name,
`SCOPE/KIND#n` or `SCOPE/backward/KIND#n`. A wrong pair can cost memory or time, never correctness.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from typing import NamedTuple

from meshplan.schemas.graph import Graph, PhaseName
from meshplan.simulator.transfer.precedent import OldTask, Precedent
from meshplan.simulator.transfer.tasks import Task, Tasks, delivery_name

_NAME = re.compile(r"(?:(.*?)/(?:backward/)?)?([^/]*?)#?(\d*)", re.DOTALL)


class OpFamily(NamedTuple):
    """The ops of one kind in one scope and phase. Their numbers give the graph's order."""

    scope: str
    phase: PhaseName
    kind: str


def wildcarded(name: str) -> str:
    """A name that is the same for every layer of a stack."""
    return re.sub(r"\d+", "*", name)


class Matching:
    """The pairs of old and new tasks. `model_of` gives a new layer's task its like in another."""

    def __init__(self, graph: Graph, tasks: Tasks, old: Precedent) -> None:
        self._graph, self._tasks, self._old = graph, tasks, old
        self.old_of: dict[Task, OldTask] = {}
        self.new_of: dict[OldTask, Task] = {}
        self._old_families: defaultdict[OpFamily, list[OldTask]] = defaultdict(list)
        self._new_families: defaultdict[OpFamily, list[Task]] = defaultdict(list)
        for was in sorted(old.tasks.values(), key=lambda was: _parts(was.name)[2]):
            self._old_families[_family(was)].append(was)
        for task in sorted(tasks.order, key=lambda task: _parts(task.name)[2]):
            if task.op:
                self._new_families[_family(task)].append(task)
        for family, members in self._new_families.items():
            for task, was in self._aligned(members, self._old_families.get(family, [])):
                self._pair(task, was)
        for task in tasks.order:
            if task not in self.old_of:
                found = self._by_data_flow(task) if task.op else self._delivery(task)
                self._pair(task, next((was for was in found if was not in self.new_of), None))
        self.model_of = dict(self._in_other_layers()) | self.old_of

    def _pair(self, task: Task, was: OldTask | None) -> None:
        if was is not None:
            self.old_of[task], self.new_of[was] = was, task

    def _aligned(self, new: list[Task], old: list[OldTask]) -> Iterator[tuple[Task, OldTask]]:
        if len(new) == len(old) or not old:
            return zip(new, old, strict=False)
        pairs = _alignment(list(map(self._new_context, new)), list(map(self._old_context, old)))
        return ((new[here], old[there]) for here, there in pairs)

    def _new_context(self, task: Task) -> Hashable:
        """What tells the members of a family apart: what they read and make, and for whom."""
        tasks, tensors = self._tasks, self._graph.tensor_by_name
        return (
            _kinds([tasks.writer.get(operand.base) for operand in task.inputs]),
            _kinds([t for name in task.outputs for t in tasks.readers[name] if t.op][:1]),
            *[tensors[name].dtype for name in task.outputs],
        )

    def _old_context(self, was: OldTask) -> Hashable:
        old = self._old
        outputs = list(map(old.tensor, was.outputs))
        return (
            _kinds([old.writer.get(old.tensor(old.owner(value))) for value in was.inputs]),
            _kinds([reader for name in outputs for reader in old.readers[name]][:1]),
            *[old.plan.tensors[name].dtype for name in outputs],
        )

    def _old_tensor(self, name: str) -> str:
        writer = self._tasks.writer.get(name)
        if writer is None or writer not in self.old_of:
            return name
        outputs = zip(writer.outputs, self.old_of[writer].outputs, strict=False)
        return next((self._old.tensor(value) for new, value in outputs if new == name), name)

    def _by_data_flow(self, task: Task) -> Iterator[OldTask]:
        """Readers of the same tensor, in an enclosing or inner scope or of another kind."""
        family = _family(task)
        for operand in task.inputs:
            for was in self._old.readers.get(self._old_tensor(operand.base), ()):
                other = _family(was)
                outer, inner = sorted((family.scope, other.scope), key=len)
                is_nested = not outer or f"{inner}.".startswith(f"{outer}.")
                is_moved = other.kind == family.kind and is_nested
                is_replaced = other.scope == family.scope and len(was.inputs) == len(task.inputs)
                if other.phase == family.phase and (is_moved or is_replaced):
                    yield was

    def _delivery(self, task: Task) -> Iterator[OldTask]:
        tensor = task.inputs[0].tensor
        for name in (tensor, self._old_tensor(tensor)):
            was = self._old.deliveries.get(delivery_name(name, task.phase))
            if was and was.phase == task.phase:
                yield was

    def _in_other_layers(self) -> Iterator[tuple[Task, OldTask]]:
        """Models for the layers that the plan lacks: the one that recomputes most adds least."""
        if len(self.old_of) == len(self._tasks.order):
            return
        recomputes: Counter[str] = Counter()
        for members in self._old_families.values():
            recomputes[layer_of(members[0].name)] += sum(bool(was.recomputes) for was in members)
        families = sorted(
            self._old_families.items(),
            key=lambda entry: (recomputes[layer_of(entry[1][0].name)], entry[0].scope),
        )
        models = {each._replace(scope=wildcarded(each.scope)): ops for each, ops in families}
        for family, tasks in self._new_families.items():
            if family not in self._old_families:
                like = family._replace(scope=wildcarded(family.scope))
                yield from self._aligned(tasks, models.get(like, []))


@lru_cache(maxsize=32768)
def _parts(name: str) -> tuple[str, str, int]:
    """An op's scope, kind and number."""
    found = _NAME.fullmatch(name)
    assert found is not None
    return found[1] or "", found[2], int(found[3] or 0)


def _family(task: Task | OldTask) -> OpFamily:
    scope, kind, _ = _parts(task.name)
    return OpFamily(scope, task.phase, kind)


def _kinds(tasks: Sequence[Task | OldTask | None]) -> tuple[str, ...]:
    return tuple(_parts(task.name)[1] if task else "" for task in tasks)


def layer_of(name: str) -> str:
    """An op's scope up to its first number, if it has one."""
    found = re.match(r"\D*\d+", _parts(name)[0])
    return found[0] if found else ""


def _alignment(new: list[Hashable], old: list[Hashable]) -> Iterator[tuple[int, int]]:
    """Pairs equal runs, and what lies between them in order."""
    # A long run of equal items would make the matcher quadratic, so a common start is taken first.
    shortest = min(len(new), len(old))
    same = next((at for at in range(shortest) if new[at] != old[at]), shortest)
    yield from ((at, at) for at in range(same))
    matcher = SequenceMatcher(None, new[same:], old[same:])
    for _, low, high, old_low, old_high in matcher.get_opcodes():
        for step in range(min(high - low, old_high - old_low)):
            yield same + low + step, same + old_low + step
