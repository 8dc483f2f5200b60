"""Gathers, reduce-scatters and all-to-alls of one or more tensors, through one backing buffer.

The buffers here are the scratch that `Prices.move` counts: change the two together.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshplan.runtime.distributed.collectives.groups import AxisGroup
from meshplan.runtime.distributed.collectives.streams import staging_for
from meshplan.schemas.rule import Shape


class ShardPair(NamedTuple):
    """A target and its source, and the dims along which a cut is joined and a new one made."""

    new: Tensor
    old: Tensor
    joined: int | None
    cut: int | None


def exchange(group: AxisGroup, kind: str, transfers: Sequence[ShardPair]) -> None:
    """Row r of the backing buffer holds every transfer's piece for, or from, rank r."""
    if len(transfers) == 1 and _needs_no_staging(transfers[0], group.size):
        collective = group.all_gather if kind == "all_gather" else group.reduce_scatter
        collective(transfers[0].new, transfers[0].old)
        return
    shapes = [_piece_shape(transfer, group.size) for transfer in transfers]
    backing = staging_for(transfers[0].new, group.size, sum(map(math.prod, shapes)))
    if kind == "reduce_scatter":
        backing[-1].zero_()  # the padding of a short last piece is summed too
    for transfer, pieces in zip(transfers, _pieces(backing, shapes), strict=True):
        _stage(transfer, pieces, group.rank)

    if kind == "all_gather":
        group.all_gather(backing, backing[group.rank])
    elif kind == "reduce_scatter":
        group.reduce_scatter(backing[group.rank], backing)
    else:
        sent, backing = backing, staging_for(transfers[0].new, *backing.shape)
        group.all_to_all(backing, sent)

    for transfer, pieces in zip(transfers, _pieces(backing, shapes), strict=True):
        _unstage(transfer, pieces, group.rank)


def _needs_no_staging(transfer: ShardPair, ranks: int) -> bool:
    """Whether the ranks' pieces are equal and follow each other in memory, as on the group."""
    new, old, joined, cut = transfer
    if joined is not None and cut is None:
        whole, dim = new, joined
    elif cut is not None and joined is None:
        whole, dim = old, cut
    else:
        return False
    is_outermost = math.prod(whole.shape[:dim]) == 1
    are_dense = new.is_contiguous() and old.is_contiguous()
    return is_outermost and whole.shape[dim] % ranks == 0 and are_dense


def _stage(transfer: ShardPair, pieces: Tensor, rank: int) -> None:
    _, old, joined, cut = transfer
    if joined is not None:
        pieces = pieces.narrow(joined + 1, 0, old.shape[joined])
    if cut is None:
        pieces[rank].copy_(old)
    else:
        for part, staged in _matching_parts(old, pieces, cut):
            staged.copy_(part)


def _unstage(transfer: ShardPair, pieces: Tensor, rank: int) -> None:
    new, _, joined, cut = transfer
    if cut is not None:
        pieces = pieces.narrow(cut + 1, 0, new.shape[cut])
    if joined is None:
        new.copy_(pieces[rank])
    else:
        for part, staged in _matching_parts(new, pieces, joined):
            part.copy_(staged)


def _piece_shape(transfer: ShardPair, ranks: int) -> Shape:
    shape = list(transfer.old.shape)
    for dim, whole in ((transfer.joined, transfer.new), (transfer.cut, transfer.old)):
        if dim is not None:
            shape[dim] = -(-whole.shape[dim] // ranks)
    return tuple(shape)


def _pieces(backing: Tensor, shapes: list[Shape]) -> list[Tensor]:
    columns = torch.split(backing, [math.prod(shape) for shape in shapes], dim=1)
    return [part.view(len(part), *shape) for part, shape in zip(columns, shapes, strict=True)]


def _matching_parts(whole: Tensor, pieces: Tensor, dim: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Views of the same elements: of all the full pieces at once, and of a short last one."""
    length = pieces.shape[dim + 1]
    full, rest = divmod(whole.shape[dim], length)
    leading = torch.unflatten(whole.narrow(dim, 0, full * length), dim, (full, length))
    yield leading.movedim(dim, 0), pieces[:full]
    if rest:
        yield whole.narrow(dim, full * length, rest), pieces[full].narrow(dim, 0, rest)
