"""When recomputes run: which of them are still to come at a position of the backward pass."""

from bisect import bisect_right
from collections.abc import Sequence

from meshplan.solver.engines.program import ZERO, Sum
from meshplan.solver.model.symmetry import reads_of
from meshplan.solver.model.variables import Recomputes, Variables
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.space.flow import Node, Read


class Timing:
    """The expressions for when recomputes run, each made when a memory row first needs it."""

    def __init__(self, variables: Variables) -> None:
        self._variables, self._program = variables, variables.program
        self._flow = variables.space.flow
        self._ran: dict[tuple[Node, int], Sum] = {}
        self._waiting: dict[tuple[Recomputes, int], Sum] = {}
        self._earliest = variables.symmetry.earliest

    def reach(self, position: int) -> int:
        """The last position whose background gathers have started by this one."""
        return bisect_right(self._flow.ahead, position) - 1

    def waiting(self, nodes: Sequence[Node], position: int) -> Sum:
        """How many of these like nodes have a recompute that falls due after the position.

        waiting = r - has_run   for one node
        waiting <= r            for a class of several
        """
        like = self._variables.recomputes_of.get(nodes[0])
        if like is None:
            return ZERO
        if all(position < self._earliest[node] for node in nodes):
            return self._variables.recomputed(nodes)
        if len(like.nodes) == 1:
            return like.recomputed - self._has_run(nodes[0], position)
        # A count cannot tell which blocks are done, so the model may assume the best.
        if (like, position) not in self._waiting:
            count = self._variables.count(
                "waiting", len(like.nodes), lambda s: _count_waiting(like.nodes, position, s)
            )
            self._program.at_most(count, like.recomputed)
            self._waiting[like, position] = count
        return self._variables.subset(
            self._waiting[like, position],
            len(like.nodes),
            nodes,
            lambda schedule: _count_waiting(nodes, position, schedule),
        )

    def _first_chance(self, read: Read) -> int | None:
        return read.node.at if read.is_late else self._earliest.get(read.node)

    def _has_run(self, node: Node, position: int) -> Sum:
        """Whether a recompute has run: it has once any reader that needs its result is due.

        has_run = r and (for some read: it uses the result, and its node is due or has run)
        """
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
        if len(self._variables.recomputes_of[node].nodes) > 1:
            return []
        triggers = []
        for read in reads_of(node):
            by = self.reach(position) if read.leads else position
            first = self._first_chance(read)
            if first is not None and first <= by:
                if read.is_late and self._variables.pairs(read).keys() == {None}:
                    return [(read, by)]
                triggers.append((read, by))
        return triggers

    def _define(self, node: Node, position: int, triggers: list[tuple[Read, int]]) -> Sum:
        program, like = self._program, self._variables.recomputes_of[node]
        if len(like.nodes) > 1:
            return self._variables.count(
                "has_run", 1, lambda s: s.due.get(node, position + 1) <= position
            )
        calls = []
        for read, by in triggers:
            uses = self._uses_source(read)
            calls.append(uses if read.is_late else program.both(uses, self._ran[read.node, by]))
        return program.both(like.recomputed, program.any_of(calls))

    def _uses_source(self, read: Read) -> Sum:
        """Whether a late read needs the buffer itself, and is not served by a kept copy."""
        copies = self._variables.copies_of(read.buffer)
        ways = []
        for pair, used in self._variables.pairs(read).items():
            if pair is None or pair not in copies.made_early:
                ways.append(used)
            else:
                again = self._variables.made_late(copies, pair, [read.buffer])
                ways.append(self._program.both(used, again))
        return self._program.any_of(ways)


def _count_waiting(nodes: Sequence[Node], position: int, schedule: Schedule) -> int:
    return sum(schedule.due.get(node, position) > position for node in nodes)
