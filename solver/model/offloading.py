"""The joint model's constraints on what waits on the host. The symbols are those of `variables`."""

import math
from collections import defaultdict
from collections.abc import Iterable

from meshplan.simulator.cost.layouts import local_bytes
from meshplan.solver.engines.program import Sum, total, weighted
from meshplan.solver.model.variables import Copies, Recomputes, Variables
from meshplan.solver.space.flow import Node
from meshplan.solver.space.offloads import Window

# For so many of the largest sizes in a stretch, its row is also written in units of that size.
MOST_ROUNDED_ROWS = 8


class OffloadConstraints:
    """Writes the rows for the host and its link."""

    def __init__(self, variables: Variables) -> None:
        self._variables, self._program = variables, variables.program
        self._space, self._offloads = variables.space, variables.space.offloads

    def add_all(self) -> None:
        """The list of the families, under what each holds for."""
        offloading = [copies for copies in self._variables.copies if copies.offloaded]
        for copies in offloading:
            self.part_has_room(copies)
            self.no_blocker_is_recomputed(copies)
        for window in self._offloads.windows if offloading else ():
            self.link_carries_them(window)
        self.host_holds_them(offloading)

    def part_has_room(self, copies: Copies) -> None:
        """A result is offloaded only if its part has room on the link.

        f[k] <= sum over the class's buffers of o[their part]
        """
        parts = (self._offloads.part_of[buffer] for buffer in copies.offloadable)
        has_room = total([self._variables.has_room[part] for part in parts])
        self._program.at_most(copies.offloaded, has_room)

    def no_blocker_is_recomputed(self, copies: Copies) -> None:
        """A result is not both offloaded and recomputed, nor asked for while it is away.

        f[k] + r[the blockers] <= n   for each class of blockers
        """
        blocking: defaultdict[Recomputes, dict[Node, None]] = defaultdict(dict)
        for buffer in copies.offloadable:
            blockers = sorted(self._offloads.trips[buffer].blockers, key=lambda node: node.index)
            one_each = {self._variables.recomputes_of.get(node): node for node in blockers}
            for like, node in one_each.items():
                if like:
                    blocking[like][node] = None
        for nodes in blocking.values():
            recomputed = self._variables.recomputed(list(nodes))
            self._program.at_most(copies.offloaded + recomputed, len(copies.offloadable))

    def link_carries_them(self, window: Window) -> None:
        """What travels in a stretch is done by its end.

        sum over parts of count * size * o <= room
        """
        terms = []
        for part, count in window.parts:
            buffer, has_room = self._offloads.parts[part][0], self._variables.has_room[part]
            for size_bytes, chosen in self._variables.by_size(buffer, has_room).items():
                # Without this, a fraction of a result that is too large would seem to fit.
                if count * size_bytes > window.room_bytes:
                    self._program.at_most(chosen, 0)
                else:
                    terms.append((count * size_bytes, chosen))
        self._within(terms, window.room_bytes)
        for unit_bytes in sorted({size for size, _ in terms}, reverse=True)[:MOST_ROUNDED_ROWS]:
            self.link_carries_whole_results(terms, window.room_bytes, unit_bytes)
        self.large_result_excludes_others(terms, window.room_bytes)

    def link_carries_whole_results(
        self, terms: list[tuple[int, Sum]], room_bytes: int, unit_bytes: int
    ) -> None:
        """The same row in whole units, so that no fraction of a result fills what room is left.

        A result of over half the room also takes what is left beside it but too small for a unit.
        This is Carlier, Clautiaux and Moukrim's dual feasible function.
        """
        units = room_bytes // unit_bytes

        def weight(size_bytes: int) -> int:
            if 2 * size_bytes > room_bytes:
                return units - (room_bytes - size_bytes) // unit_bytes
            return size_bytes // unit_bytes

        self._program.at_most(weighted([(weight(size), on) for size, on in terms]), units)

    def large_result_excludes_others(self, terms: list[tuple[int, Sum]], room_bytes: int) -> None:
        """Of a small result and those of over half the room that it cannot join, one travels.

        o[small] + sum of o[large] <= 1
        """
        large = [(size_bytes, on) for size_bytes, on in terms if 2 * size_bytes > room_bytes]
        for size_bytes, on in terms:
            rivals = [
                other for other_bytes, other in large if size_bytes + other_bytes > room_bytes
            ]
            if rivals and 2 * size_bytes <= room_bytes:
                self._program.at_most(total([on, *rivals]), 1)

    def host_holds_them(self, offloading: list[Copies]) -> None:
        """The host holds the state that rests there, and what all passes in flight offload.

        sum of state bytes[g, l] * x[g, l] + in_flight * sum of size * f <= the host's memory
        """
        space, variables = self._space, self._variables
        if (host := space.host) is None:
            return
        terms = [
            (count * host.held_bytes(local_bytes(tensor, port.layouts[label], space.mesh)), chosen)
            for tensor, port, count in space.host_state_kinds
            for label, chosen in variables.label[port.group.index].items()
        ]
        terms += [
            (space.flow.in_flight * host.held_bytes(size_bytes), count)
            for copies in offloading
            for size_bytes, count in variables.by_size(copies.buffers[0], copies.offloaded).items()
        ]
        self._within(terms, host.memory_bytes)

    def _within(self, terms: Iterable[tuple[int, Sum]], limit_bytes: int) -> None:
        """In units of the sizes' common divisor, so that the row is both exact and small."""
        terms = list(terms)
        unit = math.gcd(*(size_bytes for size_bytes, _ in terms)) or 1
        used = weighted([(size_bytes // unit, count) for size_bytes, count in terms])
        if self._program.highest(used) > limit_bytes // unit:
            self._program.at_most(used, limit_bytes // unit)
