"""A `.grad` whose reduction has not run yet, and runs when the gradient is first used.

So a loop may clip, scale, log or zero its gradients after any pass, as on one device. Autograd adds
to such a gradient with no communication, and `zero_grad()` drops all that it has gathered.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshplan.adapters.pytorch import internals
from meshplan.runtime.distributed.parameters import dtensors

_READ_NO_DATA = frozenset({
    "__get__", "__hash__", "__len__", "detach_", "dim", "element_size", "is_complex",
    "is_floating_point", "numel", "requires_grad_", "size", "stride",
})  # fmt: skip
_ALIASES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
"""The attributes that give a tensor's data; the others only describe it."""
_ZEROING = frozenset({"zero_", "_foreach_zero_"})


class Unreduced(NamedTuple):
    total: Tensor
    """This rank's term of the sum, over the passes so far."""
    reduce: Callable[[Tensor], DTensor]
    """From that term to the gradient as the plan delivers it."""


class PendingGradient(DTensor):
    """A gradient that awaits its reduction. The same object is a plain DTensor once settled."""

    __slots__ = ()

    finish: Callable[[DTensor], DTensor]
    """From the gradient as the plan delivers it to its parameter's placements."""
    held_back: Unreduced | None
    is_blank: bool
    """It only stands for what is held back, and has one zero in place of its shard."""

    @staticmethod
    def of(parameter: Tensor) -> "PendingGradient":
        """Marks the parameter's gradient as pending, and makes a blank one if there is none."""
        assert isinstance(parameter, DTensor)
        gradient, is_blank = parameter.grad, parameter.grad is None
        if isinstance(gradient, PendingGradient):
            return gradient
        if gradient is None:
            local = dtensors.local_part(parameter)
            gradient = parameter.grad = _like(parameter, local.new_zeros(()).expand_as(local))
            handle = parameter.register_hook(_BeforeAdding(gradient))  # type: ignore[no-untyped-call]
            weakref.finalize(gradient, handle.remove)
        gradient.__class__ = PendingGradient
        pending = cast(PendingGradient, gradient)
        pending.finish = partial(DTensor.redistribute, placements=parameter.placements)
        pending.held_back, pending.is_blank = None, is_blank
        return pending

    @torch.no_grad()
    def settle(self) -> None:
        """Runs the reductions. All ranks must do so, for their gradients in one order."""
        finish, held_back, is_blank = self.finish, self.held_back, self.is_blank
        del self.finish, self.held_back, self.is_blank
        self.__class__ = DTensor  # type: ignore[assignment]
        terms: list[DTensor] = [] if is_blank else [self]
        if held_back is not None:
            terms.append(held_back.reduce(held_back.total))
        total, *others = map(finish, terms)
        internals.take_shards(self, total.add_(others[0]) if others else total)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        self.settle()
        return self.redistribute(*args, **kwargs)

    def to_local(self, *args: Any, **kwargs: Any) -> Tensor:
        self.settle()
        return self.to_local(*args, **kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        is_alias = getattr(getattr(function, "__self__", None), "__name__", "") in _ALIASES
        for gradient in _pending_among((*args, *kwargs.values())):
            if name in _ZEROING:
                gradient.held_back = None
            elif is_alias or name not in _READ_NO_DATA:
                gradient.settle()
        with internals.without_torch_function():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, kernel: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Only zeroing and autograd's additions get here, and neither needs a reduction."""
        with _as_dtensors(list(_pending_among(args))):
            return kernel(*args, **(kwargs or {}))


class _BeforeAdding:
    """Gives a blank its memory before autograd adds to it, which PyTorch 2.11 does unseen."""

    __torch_unserializable__ = True

    def __init__(self, blank: Tensor) -> None:
        self._blank = weakref.ref(blank)

    def __call__(self, term: Tensor | None) -> None:
        if term is not None:
            with _as_dtensors(list(_pending_among([self._blank()]))):
                pass


def has_hooks(parameter: Tensor) -> bool:
    """Whether the loop has hooks on its gradient."""
    tables = internals.gradient_hooks(parameter)
    return any(not isinstance(hook, _BeforeAdding) for table in tables for hook in table.values())


def _pending_among(arguments: Iterable[Any]) -> Iterator[PendingGradient]:
    for argument in arguments:
        if isinstance(argument, list | tuple):
            yield from _pending_among(argument)
        elif isinstance(argument, PendingGradient):
            yield argument


@contextmanager
def _as_dtensors(gradients: list[PendingGradient]) -> Iterator[None]:
    for gradient in gradients:
        gradient.__class__ = DTensor  # type: ignore[assignment]
        if gradient.is_blank:
            local = dtensors.local_part(gradient)
            internals.take_shards(gradient, _like(gradient, local.new_zeros(local.shape)))
            gradient.is_blank = False
    try:
        yield
    finally:
        for gradient in gradients:
            gradient.__class__ = PendingGradient


def _like(dtensor: DTensor, local: Tensor) -> DTensor:
    mesh, placements = dtensor.device_mesh, dtensor.placements
    return DTensor.from_local(local, mesh, placements, shape=dtensor.shape, stride=dtensor.stride())
