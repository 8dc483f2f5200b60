"""The joint model's variables, and the expressions that follow directly from them.

    label[g, l]       x   0 or 1   group g takes label l
    pair[e, a, b]     y   0 or 1   on edge e, the buffer lies in layout a and is wanted in b
    recomputed[c]     r   0 to n   how many of the n nodes of class c run again in backward
    made_early[k, p]  w   0 or 1   forward reshards the buffers of class k by the pair p
    made_late[k, p]   z   0 to n   for how many of its n buffers backward does so
    offloaded[k]      f   0 to n   how many of its n buffers wait on the host
    has_room[q]       o   0 or 1   the offloads of part q have room on the link

A class is a symmetry class; in an exact model, n is 1. A variable with only one possible value is
a constant, and one that equals an expression in others is that expression.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, TypeVar

from meshplan.schemas.layout import Layout
from meshplan.solver.engines.program import ONE, ZERO, IntegerProgram, Sum, total
from meshplan.solver.model.subspace import Domains, Subspace
from meshplan.solver.model.symmetry import symmetry_of
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.space.flow import Buffer, Node, Read
from meshplan.solver.space.groups import Group, Port
from meshplan.solver.space.space import Costs, Decisions, PortEdge, RunCost, Space

Case = TypeVar("Case", bound=Hashable)

Pair = tuple[Layout, Layout]
"""The layout in which a buffer lies, and the one that a reader wants."""


class EdgePairs(NamedTuple):
    """The y of one edge.

    `ends` has the x of each layout at its two ends, unless the y are just sums of x. `usable` has
    the y that are allowed, and under None the sum of those that need no reshard.
    """

    pair: dict[Pair, Sum]
    ends: tuple[dict[Layout, Sum], ...]
    usable: dict[Pair | None, Sum]
    forbidden: list[Sum]


@dataclass(eq=False, repr=False)
class Recomputes:
    """A class of forward nodes, with its r."""

    nodes: list[Node]
    recomputed: Sum


@dataclass(eq=False, repr=False)
class Copies:
    """A class of buffers, with its f, and the w and z that their constraints define."""

    buffers: list[Buffer]
    reads: list[list[Read]]
    made_early: dict[Pair, Sum] = field(default_factory=dict)
    made_late: dict[Pair, Sum] = field(default_factory=dict)
    offloadable: list[Buffer] = field(default_factory=list)
    offloaded: Sum = ZERO


class Variables:
    """Declares the variables of a subspace in a new program."""

    def __init__(self, space: Space, subspace: Subspace) -> None:
        self.space, self.symmetry = space, symmetry_of(space, subspace)
        self.program: IntegerProgram[Schedule] = IntegerProgram()
        self._subsets: dict[Hashable, Sum] = {}
        self._prices: dict[Costs, dict[RunCost, Sum]] = {}
        domains, self._slack_s = _fast_enough(space, subspace)
        self.label = [self._labels(group, domains[group.index]) for group in space.groups]
        self.edges = {ports: self._pairs(*ports, edge) for ports, edge in space.edges.items()}
        self.recomputes = [
            Recomputes(nodes, self.count("recomputed", len(nodes), _recomputed_among(nodes)))
            for nodes in self.symmetry.node_classes
        ]
        self.recomputes_of = {node: like for like in self.recomputes for node in like.nodes}
        self.copies = [Copies(*like) for like in self.symmetry.buffer_classes]
        self.has_room: list[Sum] = []
        if subspace.may_offload and space.offloads.parts:
            self._declare_offloads()

    def cases(self, group: Group, case_of: Callable[[int], Case]) -> dict[Case, Sum]:
        """The group's x, added up over the labels of each case."""
        merged: defaultdict[Case, list[Sum]] = defaultdict(list)
        for label, chosen in self.label[group.index].items():
            merged[case_of(label)].append(chosen)
        return {case: total(parts) if len(merged) > 1 else ONE for case, parts in merged.items()}

    def by_cost(self, node: Node, count: Sum) -> dict[RunCost, Sum]:
        """A count times the x of each price that the node can have."""
        costs = self.space.costs[node]
        if costs not in self._prices:
            self._prices[costs] = self.cases(costs.group, costs.runs.__getitem__)
        return self.program.spread(count, self._prices[costs])

    def by_size(self, buffer: Buffer, count: Sum) -> dict[int, Sum]:
        """A count times the x of each size that a result can have."""
        assert buffer.writer is not None
        costs = self.space.costs[buffer.writer]
        sizes = self.cases(costs.group, lambda at: costs.runs[at].output_bytes[buffer.output])
        return self.program.spread(count, sizes)

    def pairs(self, read: Read) -> dict[Pair | None, Sum]:
        """The usable y of a read's edge."""
        return self.edges[self.space.rests[read.buffer], self.space.wants[read]].usable

    def copies_of(self, buffer: Buffer) -> Copies:
        return self.copies[self.symmetry.buffer_class_of[buffer]]

    def recomputed(self, nodes: Sequence[Node]) -> Sum:
        """How many of these nodes, which are of one class, run again."""
        like = self.recomputes_of.get(nodes[0])
        if like is None:
            return ZERO
        return self.subset(like.recomputed, len(like.nodes), nodes, _recomputed_among(nodes))

    def made_late(self, copies: Copies, pair: Pair, buffers: Sequence[Buffer]) -> Sum:
        """How many of these buffers, which are of one class, backward reshards by the pair."""
        count = copies.made_late.get(pair, ZERO)
        return self.subset(count, len(copies.buffers), buffers, made_late_among(buffers, pair))

    def offloaded(self, copies: Copies, buffers: Sequence[Buffer]) -> Sum:
        """How many of these offloadable buffers, which are of one class, wait on the host."""
        size = len(copies.offloadable)
        return self.subset(copies.offloaded, size, buffers, _offloaded_among(buffers))

    def count(self, name: str, upper: int, true_count: Callable[[Schedule], int]) -> Sum:
        """A new variable, whose value in a schedule is `true_count`."""
        return self.program.variable(name, upper, lambda _, schedule: true_count(schedule))

    def subset(
        self,
        count: Sum,
        size: int,
        members: Sequence[Hashable],
        true_count: Callable[[Schedule], int],
    ) -> Sum:
        """The part s of a count over `size` things that falls on some of them.

        count - (size - members) <= s <= count
        """
        if len(members) == size or not count:
            return count
        key: Hashable = (count.key, tuple(members))
        if key not in self._subsets:
            part = self._subsets[key] = self.count("subset", len(members), true_count)
            self.program.at_most(part, count)
            self.program.at_most(count - (size - len(members)), part)
        return self._subsets[key]

    def decode(self, values: Sequence[int]) -> Decisions:
        """A solution's decisions. A count goes to the earliest blocks, which hold longest."""
        labels = tuple(
            next(label for label, chosen in group.items() if chosen.at(values))
            for group in self.label
        )
        recomputed = {n for c in self.recomputes for n in c.nodes[: c.recomputed.at(values)]}
        trips, part_of = self.space.offloads.trips, self.space.offloads.part_of
        offloaded: list[Buffer] = []
        for copies in self.copies:
            free = (
                buffer
                for buffer in copies.offloadable
                if self.has_room[part_of[buffer]].at(values)
                and recomputed.isdisjoint(trips[buffer].blockers)
            )
            offloaded += islice(free, copies.offloaded.at(values))
        repeated = (
            (buffer, pair[1])
            for copies in self.copies
            for pair, count in copies.made_late.items()
            if pair in copies.made_early and copies.made_early[pair].at(values)
            for buffer in copies.buffers[: count.at(values)]
        )
        return Decisions(labels, frozenset(recomputed), frozenset(repeated), frozenset(offloaded))

    def _declare_offloads(self) -> None:
        offloads = self.space.offloads
        self.has_room = [self.count("has_room", 1, _offloaded_among(p)) for p in offloads.parts]
        for copies in self.copies:
            if buffers := [buffer for buffer in copies.buffers if buffer in offloads.trips]:
                copies.offloadable = buffers
                copies.offloaded = self.count("offloaded", len(buffers), _offloaded_among(buffers))

    def _labels(self, group: Group, domain: Sequence[int]) -> dict[int, Sum]:
        def chosen(label: int) -> Sum:
            return self.count("label", 1, lambda s: s.layouts.labels[group.index] == label)

        return {label: chosen(label) if len(domain) > 1 else ONE for label in domain}

    def _pairs(self, source: Port, target: Port, edge: PortEdge) -> EdgePairs:
        def both(first: Sum, second: Sum) -> Sum:
            return self.program.variable("pair", 1, lambda at, _: first.at(at) * second.at(at))

        rests = self.cases(source.group, source.layouts.__getitem__)
        wants = self.cases(target.group, target.layouts.__getitem__)
        ends: tuple[dict[Layout, Sum], ...] = ()
        if source.group is target.group:
            pair = self.cases(source.group, lambda at: (source.layouts[at], target.layouts[at]))
        elif len(rests) == 1 or len(wants) == 1:
            pair = {(a, b): wants[b] if len(rests) == 1 else rests[a] for a in rests for b in wants}
        else:
            ends = (rests, wants)
            pair = {
                (a, b): both(rests[a], wants[b])
                for a in rests
                for b in wants
                if a == b or self._may_reshard(edge, a, b)
            }
        usable: dict[Pair | None, Sum] = {}
        direct, forbidden = [], []
        for (a, b), used in pair.items():
            if a == b:
                direct.append(used)
            elif ends or self._may_reshard(edge, a, b):
                usable[a, b] = used
            else:
                forbidden.append(used)
        if direct:
            usable[None] = total(direct) if usable else ONE
        return EdgePairs(pair, ends, usable, forbidden)

    def _may_reshard(self, edge: PortEdge, source: Layout, target: Layout) -> bool:
        """An update needs the tensor itself; a copy needs a route that costs at most the slack."""
        least_s = 0.0
        for (router, is_background), count in edge.buffers.items():
            if edge.has_update or not router.connects(source, target):
                return False
            price = router.route(source, target).price
            least_s += count * (price.local_s if is_background else price.total_s)
        return least_s <= self._slack_s


