"""The old plan as its decisions: what ran when, in which layouts, and what was given up."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from meshplan.schemas.graph import PhaseName
from meshplan.schemas.layout import Layout, parse_layout
from meshplan.schemas.plan import Deliver, Plan, Run, Start
from meshplan.schemas.rule import Shape
from meshplan.simulator.transfer.tasks import delivery_name


class PlacedShape(NamedTuple):
    """A layout, with the shape that it cuts."""

    shape: Shape
    layout: Layout


@dataclass(eq=False, repr=False, slots=True)
class OldTask:
    """An op or a delivery of the old plan, with the values of its first run."""

    name: str
    phase: PhaseName
    inputs: tuple[int, ...]
    outputs: tuple[int, ...] = ()
    pieces: int | None = None
    recomputes: list[Run] = field(default_factory=list)


class OldRead(NamedTuple):
    """One input of an old task."""

    task: OldTask
    slot: int


class Precedent:
    """The old plan's decisions, by task and tensor."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.tasks: dict[str, OldTask] = {}
        self.deliveries: dict[str, OldTask] = {}
        self.writer: dict[str, OldTask] = {}
        self.readers: defaultdict[str, list[OldTask]] = defaultdict(list)
        self.first_read: dict[int, OldRead] = {}
        """Of each value that owns memory, whether through views or not."""
        self._owners: dict[int, int] = {}
        self._views: set[int] = set()
        for phase in plan.phases:
            for step in phase.steps:
                if isinstance(step, Run):
                    self._note_run(step, phase.name)
                elif isinstance(step, Deliver):
                    name = delivery_name(self.tensor(step.value), phase.name)
                    self.deliveries[name] = OldTask(name, phase.name, (step.value,))
                    self._note_reads(self.deliveries[name], (step.value,))
                elif isinstance(step, Start) and step.source in self._views:
                    # A slice of a view is part of its read.
                    self._owners[step.target] = self.owner(step.source)

    def owner(self, value: int) -> int:
        """The value from which a read of this one starts."""
        return self._owners.get(value, value)

    def tensor(self, value: int) -> str:
        return self.plan.values[value].tensor

    def placed(self, value: int) -> PlacedShape:
        entry = self.plan.values[value]
        shape = self.plan.tensors[entry.tensor].shape
        return PlacedShape(shape, parse_layout(entry.layout, shape))

    def _note_run(self, step: Run, phase: PhaseName) -> None:
        if step.do == "view":
            self._owners.update(dict.fromkeys(step.outputs, self.owner(step.inputs[0])))
            self._views.update(step.outputs)
            return
        if step.do == "compute":
            task = self.tasks[step.op] = OldTask(
                step.op, phase, step.inputs, step.outputs, step.pieces
            )
            self.writer.update(dict.fromkeys(map(self.tensor, step.outputs), task))
            for value in step.inputs:
                self.readers[self.tensor(self.owner(value))].append(task)
        else:
            self.tasks[step.op].recomputes.append(step)
        self._note_reads(self.tasks[step.op], step.inputs)

    def _note_reads(self, task: OldTask, values: tuple[int, ...]) -> None:
        for slot, value in enumerate(values):
            self.first_read.setdefault(self.owner(value), OldRead(task, slot))
