"""The legal ways to run an op on shards, read from its rule or its table."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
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
from meshplan.simulator.cost.parallel.experts import CHOICES, MATRICES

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
    matrices: int | None = None
    """For a routed op on one row per slot, the operand that has a matrix per expert."""

    @cached_property
    def whole(self) -> AxisStrategy:
        """The strategy in which every rank does all the work, which is always legal."""
        return tuple(REPLICATED for _ in self.shapes)

    @cached_property
    def factors(self) -> dict[str, int]:
        """The factors that may be split, with their sizes."""
        rule = self.rule
        if rule is None:
            return {}
        return {f: size for f, size in rule.sizes.items() if size > 1 and f not in rule.never_split}

    @cached_property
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

    def exchanging(self, by_rows: AxisStrategy) -> AxisStrategy | None:
        """A routed op's split by rows, changed so that each rank also has experts of its own."""
        if self.matrices is None or not isinstance(by_rows[CHOICES], Shard):
            return None
        experts = Shard(0, 1, self.shapes[self.matrices][0])
        return (*by_rows[: self.matrices], experts, *by_rows[self.matrices + 1 :])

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
        if (operand, placement) not in self._placings:
            self._placings[operand, placement] = self._placing(operand, placement)
        return self._placings[operand, placement]

    @cached_property
    def _placings(self) -> dict[tuple[int, Placement], AxisStrategy | None]:
        return {}

    def _placing(self, operand: int, placement: Placement) -> AxisStrategy | None:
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
                plain = split and self.splitting(split)
                return plain is not None and strategy in (plain, self.exchanging(plain))
        return False


def sharding_of(graph: Graph, op: Op) -> Sharding:
    linear = ((0,),) if op.view else op.linear
    return _sharding(
        op.rule, graph.shapes(op.inputs), graph.shapes(op.outputs), linear, op.addends,
        op.strategies, MATRICES.get(op.kind),
    )  # fmt: skip


@lru_cache(maxsize=65536)
def allows(sharding: Sharding, strategy: Strategy, mesh: Mesh) -> bool:
    if sharding.matrices and (axes := exchanging_axes(strategy, sharding.matrices)):
        # The ranks that exchange rows hold all the experts between them, in equal parts.
        cuts = sum(isinstance(p, Shard) and p.dim == 0 for p in strategy[sharding.matrices])
        ranks = math.prod(mesh[axis] for axis in axes)
        if cuts > len(axes) or sharding.shapes[sharding.matrices][0] % ranks:
            return False
    return all(is_legal(layout, mesh) for layout in strategy) and all(
        _allows_on_axis(sharding, along_axis) for along_axis in zip(*strategy, strict=True)
    )


_allows_on_axis = lru_cache(maxsize=65536)(Sharding.allows_on_axis)


def combine(sharding: Sharding, per_axis: tuple[AxisStrategy, ...]) -> Strategy:
    return tuple(zip(*per_axis, strict=True)) if per_axis else ((),) * len(sharding.shapes)


def sharing_axes(strategy: Strategy) -> list[int]:
    """The axes that split an op while their ranks share its first input."""
    return [
        axis
        for axis, (first, *others) in enumerate(zip(*strategy, strict=True))
        if first == REPLICATED and any(isinstance(placement, Shard) for placement in others)
    ]


def exchanging_axes(strategy: Strategy, matrices: int | None) -> tuple[int, ...]:
    """The axes that split both a routed op's rows and its experts."""
    pairs = zip(strategy[CHOICES], strategy[matrices], strict=True) if matrices else ()
    return tuple(axis for axis, pair in enumerate(pairs) if all(isinstance(p, Shard) for p in pair))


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
    matrices: int | None,
) -> Sharding:
    shapes = inputs + outputs
    table = tuple(tuple(map(parse_placement, row.inputs + row.outputs, shapes)) for row in rows)
    bound = None if rule is None else bind(rule, inputs, outputs)
    is_routed = matrices and [len(shape) for shape in shapes[matrices:][:1]] == [3]
    is_by_slot = is_routed and shapes[CHOICES][1:] == (1,)
    return Sharding(
        shapes, len(inputs), bound, linear, addends, table, matrices if is_by_slot else None
    )


def _shard_of(rule: Rule, operand: Operand, split: Split) -> Shard | None:
    for dim, factors in enumerate(operand):
        before = 1
        for factor in factors:
            if factor == split.factor:
                return Shard(dim, before * split.outer, split.size)
            before *= rule.sizes[factor]
    return None
