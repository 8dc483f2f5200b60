"""Turns each step of a plan into an instruction: a function that changes a frame."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.program import Call, Program
from meshplan.runtime import randomness
from meshplan.runtime.frame import Frame, Instruction
from meshplan.runtime.local_call import LocalCall, local_call
from meshplan.schemas.errors import InvalidPlanError
from meshplan.schemas.plan import Deliver, Free, Plan, Run, Step


class Assembler:
    """Is given the steps in order, since what a free releases depends on the views before it."""

    def __init__(self, program: Program, plan: Plan, device: torch.device) -> None:
        self.program, self.plan, self.device = program, plan, device
        self.calls = {call.name: call for call in program.calls}
        runs = [step for phase in plan.phases for step in phase.steps if isinstance(step, Run)]
        self._recomputed = {run.op for run in runs if run.do == "recompute"}
        self._owners: dict[int, int] = {}
        self._views: defaultdict[int, list[int]] = defaultdict(list)

    def owner(self, value: int) -> int:
        """The value whose memory this one is."""
        return self._owners.get(value, value)

    def instruction(self, step: Step) -> Instruction:
        match step:
            case Run():
                return self._run(step)
            case Deliver():
                return self._deliver(step)
            case Free():
                return self._free(step)
        raise InvalidPlanError("a plan for one device has a collective")

    def local_call(self, call: Call, step: Run) -> LocalCall:
        """The op as this device runs it in this step."""
        return local_call(call, self.arguments(call), step.overwrites)

    def arguments(self, call: Call) -> dict[str, Any]:
        arguments: dict[str, Any] = dict(call.arguments)
        if "device" in arguments:
            arguments["device"] = self._real(arguments["device"])
        return arguments

    def generator(self, call: Call) -> torch.Generator:
        device = self._real(call.outputs[0].device) if call.outputs else self.device
        return randomness.generator_of(call, device)

    def _real(self, traced: torch.device) -> torch.device:
        return self.device if traced == self.program.device else traced

    def _run(self, step: Run) -> Instruction:
        call = self.calls[step.op]
        if call.kernel is kernels.incoming_gradient:
            return self._receive(call, step)
        if call.view:
            owner = self.owner(step.inputs[0])
            self._owners.update(dict.fromkeys(step.outputs, owner))
            self._views[owner] += step.outputs
        function, inputs, outputs = self.local_call(call, step), step.inputs, step.outputs
        spent = [] if step.overwrites is None else self.sharing(inputs[step.overwrites])
        fetch, only = _fetcher(inputs), outputs[0] if len(outputs) == 1 else None

        def run(frame: Frame) -> None:
            values = frame.values
            if only is not None:
                (values[only],) = function(fetch(values))
            else:
                for value, tensor in zip(outputs, function(fetch(values)), strict=True):
                    values[value] = tensor
            for value in spent:
                values[value] = None

        return self._drawing(run, call, step) if randomness.may_draw(call) else run

    def _drawing(self, run: Instruction, call: Call, step: Run) -> Instruction:
        if step.op not in self._recomputed:
            return run
        wrap = randomness.remembering if step.do == "compute" else randomness.repeating
        return wrap(run, step.op, self.generator(call))

    def _receive(self, call: Call, step: Run) -> Instruction:
        wanted, value, device = call.outputs[0], step.outputs[0], self.device

        def receive(frame: Frame) -> None:
            given = frame.incoming.pop(wanted.name, None)
            if given is None or given.stride() != wanted.stride:
                made = kernels.empty(wanted.shape, wanted.order, wanted.dtype, device)
                given = made.zero_() if given is None else made.copy_(given)
            frame.values[value] = given

        return receive

    def _deliver(self, step: Deliver) -> Instruction:
        value, name = step.value, self.plan.values[step.value].tensor

        def deliver(frame: Frame) -> None:
            frame.delivered[name] = frame.values[value]

        return deliver

    def _free(self, step: Free) -> Instruction:
        spent = [value for owner in step.values for value in self.sharing(owner)]

        def free(frame: Frame) -> None:
            for value in spent:
                frame.values[value] = None

        return free

    def sharing(self, value: int) -> list[int]:
        """The values in the same memory as this one, among the steps so far."""
        owner = self.owner(value)
        return [owner, *self._views.get(owner, ())]


def _fetcher(places: Sequence[int]) -> Callable[[list[Any]], Sequence[torch.Tensor]]:
    """Takes a frame's values at these places, faster than a comprehension does."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
