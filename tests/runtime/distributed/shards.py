"""What a layout means, written with index lists and sharing no code with the runtime."""

from functools import cache
from itertools import product

import torch

from meshplan.adapters.pytorch import kernels
from meshplan.schemas.layout import PARTIAL, Shard


def places(mesh):
    return list(product(*map(range, mesh)))


@cache
def held_indices(shape, layout, mesh, place):
    """For each dim that is cut, the indices that a rank holds."""
    parts = {}
    for shard, ranks, rank in zip(layout, mesh, place, strict=True):
        if isinstance(shard, Shard):
            parts[shard] = parts.get(shard, torch.arange(shard.size)).chunk(ranks)[rank]
    kept = {}
    for (dim, outer, size), part in parts.items():
        digits = torch.arange(shape[dim]) // (shape[dim] // outer // size) % size
        kept[dim] = kept.get(dim, True) & torch.isin(digits, part)
    return {dim: mask.nonzero().flatten() for dim, mask in kept.items()}


def cut(whole, layout, mesh, place):
    for dim, indices in held_indices(whole.shape, layout, tuple(mesh), tuple(place)).items():
        whole = whole.index_select(dim, indices.to(whole.device))
    return whole


def shard_of(whole, layout, mesh, place, order=None, step=1):
    """A partial tensor is dealt out in unequal terms, which are exact for small integers."""
    for placement, ranks, rank in zip(layout, mesh, place, strict=True):
        if placement == PARTIAL:
            whole = whole * (2 - ranks) - (ranks - 1) * step if rank == 0 else whole + step
    local = cut(whole, layout, mesh, place)
    if order is None:
        return local
    return kernels.empty(local.shape, order, local.dtype, local.device).copy_(local)


def summed(locals_by_place, layout):
    """The ranks' tensors with their partial axes added up, by the place of the first term."""
    sums = {}
    for place, local in locals_by_place.items():
        first = tuple(0 if p == PARTIAL else rank for p, rank in zip(layout, place, strict=True))
        sums[first] = sums[first] + local if first in sums else local
    return sums
