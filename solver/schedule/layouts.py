"""What follows from the labels alone: the sizes, the times, and which reads need a copy."""

from functools import cached_property

import numpy as np

from meshplan.schemas.layout import Layout
from meshplan.simulator.cost.layouts import local_bytes
from meshplan.simulator.cost.routes import Route
from meshplan.solver.engines.arrays import Floats, starts_of
from meshplan.solver.space.flow import Buffer, Node, Read
from meshplan.solver.space.space import Copy, RunCost, Space, StandingTensors
from meshplan.solver.space.tables import ABSENT, flags, integers, number_kinds


class Layouts:
    """The sizes, times and copies under one label per group, which many schedules can share.

    Only `is_legal` means anything if that is false.
    """

    def __init__(self, space: Space, labels: tuple[int, ...]) -> None:
        self._space, self.labels = space, labels
        self.standing_bytes = space.reserve_bytes + self._bytes(space.standing_kinds)
        self.second_sum_bytes = self._bytes(space.second_sums)
        self._price_nodes()
        self._find_copies()
        self.host_room_bytes = self._host_room_bytes()
        self.is_legal &= self.host_room_bytes >= 0

    def rest(self, buffer: Buffer) -> Layout:
        port = self._space.rests[buffer]
        return port.layouts[self.labels[port.group.index]]

    def cost(self, node: Node) -> RunCost:
        costs = self._space.costs[node]
        return costs.runs[self.labels[costs.group.index]]

    @cached_property
    def copies(self) -> list[Copy]:
        buffers, wanted = self._space.flow.buffers, self._wanted
        pairs = zip(self.copy_buffer.tolist(), self.copy_route.tolist(), strict=True)
        return [(buffers[buffer], wanted[route]) for buffer, route in pairs]

    @cached_property
    def copied(self) -> dict[Read, Layout]:
        reads, copies = self._space.flow.reads, self.copies
        indices = np.flatnonzero(self.copy_of != ABSENT)
        pairs = zip(indices.tolist(), self.copy_of[indices].tolist(), strict=True)
        return {reads[read]: copies[copy][1] for read, copy in pairs}

    @cached_property
    def made_early(self) -> dict[Copy, int]:
        """The copies that the forward pass makes, each with its index."""
        return {self.copies[copy]: copy for copy in np.flatnonzero(self.is_made_early).tolist()}

    def _bytes(self, tensors: list[StandingTensors]) -> int:
        return sum(
            count
            * local_bytes(tensor, port.layouts[self.labels[port.group.index]], self._space.mesh)
            for tensor, port, count in tensors
        )

    def _host_room_bytes(self) -> int:
        """What the host has left beside the optimizer's state."""
        if (host := self._space.host) is None:
            return 0
        return host.memory_bytes - sum(
            state.copies * host.held_bytes(self._bytes([state._replace(copies=1)]))
            for state in self._space.host_state_kinds
        )

    def _price_nodes(self) -> None:
        space, tables = self._space, self._space.tables
        runs = [costs.runs[self.labels[costs.group.index]] for costs in space.cost_kinds]
        kind = space.cost_kind_of
        self.time_s: Floats = np.array([run.time_s for run in runs])[kind]
        self.launches = integers(run.launches for run in runs)[kind]
        self.workspace_bytes = integers(run.workspace_bytes for run in runs)[kind]

        sizes = integers(size for run in runs for size in run.output_bytes)
        first = starts_of(integers(len(run.output_bytes) for run in runs))
        writer = tables.buffers.writer[tables.nodes.results]
        output = np.arange(len(writer)) - tables.nodes.first_result[writer]
        self.size_bytes = np.zeros(len(space.flow.buffers), dtype=np.int64)
        self.size_bytes[tables.nodes.results] = sizes[first[kind[writer]] + output]

        slots = [
            (dict(run.slices).get(slot, 0), slot in run.donors)
            for costs, run in zip(space.cost_kinds, runs, strict=True)
            for slot in range(costs.read_count)
        ]
        first = starts_of(integers(costs.read_count for costs in space.cost_kinds))
        place = first[kind[tables.reads.node]] + tables.reads.slot
        self.sliced_bytes = integers(size for size, _ in slots)[place]
        self.may_donate = flags(is_donor for _, is_donor in slots)[place]

    def _find_copies(self) -> None:
        """Reads that want one buffer in one other layout share a copy."""
        space, labels, reads = self._space, self.labels, self._space.tables.reads
        self.is_legal: bool = True
        self.routes: list[Route] = []
        self._wanted: list[Layout] = []
        route_of_edge = [ABSENT] * len(space.edge_kinds)
        for index, (source, target, router, is_update) in enumerate(space.edge_kinds):
            lies = source.layouts[labels[source.group.index]]
            wanted = target.layouts[labels[target.group.index]]
            if lies == wanted:
                continue
            if is_update or not router.connects(lies, wanted):
                self.is_legal = False
                continue
            route_of_edge[index] = len(self.routes)
            self.routes.append(router.route(lies, wanted))
            self._wanted.append(wanted)

        route = integers(route_of_edge)[space.edge_kind_of]
        copying = np.flatnonzero(route != ABSENT)
        distinct, layout_of = number_kinds(self._wanted)
        keys = reads.buffer[copying] * len(distinct) + layout_of[route[copying]]
        _, first, copy = np.unique(keys, return_index=True, return_inverse=True)
        self.copy_of = np.full(len(route), ABSENT)
        self.copy_of[copying] = copy
        self.copy_buffer, self.copy_route = reads.buffer[copying[first]], route[copying[first]]
        self.is_made_early = np.zeros(len(first), dtype=np.bool_)
        self.is_made_early[copy[~reads.is_late[copying]]] = True
        self.must_stay = space.tables.buffers.is_resharded_once[self.copy_buffer]
        self.must_stay[copy[reads.holds[copying]]] = True

        routes, of = self.routes, self.copy_route
        self.copy_bytes = integers(route.size_bytes for route in routes)[of]
        self.scratch_bytes = integers(route.price.scratch_bytes for route in routes)[of]
        self.local_s: Floats = np.array([route.price.local_s for route in routes])[of]
        self.copy_launches = integers(route.price.launches for route in routes)[of]
        per_axis = np.array([(r.price.wire_s, r.least_wire_s, r.price.latency_s) for r in routes])
        self.wire_s, self.least_wire_s, self.latency_s = per_axis.reshape(
            len(routes), 3, len(space.mesh)
        )[of].swapaxes(0, 1)
