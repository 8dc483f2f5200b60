"""The new graph as tasks, which read tensors through views and wait for other tasks."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from meshplan.schemas.graph import Graph, Op, PhaseName
from meshplan.simulator.cost.host import in_turns


class ViewStep(NamedTuple):
    """One output of a view op."""

    op: Op
    output: int


class ViewedOperand(NamedTuple):
    """A tensor as the views that lead to it from the tensor that owns its memory."""

    tensor: str
    base: str
    views: tuple[ViewStep, ...] = ()


@dataclass(eq=False, repr=False, slots=True)
class Task:
    """An op that is no view or, without `op`, the delivery of its one input."""

    name: str
    phase: PhaseName
    op: Op | None
    inputs: tuple[ViewedOperand, ...]
    outputs: tuple[str, ...] = ()
    prerequisites: list[Task] = field(default_factory=list)


def delivery_name(tensor: str, phase: PhaseName) -> str:
    return f"{'reduce' if phase == 'optimizer' else 'deliver'} {tensor}"


class Tasks:
    """The tasks of a graph, in its order. Any that keeps their prerequisites gives the same."""

    def __init__(self, graph: Graph, held_back: list[str], on_host: list[str]) -> None:
        self._graph = graph
        self.order: list[Task] = []
        self.writer: dict[str, Task] = {}
        self.readers: defaultdict[str, list[Task]] = defaultdict(list)
        self._viewed: dict[str, ViewedOperand] = {}
        self._last_update: dict[str, Task] = {}
        self._last_effect: list[Task] = []
        self._reduction: dict[str, Task] = {}
        for op in graph.ordered_ops:
            if op.phase != "optimizer":
                self._add_op(op)
        for name in held_back:
            self._viewed.pop(name, None)
            self._reduction[name] = self._add_delivery(name, "optimizer")
        # The optimizer reads a gradient as it was delivered, not through the views that made it.
        for tensor in graph.tensors:
            if tensor.role == "gradient":
                self._viewed.pop(tensor.name, None)
        for op in in_turns(graph, graph.ordered_ops, on_host):
            if op.phase == "optimizer":
                self._add_op(op)

    def _operand(self, name: str) -> ViewedOperand:
        return self._viewed.get(name) or ViewedOperand(name, name)

    def _add_op(self, op: Op) -> None:
        if op.view:
            _, base, views = self._operand(op.inputs[0])
            for output, name in enumerate(op.outputs):
                self._viewed[name] = ViewedOperand(name, base, (*views, ViewStep(op, output)))
        else:
            task = Task(op.name, op.phase, op, tuple(map(self._operand, op.inputs)), op.outputs)
            if op.random or op.impure or op.updates:
                task.prerequisites += self._last_effect
                self._last_effect = [task]
            for slot in op.updates:
                task.prerequisites += self.readers[op.inputs[slot]]
            self._add(task)
            self._last_update.update({op.inputs[slot]: task for slot in op.updates})
            self.writer.update(dict.fromkeys(op.outputs, task))
        for name in op.outputs:
            if self._graph.tensor_by_name[name].role in ("gradient", "output"):
                self._add_delivery(name, op.phase)

    def _add_delivery(self, name: str, phase: PhaseName) -> Task:
        return self._add(Task(delivery_name(name, phase), phase, None, (self._operand(name),)))

    def _add(self, task: Task) -> Task:
        for operand in task.inputs:
            for earlier in (self.writer, self._last_update, self._reduction):
                if operand.base in earlier:
                    task.prerequisites.append(earlier[operand.base])
            self.readers[operand.base].append(task)
        self.order.append(task)
        return task
