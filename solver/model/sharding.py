"""The layout variables: a label per group, and a pair of layouts per edge."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import TypeVar

from meshplan.schemas.layout import Layout
from meshplan.solver.engines.program import ONE, Program, Sum, total
from meshplan.solver.model.scope import Scope
from meshplan.solver.space.flow import Read
from meshplan.solver.space.groups import Group, Port
from meshplan.solver.space.space import Edge, Space

Key = TypeVar("Key", bound=Hashable)

Pair = tuple[Layout, Layout] | None
"""The layout in which a buffer lies and the one that a reader wants; None if they are equal."""


class ShardingVariables:
    def __init__(self, space: Space, scope: Scope, program: Program) -> None:
        self._space, self._program = space, program
        self._slack_s = math.inf
        domains = self._affordable(scope)
        self.labels = [self._one_hot(group, domains[group.index]) for group in space.groups]
        self._pairs = {ports: self._transport(*ports, edge) for ports, edge in space.edges.items()}

    def cases(self, group: Group, key_of: Callable[[int], Key]) -> dict[Key, Sum]:
        """The group's labels, merged where they have one key."""
        merged: defaultdict[Key, list[Sum]] = defaultdict(list)
        for label, chosen in self.labels[group.index].items():
            merged[key_of(label)].append(chosen)
        return {key: total(parts) if len(merged) > 1 else ONE for key, parts in merged.items()}

    def pairs(self, read: Read) -> dict[Pair, Sum]:
        return self._pairs[self._space.rests[read.buffer], self._space.wants[read]]

    def _affordable(self, scope: Scope) -> Sequence[Sequence[int]]:
        """Drops the labels whose own ops already take longer than the plan to beat."""
        if scope.beats_s is None:
            return scope.domains
        times = [
            {label: group_times[label] for label in domain}
            for group_times, domain in zip(self._space.label_times, scope.domains, strict=True)
        ]
        least = [min(group_times.values()) for group_times in times]
        self._slack_s = max(0.0, scope.beats_s * (1 + 1e-9) - sum(least))
        return [
            [label for label, time_s in group_times.items() if time_s - best <= self._slack_s]
            for group_times, best in zip(times, least, strict=True)
        ]

    def _one_hot(self, group: Group, domain: Sequence[int]) -> dict[int, Sum]:
        if len(domain) == 1:
            return {domain[0]: ONE}

        def chosen(label: int) -> Sum:
            return self._program.variable(1, lambda _, s: s.decisions.labels[group.index] == label)

        labels = {label: chosen(label) for label in domain}
        self._program.equal(total(labels.values()), 1)
        return labels

    def _transport(self, source: Port, target: Port, edge: Edge) -> dict[Pair, Sum]:
        """Pair variables whose row and column sums equal the labels: a tight relaxation."""
        is_allowed = cache(self._allowed_pairs(edge))
        rests = self.cases(source.group, source.layouts.__getitem__)
        wants = self.cases(target.group, target.layouts.__getitem__)
        if source.group is target.group:
            joint = self.cases(source.group, lambda at: (source.layouts[at], target.layouts[at]))
        elif len(rests) == 1 or len(wants) == 1:
            joint = {
                (a, b): wants[b] if len(rests) == 1 else rests[a] for a in rests for b in wants
            }
        else:
            joint = {
                (a, b): self._pair_variable(rests[a], wants[b])
                for a in rests
                for b in wants
                if is_allowed(a, b)
            }
            for side, cases in enumerate((rests, wants)):
                parts: dict[Layout, list[Sum]] = {layout: [] for layout in cases}
                for pair, used in joint.items():
                    parts[pair[side]].append(used)
                for layout, chosen in cases.items():
                    self._program.equal(total(parts[layout]), chosen)
        pairs: dict[Pair, Sum] = {}
        for (a, b), used in joint.items():
            if not is_allowed(a, b):
                self._program.equal(used, 0)
            elif a != b:
                pairs[a, b] = used
        if direct := [used for (a, b), used in joint.items() if a == b]:
            pairs[None] = total(direct) if pairs else ONE
        return pairs

    def _pair_variable(self, rests: Sum, wants: Sum) -> Sum:
        return self._program.variable(1, lambda values, _: rests.at(values) * wants.at(values))

    def _allowed_pairs(self, edge: Edge) -> Callable[[Layout, Layout], bool]:
        """An update needs the tensor itself; a copy needs a route that costs at most the slack."""
        must_be_direct, kinds = edge

        def is_allowed(source: Layout, target: Layout) -> bool:
            if source == target:
                return True
            if must_be_direct or not all(router.connects(source, target) for router, _ in kinds):
                return False
            least_s = 0.0
            for (router, is_background), count in kinds.items() if self._slack_s < math.inf else ():
                price = router.route(source, target).price
                least_s += count * (price.local_s if is_background else price.total_s)
            return least_s <= self._slack_s

        return is_allowed
