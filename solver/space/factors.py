"""Refines the rules' factors into atoms, so that a cut survives reshapes.

If one op flattens `b s` and the next calls the result `m`, then `m` has the atoms `b` and `s`.
"""

import math
from collections.abc import Hashable, Iterable
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from meshplan.schemas.graph import Op, Tensor
from meshplan.simulator.cost.strategies import Sharding
from meshplan.solver.space.flow import Flow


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


class _Part(NamedTuple):
    """A factor inside a dim that is a product."""

    whole: Hashable
    factor: Hashable
    before: int
    size: int


class _Ties(NamedTuple):
    """What a rule says of its operands' dims, each given as (operand, dim)."""

    homes: dict[str, tuple[int, int]]
    equals: list[tuple[tuple[int, int], tuple[int, int]]]
    parts: list[tuple[tuple[int, int], str, int, int]]


@lru_cache(maxsize=8192)
def _ties(sharding: Sharding) -> _Ties:
    """The ties of a rule. A factor's home is the first dim that is that factor alone."""
    ties, rule = _Ties({}, [], []), sharding.rule
    if rule is None:
        return ties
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


class Factors:
    """The atoms of every extent, which is a tensor's dim or a factor that is no dim alone."""

    def __init__(self, flow: Flow, wanted: Iterable[DimCut] = ()) -> None:
        graph, self._shardings = flow.graph, flow.shardings
        self._extents = _Sets()
        self._identities = _Sets()
        self._cuts: dict[Hashable, set[int]] = {}
        firsts = accumulate((len(tensor.shape) for tensor in graph.tensors), initial=0)
        self._first_dim = first = dict(zip(graph.tensor_by_name, firsts, strict=False))
        find = self._extents.find
        parts = [part for op in graph.ops for part in self._tie(op)]
        for tensor in graph.tensors:
            if tensor.gradient_of:
                for dim in range(len(tensor.shape)):
                    self._extents.join(first[tensor.gradient_of] + dim, first[tensor.name] + dim)
        parts = list(dict.fromkeys(_Part(find(w), find(f), b, s) for w, f, b, s in parts))
        self._solid: dict[Hashable, set[tuple[int, int]]] = {}
        for tensor in graph.tensors:
            if tensor.batch_dim is not None:
                batch = (1, tensor.shape[tensor.batch_dim])
                self._solid[find(first[tensor.name] + tensor.batch_dim)] = {batch}
        while any([self._pass_solids(part) for part in parts]):
            pass
        while any([self._exchange_cuts(part) for part in parts]):
            pass
        # The rules' own cuts come first, so these cannot displace one.
        if any([self._cut(find(first[t.name] + dim), outer) for t, dim, outer in wanted]):
            while any([self._exchange_cuts(part) for part in parts]):
                pass
        for whole, factor, before, size in parts:
            for outer, inner in self._spans(factor, size):
                self._identities.join((whole, before * outer, inner), (factor, outer, inner))

    def of_factor(self, op: Op, factor: str, size: int) -> list[Atom]:
        return self._atoms(self._extent(op, factor), size)

    def of_dim(self, tensor: Tensor, dim: int) -> list[Atom]:
        return self._atoms(self._first_dim[tensor.name] + dim, tensor.shape[dim])

    def _atoms(self, extent: Hashable, size: int) -> list[Atom]:
        root = self._extents.find(extent)
        return [
            Atom(outer, inner, self._identities.find((root, outer, inner)))
            for outer, inner in self._spans(root, size)
        ]

    def _spans(self, root: Hashable, size: int) -> list[tuple[int, int]]:
        if size <= 1:
            return []
        cuts = sorted({1, size} | self._cuts.get(root, set()))
        return [(outer, following // outer) for outer, following in pairwise(cuts)]

    def _extent(self, op: Op, factor: str) -> Hashable:
        home = _ties(self._shardings[op.name]).homes.get(factor)
        if home is None:
            return op.name, factor
        return self._first_dim[(op.inputs + op.outputs)[home[0]]] + home[1]

    def _tie(self, op: Op) -> list[_Part]:
        _, equals, parts = _ties(self._shardings[op.name])
        first = [self._first_dim[name] for name in op.inputs + op.outputs]
        for (home, home_dim), (operand, dim) in equals:
            self._extents.join(first[home] + home_dim, first[operand] + dim)
        return [
            _Part(first[operand] + dim, self._extent(op, factor), before, size)
            for (operand, dim), factor, before, size in parts
        ]

    def _pass_solids(self, part: _Part) -> bool:
        """The batch stays one atom wherever it goes, so that all axes can cut it together."""
        whole, factor, before, _ = part
        spans = {(before * outer, size) for outer, size in self._solid.get(factor, ())}
        is_new = not spans <= self._solid.setdefault(whole, set())
        self._solid[whole] |= spans
        return is_new

    def _exchange_cuts(self, part: _Part) -> bool:
        whole, factor, before, size = part
        inner = sorted({1, size} | self._cuts.get(factor, set()))
        added = [self._cut(whole, before * cut) for cut in inner]
        for cut in sorted(self._cuts.get(whole, ())):
            if cut % before == 0 and size % (cut // before) == 0:
                added.append(self._cut(factor, cut // before))
        return any(added)

    def _cut(self, root: Hashable, cut: int) -> bool:
        """Adds a cut unless it is known, or crosses another as 4 x 6 crosses 6 x 4."""
        cuts = self._cuts.setdefault(root, set())
        if cut in cuts or any(cut % other and other % cut for other in cuts):
            return False
        if any(outer < cut < outer * size for outer, size in self._solid.get(root, ())):
            return False
        cuts.add(cut)
        return True
