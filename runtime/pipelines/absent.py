"""Stands for a parameter of another pipeline rank, or for its gradient: a shape without data.

Every rank so has the whole model, to trace and to list in its optimizer. Such a gradient knows its
norm, so `clip_grad_norm_` clips by the norm over all stages. Optimizers and state dicts pass it by.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.program import flatten, substitute
from meshplan.runtime.distributed.parameters import dtensors
from meshplan.schemas.errors import InputError

aten = torch.ops.aten
_POWERS = {"mul_": 1, "div_": -1}
_ON_LISTS = {f"_foreach_{name}": name for name in ("norm", "zero_", *_POWERS)}
_hidden: Any = WeakIdKeyDictionary()
"""The gradient of each absent parameter, during an optimizer's step."""


@dataclass
class Norm:
    """A tensor's 2-norm, if it is known. Its factors wait for a reader, as there seldom is one."""

    first: DTensor | None = None
    factors: list[tuple[Any, int]] = field(default_factory=list)

    @classmethod
    def of(cls, norm: Tensor, mesh: DeviceMesh) -> "Norm":
        return cls(DTensor.from_local(norm, mesh))

    def follow(self, kind: str, operand: Any = None) -> None:
        if kind == "zero_":
            self.factors.append((0, 1))
        elif kind in _POWERS and not (isinstance(operand, Tensor) and operand.dim()):
            self.factors.append((operand, _POWERS[kind]))
        else:
            self.first = None

    def now(self) -> Tensor | None:
        norm: Tensor | None = self.first
        for factor, power in self.factors if norm is not None else ():
            scale = factor.full_tensor() if isinstance(factor, DTensor) else factor
            assert self.first is not None and norm is not None
            local = dtensors.local_part(norm) * abs(scale) ** power
            norm = DTensor.from_local(local, self.first.device_mesh)
        return norm


class Absent(Tensor):
    """A write to it does nothing, as its own rank makes that write. A read raises an error."""

    _norm: Norm

    @staticmethod
    def like(tensor: Tensor, device: torch.device, norm: Norm | None = None) -> "Absent":
        absent = internals.wrapper(Absent, tensor.shape, tensor.dtype, device, tensor.stride())
        cast(Absent, absent)._norm = norm or Norm()
        return cast(Absent, absent)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Absent(size={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        with internals.without_torch_function():
            if name in _ON_LISTS and not any(isinstance(arg, list | tuple) for arg in args[1:]):
                return [getattr(each, _ON_LISTS[name])(*args[1:], **kwargs) for each in args[0]]
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kind, kwargs, first = internals.schema(op).name, kwargs or {}, args[0]
        if isinstance(first, Absent) and torch.Tag.inplace_view not in op.tags and kind[-1] == "_":
            first._norm.follow(kind, *args[1:2])
            return first
        if op is aten.linalg_vector_norm.default and args[1:] in ((), (2,)):
            if (norm := first._norm.now()) is not None:
                return norm.to(kwargs.get("dtype") or first.dtype, copy=True)
            raise _elsewhere(kind)
        operands = [own for own in flatten([*args, *kwargs.values()]) if isinstance(own, Tensor)]
        is_read = kind == "linalg_vector_norm" or torch.Tag.data_dependent_output in op.tags
        if is_read or not all(isinstance(own, Absent) for own in operands):
            raise _elsewhere(kind)
        device = kwargs.get("device") or operands[0].device
        blanks = substitute({"args": args, **kwargs}, _blank, Absent)
        result = op(
            *blanks.pop("args"), **blanks | ({"device": "meta"} if "device" in kwargs else {})
        )
        if not isinstance(result, Tensor):
            return [Absent.like(own, device) for own in result]
        return Absent.like(result, device, first._norm if kind in ("detach", "alias") else None)


def _blank(absent: Tensor) -> Tensor:
    return torch.empty_strided(absent.shape, absent.stride(), dtype=absent.dtype, device="meta")


def _elsewhere(kind: str) -> InputError:
    return InputError(
        f"{kind} reads a parameter, or its gradient, that another rank of the pipeline holds. Of a "
        "gradient, only the 2-norm is known here. Call the planned model itself, and take this "
        "rank's own parameters from model.state_dict()."
    )


def pass_by(model: nn.Module) -> None:
    """Keeps the model's absent parameters out of its state dict, and out of every optimizer's."""
    model.register_state_dict_post_hook(_leave_out)  # type: ignore[no-untyped-call]
    model.register_load_state_dict_post_hook(_do_not_miss)  # type: ignore[no-untyped-call]
    _watch_steps()


def _leave_out(model: nn.Module, state: dict[str, Any], *_: object) -> None:
    for key in [key for key, entry in state.items() if isinstance(entry, Absent)]:
        del state[key]


def _do_not_miss(model: nn.Module, keys: Any) -> None:
    named = model.named_parameters(remove_duplicate=False)
    absent = {name for name, parameter in named if isinstance(parameter, Absent)}
    keys.missing_keys[:] = [key for key in keys.missing_keys if absent.isdisjoint(_tails(key))]


def _tails(key: str) -> Iterator[str]:
    """The model may be a part of the one that loads."""
    parts = key.split(".")
    return (".".join(parts[first:]) for first in range(len(parts)))


@cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_hide_gradients)
    register_optimizer_step_post_hook(_show_gradients)


def _absent_in(optimizer: Optimizer) -> Iterator[Tensor]:
    # A wrapper, such as Accelerate's, has no groups of its own.
    groups = vars(optimizer).get("param_groups", ())
    return (own for group in groups for own in group["params"] if isinstance(own, Absent))


def _hide_gradients(optimizer: Optimizer, *_: object) -> None:
    for parameter in _absent_in(optimizer):
        _hidden[parameter], parameter.grad = parameter.grad, None
        # A distributed checkpoint wants an entry, but must find nothing to save in it.
        optimizer.state[parameter] = {}


def _show_gradients(optimizer: Optimizer, *_: object) -> None:
    for parameter in _absent_in(optimizer):
        parameter.grad = _hidden.pop(parameter, None)
