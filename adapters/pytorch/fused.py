"""One op for several elementwise ops and perhaps a last sum, whose inner results are never stored.

Compiled, it is one kernel. Otherwise it runs its ops on a piece of the tensors at a time, so a plan
that counts nothing for the inner results keeps its peak either way.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshplan.adapters.ops.calls import CallLike
from meshplan.adapters.ops.notation import numbered, spell
from meshplan.adapters.ops.table import Entry
from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.program import Kernel

MOST_PIECES = 32


class InnerOp(NamedTuple):
    kernel: Kernel
    arguments: tuple[tuple[str, str], ...]
    """Each with the name of the fused op's argument, or of the inner result, that it is given."""
    result: str
    spent: tuple[str, ...]
    """The inner results that no later op reads."""


@dataclass(frozen=True)
class Fused:
    ops: tuple[InnerOp, ...]
    order: tuple[int, ...]
    dtype: torch.dtype
    summed: frozenset[int]
    """The dims that the last op removes, or leaves with a size of 1."""
    is_mean: bool
    scratch_bytes: int
    """What the ops hold at once if they run one by one, per element of the inner results."""
    donor: str | None = None
    """The argument that the result may be written over."""

    __name__ = "fused"

    def __call__(self, /, spare_bytes: float = math.inf, **arguments: Any) -> Tensor:
        """`spare_bytes` is what it may take beside its workspace."""
        shape = _inner_shape(arguments)
        workspace_bytes = self.workspace_bytes(shape)
        most_elements = (workspace_bytes + max(spare_bytes, 0)) / self.scratch_bytes
        if math.prod(shape) <= most_elements:
            return in_order(self._whole(arguments), self.order)
        sizes = [1 if dim in self.summed else size for dim, size in enumerate(shape)]
        kept = [size for dim, size in enumerate(shape) if dim not in self.summed]
        own_shape = sizes if len(self.order) == len(shape) else kept
        device = next(own.device for own in arguments.values() if isinstance(own, Tensor))
        result: Tensor = arguments.get(self.donor or "")  # type: ignore[assignment]
        if result is None:
            result = kernels.empty(own_shape, self.order, self.dtype, device)
        self._fill(result.view(sizes), arguments, most_elements)
        return result

    def workspace_bytes(self, shape: tuple[int, ...]) -> int:
        least = math.prod(shape[dim] for dim in self.summed)
        return self.scratch_bytes * max(math.ceil(math.prod(shape) / MOST_PIECES), least)

    @property
    def entry(self) -> Entry:
        return Entry(self._rule)

    def _rule(self, call: CallLike) -> str:
        """A mean's divisor is that of the whole tensor, so it is not split along its dims."""
        rank = len(inner_shape(call))
        kept = numbered(rank, list(self.summed))
        dims = kept if self.is_mean else numbered(rank)
        result = kept if len(self.order) == rank else [dim for dim in kept if dim]
        return spell(call, [dims[rank - value.rank :] for value in call.inputs], [result])

    def _whole(self, arguments: dict[str, Any]) -> Tensor:
        values = dict(arguments)
        for op in self.ops:
            values[op.result] = op.kernel(**{name: values[own] for name, own in op.arguments})
            for name in op.spent:
                del values[name]
        result: Tensor = values[self.ops[-1].result]
        return result

    def _fill(self, result: Tensor, arguments: dict[str, Any], most_elements: float) -> None:
        """Cuts along the outermost dim, and each piece again if a slice of that is too large."""
        elements = math.prod(_inner_shape(arguments))
        if elements <= most_elements or result.numel() == 1:
            result.copy_(self._whole(arguments).view(result.shape))
            return
        dim = max((d for d in range(-result.dim(), 0) if result.size(d) > 1), key=result.stride)
        size = result.size(dim)
        length = max(int(size * most_elements / elements), 1)
        for start in range(0, size, length):
            where = dim, start, min(length, size - start)
            piece = {name: _cut(own, *where) for name, own in arguments.items()}
            self._fill(result.narrow(*where), piece, most_elements)


def is_quicker_alone(call: CallLike, target: str) -> bool:
    """oneDNN's exact GELU takes a fraction of the time of the one that Inductor writes."""
    is_gelu = call.kind in ("gelu", "gelu_backward") and call.get("approximate") == "none"
    return is_gelu and target == "cpu"


def in_order(result: Tensor, order: Sequence[int]) -> Tensor:
    """The result as it lay when it was traced, since later steps take views of it."""
    packed = result.permute(list(order)).contiguous()
    return packed.permute([order.index(dim) for dim in range(len(order))])


def inner_shape(call: CallLike) -> tuple[int, ...]:
    return _broadcast([value.shape for value in call.inputs])


def _inner_shape(arguments: dict[str, Any]) -> tuple[int, ...]:
    return _broadcast([own.shape for own in arguments.values() if isinstance(own, Tensor)])


def _broadcast(shapes: list[Any]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    return tuple(min(sizes) and max(sizes) for sizes in zip(*padded, strict=True))


def _cut(given: Any, dim: int, start: int, length: int) -> Any:
    """`dim` counts from the end, as broadcasting does."""
    is_along = isinstance(given, Tensor) and given.dim() >= -dim and given.size(dim) > 1
    return given.narrow(dim, start, length) if is_along else given
