"""The plan that `apply` was given, and how to capture the model so that it matches."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any, Literal

import torch
from torch import nn

from meshplan.adapters.pytorch import routed
from meshplan.adapters.pytorch.describe import LOSS
from meshplan.adapters.pytorch.invocation import LossFunction
from meshplan.adapters.pytorch.optimizers import ADAM_STATES
from meshplan.adapters.pytorch.settings import Settings, default_target
from meshplan.adapters.pytorch.step import Step, remembered
from meshplan.runtime.matching import mismatch, parameter_mismatch
from meshplan.schemas.errors import InputError
from meshplan.schemas.plan import Plan
from meshplan.simulator import verify

Capture = Callable[[Settings], Step]


class GivenPlan:
    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        loss_fn: LossFunction | None,
        rules: Mapping[Any, Any] | None,
        device: torch.device,
    ) -> None:
        self.plan, self._model = plan, model
        if problem := parameter_mismatch(model, plan):
            raise InputError(f"The plan is for another model: {problem}. Plan this model again.")
        known = remembered(model, plan.summary.graph_hash)
        _require_target(plan, device)
        settings = known or _implied_settings(plan, default_target(device))
        self.settings = replace(
            settings, loss_fn=loss_fn or settings.loss_fn, rules=rules or settings.rules
        )

    def plan_for(self, capture: Capture, device: torch.device) -> tuple[Step, Plan] | None:
        """None if the model should run as it is."""
        _require_target(self.plan, device)
        problems: list[str] = []
        for settings in self._candidates(default_target(device)):
            step = capture(settings)
            problem = mismatch(step.graph, self.plan)
            if step.graph.hash == self.plan.summary.graph_hash:
                verify(step.graph, self.plan)
            if problem is None:
                self.settings = settings
                return step, self.plan
            problems.append(problem)
        if not self._model.training:
            warnings.warn(
                f"In eval mode {problems[0]}, so this call runs without the plan and its budget. "
                "Put it under torch.no_grad() if it needs no gradients.",
                stacklevel=2,
            )
            return None
        needs_loss = self.settings.loss_fn is None and LOSS in self.plan.tensors
        raise InputError(
            f"The plan does not match this call: {problems[0]}. Call the model as it was captured"
            f"{', with the same loss_fn= if there was one,' if needs_loss else ','} or use "
            "meshplan.optimize, which plans each new shape."
        )

    def _candidates(self, target: Literal["cuda", "cpu"]) -> Iterator[Settings]:
        """The ways of capturing that a plan cannot tell apart, the likeliest first."""
        first = self.settings
        precisions = [first.precision]
        if _may_be_mixed(self.plan):
            is_autocast = torch.is_autocast_enabled(target)
            precisions = [None, "bf16-mixed"] if is_autocast else ["bf16-mixed", None]
        is_loss_only = first.loss_only or _outputs(self.plan) == [LOSS]
        for precision, loss_only, portable in product(
            precisions,
            dict.fromkeys([first.loss_only, is_loss_only, False]),
            [False, True] if target == "cuda" else [False],
        ):
            yield replace(
                first, target=target, precision=precision, loss_only=loss_only, portable=portable
            )


def _require_target(plan: Plan, device: torch.device) -> None:
    if device.type not in (plan.target, "meta"):
        raise InputError(
            f"The plan assumes the kernels of the target {plan.target!r}, but the model is on "
            f"{device.type!r}. Move the model, or capture it with target={device.type!r}."
        )


def _implied_settings(plan: Plan, target: Literal["cuda", "cpu"]) -> Settings:
    phases = {phase.name for phase in plan.phases}
    is_adam = any(n.endswith(ADAM_STATES) for n, t in plan.tensors.items() if t.role == "state")
    return Settings(
        target=target,
        mode="train" if "backward" in phases else "infer",
        optimizer="adamw" if is_adam else "sgd" if "optimizer" in phases else "none",
        loss_only=_outputs(plan) == [LOSS],
        routes_experts=any(routed.MATMUL in name for name in plan.tensors),
    )


def _outputs(plan: Plan) -> list[str]:
    return [name for name, tensor in plan.tensors.items() if tensor.role == "output"]


def _may_be_mixed(plan: Plan) -> bool:
    found = {(tensor.role, tensor.dtype) for tensor in plan.tensors.values()}
    return found >= {("parameter", "float32"), ("activation", "bfloat16")}
