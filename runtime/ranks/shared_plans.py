"""The plans of `optimize` on several ranks: the first obtains each, and sends it to the others."""

import glob
import os
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from meshplan.adapters.pytorch.settings import Settings
from meshplan.adapters.pytorch.step import Step
from meshplan.runtime.given_plan import Capture
from meshplan.runtime.ranks.team import Team
from meshplan.runtime.solved_plans import SolvedPlans, devices_in_use
from meshplan.schemas.devices import Devices
from meshplan.schemas.graph import Graph
from meshplan.schemas.pins import MOST_PINS, Pin
from meshplan.schemas.plan import Plan
from meshplan.schemas.request import Request


@dataclass
class SharedPlans(SolvedPlans):
    team: Team = field(kw_only=True)

    def plan_for(self, capture: Capture, device: torch.device) -> tuple[Step, Plan]:
        def capture_everywhere(settings: Settings) -> Step:
            with self.team.together():
                step = capture(settings)
            self.team.require_same(
                (step.graph.tensors, [(op.name, op.inputs) for op in step.graph.ops]),
                "The model's step is not the same on {} as on rank 0. Build the same model, in "
                "the same mode, on every rank.",
            )
            return step

        return super().plan_for(capture_everywhere, self.team.device)

    def keep_resting_layouts(self) -> None:
        """Later plans must take the parameters as they lie, since the optimizer's state does."""
        plan, own = self.plan, self.plan.request.options.pins
        pins = [
            Pin(tensor=glob.escape(name), layout=plan.values[plan.given[name]].layout)
            for name, tensor in plan.tensors.items()
            if tensor.role == "parameter"
        ]
        if self.team.axes and len(own) + len(pins) <= MOST_PINS:
            self.options = self.options | {"pins": (*own, *pins)}

    def _default_devices(self, device: torch.device, target: str) -> Devices:
        """`torchrun` tells how many ranks share a host."""
        size, near = self.team.size, int(os.environ.get("LOCAL_WORLD_SIZE") or 0)
        is_by_host = 0 < near < size == dist.get_world_size() and size % near == 0
        return devices_in_use(device, target, f"{size // near}x{near}" if is_by_host else f"{size}")

    def _require_fit(self, request: Request) -> None:
        self.team.require_fit(request)

    def _obtain(self, graph: Graph, devices: str | Devices) -> Plan:
        obtain = super()._obtain
        return Plan.from_bytes(self.team.from_first(lambda: obtain(graph, devices).to_bytes()))
