"""Writes a schedule as a plan document, with the figures that the verifier finds for it."""

from collections import defaultdict
from collections.abc import Sequence

from meshplan.schemas.graph import PHASES, Op, Tensor
from meshplan.schemas.layout import Layout, format_layout
from meshplan.schemas.plan import (
    Arena,
    Bucket,
    Choices,
    Collective,
    Deliver,
    Edge,
    Free,
    PhaseSteps,
    Plan,
    RepeatedCopy,
    Reuse,
    Run,
    Start,
    Step,
    TensorInfo,
    Value,
    Wait,
    Workspace,
)
from meshplan.schemas.summary import Summary
from meshplan.simulator.collectives import Hop
from meshplan.simulator.layouts import local_bytes
from meshplan.solver.events import END, Execution, Life, Moment, Move
from meshplan.solver.ordering import ordering_edges
from meshplan.solver.schedule import Schedule
from meshplan.solver.space.flow import OPTIMIZER, Buffer, Read


def draft_plan(schedule: Schedule, summary: Summary) -> Plan:
    """The plan's steps, under a summary that does not have their figures yet."""
    writer = _StepWriter(schedule)
    decisions, passes = schedule.decisions, schedule.space.flow.passes
    repeated = sorted(
        (buffer.tensor.name, format_layout(layout, buffer.tensor.shape))
        for buffer, layout in decisions.repeated
    )
    recomputed = sorted(decisions.recomputed, key=lambda node: node.index)
    plan = Plan(
        summary=summary,
        target=schedule.space.graph.target,
        tensors=_tensor_infos(schedule),
        values=tuple(writer.values),
        given=writer.given,
        phases=tuple(
            PhaseSteps(name=name, repeat=1 if phase == OPTIMIZER else passes, steps=tuple(steps))
            for phase, (name, steps) in enumerate(zip(PHASES, writer.steps, strict=True))
            if steps
        ),
        memory_bytes=(),
        choices=Choices(
            labels=decisions.labels,
            recomputed=tuple(node.op.name for node in recomputed if node.op),
            repeated=tuple(RepeatedCopy(tensor=name, layout=layout) for name, layout in repeated),
        ),
        edges=_edges(schedule),
        split_points=_split_points(schedule),
        reuses=tuple(
            Reuse(op=op.name, donor=op.inputs[run.donor], receiver=op.outputs[0])
            for run in schedule.executions
            if (op := run.node.op) and run.donor is not None
        ),
        buckets=tuple(
            Bucket(targets=tuple(writer.value_of[move.target] for move in moves))
            for moves in schedule.buckets
        ),
        arena=Arena(
            size_bytes=schedule.placed.size_bytes,
            offsets=tuple(map(writer.offsets.get, range(len(writer.values)))),
            workspaces=tuple(writer.workspaces),
        ),
    )
    return plan.model_copy(update={"ordering": ordering_edges(schedule.space.graph, plan)})


