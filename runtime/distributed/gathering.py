"""Runs a sharded model without a plan, by gathering each DTensor just as it is read."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.overrides import TorchFunctionMode

_READ_NO_DATA = frozenset({
    "__get__", "__len__", "dim", "element_size", "is_floating_point", "numel", "size", "stride",
})  # fmt: skip
_CASTS = frozenset({"bfloat16", "float", "half"})
"""They stay on shards, so that casting every parameter does not make the model whole."""


class Gathering(TorchFunctionMode):
    """With `own_rows`, gradients are averaged over the ranks, as in data parallelism."""

    def __init__(self, own_rows: bool) -> None:
        self._gradient = Partial("avg") if own_rows else Replicate()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in _READ_NO_DATA | _CASTS:
            return function(*args, **kwargs)
        return function(*self._whole(args), **{k: self._whole(v) for k, v in kwargs.items()})

    def _whole(self, given: Any) -> Any:
        if type(given) in (list, tuple):
            return type(given)(map(self._whole, given))
        if not isinstance(given, DTensor):
            return given
        whole: Tensor = given.full_tensor(grad_placements=[self._gradient] * len(given.placements))
        return whole
