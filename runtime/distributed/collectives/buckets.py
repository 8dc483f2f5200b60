"""Several reshards as one: each hop is a single collective on a backing buffer."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from meshplan.runtime.distributed.collectives.resharding import HopRunner, Resharding
from meshplan.runtime.distributed.collectives.staging import exchange
from meshplan.runtime.distributed.collectives.streams import BackgroundStream
from meshplan.runtime.lowering.frame import Frame


class ReshardBucket:
    """A bucket of reshards with one dtype, and the same kinds of hop on the same axes."""

    def __init__(self, reshards: Sequence[Resharding]) -> None:
        self._hops = list(zip(*(reshard.legs for reshard in reshards), strict=True))

    def blank(self, sources: list[Tensor]) -> list[Tensor]:
        return _blanks(self._hops[-1], sources)

    def fill(self, targets: list[Tensor], sources: list[Tensor]) -> list[Tensor]:
        for legs in self._hops[:-1]:
            sources = _fill(legs, _blanks(legs, sources), sources)
        return _fill(self._hops[-1], targets, sources)


class BucketCollector:
    """Collects a bucket's members over their adjacent start steps, and sends them at the last.

    A gradient that is held back adds no member, on any rank.
    """

    def __init__(self, targets: tuple[int, ...], stream: BackgroundStream) -> None:
        self._targets, self._stream = targets, stream
        self.members: dict[int, tuple[Resharding, Tensor]] = {}

    def around(
        self, target: int, start: Callable[[Frame, Tensor], Tensor | None]
    ) -> Callable[[Frame, Tensor], Tensor | None]:
        def start_member(frame: Frame, source: Tensor) -> Tensor | None:
            if target == self._targets[0]:
                self.members.clear()
            result = start(frame, source)
            if target == self._targets[-1] and self.members:
                self._send(frame)
            return result

        return start_member

    def _send(self, frame: Frame) -> None:
        members, self.members = self.members, {}
        bucket = ReshardBucket([reshard for reshard, _ in members.values()])
        arrive = self._stream.start(bucket, [source for _, source in members.values()])
        for index, target in enumerate(members):
            frame.arriving[target] = partial(_member, arrive, index)


def _member(arrive: Callable[[], list[Tensor]], index: int) -> Tensor:
    return arrive()[index]


def _blanks(legs: Sequence[HopRunner], sources: list[Tensor]) -> list[Tensor]:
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


def _fill(legs: Sequence[HopRunner], targets: list[Tensor], sources: list[Tensor]) -> list[Tensor]:
    members = [member for member in zip(legs, targets, sources, strict=True) if member[1].numel()]
    kind = legs[0].hop.kind
    if kind in ("slice", "mask") or not members:
        for leg, target, source in members:
            leg.fill(target, source)
        return targets
    group = legs[0].group
    transfers = [leg.transfer(target, source) for leg, target, source in members]
    if kind == "all_reduce":
        for transfer in transfers:
            transfer.new.copy_(transfer.old)
        group.all_reduce(targets[0].as_strided((sum(map(torch.numel, targets)),), (1,)))
    else:
        exchange(group, kind, transfers)
    return targets
