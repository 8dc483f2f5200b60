"""Refines the rules' factors into atoms, so that a cut survives reshapes.

If one op flattens `b s` and the next calls the result `m`, then `m` has the atoms `b` and `s`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, lru_cache
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from meshplan.schemas.graph import Graph, Op, Tensor
from meshplan.simulator.cost.strategies import Sharding
from meshplan.solver.engines.arrays import Ints, ranges, starts_of
from meshplan.solver.space.flow import Flow
from meshplan.solver.space.tables import ABSENT, integers, number_kinds


class Atom(NamedTuple):
    """A part of a factor or dim. Parts that the rules tie together have one `identity`."""

    outer: int
    size: int
    identity: Hashable


class DimCut(NamedTuple):
    """Asks that a dim be read as [outer, rest], though no rule does so."""

    tensor: Tensor
    dim: int
    outer: int


class _Sets:
    """Union-find."""

    def __init__(self) -> None:
        self._parent: dict[Hashable, Hashable] = {}

    def find(self, item: Hashable) -> Hashable:
        parent = self._parent
        root = item
        while root in parent:
            root = parent[root]
        while item in parent:
            parent[item], item = root, parent[item]
        return root

    def join(self, first: Hashable, second: Hashable) -> None:
        first, second = self.find(first), self.find(second)
        if first != second:
            self._parent[second] = first


_Part = tuple[int, ...]
"""A factor in a dim that is a product: the dim, the factor, the product before it, and its size."""


class _Cuts(NamedTuple):
    """Where an extent is cut, and the spans (outer, size) of it that must stay one atom."""

    places: frozenset[int] = frozenset()
    solid: frozenset[tuple[int, int]] = frozenset()

    def with_cut(self, cut: int) -> "_Cuts":
        """Adds a cut unless it crosses another, as 4 x 6 crosses 6 x 4."""
        crosses = any(cut % other and other % cut for other in self.places)
        if crosses or any(outer < cut < outer * size for outer, size in self.solid):
            return self
        return _Cuts(self.places | {cut}, self.solid)


_Exchange = Callable[[_Cuts, _Cuts, int, int], tuple[_Cuts, _Cuts]]


class _Ties(NamedTuple):
    """What a rule says of its operands' dims, each given as (operand, dim)."""

    numbers: dict[str, int]
    homes: dict[str, tuple[int, int]]
    equals: list[tuple[tuple[int, int], tuple[int, int]]]
    parts: list[tuple[tuple[int, int], str, int, int]]


@lru_cache(maxsize=8192)
def _ties(sharding: Sharding) -> _Ties:
    """The ties of a rule. A factor's home is the first dim that is that factor alone."""
    ties, rule = _Ties({}, {}, [], []), sharding.rule
    if rule is None:
        return ties
    ties.numbers.update((factor, number) for number, factor in enumerate(rule.sizes))
    for index, operand in enumerate(rule.operands):
        for dim, factors in enumerate(operand):
            sizes = [rule.sizes[factor] for factor in factors]
            whole, before = math.prod(sizes), 1
            for factor, size in zip(factors, sizes, strict=True):
                if size == whole > 1 and factor in ties.homes:
                    ties.equals.append((ties.homes[factor], (index, dim)))
                elif size == whole > 1:
                    ties.homes[factor] = (index, dim)
                elif 1 < size < whole:
                    ties.parts.append(((index, dim), factor, before, size))
                before *= size
    return ties


class _OpTies:
    """The ties of every op, in numbered extents: those of its rule, shifted to its operands."""

    def __init__(self, flow: Flow, first_dim: dict[str, int], dim_count: int) -> None:
        shardings, self._rule_of = number_kinds(flow.shardings.values())
        self._rules = list(map(_ties, shardings))
        factor_counts = integers(len(ties.numbers) for ties in self._rules)
        self.first_factor = dim_count + starts_of(factor_counts[self._rule_of])
        operand_counts = integers(len(sharding.shapes) for sharding in shardings)
        self._first_operand = starts_of(operand_counts[self._rule_of])
        names = chain.from_iterable([op.inputs + op.outputs for op in flow.graph.ops])
        self._first_dim = integers(map(first_dim.__getitem__, names))

    def equals(self) -> Ints:
        """The pairs of dims that are one factor."""
        rows = [[(*one, *other) for one, other in ties.equals] for ties in self._rules]
        op, *ends = _stamped(rows, self._rule_of, 4)
        return np.stack((self._dims(op, *ends[:2]), self._dims(op, *ends[2:])), 1)

    def parts(self, roots: Ints) -> list[_Part]:
        """The distinct parts in the order of the ops, with each extent's root in its place."""
        rows = [
            [
                (*place, *ties.homes.get(name, (ABSENT, ties.numbers[name])), before, size)
                for place, name, before, size in ties.parts
            ]
            for ties in self._rules
        ]
        op, operand, dim, home, within, before, size = _stamped(rows, self._rule_of, 6)
        at_home = self._dims(op, home, within)
        factor = np.where(home == ABSENT, self.first_factor[op] + within, at_home)
        parts = np.stack((roots[self._dims(op, operand, dim)], roots[factor], before, size), 1)
        return list(dict.fromkeys(map(tuple, parts.tolist())))

    def _dims(self, op: Ints, operand: Ints, dim: Ints) -> Ints:
        dims: Ints = self._first_dim[self._first_operand[op] + operand] + dim
        return dims


