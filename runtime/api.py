"""`apply` and `optimize`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from torch import Tensor, nn

from meshplan.adapters.pytorch.describe.optimizer_learning import OptimizerChoice, chosen_optimizer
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
    """Makes a model run under a plan, which serves every call that is no larger than its own.

    Under a pipelined plan, one call takes the whole step's batch and runs all its micro-batches,
    forward and backward. It returns their loss on every rank, and `loss.backward()` then puts the
    gradients in `.grad`. A rank holds only its own stages' parameters.

    Args:
        model: The model that was captured, or one like it.
        plan: From `meshplan.plan` or `Plan.load`.
        mesh: For several ranks, all of which make this call. The parameters become DTensors.
        inputs: Whether a rank is given the `whole` batch or its `local` rows. Default: as planned.
        loss_fn: That of the capture, unless this process captured this model. The planned model
            then takes the targets too, and returns the loss.
        rules: Those of the capture, likewise.
        compile: Have Inductor compile each block. Capture and plan with `fused=True` for that.

    Returns:
        A model of the same class with the same parameters. Under a plan from an `hf:` source, or a
        pipelined one, its outputs besides the loss are None.

    Raises:
        InputError: The plan is for another model, target, mesh or runtime. A later call raises
            it if that call is larger than planned, or would pass the budget.
    """
    if not isinstance(plan, Plan):
        raise InputError(
            f"apply() takes a Plan, not a {type(plan).__name__}. "
            "Make one with meshplan.plan(graph, ...) or meshplan.Plan.load(path)."
        )
    if plan.capture and (framework := plan.capture.restated):
        raise InputError(
            f"The plan is for the step as {framework} runs it, which apply() cannot. Write its "
            "launch with meshplan.export(plan), or plan again without runtime=."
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

    given = plain, plan, mesh, inputs or plan.request.options.inputs, loss_fn, rules, compile
    if plan.pipeline is None:
        return cast(Model, planned_model(distributed.applied(*given)))
    from meshplan.runtime.pipelines import api as pipelines

    return cast(Model, planned_model(pipelines.applied(*given)))


def optimize(
    model: Model,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    memory: str | int | float | None = None,
    devices: str | Devices | None = None,
    mesh: "DeviceMesh | None" = None,
    time_limit: str | float | None = None,
    server: str | None = None,
    loss_fn: LossFunction | None = None,
    rules: Mapping[Any, Any] | None = None,
    optimizer: OptimizerChoice = "adamw",
    precision: str | None = None,
    mode: str = "train",
    target: str | None = None,
    exact: bool = False,
    compile: bool = False,
    **options: Any,
) -> Model:
    """Captures, plans and applies in one call. Plans are cached on disk.

    A later call that the plan cannot serve within the budget is planned before it runs.

    Args:
        model: The model, on the device on which it will train.
        args: Positional inputs: the largest batch, in rows and in length.
        kwargs: Keyword inputs.
        memory: The budget per device, such as `"8GiB"`. Default: all of the device's memory.
        devices: As in `plan`. Default: those that the model or the mesh is on.
        mesh: For several ranks, all of which make this call. The first obtains the plan.
        time_limit: For each solve, in seconds or as in `"2m"`.
        server: The URL of a service that solves in place of this machine.
        loss_fn: As in `capture`. The planned model takes the targets too, and returns the loss.
        rules: As in `capture`.
        optimizer: As in `capture`.
        precision: As in `capture`.
        mode: As in `capture`.
        target: As in `capture`.
        exact: As in `capture`.
        compile: Plan with `fused=True`, and have Inductor compile each block.
        **options: As in `plan`, such as `accumulate`, `in_flight` and `inputs`.

    Returns:
        A model of the same class with the same parameters. `.plan` is its latest call's plan.

    Raises:
        InputError: The model does what cannot be planned.
        NoPlanError: Nothing fits in `memory`.
    """
    plain = original(model)
    invocation, own_target = example_call(plain, args, kwargs, loss_fn)
    choices: dict[str, Any] = {"target": target or own_target, "mode": mode, "rules": rules or {}}
    settings = CaptureSettings(
        optimizer=chosen_optimizer(optimizer, plain),
        precision=precision,
        loss_fn=loss_fn,
        exact=exact,
        # A fused op passes no partial sum on, and hides the ops that a pin may name.
        fused=compile and mesh is None and not options.get("pins"),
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
