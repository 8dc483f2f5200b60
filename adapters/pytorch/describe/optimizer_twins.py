"""Makes optimizers like the user's on meta tensors, which can be stepped without any effect."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from meshplan.schemas.errors import InputError

Parameters = Mapping[str, nn.Parameter]
Twins = Callable[[Parameters], list[Optimizer]]
"""Makes new optimizers for these meta parameters."""

_ANY_RATE = 1e-3


def stand_in(shape: Sequence[int], dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), dtype.is_floating_point)


def made_by(factory: Callable[..., Any], model: nn.Module) -> Twins:
    """For a class, or any function from parameters to optimizers. Muon gets AdamW beside it."""
    kind = factory.func if isinstance(factory, partial) else factory
    is_muon = isinstance(kind, type) and issubclass(kind, torch.optim.Muon)
    hidden = _hidden_matrices(model) if is_muon else None
    with suppress(KeyError, ValueError):
        if inspect.signature(factory).parameters["lr"].default is inspect.Parameter.empty:
            factory = partial(factory, lr=_ANY_RATE)

    def twins(parameters: Parameters) -> list[Optimizer]:
        own = [p for name, p in parameters.items() if hidden is None or name in hidden]
        others = [p for name, p in parameters.items() if not (hidden is None or name in hidden)]
        made = factory(own) if own else []
        made = [*made] if isinstance(made, list | tuple) else [made]
        if not all(isinstance(each, Optimizer) for each in made):
            raise InputError("optimizer= is a function that returns no torch.optim.Optimizer.")
        if not {id(p) for each in made for p in parameters_of(each)} <= {*map(id, own)}:
            raise InputError(
                "optimizer= is a function that does not use the parameters that it is given. "
                "Pass the optimizer itself."
            )
        return made + ([torch.optim.AdamW(others)] if others else [])

    return twins


def copies_of(optimizers: Sequence[Optimizer], model: nn.Module) -> Twins:
    """For optimizers that exist. What is unfrozen later is taken to join the last group."""
    named = dict(model.named_parameters())
    frozen = {name for name, parameter in named.items() if not parameter.requires_grad}
    first = {name: stand_in(p.shape, p.dtype) for name, p in named.items()}
    # Copied now, so that nothing here keeps the user's optimizers and their state alive.
    originals = _copied(optimizers, {id(named[name]): p for name, p in first.items()})
    held = {id(p) for each in originals for p in parameters_of(each)}
    if held.isdisjoint(map(id, first.values())):
        raise InputError(
            "The optimizer holds no parameter of this model. Make it from model.parameters(), "
            "or pass its class."
        )

    def twins(parameters: Parameters) -> list[Optimizer]:
        made = _copied(originals, {id(first[n]): p for n, p in parameters.items() if n in first})
        for name, parameter in parameters.items():
            if name in first and first[name].dtype != parameter.dtype:  # another precision
                for each in made:
                    each.state.pop(parameter, None)
        made[-1].param_groups[-1]["params"] += [
            p
            for n, p in parameters.items()
            if n not in first or (n in frozen and id(first[n]) not in held)
        ]
        return made

    return twins


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """A wrapper such as Accelerate's has no groups of its own."""
    inner = vars(optimizer).get("optimizer")
    is_wrapper = isinstance(inner, Optimizer) and "param_groups" not in vars(optimizer)
    return unwrapped(inner) if is_wrapper and inner else optimizer


def _hidden_matrices(model: nn.Module) -> set[str]:
    """All matrices but the embeddings and the output head, as Muon's authors advise."""
    tables = [own.weight for own in model.modules() if isinstance(own, nn.Embedding)]
    head = getattr(model, "get_output_embeddings", lambda: None)()
    outer = {id(p) for p in (*tables, getattr(head, "weight", None))}
    return {name for name, p in model.named_parameters() if p.dim() == 2 and id(p) not in outer}


def _copied(optimizers: Sequence[Optimizer], memo: dict[int, Any]) -> list[Optimizer]:
    for parameter in (p for each in optimizers for p in parameters_of(each)):
        if id(parameter) not in memo:
            memo[id(parameter)] = stand_in(parameter.shape, parameter.dtype)
    with _CopiesOnMeta():
        return [_twin(each, memo) for each in optimizers]


def _twin(optimizer: Optimizer, memo: dict[int, Any]) -> Optimizer:
    """A deep copy of an optimizer would lose the attributes of its subclass."""
    if id(optimizer) in memo:
        return memo[id(optimizer)]  # type: ignore[no-any-return]
    kind = type(optimizer)
    twin = memo[id(optimizer)] = object.__new__(kind)
    # Hooks are the user's code, and a scheduler replaces `step` by one that steps the original.
    attributes = {
        name: value
        for name, value in vars(optimizer).items()
        if not name.endswith("_hooks") and not (callable(value) and hasattr(kind, name))
    }
    for value in attributes.values():
        for inner in value if isinstance(value, list | tuple) else [value]:
            if isinstance(inner, Optimizer):
                _twin(inner, memo)
    Optimizer.__setstate__(twin, copy.deepcopy(attributes, memo))
    return twin


class _CopiesOnMeta(TorchFunctionMode):
    """A deep copy puts each tensor on the meta device, but for numbers on the CPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__:
            return func(*args, **kwargs or {})
        tensor = args[0].detach()
        if hasattr(tensor, "device_mesh"):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return (
            tensor.clone() if tensor.is_cpu and not tensor.dim() else tensor.to("meta", copy=True)
        )
