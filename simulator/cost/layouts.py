"""Which layouts are legal on a mesh, and which part of a tensor a rank holds."""

import math
from functools import lru_cache
from itertools import combinations

from meshplan.schemas.graph import DTYPE_BYTES, Tensor
from meshplan.schemas.layout import PARTIAL, REPLICATED, Layout, Shard
from meshplan.schemas.rule import Shape

Mesh = tuple[int, ...]
"""Axis sizes, outermost first."""


def replicated(mesh: Mesh) -> Layout:
    return tuple(REPLICATED for _ in mesh)


def ranges_at(layout: Layout, mesh: Mesh, coordinates: tuple[int, ...]) -> dict[Shard, range]:
    """The part of each cut factor that a rank holds. Outer axes cut first."""
    held: dict[Shard, range] = {}
    for shard, ranks, rank in zip(layout, mesh, coordinates, strict=True):
        if isinstance(shard, Shard):
            whole = held.get(shard, range(shard.size))
            chunk = -(-len(whole) // ranks)
            held[shard] = whole[rank * chunk : (rank + 1) * chunk]
    return held


@lru_cache(maxsize=65536)
def local_shape(
    shape: Shape, layout: Layout, mesh: Mesh, coordinates: tuple[int, ...] | None = None
) -> Shape:
    """The shape on one rank; by default on the first, which holds the largest shard."""
    local = list(shape)
    for shard, held in ranges_at(layout, mesh, coordinates or (0,) * len(mesh)).items():
        local[shard.dim] = local[shard.dim] // shard.size * len(held)
    return tuple(local)


def local_bytes(tensor: Tensor, layout: Layout, mesh: Mesh) -> int:
    return math.prod(local_shape(tensor.shape, layout, mesh)) * DTYPE_BYTES[tensor.dtype]


def are_disjoint(first: Shard, second: Shard) -> bool:
    """Whether two shards cut different factors, so that neither moves the other's cuts."""
    return (
        first.dim != second.dim
        or second.outer % (first.outer * first.size) == 0
        or first.outer % (second.outer * second.size) == 0
    )


@lru_cache(maxsize=65536)
def is_legal(layout: Layout, mesh: Mesh) -> bool:
    """Whether no two cuts overlap in part, and no rank's shard is empty."""
    if len(layout) != len(mesh):
        return False
    pieces: dict[Shard, set[int]] = {}
    for shard, ranks in zip(layout, mesh, strict=True):
        if isinstance(shard, Shard):
            chunks = [(size, -(-size // ranks)) for size in pieces.get(shard, {shard.size})]
            pieces[shard] = {p for size, full in chunks for p in (full, size - full * (ranks - 1))}
            if min(pieces[shard]) <= 0:
                return False
    return all(are_disjoint(first, second) for first, second in combinations(pieces, 2))


def can_rest(layout: Layout, shape: Shape, mesh: Mesh) -> bool:
    """Whether a DTensor can express the layout, as stock optimizers need."""
    if PARTIAL in layout or not is_legal(layout, mesh):
        return False
    for shard in layout:
        if isinstance(shard, Shard) and shard.size != shape[shard.dim]:
            ranks = math.prod(n for other, n in zip(layout, mesh, strict=True) if other == shard)
            if shard.outer != 1 or shard.size % ranks:
                return False
    return True


def nearest_resting(layout: Layout, shape: Shape, mesh: Mesh) -> Layout:
    """The layout without those cuts that a DTensor cannot express. Outer axes keep theirs first."""
    kept = replicated(mesh)
    for axis, placement in enumerate(layout):
        if can_rest(tried := (*kept[:axis], placement, *kept[axis + 1 :]), shape, mesh):
            kept = tried
    return kept


def plainly(layout: Layout, shape: Shape, mesh: Mesh) -> Layout:
    """Spells an even cut of a dim's first factor as the cut of the dim that it is."""
    if not can_rest(tuple(REPLICATED if p == PARTIAL else p for p in layout), shape, mesh):
        return layout
    return tuple(Shard(p.dim, 1, shape[p.dim]) if isinstance(p, Shard) else p for p in layout)


def holds_own_rows(layout: Layout, tensor: Tensor, mesh: Mesh) -> bool:
    """Whether every axis cuts the tensor's batch dim, as a per-rank data loader does."""
    on_batch = all(isinstance(p, Shard) and p.dim == tensor.batch_dim for p in layout)
    return on_batch and can_rest(layout, tensor.shape, mesh)