class Factors:
    """The atoms of every extent, which is a tensor's dim or a factor that is no dim alone.

    Extents are numbered: first all dims, then the factors of each op's rule.
    """

    def __init__(self, flow: Flow, wanted: Iterable[DimCut] = ()) -> None:
        graph, self._shardings = flow.graph, flow.shardings
        firsts = starts_of(integers([len(tensor.shape) for tensor in graph.tensors])).tolist()
        self._first_dim: dict[str, int] = dict(zip(graph.tensor_by_name, firsts, strict=False))
        ties = _OpTies(flow, self._first_dim, firsts[-1])
        self._first_factor = dict(zip(self._shardings, ties.first_factor.tolist(), strict=False))
        equals = np.concatenate((ties.equals(), self._gradient_ties(graph)))
        roots = _components(int(ties.first_factor[-1]), *equals.T)
        self._root: list[int] = roots[: firsts[-1]].tolist()
        parts = ties.parts(roots)
        self._cuts: defaultdict[int, _Cuts] = defaultdict(_Cuts)
        for tensor in graph.tensors:
            if tensor.batch_dim is not None:
                batch = (1, tensor.shape[tensor.batch_dim])
                self._cuts[self._dim(tensor, tensor.batch_dim)] = _Cuts(solid=frozenset([batch]))
        self._settle(parts, _pass_solids)
        self._settle(parts, _exchange_cuts)
        # The rules' own cuts come first, so these cannot displace one.
        if more := [(self._dim(tensor, dim), outer) for tensor, dim, outer in wanted]:
            for root, outer in more:
                self._cuts[root] = self._cuts[root].with_cut(outer)
            self._settle(parts, _exchange_cuts)
        self._identities, self._atoms = _Sets(), cache(self._atoms_of)
        for whole, factor, before, size in parts:
            for outer, inner in _spans(self._cuts[factor].places, size):
                self._identities.join((whole, before * outer, inner), (factor, outer, inner))

    def of_factor(self, op: Op, factor: str, size: int) -> list[Atom]:
        ties = _ties(self._shardings[op.name])
        if (home := ties.homes.get(factor)) is None:
            return self._atoms(self._first_factor[op.name] + ties.numbers[factor], size)
        first = self._first_dim[(op.inputs + op.outputs)[home[0]]]
        return self._atoms(self._root[first + home[1]], size)

    def of_dim(self, tensor: Tensor, dim: int) -> list[Atom]:
        return self._atoms(self._dim(tensor, dim), tensor.shape[dim])

    def _dim(self, tensor: Tensor, dim: int) -> int:
        return self._root[self._first_dim[tensor.name] + dim]

    def _atoms_of(self, root: int, size: int) -> list[Atom]:
        return [
            Atom(outer, inner, self._identities.find((root, outer, inner)))
            for outer, inner in _spans(self._cuts[root].places, size)
        ]

    def _gradient_ties(self, graph: Graph) -> Ints:
        """Each dim of a parameter, beside that of its gradient."""
        pairs = [
            (self._first_dim[owner] + dim, self._first_dim[tensor.name] + dim)
            for tensor in graph.tensors
            if (owner := tensor.gradient_of)
            for dim in range(len(tensor.shape))
        ]
        return np.array(pairs, dtype=np.int64).reshape(-1, 2)

    def _settle(self, parts: list[_Part], exchange: _Exchange) -> None:
        """Lets each part's dim and factor tell each other what they know, until nothing changes."""
        cuts, exchange, is_settled = self._cuts, cache(exchange), False
        while not is_settled:
            is_settled = True
            for whole, factor, before, size in parts:
                known = cuts[whole], cuts[factor]
                if (learnt := exchange(*known, before, size)) != known:
                    (cuts[whole], cuts[factor]), is_settled = learnt, False


def _pass_solids(whole: _Cuts, factor: _Cuts, before: int, _: int) -> tuple[_Cuts, _Cuts]:
    """The batch stays one atom wherever it goes, so that all axes can cut it together."""
    spans = {(before * outer, size) for outer, size in factor.solid}
    return whole._replace(solid=whole.solid | spans), factor


def _exchange_cuts(whole: _Cuts, factor: _Cuts, before: int, size: int) -> tuple[_Cuts, _Cuts]:
    for cut in sorted({1, size} | factor.places):
        whole = whole.with_cut(before * cut)
    for cut in sorted(whole.places):
        if cut % before == 0 and size % (cut // before) == 0:
            factor = factor.with_cut(cut // before)
    return whole, factor


@lru_cache(maxsize=8192)
def _spans(cuts: frozenset[int], size: int) -> list[tuple[int, int]]:
    places = sorted({1, size} | cuts) if size > 1 else []
    return [(outer, following // outer) for outer, following in pairwise(places)]


def _stamped(rows: Sequence[Sequence[tuple[int, ...]]], kind_of: Ints, width: int) -> list[Ints]:
    """The rows of each item's kind, for all items in turn: the item, and then each column."""
    table = np.array([row for own in rows for row in own], dtype=np.int64).reshape(-1, width)
    starts = starts_of(integers(map(len, rows)))
    counts = np.diff(starts)[kind_of]
    return [np.arange(len(kind_of)).repeat(counts), *table[ranges(starts[kind_of], counts)].T]


def _components(count: int, first: Ints, second: Ints) -> Ints:
    """For each of so many items, the least that these pairs connect it with."""
    root = np.arange(count)
    while len(first):
        np.minimum.at(root, np.maximum(first, second), np.minimum(first, second))
        while not np.array_equal(above := root[root], root):
            root = above
        are_apart = root[first] != root[second]
        first, second = root[first[are_apart]], root[second[are_apart]]
    return root
