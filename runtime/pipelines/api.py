"""`apply` for a pipelined plan."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshplan.adapters.pytorch.describe.graph import LOSS
from meshplan.adapters.pytorch.invocation import LossFunction
from meshplan.runtime.distributed.api import agreeing_ranks, require_same_state
from meshplan.runtime.pipelines.absent import Absent
from meshplan.runtime.pipelines.holdings import Holdings, resting
from meshplan.runtime.pipelines.mesh import PipelineMesh
from meshplan.runtime.pipelines.runner import PipelineRunner
from meshplan.runtime.plans.given import GivenPlan
from meshplan.schemas.errors import InputError
from meshplan.schemas.plan import Plan


def applied(
    model: nn.Module,
    plan: Plan,
    mesh: DeviceMesh,
    inputs: str,
    loss_fn: LossFunction | None,
    rules: Mapping[Any, Any] | None,
    compiles: bool,
) -> PipelineRunner:
    assert plan.pipeline is not None
    whole = agreeing_ranks(mesh, plan, inputs)
    with whole.together():
        whole.require_fit(plan.request)
        if not any(LOSS in own.tensors for own in plan.pipeline.plans):
            raise InputError(
                "A pipeline runs backward within the call, and this plan's step returns no loss. "
                "Capture it with its labels, or with a loss_fn=."
            )
        if any(isinstance(parameter, Absent | DTensor) for parameter in model.parameters()):
            raise InputError(
                "The model is spread over ranks already. Apply this plan to a new one, and move "
                "the weights with torch.distributed.checkpoint."
            )
        every = resting(plan, range(len(plan.pipeline.stages)))
        plans = GivenPlan(model, every, loss_fn, rules, whole.device)
    require_same_state(model, whole)
    ranks = PipelineMesh(whole)
    holdings = Holdings(plan, ranks)
    holdings.place(model)
    return PipelineRunner(model, plans, plan, ranks, holdings, inputs == "local", compiles)
