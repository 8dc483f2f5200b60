"""Decides how each call of a planned model runs."""

import copy
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.invocation import Binder, Invocation
from meshplan.adapters.pytorch.quantized.layers import as_stand_ins, undo_repacking
from meshplan.adapters.pytorch.record.evaluation import StepEvaluator
from meshplan.adapters.pytorch.settings import CaptureSettings, default_target, device_of
from meshplan.adapters.pytorch.step import CapturedStep, capture_step, require_gradients
from meshplan.adapters.pytorch.swapping import swapped, uncast_ids
from meshplan.adapters.pytorch.trace.dynamo import MISS
from meshplan.runtime.budget import Budget, Plans
from meshplan.runtime.calls.deferred import Backwards, DeferredStep
from meshplan.runtime.calls.guarded import GuardedCalls
from meshplan.runtime.calls.repeated import RepeatedCall, bare_result
from meshplan.runtime.calls.traced import Traced
from meshplan.runtime.compiling.fusing import fusing
from meshplan.runtime.lowering.executable import Executable
from meshplan.runtime.lowering.steps import Lowering
from meshplan.runtime.overlap import require_apart
from meshplan.runtime.passes import Pass
from meshplan.runtime.plans.footprint import Load
from meshplan.schemas.errors import InputError
from meshplan.schemas.plan import Plan

