"""Several moves as one: each hop is a single collective on a backing buffer."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from meshplan.runtime.frame import Frame, Instruction
from meshplan.runtime.ranks.couriers import Courier
from meshplan.runtime.ranks.moves import Leg, Move, matching_parts
from meshplan.runtime.ranks.wire import Wire
from meshplan.schemas.rule import Shape


class Bucket:
    """The moves have one dtype, and the same kinds of hop on the same axes."""

    def __init__(self, moves: Sequence[Move]) -> None:
        self._hops = list(zip(*(move.legs for move in moves), strict=True))

    def blank(self, sources: list[Tensor]) -> list[Tensor]:
        return _blanks(self._hops[-1], sources)

    def fill(self, targets: list[Tensor], sources: list[Tensor]) -> list[Tensor]:
        for legs in self._hops[:-1]:
            sources = _fill(legs, _blanks(legs, sources), sources)
        return _fill(self._hops[-1], targets, sources)


class Parcel:
    """Collects a bucket's members over their adjacent start steps, and sends them at the last.

    A gradient that is held back adds no member, on any rank.
    """

    def __init__(self, targets: tuple[int, ...], courier: Courier) -> None:
        self._targets, self._courier = targets, courier
        self.members: dict[int, tuple[Move, Tensor]] = {}

    def around(self, target: int, start: Instruction) -> Instruction:
        def instruction(frame: Frame) -> None:
            if target == self._targets[0]:
                self.members.clear()
            start(frame)
            if target == self._targets[-1] and self.members:
                self._send(frame)

        return instruction

    def _send(self, frame: Frame) -> None:
        members, self.members = self.members, {}
        bucket = Bucket([move for move, _ in members.values()])
        arrive = self._courier.start(bucket, [source for _, source in members.values()])
        for index, target in enumerate(members):
            frame.arriving[target] = partial(_member, arrive, index)


def _member(arrive: Callable[[], list[Tensor]], index: int) -> Tensor:
    return arrive()[index]


def _blanks(legs: Sequence[Leg], sources: list[Tensor]) -> list[Tensor]:
    """An all-reduce's targets are slices of one buffer, and are reduced where they lie."""
    if legs[0].hop.kind != "all_reduce":
        return [leg.blank(source) for leg, source in zip(legs, sources, strict=True)]
    likes = [leg.blank(source.to("meta")) for leg, source in zip(legs, sources, strict=True)]
    sizes = [like.numel() for like in likes]
    slices = torch.split(sources[0].new_empty(sum(sizes)), sizes)
    return [
        part.as_strided(like.shape, like.stride()).detach()
        for part, like in zip(slices, likes, strict=True)
    ]


def _fill(legs: Sequence[Leg], targets: list[Tensor], sources: list[Tensor]) -> list[Tensor]:
    members = [member for member in zip(legs, targets, sources, strict=True) if member[1].numel()]
    kind = legs[0].hop.kind
    if kind in ("slice", "mask") or not members:
        for leg, target, source in members:
            leg.fill(target, source)
        return targets
    wire = legs[0].wire
    views = [leg.views(target, source) for leg, target, source in members]
    if kind == "all_reduce":
        for new, old in views:
            new.copy_(old)
        wire.all_reduce(targets[0].as_strided((sum(map(torch.numel, targets)),), (1,)))
    else:
        _exchange(wire, kind, [leg for leg, _, _ in members], views)
    return targets


def _exchange(wire: Wire, kind: str, legs: list[Leg], views: list[tuple[Tensor, Tensor]]) -> None:
    """Row r of the backing buffer holds every member's piece for, or from, rank r."""
    shapes = [
        _piece_shape(leg, new, old, wire.size) for leg, (new, old) in zip(legs, views, strict=True)
    ]
    backing = views[0][0].new_empty(wire.size, sum(map(math.prod, shapes)))
    if kind == "reduce_scatter":
        backing[-1].zero_()  # the padding of a short last piece is summed too
    for leg, (_, old), pieces in zip(legs, views, _pieces(backing, shapes), strict=True):
        if leg.joined is not None:
            pieces = pieces.narrow(leg.joined + 1, 0, old.shape[leg.joined])
        if leg.cut is None:
            pieces[wire.rank].copy_(old)
        for part, staged in () if leg.cut is None else matching_parts(old, pieces, leg.cut):
            staged.copy_(part)

    if kind == "all_gather":
        wire.all_gather(backing, backing[wire.rank])
    elif kind == "reduce_scatter":
        wire.reduce_scatter(backing[wire.rank], backing)
    else:
        sent, backing = backing, torch.empty_like(backing)
        wire.all_to_all(backing, sent)

    for leg, (new, _), pieces in zip(legs, views, _pieces(backing, shapes), strict=True):
        if leg.cut is not None:
            pieces = pieces.narrow(leg.cut + 1, 0, new.shape[leg.cut])
        if leg.joined is None:
            new.copy_(pieces[wire.rank])
        for part, staged in () if leg.joined is None else matching_parts(new, pieces, leg.joined):
            part.copy_(staged)


def _piece_shape(leg: Leg, new: Tensor, old: Tensor, ranks: int) -> Shape:
    shape = list(old.shape)
    for dim, whole in ((leg.joined, new), (leg.cut, old)):
        if dim is not None:
            shape[dim] = -(-whole.shape[dim] // ranks)
    return tuple(shape)


def _pieces(backing: Tensor, shapes: list[Shape]) -> list[Tensor]:
    columns = torch.split(backing, [math.prod(shape) for shape in shapes], dim=1)
    return [part.view(len(part), *shape) for part, shape in zip(columns, shapes, strict=True)]
