"""`apply` and `optimize` on a mesh."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from meshplan.adapters.pytorch.invocation import Invocation, LossFunction
from meshplan.adapters.pytorch.settings import default_target
from meshplan.runtime.distributed.collectives.mesh import RankMesh
from meshplan.runtime.distributed.parameters.placing import distribute
from meshplan.runtime.distributed.runner import OTHER_PLANS, RankRunner
from meshplan.runtime.distributed.shared_plans import SharedPlans
from meshplan.runtime.plans.given import GivenPlan
from meshplan.runtime.plans.solved import SolvedPlans
from meshplan.schemas.errors import InputError
from meshplan.schemas.plan import Plan

_OTHER_STATE = (
    "The model on {} differs from that on rank 0 in its buffers, in which parameters are frozen, "
    "or in which are on the meta device. Build it alike on every rank."
)


def agreeing_ranks(mesh: DeviceMesh, plan: Plan, inputs: str) -> RankMesh:
    """The mesh's ranks, once all are known to apply this plan in this way."""
    ranks = RankMesh(mesh)
    ranks.require_same(plan.id, OTHER_PLANS)
    ranks.require_same(inputs, "inputs= is not the same on {} as on rank 0. Give all the same.")
    return ranks


def applied(
    model: nn.Module,
    plan: Plan,
    mesh: DeviceMesh,
    inputs: str,
    loss_fn: LossFunction | None,
    rules: Mapping[Any, Any] | None,
    compiles: bool,
) -> RankRunner:
    ranks = agreeing_ranks(mesh, plan, inputs)
    with ranks.together():
        ranks.require_fit(plan.request)
        plans = GivenPlan(model, plan, loss_fn, rules, ranks.device)
    require_same_state(model, ranks)
    distribute(model, plan, ranks)
    return RankRunner(model, plans, ranks, inputs == "local", compiles).ready()


def optimized(
    model: nn.Module,
    invocation: Invocation,
    asked: SolvedPlans,
    mesh: DeviceMesh,
    target: str | None,
    compiles: bool,
) -> RankRunner:
    ranks = RankMesh(mesh)
    if target not in (None, ranks.device.type):
        raise InputError(f"The mesh is on {ranks.device.type!r}, not {target!r}. Drop target=.")
    require_same_state(model, ranks)
    options = asked.options | {"mesh": tuple(ranks.mesh.shape)}
    plans = SharedPlans(
        replace(asked.settings, target=default_target(ranks.device)),
        asked.devices,
        asked.memory,
        asked.time_limit_s,
        asked.server,
        options,
        ranks=ranks,
    )
    runner = RankRunner(model, plans, ranks, options.get("inputs") == "local", compiles)
    step = runner.rehearse(invocation)
    if ranks.is_first:
        step.warn()
    distribute(model, plans.plan, ranks)
    plans.keep_resting_layouts()
    return runner.ready()


def require_same_state(model: nn.Module, ranks: RankMesh) -> None:
    tensors = (*model.named_parameters(), *model.named_buffers())
    forms = [(name, t.shape, t.dtype, t.is_meta, t.requires_grad, type(t)) for name, t in tensors]
    ranks.require_same(forms, _OTHER_STATE)
