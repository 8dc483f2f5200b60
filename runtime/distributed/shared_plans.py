"""The plans of `optimize` on several ranks: the first obtains each, and sends it to the others."""

import glob
import os
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from meshplan.adapters.pytorch.step import CapturedStep
from meshplan.adapters.pytorch.trace.tracing import KEPT
from meshplan.runtime.distributed.collectives.mesh import RankMesh
from meshplan.runtime.plans.footprint import Load
from meshplan.runtime.plans.solved import SolvedPlans, devices_in_use
from meshplan.schemas.devices import Devices
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.plan import Plan
from meshplan.schemas.request import MOST_PINS, Pin, Request


@dataclass
class SharedPlans(SolvedPlans):
    ranks: RankMesh = field(kw_only=True)

    def keep_resting_layouts(self) -> None:
        """Later plans must take the parameters as they lie, since the optimizer's state does."""
        plan = self.plan
        own = [pin for pin in plan.request.options.pins if not (pin.tensor or "").startswith(KEPT)]
        pins = [
            Pin(tensor=glob.escape(name), layout=plan.values[plan.given[name]].layout)
            for name, tensor in plan.tensors.items()
            if tensor.role == "parameter"
        ]
        if self.ranks.axes and len(own) + len(pins) <= MOST_PINS:
            self.options = self.options | {"pins": (*own, *pins)}

    def _default_devices(self, device: torch.device, target: str) -> Devices:
        """`torchrun` tells how many ranks share a host."""
        size, near = self.ranks.size, int(os.environ.get("LOCAL_WORLD_SIZE") or 0)
        is_by_host = 0 < near < size == dist.get_world_size() and size % near == 0
        return devices_in_use(device, target, f"{size // near}x{near}" if is_by_host else f"{size}")

    def _require_fit(self, request: Request) -> None:
        self.ranks.require_fit(request)

    def _options_for(self, step: CapturedStep, load: Load) -> dict[str, Any]:
        """What the model stores must be whole, since its own Python reads it in later steps."""
        options = super()._options_for(step, load)
        whole = ("R",) * len(self.ranks.axes)
        stored = [v.name for path, v in step.program.outputs.items() if path.startswith(KEPT)]
        pins = [Pin(tensor=glob.escape(name), layout=whole) for name in stored if whole]
        own = JobRequest.of(step.graph, "cpu", None, None, options).options.pins if pins else ()
        return (
            options | {"pins": (*own, *pins)} if 0 < len(pins) <= MOST_PINS - len(own) else options
        )

    def _obtain(self, asked: JobRequest, graph: Graph) -> Plan:
        obtain = super()._obtain
        return Plan.from_bytes(self.ranks.from_first(lambda: obtain(asked, graph).to_bytes()))