class _StepWriter:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._space = schedule, schedule.space
        self._labels = schedule.decisions.labels
        self.values: list[Value] = []
        self.steps: list[list[Step]] = [[], [], []]
        self.offsets: dict[int, int] = {}
        self.workspaces: list[Workspace] = []
        self._placed = schedule.placed.offsets
        self._out = self.steps[0]
        self.value_of: dict[Life, int] = {}
        self._delivered: dict[Read, int] = {}
        self._viewed: dict[tuple[int, str, tuple[Layout, ...]], tuple[int, ...]] = {}
        self.given = {
            tensor.name: self._value(tensor, port.layouts[self._labels[port.group.index]])
            for tensor, port in self._space.standing
        }
        self._latest: dict[Buffer, int] = {}
        self._write()

    def _write(self) -> None:
        schedule = self._schedule
        events: defaultdict[Moment, list[Execution | Move]] = defaultdict(list)
        for run in schedule.executions:
            events[run.moment].append(run)
        bucketed = [move for moves in schedule.buckets for move in moves]
        for move in dict.fromkeys([*bucketed, *schedule.moves.values()]):
            events[move.target.born].append(move)
            events[move.ready].append(move)
        dying: defaultdict[Moment, list[Life]] = defaultdict(list)
        for life in schedule.lives:
            if life.last != END and not life.is_overwritten:
                dying[life.last].append(life)
        for moment in sorted(events.keys() | dying.keys()):
            self._out = self.steps[self._space.flow.nodes[moment[0]].phase]
            spent: list[int] = []
            for event in events[moment]:
                if isinstance(event, Execution):
                    spent += self._run(event)
                elif moment == event.ready:
                    self._out.append(Wait(do="wait", target=self.value_of[event.target]))
                else:
                    self._move(event)
            spent += [self.value_of[life] for life in dying[moment]]
            if spent:
                self._out.append(Free(do="free", values=tuple(spent)))

    def _move(self, move: Move) -> None:
        tensor, source = move.source.buffer.tensor, self._existing(move.source)
        self._workspace(move, move.route.price.scratch_bytes)
        target = self._start(tensor, source, move.route.hops, move.is_background)
        self.value_of[move.target], self.offsets[target] = target, self._placed[move.target]

    def _workspace(self, user: Execution | Move, size_bytes: int) -> None:
        """Notes the scratch of the step that is written next."""
        if size_bytes:
            step, offset = sum(map(len, self.steps)), self._placed[user]
            self.workspaces.append(Workspace(step=step, offset=offset, size_bytes=size_bytes))

    def _run(self, run: Execution) -> list[int]:
        """Writes a node's steps. Returns the slices that were made for it alone."""
        node, space = run.node, self._space
        strategy = space.strategy(node, self._labels)
        inputs, slices = [], []
        for read, life, wanted in zip(node.reads, run.inputs, strategy, strict=False):
            value = self._existing(life)
            passage = space.passage(space.grouping.chain[read], wanted)
            for view, view_strategy in zip(read.views, passage.views, strict=True):
                value = self._view(view.op, value, view_strategy[1:])[view.output]
            if hops := space.slices(read, wanted):
                value = self._start(read.tensor, value, hops, is_background=False)
                self._out.append(Wait(do="wait", target=value))
                self.offsets[value] = self._placed[run, read.slot]
                slices.append(value)
            inputs.append(value)
        if node.op is None:
            read = node.reads[0]
            self._out.append(Deliver(do="deliver", value=inputs[0]))
            self._delivered[read] = self.given.get(read.tensor.name, inputs[0])
            return [] if read.holds else slices
        for life in run.outputs:
            value = self._value(life.buffer.tensor, life.layout)
            self.value_of[life] = self._latest[life.buffer] = value
            self.offsets[value] = self._placed[life]
        self._workspace(run, run.cost.workspace_bytes)
        self._out.append(
            Run(
                do="recompute" if run.is_repeat else "compute",
                op=node.op.name,
                inputs=tuple(inputs),
                outputs=tuple(self.value_of[life] for life in run.outputs),
                overwrites=run.donor,
            )
        )
        return slices

    def _view(self, op: Op, source: int, layouts: tuple[Layout, ...]) -> tuple[int, ...]:
        key = (source, op.name, layouts)
        if key not in self._viewed:
            tensors = self._space.graph.tensor_by_name
            outputs = self._viewed[key] = tuple(
                self._value(tensors[name], layout, is_view=True)
                for name, layout in zip(op.outputs, layouts, strict=True)
            )
            self._out.append(Run(do="view", op=op.name, inputs=(source,), outputs=outputs))
        return self._viewed[key]

    def _start(self, tensor: Tensor, source: int, hops: Sequence[Hop], is_background: bool) -> int:
        target = self._value(tensor, hops[-1].after)
        self._out.append(
            Start(
                do="start",
                source=source,
                target=target,
                collectives=_collectives(tensor, hops),
                background=is_background,
            )
        )
        return target

    def _existing(self, life: Life) -> int:
        if life in self.value_of:
            return self.value_of[life]
        original: Buffer | Read = life.buffer
        while isinstance(original, Buffer) and original.alias_of:
            original = original.alias_of
        if isinstance(original, Read):
            return self._delivered[original]
        return self.given[original.tensor.name] if original.is_resident else self._latest[original]

    def _value(self, tensor: Tensor, layout: Layout, is_view: bool = False) -> int:
        size_bytes = 0 if is_view else local_bytes(tensor, layout, self._space.mesh)
        text = format_layout(layout, tensor.shape)
        self.values.append(Value(tensor=tensor.name, layout=text, size_bytes=size_bytes))
        return len(self.values) - 1


def _collectives(tensor: Tensor, hops: Sequence[Hop]) -> tuple[Collective, ...]:
    return tuple(
        Collective(kind=hop.kind, axis=hop.axis, layout=format_layout(hop.after, tensor.shape))
        for hop in hops
    )


def _edges(schedule: Schedule) -> tuple[Edge, ...]:
    edges = []
    for read, target in schedule.layouts.copied.items():
        tensor, source = read.buffer.tensor, schedule.layouts.rests[read.buffer]
        hops = schedule.space.routers[read.buffer].route(source, target).hops
        edges.append(
            Edge(
                tensor=tensor.name,
                reader=read.node.op.name if read.node.op else "",
                source=format_layout(source, tensor.shape),
                target=format_layout(target, tensor.shape),
                collectives=_collectives(tensor, hops),
            )
        )
    return tuple(edges)


def _split_points(schedule: Schedule) -> tuple[str, ...]:
    names = (
        read.buffer.tensor.name
        for run in schedule.executions
        if run.is_repeat
        for read in run.node.reads
        if read.buffer.writer and read.buffer.writer not in schedule.due
    )
    return tuple(dict.fromkeys(names))


def _tensor_infos(schedule: Schedule) -> dict[str, TensorInfo]:
    """A tensor's scope is its writer's; a given tensor takes its first reader's."""
    graph = schedule.space.graph
    scopes: dict[str, str] = {}
    for op in graph.ordered_ops:
        for name in op.inputs + op.outputs:
            scopes.setdefault(name, op.scope)
    return {
        t.name: TensorInfo(shape=t.shape, dtype=t.dtype, role=t.role, scope=scopes.get(t.name, ""))
        for t in graph.tensors
    }
