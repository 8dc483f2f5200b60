"""The legal ways to run an op on shards, read from its rule or its table."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from meshplan.schemas.graph import Graph, Op, TableRow
from meshplan.schemas.layout import (
    PARTIAL,
    REPLICATED,
    Layout,
    Placement,
    Shard,
    parse_placement,
)
from meshplan.schemas.rule import Operand, Rule, Shape, bind
from meshplan.simulator.cost.layouts import Mesh, is_legal

AxisStrategy = tuple[Placement, ...]
"""Along one mesh axis, a placement per operand: the inputs, then the outputs."""

Strategy = tuple[Layout, ...]
"""On the whole mesh, a layout per operand."""


class Split(NamedTuple):
    """Reads a rule's factor as [outer, size, rest] and cuts `size`."""

    factor: str
    outer: int
    size: int


@dataclass(frozen=True, eq=False)
class Sharding:
    """All that decides an op's strategies. Like ops usually share one cached object."""

    shapes: tuple[Shape, ...]
    input_count: int
    rule: Rule | None
    linear: tuple[tuple[int, ...], ...]
    addends: tuple[int, ...]
    table: tuple[AxisStrategy, ...]

    @property
    def whole(self) -> AxisStrategy:
        """The strategy in which every rank does all the work, which is always legal."""
        return tuple(REPLICATED for _ in self.shapes)

    @property
    def factors(self) -> dict[str, int]:
        """The factors that may be split, with their sizes."""
        rule = self.rule
        if rule is None:
            return {}
        return {f: size for f, size in rule.sizes.items() if size > 1 and f not in rule.never_split}

    @property
    def partials(self) -> list[AxisStrategy]:
        """The strategies that pass partial sums through."""
        return [
            tuple(
                PARTIAL if index in inputs or index >= self.input_count else REPLICATED
                for index in range(len(self.shapes))
            )
            for inputs in self.linear
        ]

    def splitting(self, split: Split) -> AxisStrategy:
        assert self.rule is not None
        shards = [_shard_of(self.rule, operand, split) for operand in self.rule.operands]
        is_summed = None in shards[self.input_count :]
        return tuple(
            shard
            or (
                PARTIAL
                if index >= self.input_count or (is_summed and index in self.addends)
                else REPLICATED
            )
            for index, shard in enumerate(shards)
        )

    def split_behind(self, operand: int, shard: Shard) -> Split | None:
        """The split that gives an operand this shard, if the rule has one."""
        if self.rule is None:
            return None
        before = 1
        for factor in self.rule.operands[operand][shard.dim]:
            size = self.rule.sizes[factor]
            if before and shard.outer % before == 0 and factor in self.factors:
                outer = shard.outer // before
                if size % (outer * shard.size) == 0:
                    return Split(factor, outer, shard.size)
            before *= size
        return None

    def placing(self, operand: int, placement: Placement) -> AxisStrategy | None:
        """The plainest strategy that gives an operand this placement, if there is one."""
        if placement == REPLICATED:
            return self.whole
        if isinstance(placement, Shard) and (split := self.split_behind(operand, placement)):
            return self.splitting(split)
        return next((s for s in (*self.partials, *self.table) if s[operand] == placement), None)

    def allows_on_axis(self, strategy: AxisStrategy) -> bool:
        if strategy == self.whole or strategy in self.table or strategy in self.partials:
            return True
        for operand, shard in enumerate(strategy):
            if isinstance(shard, Shard):
                split = self.split_behind(operand, shard)
                return split is not None and self.splitting(split) == strategy
        return False


def sharding_of(graph: Graph, op: Op) -> Sharding:
    linear = ((0,),) if op.view else op.linear
    return _sharding(
        op.rule, graph.shapes(op.inputs), graph.shapes(op.outputs), linear, op.addends,
        op.strategies,
    )  # fmt: skip


@lru_cache(maxsize=65536)
def allows(sharding: Sharding, strategy: Strategy, mesh: Mesh) -> bool:
    return all(is_legal(layout, mesh) for layout in strategy) and all(
        sharding.allows_on_axis(along_axis) for along_axis in zip(*strategy, strict=True)
    )


def combine(sharding: Sharding, per_axis: tuple[AxisStrategy, ...]) -> Strategy:
    return tuple(
        tuple(along_axis[operand] for along_axis in per_axis)
        for operand in range(len(sharding.shapes))
    )


def sharing_axes(strategy: Strategy) -> list[int]:
    """The axes that split an op while their ranks share its first input."""
    return [
        axis
        for axis, (first, *others) in enumerate(zip(*strategy, strict=True))
        if first == REPLICATED and any(isinstance(placement, Shard) for placement in others)
    ]


def work_share(strategy: Strategy, mesh: Mesh) -> float:
    """The part of an op's work that the busiest rank does."""
    held: dict[tuple[int, Shard], int] = {}
    for axis, ranks in enumerate(mesh):
        for operand, layout in enumerate(strategy):
            if isinstance(shard := layout[axis], Shard):
                held[operand, shard] = -(-held.get((operand, shard), shard.size) // ranks)
                break
    share = 1.0
    for (_, shard), size in held.items():
        share *= size / shard.size
    return share


@lru_cache(maxsize=8192)
def _sharding(
    rule: str | None,
    inputs: tuple[Shape, ...],
    outputs: tuple[Shape, ...],
    linear: tuple[tuple[int, ...], ...],
    addends: tuple[int, ...],
    rows: tuple[TableRow, ...],
) -> Sharding:
    shapes = inputs + outputs
    table = tuple(tuple(map(parse_placement, row.inputs + row.outputs, shapes)) for row in rows)
    bound = None if rule is None else bind(rule, inputs, outputs)
    return Sharding(shapes, len(inputs), bound, linear, addends, table)


def _shard_of(rule: Rule, operand: Operand, split: Split) -> Shard | None:
    for dim, factors in enumerate(operand):
        before = 1
        for factor in factors:
            if factor == split.factor:
                return Shard(dim, before * split.outer, split.size)
            before *= rule.sizes[factor]
    return None
