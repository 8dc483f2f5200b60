"""`apply` and `optimize`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from torch import Tensor, nn

from meshplan.adapters.pytorch.invocation import LossFunction
from meshplan.adapters.pytorch.settings import CaptureSettings, Cpu, device_of
from meshplan.adapters.pytorch.step import example_call
from meshplan.runtime.planned import original, planned_model
from meshplan.runtime.plans.given import GivenPlan
from meshplan.runtime.plans.solved import SolvedPlans, require_one_device
from meshplan.runtime.runner import ModelRunner
from meshplan.schemas.devices import Devices
from meshplan.schemas.errors import InputError
from meshplan.schemas.plan import Plan

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Model = TypeVar("Model", bound=nn.Module)


def apply(
    model: Model,
    plan: Plan,
    *,
    mesh: "DeviceMesh | None" = None,
    inputs: Literal["whole", "local"] | None = None,
    loss_fn: LossFunction | None = None,
    rules: Mapping[Any, Any] | None = None,
    compile: bool = False,
) -> Model:
    """A model with the same parameters, whose forward and backward passes follow the plan.

    The plan serves every call whose inputs are no larger than its own. A call that is larger, or
    that would pass the budget, raises `InputError`. `loss_fn` and `rules` are those of the capture;
    they can be left out if this process captured this model. With a `loss_fn`, the planned model
    returns the loss.

    With a `mesh`, every rank calls this, and the parameters become DTensors. `inputs` says whether
    a rank is given the whole batch or its own rows; the default is what the plan was made for.

    With `compile`, Inductor fuses chains of light ops. Plan with `fused=True` for that.
    """
    if not isinstance(plan, Plan):
        raise InputError(
            f"apply() takes a Plan, not a {type(plan).__name__}. "
            "Make one with meshplan.plan(graph, ...) or meshplan.Plan.load(path)."
        )
    if inputs not in (None, "whole", "local"):
        raise InputError(f"Unknown inputs {inputs!r}. Choose from whole, local.")
    plain = original(model)
    device = device_of(plain)
    if mesh is None:
        require_one_device(plan.request.devices)
        plans = GivenPlan(plain, plan, loss_fn, rules, device)
        return cast(Model, planned_model(ModelRunner(plain, plans, compile)))
    from meshplan.runtime.distributed import api as distributed  # DTensor is slow to import

    inputs = inputs or plan.request.options.inputs
    runner = distributed.applied(plain, plan, mesh, inputs, loss_fn, rules, compile)
    return cast(Model, planned_model(runner))


def optimize(
    model: Model,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    memory: str | int | float | None = None,
    devices: str | Devices | None = None,
    mesh: "DeviceMesh | None" = None,
    time_limit: float | None = None,
    server: str | None = None,
    loss_fn: LossFunction | None = None,
    rules: Mapping[Any, Any] | None = None,
    optimizer: str = "adamw",
    precision: str | None = None,
    mode: str = "train",
    target: str | None = None,
    compile: bool = False,
    **options: Any,
) -> Model:
    """`capture`, `plan` and `apply` in one call, with their arguments; `.plan` is the plan.

    Give it the largest batch: its plan serves every smaller one. A call that this plan cannot serve
    within the budget is planned before it runs. Plans are cached on disk. Raises `NoPlanError` if
    nothing fits in `memory`.

    With a `mesh`, every rank calls this: the first obtains the plan and sends it to the others.

    With `compile`, the plan is made with `fused=True`, and Inductor fuses chains of light ops.
    """
    plain = original(model)
    invocation, own_target = example_call(plain, args, kwargs, loss_fn)
    choices: dict[str, Any] = {"target": target or own_target, "mode": mode, "rules": rules or {}}
    settings = CaptureSettings(
        optimizer=optimizer,
        precision=precision,
        loss_fn=loss_fn,
        cpu=Cpu.in_use(),
        **choices,
    )
    options = {"fused": True} | options if compile else options
    plans = SolvedPlans(settings, devices, memory, time_limit, server, options)
    if mesh is not None:
        from meshplan.runtime.distributed import api as distributed  # DTensor is slow to import

        on_ranks = distributed.optimized(plain, invocation, plans, mesh, target, compile)
        return cast(Model, planned_model(on_ranks))
    if settings.target != own_target and device_of(plain).type != "meta":
        raise InputError(f"The model is on {own_target!r}. Move it to {target!r}, or drop target=.")
    runner = ModelRunner(plain, plans, compile)
    runner.rehearse(invocation).warn()
    return cast(Model, planned_model(runner))
