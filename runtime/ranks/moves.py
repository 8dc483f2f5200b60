"""Copies a tensor from one layout to another, by a plan's list of collectives.

The buffers here are the scratch that `Prices.move` counts: change the two together.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.program import Value
from meshplan.runtime.ranks.position import Grid, Position, copy_order
from meshplan.runtime.ranks.wire import Wire
from meshplan.schemas.layout import Layout, Shard
from meshplan.simulator.collectives import Hop
from meshplan.simulator.layouts import replicated


class Move:
    """The copy lies in memory as `value` does, so the same views can be taken of it."""

    def __init__(
        self, value: Value, hops: Sequence[Hop], position: Position, wires: Sequence[Wire]
    ) -> None:
        self.legs = [Leg(value, hop, position, wires) for hop in _with_slices_joined(hops)]

    def blank(self, source: Tensor) -> Tensor:
        return self.legs[-1].blank(source)

    def fill(self, target: Tensor, source: Tensor) -> Tensor:
        for leg in self.legs[:-1]:
            source = leg.fill(leg.blank(source), source)
        return self.legs[-1].fill(target, source)

    def __call__(self, source: Tensor) -> Tensor:
        return self.fill(self.blank(source), source)


def cut_out(whole: Tensor, value: Value, layout: Layout, position: Position) -> Tensor:
    """This rank's shard of a replicated tensor."""
    hop = Hop("slice", 0, replicated(position.mesh), layout)
    return Move(value, [hop], position, ())(whole)


def _with_slices_joined(hops: Sequence[Hop]) -> list[Hop]:
    joined: list[Hop] = []
    for hop in hops:
        is_next_slice = joined and hop.kind == joined[-1].kind == "slice"
        joined.append(hop._replace(before=joined.pop().before) if is_next_slice else hop)
    return joined


class Leg:
    def __init__(self, value: Value, hop: Hop, position: Position, wires: Sequence[Wire]) -> None:
        self.hop, self._position, self._wires = hop, position, wires
        self._order = copy_order(value)
        self._shape = position.shape(value.shape, hop.after)
        self._grid = Grid(value.shape, self._order, hop.before + hop.after)
        self._before, self._after = position.ranges(hop.before), position.ranges(hop.after)
        # The dims of the grid along which the hop joins an old cut, and makes a new one.
        self.joined, self.cut = (
            self._grid.dim_of(shard) if isinstance(shard, Shard) else None
            for shard in (hop.before[hop.axis], hop.after[hop.axis])
        )

    @property
    def wire(self) -> Wire:
        return self._wires[self.hop.axis]

    def views(self, target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        return self._grid.view(target, self._after), self._grid.view(source, self._before)

    def blank(self, source: Tensor) -> Tensor:
        return kernels.empty(self._shape, self._order, source.dtype, source.device)

    def fill(self, target: Tensor, source: Tensor) -> Tensor:
        if not target.numel():
            return target
        (kind, axis, before, after), grid = self.hop, self._grid
        new, old = self.views(target, source)
        match kind:
            case "slice":
                new.copy_(grid.part(source, self._before, self._after))
            case "mask":
                new.zero_() if self._position.coordinates[axis] else new.copy_(old)
            case "all_reduce":
                self._wires[axis].all_reduce(new.copy_(old))
            case "all_gather":
                _all_gather(self._wires[axis], new, old, grid.dim_of(before[axis]))
            case "reduce_scatter":
                _reduce_scatter(self._wires[axis], new, old, grid.dim_of(after[axis]))
            case "all_to_all":
                joined, cut = grid.dim_of(before[axis]), grid.dim_of(after[axis])
                _all_to_all(self._wires[axis], new, old, joined, cut)
        return target


def _all_gather(wire: Wire, whole: Tensor, own: Tensor, dim: int) -> None:
    if _lies_in_pieces(whole, dim, wire.size) and own.is_contiguous():
        wire.all_gather(whole, own)
        return
    pieces = _staging(whole, wire.size, dim)
    pieces[wire.rank].narrow(dim, 0, own.shape[dim]).copy_(own)
    wire.all_gather(pieces, pieces[wire.rank])
    for part, staged in matching_parts(whole, pieces, dim):
        part.copy_(staged)


def _reduce_scatter(wire: Wire, own: Tensor, whole: Tensor, dim: int) -> None:
    if _lies_in_pieces(whole, dim, wire.size):
        wire.reduce_scatter(own, whole)
        return
    pieces = _staging(whole, wire.size, dim)
    if whole.shape[dim] % wire.size:
        pieces[-1].zero_()  # the padding is summed too
    for part, staged in matching_parts(whole, pieces, dim):
        staged.copy_(part)
    padded = pieces[wire.rank]
    if padded.shape == own.shape:
        wire.reduce_scatter(own, pieces)
    else:
        wire.reduce_scatter(padded, pieces)
        own.copy_(padded.narrow(dim, 0, own.shape[dim]))


def _all_to_all(wire: Wire, new: Tensor, old: Tensor, joined: int, cut: int) -> None:
    shape = list(old.shape)
    shape[joined], shape[cut] = (-(-n // wire.size) for n in (new.shape[joined], shape[cut]))
    sent = old.new_empty(wire.size, *shape)
    for part, staged in matching_parts(old, sent.narrow(joined + 1, 0, old.shape[joined]), cut):
        staged.copy_(part)
    received = torch.empty_like(sent)
    wire.all_to_all(received, sent)
    for part, staged in matching_parts(new, received.narrow(cut + 1, 0, new.shape[cut]), joined):
        part.copy_(staged)


def _lies_in_pieces(whole: Tensor, dim: int, ranks: int) -> bool:
    """Whether the ranks' pieces are equal and follow each other in memory, as on the wire."""
    is_outermost = math.prod(whole.shape[:dim]) == 1
    return is_outermost and whole.shape[dim] % ranks == 0 and whole.is_contiguous()


def _staging(whole: Tensor, ranks: int, dim: int) -> Tensor:
    shape = list(whole.shape)
    shape[dim] = -(-shape[dim] // ranks)
    return whole.new_empty(ranks, *shape)


def matching_parts(whole: Tensor, pieces: Tensor, dim: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Views of the same elements: of all the full pieces at once, and of a short last one."""
    length = pieces.shape[dim + 1]
    full, rest = divmod(whole.shape[dim], length)
    leading = torch.unflatten(whole.narrow(dim, 0, full * length), dim, (full, length))
    yield leading.movedim(dim, 0), pieces[:full]
    if rest:
        yield whole.narrow(dim, full * length, rest), pieces[full].narrow(dim, 0, rest)
