"""One stage's plan as a generator, which runs forward, yields, and runs backward.

It knows nothing of autograd: it adds each gradient to a sum, and leaves its transfers in its frame.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.program import OpCall, SsaValue, TracedProgram
from meshplan.runtime.calls.traced import Traced
from meshplan.runtime.compiling.fusing import fusing
from meshplan.runtime.distributed.collectives.mesh import RankMesh
from meshplan.runtime.distributed.collectives.resharding import cut_out
from meshplan.runtime.distributed.lowering import RankLowering
from meshplan.runtime.distributed.parameters import dtensors
from meshplan.runtime.distributed.parameters.held_back import HeldBack
from meshplan.runtime.distributed.parameters.sharded_steps import ShardedSteps
from meshplan.runtime.distributed.parameters.standing_sums import StandingSum, StandingSums
from meshplan.runtime.lowering.frame import Frame, laid_out
from meshplan.runtime.lowering.local_call import NUMBERS
from meshplan.runtime.lowering.steps import Lowered, released
from meshplan.schemas.graph import Graph, Op
from meshplan.schemas.layout import PARTIAL, REPLICATED, Layout
from meshplan.schemas.plan import Deliver, Plan, Run
from meshplan.simulator.pipeline.stages import RECEIVE, ROWS, SEND


class Term(NamedTuple):
    """Which parameter a sum is for, how it lies, and how the plan reduces it if it is partial."""

    parameter: str
    gradient: SsaValue
    layout: Layout
    standing: StandingSum | None


@dataclass
class StageFrame(Frame):
    sums: dict[str, tuple[Term, Tensor]] = field(default_factory=dict)
    """By parameter, the stage's gradients over the passes so far."""
    sent: dict[str, Tensor] = field(default_factory=dict)
    count: Tensor | None = None
    """What the loss was divided by."""


class Stage(NamedTuple):
    """A stage of one traced step."""

    graph: Graph
    plan: Plan


class StageCode:
    """A stage's passes on this device."""

    def __init__(
        self,
        whole: TracedProgram,
        stage: Stage,
        count: SsaValue | None,
        model: nn.Module,
        ranks: RankMesh,
        compiles: bool,
    ) -> None:
        graph, plan = stage
        program, self._ranks = _program_of(whole, graph, count), ranks
        lowering = _StageLowering(program, plan, ranks, model, count)
        self.limit_bytes = max(plan.memory_bytes)
        """What compiled code must keep to."""
        self._given = [
            (place, value, dtensors.layout_of(plan, plan.given[value.name]))
            for place, value in enumerate(program.given)
            if value.name in plan.given
        ]
        lines = [f"v{plan.given[v.name]} = given[{at}]" for at, (_, v, _) in enumerate(self._given)]
        fuse, number = fusing(lowering, graph) if compiles else None, 0
        for phase in plan.phases[:2]:
            lowered = [Lowered(n, s, lowering.lines(s)) for n, s in enumerate(phase.steps, number)]
            lines += fuse(lowered) if fuse else [line for own in lowered for line in own.lines]
            lines, number = [*lines, "yield"], number + len(lowered)
        self._function = lowering.names.function(f"given, {NUMBERS}, frame, executable", lines[:-1])
        self._arriving = lowering.arriving

    def blanks(self, phase: str) -> dict[str, Tensor]:
        """Room for what the stage receives in a pass."""
        position, device = self._ranks.position, self._ranks.device
        return {
            whole.name: kernels.empty(
                position.shape(whole.shape, layout), whole.order, whole.dtype, device
            )
            for whole, layout in self._arriving[phase]
        }

    def start(self, traced: Traced, frame: StageFrame) -> Iterator[None]:
        given = [
            self._local(value.blank() if value.name == ROWS else traced.given[place], value, layout)
            for place, value, layout in self._given
        ]
        steps: Iterator[None] = self._function(given, traced.numbers, frame, self)
        return steps

    def _local(self, tensor: Tensor | None, whole: SsaValue, layout: Layout) -> Tensor | None:
        if isinstance(tensor, DTensor):
            is_ready = tensor.placements == dtensors.placements(self._ranks, layout)
            own = tensor if is_ready else dtensors.in_layout(self._ranks, tensor, layout)
            return dtensors.local_part(own)
        if tensor is None or all(placement == REPLICATED for placement in layout):
            return tensor
        return cut_out(tensor, whole, layout, self._ranks.position)


