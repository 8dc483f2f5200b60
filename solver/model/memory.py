"""The bytes that a device holds at one moment, as an expression in the model's variables.

It is exact where every count is of one, and never too high elsewhere.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import cached_property

from meshplan.simulator.cost.layouts import local_bytes
from meshplan.solver.engines.program import ONE, ZERO, Sum, total, weighted
from meshplan.solver.model.liveness import Liveness
from meshplan.solver.model.variables import Copies, Variables
from meshplan.solver.schedule.events import COMPUTE, Moment, tick
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.space.flow import BACKWARD, FORWARD, Read
from meshplan.solver.space.space import StandingTensors

SizedCounts = Iterator[tuple[int, Sum]]
"""Terms of a sum: a size in units, and how many things of that size there are."""


class MemoryRows:
    """Writes the memory at a moment, in units of `unit_bytes`, with every size rounded down."""

    def __init__(self, variables: Variables, unit_bytes: int, is_rough: bool) -> None:
        self._variables, self._program, self._unit_bytes = variables, variables.program, unit_bytes
        self._space = space = variables.space
        self._liveness, self._is_rough = Liveness(variables), is_rough
        # What idle buffers hold is the same in every cut.
        self._idle: dict[Hashable, list[tuple[int, Sum]]] = {}
        reserve = self._units(space.reserve_bytes)
        self._standing = self.standing(space.standing_kinds) + reserve
        self._sliced_deliveries = [
            node
            for node, costs in space.costs.items()
            if node.op is None and node.reads[0].holds and any(run.slices for run in costs.runs)
        ]

    def held_at(self, moment: Moment) -> Sum:
        """The list of all that takes memory."""
        return weighted(
            [
                (1, self._standing),
                *self.running_op(moment),
                *self.delivered_slices(moment),
                *self.results_and_copies(moment),
                *self.other_passes(moment),
            ]
        )

    def standing(self, tensors: list[StandingTensors]) -> Sum:
        """Parameters, optimizer state, inputs and summed gradients, which no step makes or frees.

        sum of bytes[g, l] * x[g, l]
        """
        return weighted(
            (self._units(sizes[label]), chosen)
            for group, sizes in self._space.bytes_by_label(tensors).items()
            for label, chosen in self._variables.label[group.index].items()
        )

    def running_op(self, moment: Moment) -> SizedCounts:
        """The running op's workspace, less its result if that overwrites one dead input.

        workspace * runs_now - result * sum of reuse,   with sum of reuse <= runs_now
        """
        node = self._space.flow.nodes[moment[1]]
        runs = self._liveness.runs_now(node, moment)
        if not runs:
            return
        for cost, count in self._variables.by_cost(node, runs).items():
            yield self._units(cost.workspace_bytes + cost.sliced_bytes), count
        slots = sorted({slot for run in self._space.costs[node].runs for slot in run.donors})
        if reuses := total([self.reuse(node.reads[slot], moment) for slot in slots]):
            self._program.at_most(reuses, runs)
            for cost, count in self._variables.by_cost(node, reuses).items():
                yield -self._units(cost.output_bytes[0]), count

    def reuse(self, read: Read, moment: Moment) -> Sum:
        """Whether the result takes an input's buffer, as it may if nothing reads that afterwards.

        reuse <= x[the labels that allow it]
        reuse + y[e, p] + alive afterwards[what the op reads under p] <= 2
        """
        variables, costs = self._variables, self._space.costs[read.node]
        pairs = variables.pairs(read)
        if read.buffer.is_resident and pairs.keys() == {None}:
            return ZERO

        def is_reused(schedule: Schedule) -> bool:
            runs = schedule.events.runs
            is_donor = runs.donor == runs.first_use[:-1] + read.slot
            return bool(is_donor[runs.at == tick(*moment)].any())

        reuse = variables.count("reuse", 1, is_reused)
        allowed = variables.cases(costs.group, lambda at: read.slot in costs.runs[at].donors)
        self._program.at_most(reuse, allowed.get(True, ZERO))
        like, after = variables.copies_of(read.buffer), (moment[0], moment[1], COMPUTE + 1)
        alive = self._liveness.alive(like, [like.buffers.index(read.buffer)], after)
        original = ONE if read.buffer.is_resident else alive.originals
        for pair, used in pairs.items():
            is_alive = alive.copies.get(pair, ZERO) if pair else original
            self._program.at_most(reuse + used + is_alive, 2)
        return reuse

    def delivered_slices(self, moment: Moment) -> SizedCounts:
        """The slices that were cut to deliver an output or a gradient, which stay to the end."""
        for node in self._sliced_deliveries:
            if (node.at, node.index, COMPUTE) < moment:
                for cost, chosen in self._variables.by_cost(node, ONE).items():
                    yield self._units(cost.sliced_bytes), chosen

    def results_and_copies(self, moment: Moment, only_in: int | None = None) -> SizedCounts:
        """What `liveness` finds in memory, perhaps only of one phase's results.

        sum of bytes * result_alive + bytes * copy_alive + scratch * under_way
        """
        variables = self._variables
        for number, members in variables.symmetry.alike_at(moment):
            like = variables.copies[number]
            buffer = like.buffers[members[0]]
            if only_in in (None, buffer.writer.phase if buffer.writer else FORWARD):
                key = None
                if self._liveness.is_idle(like, members, moment):
                    key = (number, self._liveness.away(like, members, moment), *members)
                if key is None or key not in self._idle:
                    self._idle[key] = list(self._sized(like, members, moment))
                yield from self._idle[key]

    def _sized(self, like: Copies, members: list[int], moment: Moment) -> SizedCounts:
        buffer = like.buffers[members[0]]
        if self._is_rough and not (buffer.is_weight or buffer.is_held):
            yield from self.smallest_copy(like, members, moment)
            return
        alive = self._liveness.alive(like, members, moment)
        if alive.originals and buffer.writer:
            for cost, count in self._variables.by_cost(buffer.writer, alive.originals).items():
                yield self._units(cost.output_bytes[buffer.output]), count
        router = self._space.routers[buffer]
        for pair, count in alive.copies.items():
            if count:
                yield self._units(router.route(*pair).size_bytes), count
        for pair, count in alive.transfers.items():
            if count:
                yield self._units(router.route(*pair).price.scratch_bytes), count

    def smallest_copy(self, like: Copies, members: list[int], moment: Moment) -> SizedCounts:
        """For a rough model: each live result once, in the least layout that its ops give it.

        sum of bytes * share[bytes],   with share <= n * x[its writer or a reader has that size]
        """
        if alive := self._liveness.alive_in_some_layout(like, members, moment):
            space, buffer = self._space, like.buffers[members[0]]
            having: defaultdict[int, list[Sum]] = defaultdict(list)
            for port in dict.fromkeys([space.rests[buffer], *map(space.wants.get, buffer.reads)]):
                assert port is not None
                sizes = [local_bytes(buffer.tensor, layout, space.mesh) for layout in port.layouts]
                for size_bytes, chosen in self._variables.cases(
                    port.group, sizes.__getitem__
                ).items():
                    having[size_bytes].append(chosen)
            cases = {size_bytes: total(having[size_bytes]) for size_bytes in sorted(having)}
            for size_bytes, count in self._program.under_first(alive, len(members), cases).items():
                yield self._units(size_bytes), count

    def other_passes(self, moment: Moment) -> SizedCounts:
        """What the other passes in flight hold, beside their inputs.

        (in_flight - 1) * what one keeps at the end of forward, or has left for the optimizer
        """
        if self._space.flow.in_flight > 1:
            is_in_passes = moment[0] < self._space.flow.optimizer_start
            yield 1, self._kept_by_others if is_in_passes else self._left_by_others

    @cached_property
    def _kept_by_others(self) -> Sum:
        flow = self._space.flow
        kept = self._made_before(flow.backward_start)
        kept += self._made_before(flow.optimizer_start, only_in=BACKWARD)
        return kept * (flow.in_flight - 1) + self.standing(self._space.second_sums)

    @cached_property
    def _left_by_others(self) -> Sum:
        flow = self._space.flow
        return self._made_before(flow.optimizer_start) * (flow.in_flight - 1)

    def _made_before(self, position: int, only_in: int | None = None) -> Sum:
        """What is alive between the position and the one before it."""
        if not position:
            return ZERO
        moment = (position - 1, position - 1, COMPUTE + 1)
        slices = self.delivered_slices(moment) if only_in is None else ()
        return weighted([*slices, *self.results_and_copies(moment, only_in)])

    def _units(self, size_bytes: int) -> int:
        return size_bytes // self._unit_bytes
