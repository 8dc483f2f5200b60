"""The planned model: a second face of the user's model, whose `forward` follows a plan."""

import copy
import functools
import inspect
from typing import Any, cast

import torch
from torch import nn

from meshplan.runtime.offloading.state import rest_state_on_host
from meshplan.runtime.runner import ModelRunner
from meshplan.schemas.plan import Plan

_RUNNER = "_meshplan_runner"


def planned_model(runner: ModelRunner) -> Any:
    """It is of the model's class and shares its attributes, so names and state stay the same."""
    rest_state_on_host(runner.model, runner.plan)
    model = runner.model
    attributes = vars(model)
    if "forward" in attributes:  # it would hide ours
        attributes = {name: value for name, value in attributes.items() if name != "forward"}
    planned = object.__new__(_planned_class(cast(Any, type(model))))
    object.__setattr__(planned, "__dict__", attributes)
    object.__setattr__(planned, _RUNNER, runner)
    return planned


def runner_of(planned: nn.Module) -> ModelRunner:
    runner: ModelRunner = getattr(planned, _RUNNER)
    return runner


def original(model: nn.Module) -> nn.Module:
    runner: ModelRunner | None = getattr(model, _RUNNER, None)
    return model if runner is None else runner.model


@functools.cache
def _planned_class(base: Any) -> type[nn.Module]:
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(runner: ModelRunner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return runner(args, kwargs)

    @functools.wraps(base.forward)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return run(getattr(self, _RUNNER), args, kwargs)

    # Libraries read the signature to choose what to pass, but Accelerate unwraps what it can.
    forward.__signature__ = inspect.signature(base.forward)  # type: ignore[attr-defined]
    del forward.__wrapped__

    def get_attribute(self: nn.Module, name: str) -> Any:
        found = base.__getattr__(self, name)
        getattr(self, _RUNNER).is_in_use = True
        return found

    def named_parameters(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        getattr(self, _RUNNER).is_in_use = True
        return base.named_parameters(self, *args, **kwargs)

    def plan(self: nn.Module) -> Plan:
        """The plan of the latest call."""
        runner: ModelRunner = getattr(self, _RUNNER)
        return runner.plan

    def set_requires_gradient_sync(self: nn.Module, requires_gradient_sync: bool) -> None:
        """As in FSDP: while False, each rank sums its own gradients and none is reduced."""
        getattr(self, _RUNNER).hold_back_gradients(not requires_gradient_sync)

    def deep_copy(self: nn.Module, memo: dict[int, Any]) -> Any:
        runner: ModelRunner = getattr(self, _RUNNER)
        return planned_model(runner.copy_for(copy.deepcopy(runner.model, memo)))

    def reduce(self: nn.Module, protocol: int) -> Any:
        """`torch.save(model)` writes the plain model, which loads without meshplan."""
        return copy.copy, (original(self),)

    members = {
        "__slots__": (_RUNNER,),
        "__module__": base.__module__,
        "__deepcopy__": deep_copy,
        "__reduce_ex__": reduce,
        "__getattr__": get_attribute,
        "forward": forward,
        "named_parameters": named_parameters,
        "plan": property(plan),
        "set_requires_gradient_sync": set_requires_gradient_sync,
    }
    return type(base.__name__, (base,), members)
