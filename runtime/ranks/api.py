"""`apply` and `optimize` on a mesh."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from meshplan.adapters.pytorch.invocation import Invocation, LossFunction
from meshplan.adapters.pytorch.settings import default_target
from meshplan.runtime.given_plan import GivenPlan
from meshplan.runtime.ranks.parameters import distribute
from meshplan.runtime.ranks.runner import OTHER_PLANS, RankRunner
from meshplan.runtime.ranks.shared_plans import SharedPlans
from meshplan.runtime.ranks.team import Team
from meshplan.runtime.solved_plans import SolvedPlans
from meshplan.schemas.errors import InputError
from meshplan.schemas.plan import Plan

_OTHER_STATE = (
    "The model on {} differs from that on rank 0 in its buffers, in which parameters are frozen, "
    "or in which are on the meta device. Build it alike on every rank."
)


def applied(
    model: nn.Module,
    plan: Plan,
    mesh: DeviceMesh,
    inputs: str,
    loss_fn: LossFunction | None,
    rules: Mapping[Any, Any] | None,
    compiles: bool,
) -> RankRunner:
    team = Team(mesh)
    team.require_same(plan.id, OTHER_PLANS)
    team.require_same(inputs, "inputs= is not the same on {} as on rank 0. Give all the same.")
    with team.together():
        team.require_fit(plan.request)
        plans = GivenPlan(model, plan, loss_fn, rules, team.device)
    _require_same_state(model, team)
    distribute(model, plan, team)
    return RankRunner(model, plans, team, inputs == "local", compiles)


def optimized(
    model: nn.Module,
    invocation: Invocation,
    asked: SolvedPlans,
    mesh: DeviceMesh,
    target: str | None,
    compiles: bool,
) -> RankRunner:
    team = Team(mesh)
    if target not in (None, team.device.type):
        raise InputError(f"The mesh is on {team.device.type!r}, not {target!r}. Drop target=.")
    _require_same_state(model, team)
    options = asked.options | {"mesh": tuple(team.mesh.shape)}
    plans = SharedPlans(
        replace(asked.settings, target=default_target(team.device)),
        asked.devices,
        asked.memory,
        asked.time_limit_s,
        asked.server,
        options,
        team=team,
    )
    runner = RankRunner(model, plans, team, options.get("inputs") == "local", compiles)
    step = runner.rehearse(invocation)
    if team.is_first:
        step.warn()
    distribute(model, plans.plan, team)
    plans.keep_resting_layouts()
    return runner


def _require_same_state(model: nn.Module, team: Team) -> None:
    tensors = (*model.named_parameters(), *model.named_buffers())
    forms = [(name, t.shape, t.dtype, t.is_meta, t.requires_grad, type(t)) for name, t in tensors]
    team.require_same(forms, _OTHER_STATE)
