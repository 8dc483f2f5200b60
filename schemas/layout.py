"""How a tensor lies on a mesh: one placement per mesh axis, and its spelling in documents.

R         replicated
P         partial: the tensor is the sum over the axis
S1        dim 1 is cut into one chunk per rank
S0:4x8    dim 0 is read as [4, 8, rest], and the 8 is cut
"""

import re
from functools import lru_cache
from typing import Final, Literal, NamedTuple

from meshplan.schemas.rule import Shape


class Shard(NamedTuple):
    """Reads `dim` as [outer, size, rest] and cuts `size` as `torch.chunk` does."""

    dim: int
    outer: int
    size: int


REPLICATED: Final = "R"
PARTIAL: Final = "P"
Placement = Shard | Literal["R", "P"]
Layout = tuple[Placement, ...]

PLACEMENT_PATTERN = r"^(?:R|P|S([0-9]{1,2})(?::([0-9]{1,18})x([0-9]{1,18}))?)$"


def parse_placement(text: str, shape: Shape) -> Placement:
    """Raises `ValueError` if the text is no placement of a tensor of this shape."""
    if text == REPLICATED:
        return REPLICATED
    if text == PARTIAL:
        return PARTIAL
    match = re.fullmatch(PLACEMENT_PATTERN, text)
    if not match:
        raise ValueError(f"{text!r} is no placement; write R, P or S and a dim, as in S0")
    dim = int(match[1])
    if dim >= len(shape):
        raise ValueError(f"{text!r} names a dim that shape {list(shape)} lacks")
    shard = Shard(dim, int(match[2] or 1), int(match[3] or shape[dim]))
    if not shard.outer * shard.size or shape[dim] % (shard.outer * shard.size):
        raise ValueError(f"{text!r} does not divide dim {dim} of shape {list(shape)}")
    return shard


@lru_cache(maxsize=8192)
def parse_layout(texts: tuple[str, ...], shape: Shape) -> Layout:
    return tuple(parse_placement(text, shape) for text in texts)


@lru_cache(maxsize=8192)
def format_layout(layout: Layout, shape: Shape) -> tuple[str, ...]:
    return tuple(_format_placement(placement, shape) for placement in layout)


def _format_placement(placement: Placement, shape: Shape) -> str:
    if not isinstance(placement, Shard):
        return placement
    dim, outer, size = placement
    return f"S{dim}" if size == shape[dim] else f"S{dim}:{outer}x{size}"
