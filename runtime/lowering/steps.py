"""Turns each step of a plan into lines of Python, in which each value is a local variable."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.fused import Fused
from meshplan.adapters.pytorch.program import OpCall, SsaValue, TracedProgram, generator_of
from meshplan.runtime.lowering.frame import laid_out
from meshplan.runtime.lowering.local_call import (
    NUMBERS,
    KernelCall,
    LocalCall,
    Namespace,
    Source,
    indented,
)
from meshplan.runtime.offloading.results import offload, reload
from meshplan.schemas.errors import InvalidPlanError
from meshplan.schemas.plan import Deliver, Free, HostCopy, Plan, Run, Start, Step, Wait


class Lowered(NamedTuple):
    number: int
    step: Step | None
    lines: list[str]


Fuse = Callable[[Sequence[Lowered]], list[str]]
"""From a phase's steps to lines that may run several of them as compiled code."""
LIMIT = "executable.limit_bytes"


class Lowering:
    """A plan's lowering. It takes the steps in order: what a free releases depends on views."""

    def __init__(self, program: TracedProgram, plan: Plan, device: torch.device) -> None:
        self.program, self.plan, self.device = program, plan, device
        self.names = Namespace()
        self.calls = {call.name: call for call in program.calls}
        self.sources = _sources(program)
        """For each value made in backward, a bit per output whose gradient flows into it."""
        self._owners: dict[int, int] = {}
        self._views: defaultdict[int, list[int]] = defaultdict(list)

    def owner(self, value: int) -> int:
        """The value whose memory this one is."""
        return self._owners.get(value, value)

    def sharing(self, value: int) -> list[int]:
        """The values in the same memory as this one, among the steps so far."""
        owner = self.owner(value)
        return [owner, *self._views.get(owner, ())]

    def lines(self, step: Step) -> list[str]:
        match step:
            case Run():
                return self._run(step)
            case HostCopy():
                start = self.names.call(
                    offload if step.do == "offload" else reload, f"v{step.source}"
                )
                return [f"frame.arriving[{step.target}] = {start}"]
            case Wait():
                target = step.target
                return [
                    f"if {target} in frame.arriving: v{target} = frame.arriving.pop({target})()"
                ]
            case Deliver():
                return self._deliver(step)
            case Free():
                return released(value for owner in step.values for value in self.sharing(owner))
        raise InvalidPlanError("a plan for one device has a collective")

    def before_backward(self) -> list[str]:
        return []

    def local_call(self, call: OpCall, step: Run) -> LocalCall:
        """The op as this device runs it in this step."""
        return KernelCall(call, call.arguments, step.overwrites)

    def is_conditional(self, call: OpCall) -> bool:
        """Whether the call only serves some outputs, which may get no gradient."""
        every = 2 ** len(self.program.incoming) - 1
        sources = self.sources.get(next(iter(call.outputs + call.inputs), None), 0)
        return not call.view and sources not in (0, every)

    @cached_property
    def _held_bytes(self) -> dict[int, int]:
        """By each op's first result, what the plan holds while that op runs."""
        steps = (step for phase in self.plan.phases for step in phase.steps)
        pairs = zip(steps, self.plan.memory_bytes, strict=False)
        return {s.outputs[0]: held for s, held in pairs if isinstance(s, Run) and s.outputs}

    def _run(self, step: Run) -> list[str]:
        call = self.calls[step.op]
        if step.pieces:
            call = replace(call, arguments=call.arguments | {"pieces": step.pieces})
        if isinstance(call.kernel, Fused):
            spare = Source(f"{LIMIT} - {self._held_bytes[step.outputs[0]]}")
            call = replace(call, arguments=call.arguments | {"spare_bytes": spare})
        if call.kernel is kernels.incoming_gradient:
            return self._receive(call, step)
        if call.view:
            owner = self.owner(step.inputs[0])
            self._owners.update(dict.fromkeys(step.outputs, owner))
            self._views[owner] += step.outputs
        lines = [self._statement(call, step)]
        if call.draw is not None:
            generator = self.names.text(generator_of(call))
            lines = [f"with {self._drawing(call, step, generator)}:", *indented(lines)]
        if call.kernel is kernels.write_back:
            lines = ["if frame.writes:", *indented(lines)]
        if self.is_conditional(call):
            lines = self._unless_unused(call, step, lines)
        if step.overwrites is not None:
            lines += released(self.sharing(step.inputs[step.overwrites]))
        return lines

    def _statement(self, call: OpCall, step: Run) -> str:
        local = self.local_call(call, step)
        inputs, outputs = variables(step.inputs), variables(step.outputs)
        if isinstance(local, KernelCall):
            return local.statement(self.names, inputs, outputs)
        return f"{listed(outputs)} = {self.names.call(local, listed(inputs), NUMBERS)}"

    def _unless_unused(self, call: OpCall, step: Run, lines: list[str]) -> list[str]:
        """Zeros must not pass through such a call: zero times infinity is not zero."""
        zeros = [
            f"v{value} = {self._laid_out('None', whole, value)}"
            for whole, value in zip(call.outputs, step.outputs, strict=True)
        ]
        if step.overwrites is not None:
            zeros[0] = f"v{step.outputs[0]} = v{step.inputs[step.overwrites]}.zero_()"
        sources = self.sources[(call.outputs + call.inputs)[0]]
        otherwise = ["else:", *indented(zeros)] if zeros else []
        return [f"if frame.received & {sources}:", *indented(lines), *otherwise]

    def _drawing(self, call: OpCall, step: Run, generator: str) -> str:
        return f"frame.drawing({call.draw}, {generator})"

    def _local_shape(self, whole: SsaValue, value: int) -> Sequence[int]:
        return whole.shape

    def _laid_out(self, tensor: str, whole: SsaValue, value: int) -> str:
        layout = (list(self._local_shape(whole, value)), whole.order, whole.dtype, whole.device)
        return self.names.call(laid_out, tensor, *map(self.names.text, layout))

    def _receive(self, call: OpCall, step: Run) -> list[str]:
        whole, value = call.outputs[0], step.outputs[0]
        given = f"frame.incoming.pop({self.names.text(whole.name)}, None)"
        return [f"v{value} = {self._laid_out(self._own_part(given, whole, value), whole, value)}"]

    def _own_part(self, gradient: str, whole: SsaValue, value: int) -> str:
        return gradient

    def _deliver(self, step: Deliver) -> list[str]:
        name = self.names.text(self.plan.values[step.value].tensor)
        return [f"frame.delivered[{name}] = v{step.value}"]


def read_by(step: Step | None) -> Sequence[int]:
    match step:
        case Run():
            return step.inputs
        case Start() | HostCopy():
            return [step.source]
        case Deliver():
            return [step.value]
    return ()


def variables(values: Iterable[int]) -> list[str]:
    return [f"v{value}" for value in values]


def released(values: Iterable[int]) -> list[str]:
    names = variables(values)
    return [" = ".join([*names, "None"])] if names else []


def listed(texts: Iterable[str]) -> str:
    return f"[{', '.join(texts)}]"


def _sources(program: TracedProgram) -> dict[SsaValue | None, int]:
    sources: dict[SsaValue | None, int] = {
        value: 1 << place for place, value in enumerate(program.incoming.values())
    }
    for call in program.calls:
        if call.phase == "backward":
            bits = 0
            for value in call.inputs:
                bits |= sources.get(value, 0)
            for value in call.outputs:
                sources.setdefault(value, bits)
    return sources
