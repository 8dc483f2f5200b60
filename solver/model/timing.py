"""When recomputes run: which of them are still to come at a position of the backward pass."""

from bisect import bisect_right
from collections.abc import Sequence

from meshplan.solver.engines.program import ZERO, Program, Sum
from meshplan.solver.model.repeats import Cell, RepeatVariables
from meshplan.solver.model.sharding import ShardingVariables
from meshplan.solver.model.symmetry import reads_of
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.space.flow import Node, Read
from meshplan.solver.space.space import Space


class TimingVariables:
    def __init__(
        self, space: Space, program: Program, sharding: ShardingVariables, repeats: RepeatVariables
    ) -> None:
        self._flow, self._program = space.flow, program
        self._sharding, self._repeats = sharding, repeats
        self._ran: dict[tuple[Node, int], Sum] = {}
        self._counted: dict[tuple[Cell, int], Sum] = {}
        self._earliest = repeats.kinship.earliest

    def reach(self, position: int) -> int:
        """The last position whose background gathers have started by this one."""
        return bisect_right(self._flow.ahead, position) - 1

    def waiting(self, nodes: Sequence[Node], position: int) -> Sum:
        """How many of these like nodes have a recompute that falls due after the position."""
        cell = self._repeats.cell_of.get(nodes[0])
        if cell is None:
            return ZERO
        if all(position < self._earliest[node] for node in nodes):
            return self._repeats.recomputed(nodes)
        if len(cell.nodes) == 1:
            return cell.recomputed - self._has_run(nodes[0], position)
        # A count cannot tell which blocks are done, so the model may assume the best.
        if (cell, position) not in self._counted:
            count = self._program.variable(
                len(cell.nodes), lambda _, s: _count_waiting(cell.nodes, position, s)
            )
            self._program.at_most(count, cell.recomputed)
            self._counted[cell, position] = count
        return self._repeats.subset(
            self._counted[cell, position],
            len(cell.nodes),
            nodes,
            lambda schedule: _count_waiting(nodes, position, schedule),
        )

    def _first_chance(self, read: Read) -> int | None:
        return read.node.at if read.is_late else self._earliest.get(read.node)

    def _has_run(self, node: Node, position: int) -> Sum:
        """A recompute has run once any reader that needs its result has fallen due."""
        # Chains of recomputes are as long as the model is deep, too long for recursion.
        stack = [(node, position)]
        while stack:
            key = stack[-1]
            if key in self._ran:
                stack.pop()
                continue
            triggers = self._triggers(*key)
            missing = [
                (read.node, by) for read, by in triggers
                if not read.is_late and (read.node, by) not in self._ran
            ]  # fmt: skip
            if missing:
                stack += missing
            else:
                self._ran[key] = self._define(*key, triggers)
        return self._ran[node, position]

    def _triggers(self, node: Node, position: int) -> list[tuple[Read, int]]:
        """The reads that may have called for the node by the position, each with its deadline."""
        if len(self._repeats.cell_of[node].nodes) > 1:
            return []
        triggers = []
        for read in reads_of(node):
            by = self.reach(position) if read.leads else position
            first = self._first_chance(read)
            if first is not None and first <= by:
                if read.is_late and self._sharding.pairs(read).keys() == {None}:
                    return [(read, by)]
                triggers.append((read, by))
        return triggers

    def _define(self, node: Node, position: int, triggers: list[tuple[Read, int]]) -> Sum:
        program, cell = self._program, self._repeats.cell_of[node]
        if len(cell.nodes) > 1:
            return program.variable(1, lambda _, s: s.due.get(node, position + 1) <= position)
        calls = []
        for read, by in triggers:
            uses = self._uses_source(read)
            calls.append(uses if read.is_late else program.both(uses, self._ran[read.node, by]))
        return program.both(cell.recomputed, program.any_of(calls))

    def _uses_source(self, read: Read) -> Sum:
        """Whether a late read needs the buffer itself, and is not served by a kept copy."""
        family = self._repeats.family_of(read.buffer)
        ways = []
        for route, used in self._sharding.pairs(read).items():
            if route is None or route not in family.made_early:
                ways.append(used)
            else:
                again = self._repeats.made_late(family, route, [read.buffer])
                ways.append(self._program.both(used, again))
        return self._program.any_of(ways)


def _count_waiting(nodes: Sequence[Node], position: int, schedule: Schedule) -> int:
    return sum(schedule.due.get(node, position) > position for node in nodes)
