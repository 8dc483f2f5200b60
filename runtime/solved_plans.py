"""The plans of `optimize`: one for each shape, from memory, the disk, the service or the solver."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from meshplan.adapters.pytorch.settings import Settings, default_target
from meshplan.adapters.pytorch.step import Step
from meshplan.client import Client
from meshplan.runtime import plan_cache
from meshplan.runtime.given_plan import Capture
from meshplan.runtime.matching import mismatch
from meshplan.schemas.devices import Devices
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.plan import Plan
from meshplan.schemas.request import Request
from meshplan.simulator import verify
from meshplan.simulator.presets import preset_devices, presets
from meshplan.simulator.resolve import resolve_job_request
from meshplan.solver.supervisor import solve_supervised

PLANS_KEPT = 32
_STAND_IN_GPU = "a100"


@dataclass
class SolvedPlans:
    settings: Settings
    devices: str | Devices | None
    memory: str | int | float | None
    time_limit_s: float | None
    server: str | None
    options: dict[str, Any]
    _plans: list[Plan] = field(default_factory=list)

    @property
    def plan(self) -> Plan:
        return self._plans[-1]

    def plan_for(self, capture: Capture, device: torch.device) -> tuple[Step, Plan]:
        target = self.settings.target if device.type == "meta" else default_target(device)
        if target != self.settings.target:
            self._plans.clear()
        self.settings = replace(self.settings, target=target)
        step = capture(self.settings)
        plan = next((plan for plan in self._plans if not mismatch(step.graph, plan)), None)
        if plan is None:
            plan = self._obtain(step.graph, self.devices or self._default_devices(device, target))
            self._plans = [*self._plans[1 - PLANS_KEPT :], plan]
        return step, plan

    def _default_devices(self, device: torch.device, target: str) -> Devices:
        return devices_in_use(device, target)

    def _require_fit(self, request: Request) -> None:
        require_one_device(request.devices)

    def _obtain(self, graph: Graph, devices: str | Devices) -> Plan:
        asked = JobRequest.of(graph, devices, self.memory, self.time_limit_s, self.options)
        request = resolve_job_request(asked)
        self._require_fit(request)
        if (plan := plan_cache.find(graph, request)) is not None:
            return plan
        if self.server is None:
            plan = solve_supervised(graph, request).require_plan()
        else:
            with Client(self.server) as client:
                plan = client.solve(asked).require_plan()
            verify(graph, plan)
        plan_cache.store(request, plan)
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
    words = properties.name.lower().replace("-", " ").split()
    name = next((name for name in presets() if name in words), None)
    if name is None:
        warnings.warn(
            f"No preset describes the {properties.name}, so times are those of an "
            f"{_STAND_IN_GPU.upper()}. The budget still holds; pass devices= for true times.",
            stacklevel=2,
        )
    devices = preset_devices(f"{name or _STAND_IN_GPU}:{count}")
    return devices.model_copy(update={"memory_bytes": properties.total_memory})
