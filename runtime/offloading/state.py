"""Steps the user's optimizer with its state on the host, one parameter at a time."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from meshplan.adapters.pytorch import internals
from meshplan.runtime.offloading.pool import bytes_of
from meshplan.runtime.offloading.results import Offloaded
from meshplan.schemas.errors import InputError
from meshplan.schemas.plan import Plan

_resting = WeakIdKeyDictionary()
"""The parameters whose state rests on the host, each with its name."""
_places: Any = WeakIdKeyDictionary()
"""Where each tensor of such state rests."""
_groups = WeakIdKeyDictionary()
"""Each optimizer's groups, which are hidden from the rest of its step."""


def rest_state_on_host(model: nn.Module, plan: Plan) -> None:
    """From now on, every optimizer keeps there the state that this plan keeps there."""
    states = (name for name, value in plan.given.items() if plan.values[value].on_host)
    names = {name.rpartition(".")[0] for name in states}
    added = [(n, p) for n, p in model.named_parameters() if n in names and p not in _resting]
    if not added:
        return
    for name, parameter in added:
        _resting[parameter] = name
    _watch_steps()
    # One that has loaded a checkpoint has state already.
    for optimizer in internals.live_optimizers():
        for parameter, state in vars(optimizer).get("state", {}).items():
            if isinstance(parameter, Tensor) and parameter in _resting:
                _put_away(parameter, state)


@cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)
    internals.watch_loaded_state(_after_loading)


def _after_loading(parameter: Tensor, key: str, value: Tensor) -> None:
    """A checkpoint's state leaves the device tensor by tensor, since all of it would not fit."""
    if parameter in _resting:
        _put_away(parameter, {key: value})


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Gives the step a closure that does all its work, so that the user's hooks keep their turn."""
    parameters = (p for group in vars(optimizer).get("param_groups", ()) for p in group["params"])
    name = next((_resting[p] for p in parameters if p in _resting), None)
    if name is None:
        return None
    kind = type(optimizer)
    if not kind.step.__module__.startswith("torch.optim.") or kind is torch.optim.LBFGS:
        raise InputError(
            f"This plan keeps the optimizer's state for {name!r} on the host, and so steps one "
            f"parameter at a time. {kind.__name__} is not known to give the same result that way. "
            "Use an optimizer of torch.optim, or plan with offload=False and a larger budget."
        )
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    return args[:1], {"closure": partial(_step_in_turns, optimizer, closure)}


def _step_in_turns(optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
    loss = closure() if closure else None
    groups, step = optimizer.param_groups, internals.step_without_hooks(optimizer)
    try:
        for group in groups:
            for parameter in group["params"]:
                if parameter in _resting and parameter.grad is not None:
                    optimizer.param_groups = [group | {"params": [parameter]}]
                    _fetch(parameter, optimizer.state[parameter])
                    step()
                    _put_away(parameter, optimizer.state[parameter])
        optimizer.param_groups = [
            group | {"params": [p for p in group["params"] if p not in _resting]}
            for group in groups
        ]
        step()
    finally:
        optimizer.param_groups = groups
    for device in {p.device for group in groups for p in group["params"] if p.is_cuda}:
        torch.cuda.synchronize(device)  # The loop may read the state next, to save it.

    if optimizer not in _groups:
        internals.first_after_step(optimizer, _restore_groups)
    # The step that called this closure must find nothing left to do.
    _groups[optimizer], optimizer.param_groups = groups, []
    return loss


def _restore_groups(optimizer: Optimizer, *_: object) -> None:
    optimizer.param_groups = optimizer.param_groups or _groups[optimizer]


def _moving(parameter: Tensor, state: dict[str, Any]) -> list[Tensor]:
    """This rank's part of the state that has the parameter's shape. A step count never moves."""
    tensors = (t for key, t in state.items() if isinstance(t, Tensor) and key != "step")
    with torch.no_grad():
        own = (tensor for tensor in tensors if tensor.shape == parameter.shape)
        return [getattr(tensor, "to_local", lambda t=tensor: t)() for tensor in own]


def _fetch(parameter: Tensor, state: dict[str, Any]) -> None:
    for tensor in _moving(parameter, state):
        if place := _places.get(tensor):
            storage = place.storage.to(parameter.device, non_blocking=True, copy=True)
            tensor.data = place.seen_in(storage)
        else:  # A copy of a DTensor's resting shard is on the host too.
            tensor.data = tensor.to(parameter.device)


def _put_away(parameter: Tensor, state: dict[str, Any]) -> None:
    for tensor in _moving(parameter, state):
        known = _places.get(tensor)
        place = _places[tensor] = known or Offloaded.room_for(tensor)
        place.storage.copy_(bytes_of(tensor), non_blocking=bool(known))
        tensor.data = place.seen_in(place.storage)
