"""Copies a tensor from one layout to another, by a plan's list of collectives.

The buffers here and in `staging` are the scratch that `Prices.move` counts.
"""

from collections.abc import Sequence

from torch import Tensor

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.program import SsaValue
from meshplan.runtime.distributed.collectives.groups import AxisGroup
from meshplan.runtime.distributed.collectives.position import Grid, Position, copy_order
from meshplan.runtime.distributed.collectives.staging import ShardPair, exchange
from meshplan.schemas.layout import Layout, Shard
from meshplan.simulator.cost.collectives import Hop
from meshplan.simulator.cost.layouts import replicated


class Resharding:
    """A copy to another layout. It lies in memory as `value` does, so it has the same views."""

    def __init__(
        self, value: SsaValue, hops: Sequence[Hop], position: Position, groups: Sequence[AxisGroup]
    ) -> None:
        self.legs = [HopRunner(value, hop, position, groups) for hop in _with_slices_joined(hops)]

    def blank(self, source: Tensor) -> Tensor:
        return self.legs[-1].blank(source)

    def fill(self, target: Tensor, source: Tensor) -> Tensor:
        for leg in self.legs[:-1]:
            source = leg.fill(leg.blank(source), source)
        return self.legs[-1].fill(target, source)

    def __call__(self, source: Tensor) -> Tensor:
        return self.fill(self.blank(source), source)


def cut_out(whole: Tensor, value: SsaValue, layout: Layout, position: Position) -> Tensor:
    """This rank's shard of a replicated tensor."""
    hop = Hop("slice", 0, replicated(position.mesh), layout)
    return Resharding(value, [hop], position, ())(whole)


def _with_slices_joined(hops: Sequence[Hop]) -> list[Hop]:
    joined: list[Hop] = []
    for hop in hops:
        is_next_slice = joined and hop.kind == joined[-1].kind == "slice"
        joined.append(hop._replace(before=joined.pop().before) if is_next_slice else hop)
    return joined


class HopRunner:
    """One collective of a reshard, at this rank's sizes."""

    def __init__(
        self, value: SsaValue, hop: Hop, position: Position, groups: Sequence[AxisGroup]
    ) -> None:
        self.hop, self._position, self._groups = hop, position, groups
        self._order = copy_order(value)
        self._shape = position.shape(value.shape, hop.after)
        self._grid = Grid(value.shape, self._order, hop.before + hop.after)
        self._before, self._after = position.ranges(hop.before), position.ranges(hop.after)
        self._joined, self._cut = (
            self._grid.dim_of(shard) if isinstance(shard, Shard) else None
            for shard in (hop.before[hop.axis], hop.after[hop.axis])
        )

    @property
    def group(self) -> AxisGroup:
        return self._groups[self.hop.axis]

    def transfer(self, target: Tensor, source: Tensor) -> ShardPair:
        new, old = self._grid.view(target, self._after), self._grid.view(source, self._before)
        return ShardPair(new, old, self._joined, self._cut)

    def blank(self, source: Tensor) -> Tensor:
        return kernels.empty(self._shape, self._order, source.dtype, source.device)

    def fill(self, target: Tensor, source: Tensor) -> Tensor:
        if not target.numel():
            return target
        kind, transfer = self.hop.kind, self.transfer(target, source)
        new, old = transfer.new, transfer.old
        match kind:
            case "slice":
                new.copy_(self._grid.part(source, self._before, self._after))
            case "mask":
                new.zero_() if self._position.coordinates[self.hop.axis] else new.copy_(old)
            case "all_reduce":
                self.group.all_reduce(new.copy_(old))
            case _:
                exchange(self.group, kind, [transfer])
        return target