class _StageLowering(RankLowering):
    def __init__(
        self,
        program: TracedProgram,
        plan: Plan,
        ranks: RankMesh,
        model: nn.Module,
        count: SsaValue | None,
    ) -> None:
        # These two stay idle: no gradient reaches a parameter until the step is done.
        idle = HeldBack(model, ranks), StandingSums(model, ranks, ShardedSteps(model, ranks))
        super().__init__(program, plan, ranks, *idle)
        self._final_reductions, self._count = {}, count
        self._standing_of = {own.parameter: own for own in self._standing}
        self.arriving: dict[str, list[tuple[SsaValue, Layout]]] = {"forward": [], "backward": []}

    def _run(self, step: Run) -> list[str]:
        call = self.calls[step.op]
        if call.kernel in (_receive, _send):
            return self._transfer(call, step)
        lines = super()._run(step)
        for whole, value in zip(call.outputs, step.outputs, strict=True):
            if whole is self._count:
                lines.append(self._counting(value))
        return lines

    def _transfer(self, call: OpCall, step: Run) -> list[str]:
        whole, value = call.outputs[0], step.outputs[0]
        if call.kernel is _receive:
            self.arriving[call.phase].append((whole, self._layout(value)))
            return [f"v{value} = frame.incoming.pop({self.names.text(whole.name)})"]
        # Unless the plan gives the tensor up here, it may write over it while it travels.
        source = f"v{step.inputs[0]}" + ".clone()" * (step.overwrites is None)
        name = self.names.text(call.inputs[0].name)
        lines = [f"frame.sent[{name}] = {self._laid_out(source, whole, value)}"]
        return lines if step.overwrites is None else lines + released(self.sharing(step.inputs[0]))

    def _counting(self, value: int) -> str:
        pairs = zip(self.ranks.groups, self._layout(value), strict=True)
        groups = [group for group, placement in pairs if placement == PARTIAL]

        def note(frame: StageFrame, local: Tensor) -> None:
            if frame.count is None:
                frame.count = local.reshape(()).to(torch.float64, copy=True)
                for group in groups:
                    group.all_reduce(frame.count)
            # A micro-batch with nothing to count has no weight, but must not divide by zero.
            local.masked_fill_(frame.count == 0, 1)

        return self.names.call(note, "frame", f"v{value}")

    def _deliver(self, step: Deliver) -> list[str]:
        whole = self._whole(step.value)
        if whole not in self._leaves:
            is_loss = whole is self.program.outputs[self.program.loss or ""]
            return super()._deliver(step) if is_loss else []
        name = self._leaves[whole].name
        term = Term(name, whole, self._layout(step.value), self._standing_of.get(name))

        def add(frame: StageFrame, local: Tensor) -> None:
            if name in frame.sums:
                frame.sums[name][1].add_(local)
            else:
                total = kernels.empty(local.shape, whole.order, local.dtype, local.device)
                frame.sums[name] = term, total.copy_(local)

        return [self.names.call(add, "frame", f"v{step.value}")]


def _program_of(whole: TracedProgram, graph: Graph, count: SsaValue | None) -> TracedProgram:
    """The calls of a stage's ops. It shares their values with the whole program."""
    calls, given = {call.name: call for call in whole.calls}, list(whole.given)
    values = {value.name: value for call in whole.calls for value in call.inputs + call.outputs}
    if rows := graph.tensor_by_name.get(ROWS):
        values[ROWS] = SsaValue(rows.shape, (1,), torch.bool, whole.device, name=ROWS)
        given.append(values[ROWS])

    def call_of(op: Op) -> OpCall:
        call, inputs = calls.get(op.name), [values[name] for name in op.inputs]
        if call and call.inputs == inputs:
            # An impure call is never compiled away.
            return replace(call, impure=True) if count in call.outputs else call
        if op.kind == SEND:
            result = replace(inputs[0], name=op.outputs[0], role="activation")
        else:
            result = values[op.outputs[0]]
        if op.kind in (RECEIVE, SEND):
            kernel, arguments = _receive if op.kind == RECEIVE else _send, {"tensors": inputs}
            return OpCall(kernel, arguments, op.phase, op.scope, [result], False, True, op.name)
        own = {"term": inputs[0], "order": result.order}
        return OpCall(_only_term, own, op.phase, op.scope, [result], True, True, op.name)

    own = [call_of(op) for op in graph.ops if op.phase != "optimizer"]
    return replace(whole, calls=own, given=given)


def _receive(tensors: Sequence[Tensor]) -> Tensor:
    raise AssertionError("The schedule receives, and no kernel.")


def _send(tensors: Sequence[Tensor]) -> Tensor:
    raise AssertionError("The schedule sends, and no kernel.")


def _only_term(term: Tensor, order: Sequence[int]) -> Tensor:
    """A sum for a tied parameter's gradient, whose other terms are on other stages."""
    return laid_out(term, term.shape, order, term.dtype, term.device)
