"""Which part of a tensor one rank holds, and views that lay that part bare."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from meshplan.adapters.pytorch.program import SsaValue
from meshplan.schemas.layout import Layout, Placement, Shard
from meshplan.schemas.rule import Shape
from meshplan.simulator.cost.layouts import Mesh, local_shape, ranges_at


class Position(NamedTuple):
    """A rank's place on a plan's mesh."""

    mesh: Mesh
    coordinates: tuple[int, ...]

    def shape(self, shape: Shape, layout: Layout) -> Shape:
        """In plain integers: the cache may hold the slots of another program of these sizes."""
        return tuple(map(int, local_shape(shape, layout, self.mesh, self.coordinates)))

    def ranges(self, layout: Layout) -> dict[Shard, range]:
        return ranges_at(layout, self.mesh, self.coordinates)


class Grid:
    """Reads a tensor in its memory order, with a dim of its own for each cut factor."""

    def __init__(self, shape: Shape, order: Sequence[int], cuts: Iterable[Placement]) -> None:
        self._order = tuple(order)
        self.factors: list[Shard | int] = []
        shards = sorted({cut for cut in cuts if isinstance(cut, Shard)})
        for dim in order:
            before = 1
            for shard in (shard for shard in shards if shard.dim == dim):
                self.factors += [shard.outer // before, shard]
                before = shard.outer * shard.size
            self.factors.append(shape[dim] // before)
        self.factors = [factor for factor in self.factors if factor != 1]

    def dim_of(self, shard: Placement) -> int:
        assert isinstance(shard, Shard)
        return self.factors.index(shard)

    def view(self, local: Tensor, held: dict[Shard, range]) -> Tensor:
        sizes = [
            len(held.get(f, range(f.size))) if isinstance(f, Shard) else f for f in self.factors
        ]
        return local.permute(self._order).view(sizes)

    def part(self, local: Tensor, held: dict[Shard, range], wanted: dict[Shard, range]) -> Tensor:
        """The view of `wanted`, which lies within `held`."""
        view = self.view(local, held)
        for shard, part in wanted.items():
            first = held[shard].start if shard in held else 0
            view = view.narrow(self.dim_of(shard), part.start - first, len(part))
        return view


def copy_order(value: SsaValue) -> list[int]:
    """The memory order of a copy. An expanded dim has none, and stays where it is."""
    moving = (dim for dim in value.order if value.stride[dim])
    return [next(moving) if stride else dim for dim, stride in enumerate(value.stride)]
