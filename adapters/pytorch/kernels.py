"""Kernels that ATen lacks. Each gives the same bits as the eager code that it stands for.

They take a memory layout as `order`, the dims from outermost to innermost, which unlike strides
holds for a shard as well.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshplan.adapters.pytorch.internals import OpOverload
from meshplan.adapters.pytorch.program import flatten

Dims = Sequence[int]


def empty(size: Dims, order: Dims, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_permuted(size, list(order), dtype=dtype, device=device)


def full(size: Dims, order: Dims, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return empty(size, order, dtype, device).fill_(value)


def random_mask(
    size: Dims, order: Dims, p: float, device: torch.device, generator: torch.Generator | None
) -> Tensor:
    return empty(size, order, torch.bool, device).bernoulli_(p, generator=generator)


def copy_as(
    source: Tensor, size: Dims, order: Dims, dtype: torch.dtype, device: torch.device
) -> Tensor:
    return empty(size, order, dtype, device).copy_(source)


def assign(base: Tensor, source: Tensor, dim: int, start: int, step: int) -> Tensor:
    return assign_(base.clone(), source, dim, start, step)


def assign_(base: Tensor, source: Tensor, dim: int, start: int, step: int) -> Tensor:
    end = start + source.shape[dim] * step
    torch.ops.aten.slice.Tensor(base, dim, start, end, step).copy_(source)
    return base


def strided_view(source: Tensor, size: Dims, stride: Dims, offset: int) -> Tensor:
    """`as_strided`, but from the source's own offset, which tracing does not know."""
    return source.as_strided(size, stride, source.storage_offset() + offset)


def snapshot(source: Tensor) -> Tensor:
    return source.clone()


def write_back(destination: Tensor, source: Tensor) -> None:
    destination.copy_(source)


def incoming_gradient() -> Tensor:
    """Marks where the runtime puts the gradient that autograd hands to it."""
    raise AssertionError("An incoming gradient is received, not computed.")


def backward_hook(
    hook: Callable[[list[Tensor]], list[Tensor]], gradients: list[Tensor]
) -> list[Tensor]:
    """Calls a user's hook. It gets copies, since it may keep what a plan would overwrite."""
    copies = [gradient.clone() for gradient in gradients]
    results = zip(copies, hook(copies), strict=True)
    return [torch.empty_like(copy).copy_(result) for copy, result in results]


@dataclass(frozen=True)
class OnCopies:
    """An op that changes arguments, run on copies of them. Returns its results, then the copies."""

    wrapped: OpOverload
    written: tuple[str, ...]

    def __call__(self, /, **arguments: Any) -> list[Any]:
        for name in self.written:
            given = arguments[name]
            is_list = isinstance(given, list)
            arguments[name] = [item.clone() for item in given] if is_list else given.clone()
        copies = flatten([arguments[name] for name in self.written])
        results = flatten(self.wrapped(**arguments))
        return [r for r in results if not any(r is copy for copy in copies)] + copies


@dataclass(frozen=True)
class SeedsPerHead:
    """Fused attention, returning its output, its log-sum-exp and its two dropout seeds.

    The seeds are expanded over batch and heads. They are then sharded like the other results,
    and each rank's backward reads the seeds of its own forward.
    """

    wrapped: OpOverload
    seeds: tuple[int, int]

    def __call__(self, /, **arguments: Any) -> list[Tensor]:
        results = self.wrapped(**arguments)
        heads = results[0].shape[:2]
        return [*results[:2], *(results[i].expand(*heads, *results[i].shape) for i in self.seeds)]


@dataclass(frozen=True)
class FirstSeeds:
    """The backward of `SeedsPerHead`."""

    wrapped: OpOverload

    def __call__(self, /, **arguments: Any) -> Any:
        for name in ("philox_seed", "philox_offset"):
            arguments[name] = arguments[name][0, 0]
        return self.wrapped(**arguments)
