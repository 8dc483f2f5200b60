"""The subspaces that the stages solve, and how long a model of each would take."""

import math
from collections import Counter

from meshplan.schemas.layout import Layout
from meshplan.solver.heuristics.checkpoints import checkpointed, interior
from meshplan.solver.model.subspace import Domains, Subspace, pair_count
from meshplan.solver.search.parameters import Parameters
from meshplan.solver.space.flow import Node
from meshplan.solver.space.labels import Label
from meshplan.solver.space.space import Decisions, Space


class Subspaces:
    """Three models of the whole space, and narrower ones around some decisions.

    `exact` has variables for each block, `aggregated` one count over all blocks, and `ends_apart`
    counts the first and last block apart, since most peaks lie there. Without repeated blocks
    they are the same.
    """

    def __init__(self, space: Space, parameters: Parameters) -> None:
        self._space, self._parameters = space, parameters
        self.has_blocks = bool(space.blocks.part_of)
        self.has_layouts = any(len(group.labels) > 1 for group in space.groups)
        self.exact = exact = Subspace.everything(space)
        self.has_many_layouts = self.has_layouts and (
            sum(len(costs.runs) for costs in space.costs.values()) > parameters.few_labels
            or pair_count(space, exact.domains) > parameters.few_pairs
        )
        self.aggregated = exact._replace(partition=dict.fromkeys(space.blocks.part_of, 0) or None)
        self.ends_apart = exact._replace(partition=_ends_apart(space) or None)
        is_small = len(exact.repeatable) <= parameters.most_unaggregated_nodes
        self.is_simple = is_small and not self.has_blocks
        self.finest_affordable = exact if is_small else self.ends_apart
        self._is_small = is_small
        self._block_count = max(Counter(space.blocks.part_of.values()).values(), default=1)
        # Keeping the tensors between blocks keeps each recompute, and so each row, local.
        regions = {node: space.blocks.block_of.get(node) for node in space.flow.nodes}
        local = interior(regions) if self.has_blocks else checkpointed(space)["block"]
        self._local = frozenset(local)

    def around(self, decisions: Decisions, whole: Subspace) -> Subspace:
        """Those layouts, with recomputes that stay within their block."""
        repeatable = self._local if whole.partition else self._local | decisions.recomputed
        return whole.with_labels(decisions.labels)._replace(repeatable=repeatable)

    def within(self, domains: Domains) -> Subspace:
        """A few labels, with as many recomputes as are quick to solve for."""
        repeatable = self.exact.repeatable if self.is_simple else self._local
        return self.finest_affordable._replace(domains=domains, repeatable=repeatable)

    def along(self, axis: int, labels: tuple[int, ...]) -> Subspace:
        """The labels that differ from these on one mesh axis only."""

        def elsewhere(label: Label) -> list[Layout]:
            return [(*layout[:axis], *layout[axis + 1 :]) for layout in label.strategy]

        domains = [
            [
                at
                for at, other in enumerate(g.labels)
                if elsewhere(other) == elsewhere(g.labels[own])
            ]
            for g, own in zip(self._space.groups, labels, strict=True)
        ]
        subspace = self.aggregated._replace(domains=domains)
        is_slow = self._has_long_chains(subspace)
        return subspace._replace(repeatable=self._local) if is_slow else subspace

    def is_large(self, subspace: Subspace) -> bool:
        """Whether the simplex method may be too slow for a model."""
        return pair_count(self._space, subspace.domains) > self._parameters.many_pairs

    def simplex_s(self, subspace: Subspace) -> float:
        """How long the simplex method gets, before the first-order method takes over."""
        if not self.is_large(subspace):
            return math.inf
        return self._parameters.simplex_s_per_pair * pair_count(self._space, subspace.domains)

    def relaxing_s(self, subspace: Subspace) -> float:
        """The least that building an aggregated model and a bound from its relaxation take."""
        if not self.is_large(subspace):
            return self.least_s(subspace)
        tuning, count = self._parameters, pair_count(self._space, subspace.domains)
        return tuning.large_s_per_pair * count * (1 if subspace.is_rough else tuning.rows_factor)

    def least_s(self, subspace: Subspace) -> float:
        """The same for any model and the simplex method. Building cannot be interrupted."""
        tuning = self._parameters

        def for_pairs(count: float) -> float:
            return tuning.s_per_pair * count * max(1, count / tuning.easy_pairs)

        count = pair_count(self._space, subspace.domains)
        if self._has_long_chains(subspace):
            least_s = for_pairs(tuning.long_chain_factor * count)
        else:
            least_s = tuning.rows_factor * for_pairs(count)
        if subspace.partition:
            least_s *= 1 if subspace.partition is self.aggregated.partition else 3
        elif self.has_blocks:
            least_s *= self._block_count
            least_s += tuning.s_per_exact_node * len(self._space.flow.nodes)
        return least_s

    def _has_long_chains(self, subspace: Subspace) -> bool:
        """Whether a memory row has to follow recomputes, one by one, through the whole model."""
        return not (subspace.partition or self._is_small or subspace.repeatable == self._local)


def _ends_apart(space: Space) -> dict[Node, int]:
    """A partition into the first block, the last, and all between."""
    blocks = {node: space.blocks.block_of[node] for node in space.blocks.part_of}
    numbers: dict[str, set[int]] = {}
    for family, number in blocks.values():
        numbers.setdefault(family, set()).add(number)
    ends = {family: (min(found), max(found)) for family, found in numbers.items()}
    return {
        node: (number > ends[family][0]) + (number == ends[family][1])
        for node, (family, number) in blocks.items()
    }
