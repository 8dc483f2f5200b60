"""A plan bound to a captured step: its instructions, and what goes in and comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from meshplan.adapters.pytorch.program import Program, Value
from meshplan.runtime.assembler import Assembler
from meshplan.runtime.chains import Assembled
from meshplan.runtime.frame import Frame, Instruction
from meshplan.runtime.fusing import Fuse
from meshplan.schemas.plan import Deliver, Run, Start


@dataclass
class Segment:
    """The instructions of the backward pass up to the next gradient."""

    instructions: list[Instruction] = field(default_factory=list)
    leaf: Value | None = None
    """The parameter or input whose gradient it delivers."""
    gradient: str = ""
    outputs: frozenset[str] = frozenset()
    """The paths of the outputs on which that gradient depends."""


class Executable:
    """The optimizer's phase is left out: the user's own optimizer runs it."""

    def __init__(self, assembler: Assembler, fuse: Fuse | None = None) -> None:
        self.program, self.plan, self.device = assembler.program, assembler.plan, assembler.device
        steps = {phase.name: phase.steps for phase in self.plan.phases}
        passes = [*steps.get("forward", ()), *steps.get("backward", ())]
        assembled = [Assembled(n, s, assembler.instruction(s)) for n, s in enumerate(passes)]
        fuse = fuse or _one_by_one
        done = len(steps.get("forward", ()))
        self.forward = fuse(assembled[:done])
        self.backward: list[Segment] = []
        leaves = {gradient.name: leaf for leaf, gradient in self.program.gradients.items()}
        sources = _sources(self.program)
        read = set[int]()
        for number, step, _ in assembled[done:]:
            if isinstance(step, Run):
                read.update(map(assembler.owner, step.inputs))
            elif isinstance(step, Start):
                read.add(assembler.owner(step.source))
            elif isinstance(step, Deliver):
                segment, done = Segment(fuse(assembled[done : number + 1])), number + 1
                segment.gradient = self.plan.values[step.value].tensor
                segment.leaf = leaves[segment.gradient]
                segment.outputs = sources[self.program.gradients[segment.leaf]]
                self.backward.append(segment)
        if self.backward:
            self.backward[-1].instructions += fuse(assembled[done:])
        delivered = [s.value for s in steps.get("forward", ()) if isinstance(s, Deliver)]
        shared = [*self.plan.given.values(), *delivered]
        self.watched = [value for value in shared if assembler.owner(value) in read]
        """The values that backward reads and that the user could change before it does."""

    def frame(self, given: Mapping[Value, Tensor]) -> Frame:
        frame = Frame([None] * len(self.plan.values))
        for value, tensor in given.items():
            frame.values[self.plan.given[value.name]] = tensor.detach()
        return frame

    def run(self, instructions: Sequence[Instruction], frame: Frame) -> None:
        if torch.is_grad_enabled() or torch.is_autocast_enabled(self.device.type):
            # Autocast's casts were captured as ops, so it must not add more.
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                return self.run(instructions, frame)
        for instruction in instructions:
            instruction(frame)
        return None


def _one_by_one(steps: Sequence[Assembled]) -> list[Instruction]:
    return [step.instruction for step in steps]


def _sources(program: Program) -> dict[Value, frozenset[str]]:
    """For each value made in backward, the outputs whose gradients flow into it."""
    sources = {value: frozenset([path]) for path, value in program.incoming.items()}
    for call in program.calls:
        if call.phase == "backward":
            paths = frozenset[str]().union(*(sources.get(value, ()) for value in call.inputs))
            for value in call.outputs:
                sources.setdefault(value, paths)
    return sources
