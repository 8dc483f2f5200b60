"""Decides how each call of a planned model runs, and keeps what it has prepared."""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.invocation import Binder, Invocation
from meshplan.adapters.pytorch.program import Program, Value
from meshplan.adapters.pytorch.settings import Settings, device_of
from meshplan.adapters.pytorch.stand_ins import full_precision_ids, swapped
from meshplan.adapters.pytorch.step import Step, capture_step
from meshplan.runtime.assembler import Assembler
from meshplan.runtime.autograd import run_pass
from meshplan.runtime.executable import Executable
from meshplan.runtime.fusing import Fuse, fusing
from meshplan.runtime.given_plan import Capture
from meshplan.runtime.situation import Situation
from meshplan.schemas.errors import InputError
from meshplan.schemas.plan import Plan

SITUATIONS_KEPT = 32


class Plans(Protocol):
    """Where plans come from: the user, or the solver."""

    settings: Settings

    @property
    def plan(self) -> Plan: ...

    def plan_for(self, capture: Capture, device: torch.device) -> tuple[Step, Plan] | None: ...


class Prepared(NamedTuple):
    step: Step
    executable: Executable
    constant_paths: dict[Value, str]


class Runner:
    def __init__(self, model: nn.Module, plans: Plans, compiles: bool = False) -> None:
        self.model, self.plans, self.compiles = model, plans, compiles
        self._forward: Callable[..., Any] = model.forward
        self._binder = Binder(model, plans.settings.loss_fn)
        self._prepared: OrderedDict[Hashable, Prepared | None] = OrderedDict()
        self._latest: Plan | None = None
        self._warned_of_gradients = False

    @property
    def plan(self) -> Plan:
        return self._latest or self.plans.plan

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        invocation = self._binder.bind(args, kwargs)
        settings = self.plans.settings
        if internals.is_faking() or (settings.mode == "train" and not torch.is_grad_enabled()):
            return self._without_plan(invocation)
        return self._with_plan(invocation)

    def copy_for(self, model: nn.Module) -> "Runner":
        return Runner(model, copy.copy(self.plans), self.compiles)

    def hold_back_gradients(self, is_holding: bool) -> None:
        """One device has no reduction to hold back."""

    def _with_plan(self, invocation: Invocation) -> Any:
        situation = Situation(self.model, invocation, self.plans.settings.loss_fn)
        prepared = self.prepare(invocation, situation)
        if prepared is None:
            return self._without_plan(invocation)
        executable = prepared.executable
        self._latest = executable.plan
        given = situation.given(executable.program, prepared.constant_paths)
        self._check(executable, given)
        return run_pass(executable, given)

    def prepare(self, invocation: Invocation, situation: Situation) -> Prepared | None:
        if situation.key not in self._prepared:
            self._prepared[situation.key] = self._assemble(invocation, situation)
            if len(self._prepared) > SITUATIONS_KEPT:
                self._prepared.popitem(last=False)
        self._prepared.move_to_end(situation.key)
        return self._prepared[situation.key]

    def _assemble(self, invocation: Invocation, situation: Situation) -> Prepared | None:
        def capture(settings: Settings) -> Step:
            return capture_step(self.model, invocation, settings, self._forward)

        device = device_of(self.model, *situation.inputs.values())
        found = self.plans.plan_for(capture, device)
        if found is None:
            return None
        step, plan = found
        program = step.program
        for name, value in program.parameters.items():
            if situation.own[name].dtype != value.dtype:
                raise InputError(
                    f"At this precision {name!r} is {value.dtype}, but the model holds it as "
                    f"{situation.own[name].dtype}. Call model.to({value.dtype}) first."
                )
        if program.device != device:  # traced as on a machine without this GPU
            program.constants = {v: t.to(device) for v, t in program.constants.items()}
        assembler = self._assembler(program, plan, device)
        fuse = fusing(assembler, step.graph) if self.compiles else None
        executable = self._executable(assembler, fuse)
        return Prepared(step, executable, situation.constant_paths(program))

    def _assembler(self, program: Program, plan: Plan, device: torch.device) -> Assembler:
        return Assembler(program, plan, device)

    def _executable(self, assembler: Assembler, fuse: Fuse | None) -> Executable:
        return Executable(assembler, fuse)

    def _check(self, executable: Executable, given: dict[Value, Tensor]) -> None:
        if executable.device.type == "meta":
            raise InputError("The model is on the meta device. Call to_empty() and load weights.")
        if self._warned_of_gradients or executable.plan.phases[0].repeat > 1:
            return
        trained = (leaf for leaf in executable.program.gradients if leaf.role == "parameter")
        if any(given[parameter].grad is not None for parameter in trained):
            self._warned_of_gradients = True
            warnings.warn(
                "The parameters hold gradients during a forward pass, which the plan does not "
                "count. Call zero_grad() before it, or plan with accumulate=N.",
                stacklevel=2,
            )

    def _without_plan(self, invocation: Invocation) -> Any:
        settings = self.plans.settings
        if settings.precision != "bf16-mixed":
            return invocation.call_loss(settings.loss_fn, invocation.call_model(self._forward))

        def cast(path: str, tensor: Tensor) -> Tensor:
            return tensor.bfloat16() if tensor.is_floating_point() else tensor

        kept = full_precision_ids(self.model)
        casts = {id(p): cast(n, p) for n, p in self.model.named_parameters() if id(p) not in kept}
        with swapped(self.model, casts):
            output = invocation.on(cast).call_model(self._forward)
        return invocation.call_loss(settings.loss_fn, output)
