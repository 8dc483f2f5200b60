"""The plan that `apply` was given, which must serve every call without a solve."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from meshplan.adapters.pytorch.describe.graph import LOSS
from meshplan.adapters.pytorch.invocation import LossFunction
from meshplan.adapters.pytorch.settings import CaptureSettings
from meshplan.adapters.pytorch.step import CapturedStep, remembered
from meshplan.runtime.plans.allocator import prevent_fragmentation
from meshplan.runtime.plans.footprint import Footprint, Load, over_budget
from meshplan.runtime.plans.matching import larger_input, parameter_mismatch, replaced_module
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Plan
from meshplan.schemas.units import format_bytes
from meshplan.simulator import verify
from meshplan.simulator.transfer import transfer


class GivenPlan:
    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        loss_fn: LossFunction | None,
        rules: Mapping[Any, Any] | None,
        device: torch.device,
    ) -> None:
        self.plan, self.known, self._model = plan, [plan], model
        self.budget_bytes = plan.request.memory_budget_bytes
        if problem := parameter_mismatch(model, plan):
            raise InputError(f"The plan is for another model: {problem}. Plan this model again.")
        if device.type != "meta":
            self.move_to(device.type)
        prevent_fragmentation(plan.target)
        known = remembered(model, plan.summary.graph_hash)
        if known is not None:
            loss_fn, rules = loss_fn or known.loss_fn, rules or known.rules
        assert plan.capture is not None, "a plan gets its record when it is opened"
        if plan.capture.loss_fn and loss_fn is None:
            raise InputError("The plan was captured with a loss_fn. Give apply the same loss_fn=.")
        self.settings = CaptureSettings.recorded(plan.capture, plan.target, loss_fn, rules or {})

    def move_to(self, target: str) -> None:
        if target != self.plan.target:
            raise InputError(
                f"The plan assumes the kernels of the target {self.plan.target!r}, but the model "
                f"is on {target!r}. Move the model, or capture it with target={target!r}."
            )

    def derived(self, step: CapturedStep, load: Load) -> tuple[Plan, Plan] | None:
        if self._mismatch(step):
            return None
        plan = carried_over(self.plan, step.graph)
        return (plan, self.plan) if needed_bytes(plan, load) <= self.budget_bytes else None

    def solved(self, step: CapturedStep, load: Load, device: torch.device) -> Plan:
        if problem := self._mismatch(step):
            raise InputError(f"The plan does not match this call: {problem}")
        plan = carried_over(self.plan, step.graph)
        if load.is_repeat or needed_bytes(plan, Load()) <= self.budget_bytes:
            raise over_budget(load, needed_bytes(plan, load), self.budget_bytes)
        raise InputError(
            "This call makes other ops than were captured, and would take "
            f"{format_bytes(plan.summary.peak_bytes or 0)} of a budget of "
            f"{format_bytes(self.budget_bytes)}. Capture the model as it is called here, in the "
            "same mode and autocast, or use meshplan.optimize, which plans such a call."
        )

    def _mismatch(self, step: CapturedStep) -> str | None:
        graph, plan = step.graph, self.plan
        if problem := larger_input(graph, plan):
            return f"{problem}. Capture the model with the largest batch, in rows and in length."
        if problem := replaced_module(graph, plan, self._model):
            return f"{problem}. Capture this model, and plan it again."
        if self._model.training and LOSS in plan.tensors and step.program.loss is None:
            return "it returns no loss. Call it as it was captured, with the same loss_fn= if any."
        return None


def carried_over(plan: Plan, graph: Graph) -> Plan:
    """The plan itself, verified, if it is for this very graph."""
    if graph.hash != plan.summary.graph_hash:
        return transfer(plan, graph)
    verify(graph, plan)
    return plan


def needed_bytes(plan: Plan, load: Load) -> int:
    return max(Footprint(plan).peak_bytes(load), plan.summary.peak_bytes or 0)