have_run: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""The models of which some plan has run."""


class _RehearsedError(Exception):
    """Ends a call once it has its plan, before it has any effect."""


class ModelRunner:
    """The state behind a planned model: its plans, its traces and its budget."""

    def __init__(self, model: nn.Module, plans: Plans, compiles: bool = False) -> None:
        self.model, self.plans, self.compiles = model, plans, compiles
        self.starts = frozenset[str]()
        """The outputs besides the expected ones at which the loop has started backward."""
        self.shares_memory = plans.settings.precision is None
        """Whether the model's Python may see its tensors as they are."""
        self.is_in_use = False
        """Whether the loop has taken a parameter or a submodule from the planned model."""
        self.repeats = False
        """Whether every call is taken to go as the first, as in a trial. See `RepeatedCall`."""
        self._first_call: RepeatedCall | None = None
        self._forward: Callable[..., Any] = model.forward
        self._binder = Binder(model, plans.settings.loss_fn)
        self._budget = Budget(model, plans, self._lowered)
        self.guarded = GuardedCalls(self, self._forward)
        self._backwards: Backwards = {}
        self._latest: Plan | None = None
        self._first_step: CapturedStep | None = None
        self._is_rehearsal = False
        check = register_optimizer_step_pre_hook(partial(_check_use, weakref.ref(self)))
        weakref.finalize(self, check.remove)

    @property
    def settings(self) -> CaptureSettings:
        return self.plans.settings

    @property
    def plan(self) -> Plan:
        return self._latest or self.plans.plan

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        invocation = self._binder.bind(args, kwargs)
        undo_repacking(self.model)
        if internals.is_faking() or (self.settings.mode == "train" and not torch.is_grad_enabled()):
            # bitsandbytes' own layers cannot read sharded weights, and may repack whole ones.
            with as_stand_ins(self.model, default_target(device_of(self.model))):
                return self._without_plan(invocation)
        packed = invocation.packed()
        copies = [
            (own, copied, internals.version(copied))
            for own, copied in zip(
                invocation.arguments.values(), packed.arguments.values(), strict=True
            )
            if copied is not own
        ]
        result = self._with_plan(packed)
        for own, copied, version in copies:
            if internals.version(copied) != version:
                own.detach().copy_(copied.detach())
        return result

    def rehearse(self, invocation: Invocation) -> CapturedStep:
        """Obtains the plan for a call without making it."""
        if device_of(self.model).type != "meta":
            self._is_rehearsal = True
            with suppress(_RehearsedError), torch.enable_grad():
                self.guarded(invocation.packed())
            self._is_rehearsal = False
        step, self._first_step = self._first_step, None
        return step or self._plan_by_trial(invocation)

    def copy_for(self, model: nn.Module) -> "ModelRunner":
        return ModelRunner(model, copy.copy(self.plans), self.compiles)

    def hold_back_gradients(self, is_holding: bool) -> None:
        """One device has no reduction to hold back."""

    def tracing_for(self, invocation: Invocation) -> tuple[CaptureSettings, torch.device]:
        """The loop may have moved the model since it was planned."""
        device = device_of(self.model, *invocation.tensors().values())
        if device.type == "meta":
            raise InputError("The model is on the meta device. Call to_empty() and load weights.")
        self.plans.move_to(default_target(device))
        return self.settings, device

    def run(self, traced: Traced) -> dict[str, Tensor]:
        return self._pass(traced)[1]

    def plain(self, tensor: Tensor) -> Tensor:
        """The tensor as the model's own Python should find it."""
        return tensor

    def placed(self, executable: Executable, given: list[Tensor | None]) -> list[Tensor | None]:
        return given

    def for_backward(self, own: Pass, starts: set[str]) -> Executable:
        if not starts <= own.executable.program.incoming.keys():
            self.starts |= starts
        executable = self._budget.for_backward(
            own, self.starts & own.executable.program.differentiable | starts
        )
        self._latest = executable.origin
        assert own.traced is not None
        self._make_room(own.traced, executable, own)
        return executable

    def _with_plan(self, invocation: Invocation) -> Any:
        if (result := self._without_python(invocation)) is not MISS:
            return result
        step, traced = self._recorded(invocation, self._evaluator())
        own, outputs = self._pass(traced)
        result = step.result(outputs, self.plain)
        own.watch(outputs)
        return result

    def _without_python(self, invocation: Invocation) -> Any:
        """What the model returns, or `MISS` if its Python must run."""
        if self._first_call:
            return bare_result(self.run(self._first_call.on(invocation)))
        return MISS if self.repeats else self.guarded(invocation)

    def _recorded(
        self, invocation: Invocation, evaluator: StepEvaluator
    ) -> tuple[DeferredStep, Traced]:
        with internals.collector_paused():
            step = DeferredStep(*self.tracing_for(invocation), evaluator)
            traced = step.record(
                self.model,
                self._forward,
                invocation,
                self.starts,
                self.shares_memory,
                self._backwards,
            )
        if self.repeats:
            self._first_call = RepeatedCall(invocation, traced)
            traced = self._first_call.on(invocation)
        return step, traced

    def _evaluator(self) -> StepEvaluator:
        return StepEvaluator(self._budget.room_bytes)

    def _pass(self, traced: Traced) -> tuple[Pass, dict[str, Tensor]]:
        executable = self._admitted(traced)
        if self._is_rehearsal:
            raise _RehearsedError
        if executable.written:
            require_apart(traced, executable)
        have_run.add(self.model)
        self._latest = executable.origin
        self._make_room(traced, executable)
        own = Pass(self, traced, executable)
        outputs = own.run()
        own.watch(outputs)
        if own.traced is not None:
            self._budget.passes.add(own)
        return own, outputs

    def _make_room(self, traced: Traced, executable: Executable, own: Pass | None = None) -> None:
        if self.compiles or self.settings.fused:
            load = self._budget.load(traced, executable, own)
            if own and not own.keeps_tensors:
                load = load._replace(repeated_bytes=own.executable.footprint.output_bytes)
            undeclared_bytes = executable.footprint.undeclared_bytes(load)
            executable.keep_within(self.plans.budget_bytes - undeclared_bytes)

    def _admitted(self, traced: Traced) -> Executable:
        return self._budget.known(traced) or self._budget.new(traced)

    def _plan_by_trial(self, invocation: Invocation) -> CapturedStep:
        step, _ = capture_step(self.model, invocation, self.settings, self._forward)
        self._require_dtypes(step)
        self.plans.solved(step, Load(), device_of(self.model, *invocation.tensors().values()))
        return step

    def _lowered(self, step: CapturedStep, plan: Plan, origin: Plan) -> Executable:
        self._require_dtypes(step)
        if self._is_rehearsal:
            require_gradients(step.program, self.settings)
            self._first_step = step
        lowering = Lowering(step.program, plan, step.program.device)
        return Executable(lowering, origin, fusing(lowering, step.graph) if self.compiles else None)

    def _require_dtypes(self, step: CapturedStep) -> None:
        for value in step.program.given if self.settings.precision else ():
            if value.role == "parameter":
                held = self.model.get_parameter(value.name).dtype
                if held != value.dtype:
                    raise InputError(
                        f"At this precision {value.name!r} is {value.dtype}, but the model holds "
                        f"it as {held}. Call model.to({value.dtype}) first."
                    )

    def _without_plan(self, invocation: Invocation) -> Any:
        settings = self.settings
        if not settings.is_mixed:
            return invocation.call_loss(settings.loss_fn, invocation.call_model(self._forward))

        def cast(path: str, tensor: Tensor) -> Tensor:
            return tensor.to(settings.computing_dtype) if tensor.is_floating_point() else tensor

        kept = uncast_ids(self.model)
        casts = {id(p): cast(n, p) for n, p in self.model.named_parameters() if id(p) not in kept}
        with swapped(self.model, casts):
            output = invocation.on(cast).call_model(self._forward)
        return invocation.call_loss(settings.loss_fn, output)


def _check_use(reference: weakref.ref[ModelRunner], optimizer: Optimizer, *_: object) -> None:
    """Until its first pass, tells a loop that trains the planned model around its plan."""
    if (runner := reference()) is None or runner.model in have_run or not runner.is_in_use:
        return
    # Distributed checkpoints make an optimizer's state by a step at a rate of 0.
    stepped = {id(p) for own in optimizer.param_groups if own.get("lr", 1) for p in own["params"]}
    if any(id(p) in stepped and p.grad is not None for p in runner.model.parameters()):
        inner = next((name for name, _ in runner.model.named_children()), "model")
        raise InputError(
            f"The optimizer steps a planned {type(runner.model).__name__} whose plan has never "
            "run: the loop calls its parts, or another method than forward. Plan the module that "
            f"is called, as in module.{inner} = meshplan.optimize(module.{inner}, ...)."
        )
