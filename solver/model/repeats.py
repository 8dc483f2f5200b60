"""The split-point variables: which ops run again, and which copies are made again.

Every variable is a count over like nodes or buffers. In an exact model all counts are of one.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from meshplan.schemas.layout import Layout
from meshplan.solver.engines.program import ZERO, Program, Sum, total
from meshplan.solver.model.scope import Scope
from meshplan.solver.model.sharding import ShardingVariables
from meshplan.solver.model.symmetry import kinship_of
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.space.flow import Buffer, Node, Read
from meshplan.solver.space.space import Decisions, Space

Route = tuple[Layout, Layout]


@dataclass(eq=False, repr=False)
class Cell:
    """Like forward nodes, and how many of them are recomputed."""

    nodes: list[Node]
    recomputed: Sum = ZERO


@dataclass(eq=False, repr=False)
class Family:
    """Kin, and how many of their copies each pass makes by each route."""

    buffers: list[Buffer]
    reads: list[list[Read]]
    made_early: dict[Route, Sum] = field(default_factory=dict)
    made_late: dict[Route, Sum] = field(default_factory=dict)


class RepeatVariables:
    def __init__(
        self, space: Space, scope: Scope, program: Program, sharding: ShardingVariables
    ) -> None:
        self._program, self._sharding = program, sharding
        self.kinship = kinship_of(space, scope)
        self._subsets: dict[Hashable, Sum] = {}
        self.cells = [self._cell(nodes) for nodes in self.kinship.cells]
        self.cell_of = {node: cell for cell in self.cells for node in cell.nodes}
        self.families = [Family(*kin) for kin in self.kinship.families]
        for family in self.families:
            self._copies(family)
            self._obey_pins(family)

    def family_of(self, buffer: Buffer) -> Family:
        return self.families[self.kinship.family_of[buffer]]

    def recomputed(self, nodes: Sequence[Node]) -> Sum:
        """How many of these nodes, which are of one cell, run again."""
        cell = self.cell_of.get(nodes[0])
        if cell is None:
            return ZERO
        return self.subset(
            cell.recomputed, len(cell.nodes), nodes, lambda s: sum(n in s.due for n in nodes)
        )

    def made_late(self, family: Family, route: Route, buffers: Sequence[Buffer]) -> Sum:
        count = family.made_late.get(route, ZERO)
        return self.subset(count, len(family.buffers), buffers, _late_copies(buffers, route))

    def subset(
        self,
        count: Sum,
        size: int,
        members: Sequence[Hashable],
        true_count: Callable[[Schedule], int],
    ) -> Sum:
        """The part of a count over `size` things that falls on some of them, whichever that is."""
        if len(members) == size or not count:
            return count
        key: Hashable = (count.key, tuple(members))
        if key not in self._subsets:
            part = self._count(len(members), true_count)
            self._program.at_most(part, count)
            self._program.at_most(count - (size - len(members)), part)
            self._subsets[key] = part
        return self._subsets[key]

    def decode(self, values: Sequence[int], labels: tuple[int, ...]) -> Decisions:
        """A count goes to the earliest blocks, whose results are held longest."""
        recomputed = (n for cell in self.cells for n in cell.nodes[: cell.recomputed.at(values)])
        repeated = (
            (buffer, route[1])
            for family in self.families
            for route, count in family.made_late.items()
            if route in family.made_early and family.made_early[route].at(values)
            for buffer in family.buffers[: count.at(values)]
        )
        return Decisions(labels, frozenset(recomputed), frozenset(repeated))

    def _count(self, upper: int, true_count: Callable[[Schedule], int]) -> Sum:
        return self._program.variable(upper, lambda _, schedule: true_count(schedule))

    def _cell(self, nodes: list[Node]) -> Cell:
        return Cell(nodes, self._count(len(nodes), lambda s: sum(n in s.due for n in nodes)))

    def _copies(self, family: Family) -> None:
        """One payment per copy, however many readers share it; and one more if it is not kept."""
        program, size = self._program, len(family.buffers)
        early: defaultdict[Route, list[Sum]] = defaultdict(list)
        late: defaultdict[Route, list[Sum]] = defaultdict(list)
        for reads in family.reads:
            pairs = self._sharding.pairs(reads[0])
            if pairs.keys() <= {None}:
                continue
            for route, count in program.spread(self._late_runs(reads), pairs).items():
                if route and count:
                    late[route].append(count)
                if route and not reads[0].is_late:
                    early[route].append(pairs[route])
        family.made_early = {route: program.at_least(uses, 1) for route, uses in early.items()}
        for route, needs in late.items():
            if route not in early:
                family.made_late[route] = program.at_least(needs, size)
                continue
            again = self._count(size, _late_copies(family.buffers, route))
            keepable = total({use.key: use for use in early[route]}.values()) * size
            for need in {need.key: need for need in needs}.values():
                program.at_most(need - keepable, again)
            family.made_late[route] = again
            for use in early[route] if family.buffers[0].is_moved_once else ():
                program.at_most(again + use * size, size)

    def _obey_pins(self, family: Family) -> None:
        """Where a result may not be kept for a late reader, that reader calls for its recompute."""
        buffer, program = family.buffers[0], self._program
        if buffer.may_be_split_point:
            return
        remade = self.recomputed([buffer.writer for buffer in family.buffers if buffer.writer])
        for reads in family.reads:
            if not (reads[0].is_late and buffer.may_be_kept):
                direct = program.spread(self._late_runs(reads), self._sharding.pairs(reads[0]))
                program.at_most(direct.get(None, ZERO), remade)
        for again in () if buffer.may_be_kept else family.made_late.values():
            program.at_most(again, remade)

    def _late_runs(self, reads: list[Read]) -> Sum:
        return Sum(len(reads)) if reads[0].is_late else self.recomputed([r.node for r in reads])


def _late_copies(buffers: Sequence[Buffer], route: Route) -> Callable[[Schedule], int]:
    def count(schedule: Schedule) -> int:
        if schedule.layouts.rest(buffers[0]) != route[0]:
            return 0
        return sum((buffer, route[1]) in schedule.made_late for buffer in buffers)

    return count
