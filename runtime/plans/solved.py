"""The plans of `optimize`: from an earlier plan, the disk, the service or the solver."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from meshplan.adapters.pytorch.settings import CaptureSettings
from meshplan.adapters.pytorch.step import CapturedStep
from meshplan.client import Client
from meshplan.runtime.plans import cache
from meshplan.runtime.plans.allocator import prevent_fragmentation, within_reach
from meshplan.runtime.plans.footprint import Load
from meshplan.runtime.plans.given import carried_over, needed_bytes
from meshplan.runtime.plans.host_memory import host_memory_bytes
from meshplan.runtime.plans.matching import larger_input
from meshplan.schemas.devices import Devices
from meshplan.schemas.errors import InputError, InvalidPlanError, NoPlanError
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.plan import Plan
from meshplan.schemas.request import Request
from meshplan.simulator import verify
from meshplan.simulator.cost.presets import preset_devices, preset_for
from meshplan.simulator.resolve import resolve_job_request
from meshplan.solver.process.supervisor import solve_supervised

PLANS_KEPT = 4
HOST_MEMORY_SHARE = 0.5
"""The share of this machine's memory that its GPUs may fill with offloads."""


@dataclass
class SolvedPlans:
    settings: CaptureSettings
    devices: str | Devices | None
    memory: str | int | float | None
    time_limit_s: str | float | None
    server: str | None
    options: dict[str, Any]
    known: list[Plan] = field(default_factory=list)
    budget_bytes: int = 0

    @property
    def plan(self) -> Plan:
        return self.known[0]

    def move_to(self, target: Literal["cuda", "cpu"]) -> None:
        if target != self.settings.target:
            self.settings, self.known = replace(self.settings, target=target), []

    def derived(self, step: CapturedStep, load: Load) -> tuple[Plan, Plan] | None:
        for known in self.known:
            try:
                plan = carried_over(known, step.graph)
            except InvalidPlanError:
                continue
            is_larger = larger_input(step.graph, known) is not None
            # What a larger batch should recompute is for the solver to say.
            is_tight = is_larger and (
                plan.choices.recomputed or self.options.get("objective") == "memory"
            )
            if not is_tight and needed_bytes(plan, load) <= self.budget_bytes:
                return plan, plan if is_larger else known
        return None

    def solved(self, step: CapturedStep, load: Load, device: torch.device) -> Plan:
        options, memory = self._options_for(step, load), self.memory
        if load.repeated_bytes is not None:
            memory = self.budget_bytes - load.repeated_bytes
        prevent_fragmentation(target := self.settings.target)
        devices = self.devices or within_reach(self._default_devices(device, target), device)
        try:
            plan = self._obtain(
                JobRequest.of(step.graph, devices, memory, self.time_limit_s, options), step.graph
            )
        except NoPlanError as error:
            if not self.known:
                raise
            raise NoPlanError(f"{self._cause(step, load)}\n{error}", error.summary) from None
        if not load.is_repeat:
            self.budget_bytes = plan.request.memory_budget_bytes
        self.known = [plan, *self.known[: PLANS_KEPT - 1]]
        return plan

    def _options_for(self, step: CapturedStep, load: Load) -> dict[str, Any]:
        """What the loop has been seen to do counts from now on, as if it had been declared."""
        seen: dict[str, Any] = {}
        if load.standing and self.options.get("accumulate", 1) == 1:
            seen |= {"accumulate": 2, "hold_gradients": False}
        if load.other_passes and load.other_passes >= self.options.get("in_flight", 1):
            seen |= {"in_flight": load.other_passes + 1}
        if step.graph.target == "cuda" and "tf32" not in self.options:
            seen["tf32"] = torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.options = self.options | seen
        return self.options

    def _cause(self, step: CapturedStep, load: Load) -> str:
        if larger := larger_input(step.graph, self.plan):
            return (
                f"This batch is larger than any planned, and does not fit: {larger}. Give optimize "
                "the largest batch as its example, in rows and in length: that plan serves all "
                "smaller ones, and a budget that is too small shows before training starts."
            )
        if load.option:
            return f"This loop does not fit. Give optimize {load.option}, and a budget for that."
        if load.is_repeat:
            return "Backward from these outputs does not fit. Give your whole loss as loss_fn=."
        return "This call makes other ops than those planned, and does not fit."

    def _default_devices(self, device: torch.device, target: str) -> Devices:
        return devices_in_use(device, target)

    def _require_fit(self, request: Request) -> None:
        require_one_device(request.devices)

    def _obtain(self, asked: JobRequest, graph: Graph) -> Plan:
        request = resolve_job_request(asked)
        self._require_fit(request)
        if (plan := cache.find(graph, request)) is not None:
            return plan
        if self.server is None:
            plan = solve_supervised(graph, request).require_plan()
        else:
            with Client(self.server) as client:
                plan = client.solve(asked).require_plan()
            verify(graph, plan)
        if not plan.summary.interrupted:
            cache.store(request, plan)
        return plan


def require_one_device(devices: Devices) -> None:
    if devices.count > 1:
        raise InputError(
            f"The plan is for {devices.count} devices, and this model runs on one. "
            "Pass mesh=, a DeviceMesh of that many ranks, or plan for one device."
        )


def devices_in_use(device: torch.device, target: str, count: str = "1") -> Devices:
    """`count` is as in a preset's name, such as 8 or 4x8."""
    if target == "cpu":
        return preset_devices(f"cpu:{count}")
    if device.type != "cuda":
        raise InputError(
            "The model is on no GPU yet. Say which one it is for, as in devices='h100'."
        )
    properties = torch.cuda.get_device_properties(device)
    name, is_exact = preset_for(properties.name, properties.total_memory)
    if not is_exact:
        warnings.warn(
            f"No preset describes the {properties.name}, so times are those of the {name}. "
            "The budget still holds; pass devices= for true times.",
            stacklevel=2,
        )
    devices = preset_devices(f"{name}:{count}")
    host = devices.host
    if host:
        share_bytes = int(HOST_MEMORY_SHARE * host_memory_bytes() / torch.cuda.device_count())
        host = host.model_copy(update={"memory_bytes": share_bytes})
    return devices.model_copy(update={"memory_bytes": properties.total_memory, "host": host})