def made_late_among(buffers: Sequence[Buffer], pair: Pair) -> Callable[[Schedule], int]:
    """Counts the buffers that a schedule reshards by the pair in backward."""

    def count(schedule: Schedule) -> int:
        if schedule.layouts.rest(buffers[0]) != pair[0]:
            return 0
        return sum((buffer, pair[1]) in schedule.made_late for buffer in buffers)

    return count


def _recomputed_among(nodes: Sequence[Node]) -> Callable[[Schedule], int]:
    return lambda schedule: sum(node in schedule.due for node in nodes)


def _offloaded_among(buffers: Sequence[Buffer]) -> Callable[[Schedule], int]:
    return lambda schedule: sum(buffer in schedule.offloaded for buffer in buffers)


def _fast_enough(space: Space, subspace: Subspace) -> tuple[Domains, float]:
    """The labels whose own ops leave a chance of `beats_s`, and the time to spare at best."""
    if subspace.beats_s is None:
        return subspace.domains, math.inf
    times = [
        {label: group_times[label] for label in domain}
        for group_times, domain in zip(space.label_times, subspace.domains, strict=True)
    ]
    least = [min(group_times.values()) for group_times in times]
    slack_s = max(0.0, subspace.beats_s * (1 + 1e-9) - sum(least))
    domains = [
        [label for label, time_s in group_times.items() if time_s - best <= slack_s]
        for group_times, best in zip(times, least, strict=True)
    ]
    return domains, slack_s
