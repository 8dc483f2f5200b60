"""The bytes that a device holds at one moment, as an expression in the model's variables.

It is exact where every count is of one, and never too high elsewhere.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from meshplan.simulator.cost.layouts import local_bytes
from meshplan.solver.engines.program import ONE, ZERO, Program, Sum, total, weighted
from meshplan.solver.model.repeats import Family, RepeatVariables, Route
from meshplan.solver.model.sharding import Pair, ShardingVariables
from meshplan.solver.model.symmetry import status_of
from meshplan.solver.model.timing import TimingVariables
from meshplan.solver.schedule.events import COMPUTE, Moment, start_stage, tick, wait_stage
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.space.flow import BACKWARD, FORWARD, Buffer, Node, Read
from meshplan.solver.space.space import RunCost, Space, Standing


@dataclass
class Uses:
    """For one route of a buffer, the counts of reads in each state."""

    issued: list[Sum] = field(default_factory=list)
    unissued: list[Sum] = field(default_factory=list)
    waited: list[Sum] = field(default_factory=list)
    unwaited: list[Sum] = field(default_factory=list)
    pending: list[Sum] = field(default_factory=list)
    active: list[Sum] = field(default_factory=list)

    def not_waited(self, counts: list[Sum]) -> list[Sum]:
        """Each count, as far as no read has waited for the copy yet."""
        known = {count.key for count in self.waited}
        waited = total(self.waited)
        return [count - waited for count in counts if count.key not in known]


class Alive(NamedTuple):
    """How many of some like buffers are in memory, and of their copies and transfers."""

    originals: Sum
    copies: dict[Route, Sum]
    transfers: dict[Route, Sum]


class MemoryRows:
    def __init__(
        self,
        space: Space,
        program: Program,
        sharding: ShardingVariables,
        repeats: RepeatVariables,
        unit_bytes: int,
    ) -> None:
        self._space, self._program, self._unit_bytes = space, program, unit_bytes
        self._sharding, self._repeats = sharding, repeats
        self._timing = TimingVariables(space, program, sharding, repeats)
        reserve = self._units(space.request.devices.reserve_bytes)
        self._standing = self._standing_bytes(space.standing_kinds) + reserve
        self._sliced_deliveries = [
            node
            for node, costs in space.costs.items()
            if node.op is None and node.reads[0].holds and any(run.slices for run in costs.runs)
        ]

    def held_at(self, moment: Moment) -> Sum:
        """In units of `unit_bytes`, with every size rounded down."""
        parts = [(1, self._standing), *self._running(moment), *self._made(moment)]
        if self._space.flow.in_flight > 1:
            is_in_passes = moment[0] < self._space.flow.optimizer_start
            parts.append((1, self._kept_by_others if is_in_passes else self._left_by_others))
        return weighted(parts)

    @cached_property
    def _kept_by_others(self) -> Sum:
        """What the other passes in flight hold while this one runs, beside their inputs."""
        flow = self._space.flow
        kept = self._made_before(flow.backward_start)
        kept += self._made_before(flow.optimizer_start, only_in=BACKWARD)
        return kept * (flow.in_flight - 1) + self._standing_bytes(self._space.second_sums)

    @cached_property
    def _left_by_others(self) -> Sum:
        """What they still hold when the optimizer runs."""
        flow = self._space.flow
        return self._made_before(flow.optimizer_start) * (flow.in_flight - 1)

    def _made_before(self, position: int, only_in: int | None = None) -> Sum:
        """What is alive between the position and the one before it."""
        moment = (position - 1, position - 1, COMPUTE + 1)
        return weighted(self._made(moment, only_in)) if position else ZERO

    def _made(self, moment: Moment, only_in: int | None = None) -> list[tuple[int, Sum]]:
        """The results, copies and transfers that are alive; perhaps of one phase's results."""
        parts = list(self._held_slices(moment)) if only_in is None else []
        states = self._repeats.kinship.alike_at(moment)
        for family, sets in zip(self._repeats.families, states, strict=True):
            for members in sets:
                buffer = family.buffers[members[0]]
                if only_in not in (None, buffer.writer.phase if buffer.writer else FORWARD):
                    continue
                alive = self._alive(family, members, moment)
                if alive.originals and buffer.writer:
                    for cost, count in self._by_cost(buffer.writer, alive.originals):
                        parts.append((self._units(cost.output_bytes[buffer.output]), count))
                router = self._space.routers[buffer]
                for route, count in alive.copies.items():
                    parts.append((self._units(router.route(*route).size_bytes), count))
                for route, count in alive.transfers.items():
                    parts.append((self._units(router.route(*route).price.scratch_bytes), count))
        return parts

    def _units(self, size_bytes: int) -> int:
        return size_bytes // self._unit_bytes

    def _by_cost(self, node: Node, count: Sum) -> Iterator[tuple[RunCost, Sum]]:
        costs = self._space.costs[node]
        cases = self._sharding.cases(costs.group, costs.runs.__getitem__)
        return iter(self._program.spread(count, cases).items())

    def _standing_bytes(self, tensors: list[Standing]) -> Sum:
        space = self._space
        size_bytes: Counter[tuple[int, int]] = Counter()
        for tensor, port, count in tensors:
            for label in self._sharding.labels[port.group.index]:
                size_bytes[port.group.index, label] += count * local_bytes(
                    tensor, port.layouts[label], space.mesh
                )
        return weighted(
            (self._units(size), self._sharding.labels[group][label])
            for (group, label), size in size_bytes.items()
        )

    def _held_slices(self, moment: Moment) -> Iterator[tuple[int, Sum]]:
        for node in self._sliced_deliveries:
            if (node.at, node.index, COMPUTE) < moment:
                for cost, chosen in self._by_cost(node, ONE):
                    yield self._units(cost.sliced_bytes), chosen

    def _runs_now(self, node: Node, moment: Moment) -> Sum:
        position, index, stage = moment
        if (index, stage) != (node.index, COMPUTE):
            return ZERO
        if position == node.at:
            return ONE
        cell = self._repeats.cell_of.get(node)
        if cell is None or len(cell.nodes) > 1:
            return ZERO
        return self._timing.waiting([node], position - 1) - self._timing.waiting([node], position)

    def _running(self, moment: Moment) -> Iterator[tuple[int, Sum]]:
        """The running op's workspace, less its result if that overwrites a dead input."""
        node = self._space.flow.nodes[moment[1]]
        runs = self._runs_now(node, moment)
        if not runs:
            return
        for cost, count in self._by_cost(node, runs):
            yield self._units(cost.workspace_bytes + cost.sliced_bytes), count
        slots = sorted({slot for run in self._space.costs[node].runs for slot in run.donors})
        reuses = total(self._reuse(node.reads[slot], moment) for slot in slots)
        if reuses:
            self._program.at_most(reuses, runs)
            for cost, count in self._by_cost(node, reuses):
                yield -self._units(cost.output_bytes[0]), count

    def _reuse(self, read: Read, moment: Moment) -> Sum:
        """A result may take an input's buffer if nothing reads that afterwards."""
        program, costs = self._program, self._space.costs[read.node]
        pairs = self._sharding.pairs(read)
        if read.buffer.is_resident and pairs.keys() == {None}:
            return ZERO

        def is_reused(schedule: Schedule) -> bool:
            runs = schedule.events.runs
            is_donor = runs.donor == runs.first_use[:-1] + read.slot
            return bool(is_donor[runs.at == tick(*moment)].any())

        reuse = program.variable(1, lambda _, schedule: is_reused(schedule))
        allowed = self._sharding.cases(costs.group, lambda at: read.slot in costs.runs[at].donors)
        program.at_most(reuse, allowed.get(True, ZERO))
        family = self._repeats.family_of(read.buffer)
        after = (moment[0], moment[1], COMPUTE + 1)
        alive = self._alive(family, [family.buffers.index(read.buffer)], after)
        originals = ONE if read.buffer.is_resident else alive.originals
        for route, used in pairs.items():
            program.at_most(
                reuse + used + (alive.copies.get(route, ZERO) if route else originals), 2
            )
        return reuse

    def _alive(self, family: Family, members: list[int], moment: Moment) -> Alive:
        program, size = self._program, len(members)
        buffers = [family.buffers[member] for member in members]
        early: defaultdict[Pair, Uses] = defaultdict(Uses)
        late: defaultdict[Pair, Uses] = defaultdict(Uses)
        early_pending: list[Sum] = []
        late_pending: list[Sum] = []
        is_exact = True
        for like in family.reads:
            reads = [like[member] for member in members]
            self._note_first_run(reads[0], size, moment, late if reads[0].is_late else early)
            if status_of(reads[0], moment).is_pending:
                (late_pending if reads[0].is_late else early_pending).append(Sum(size))
            if cell := self._repeats.cell_of.get(reads[0].node):
                is_exact &= len(cell.nodes) == 1
                late_pending.append(
                    self._note_second_run(reads, moment, late, len(cell.nodes) == 1)
                )

        copies: dict[Route, Sum] = {}
        transfers: dict[Route, Sum] = {}
        needs_early: list[Sum] = [*early[None].pending]
        needs_late: list[Sum] = [*late[None].pending]
        for route in [route for route in {**early, **late} if route]:
            first, second = early[route], late[route]
            if not (first.pending or second.pending):
                continue
            again = self._repeats.made_late(family, route, buffers) if second.pending else ZERO
            bounds = [*self._between(first, size), *self._between(second, size)]
            if first.issued:
                # Until the forward pass has made the copy, there is nothing to keep.
                unmade = size - program.at_least(first.issued, size) if first.unissued else ZERO
                bounds += [pending - again - unmade for pending in second.pending]
            copies[route] = program.at_least(bounds, size)
            flying = first.not_waited(first.issued)
            needs_early += first.not_waited(first.unwaited)
            if is_exact:
                kept = size - again if route in family.made_early else ZERO
                flying += [count - kept for count in second.not_waited(second.issued)]
                needs_late += [count - kept for count in second.not_waited(second.unwaited)]
                if second.issued:
                    flying.append(again - total(second.unissued + second.waited))
            transfers[route] = program.at_least(flying, size)
        # A read to come needs the buffer unless a copy is ready. This keeps the relaxation tight.
        ready = total(copies.values()) - total(transfers.values())
        needs_early += [pending - ready for pending in early_pending]
        needs_late += [pending - ready for pending in late_pending]
        return Alive(self._originals(buffers, needs_early, needs_late, moment), copies, transfers)

    def _originals(
        self, buffers: list[Buffer], needs_early: list[Sum], needs_late: list[Sum], moment: Moment
    ) -> Sum:
        writers = [buffer.writer for buffer in buffers if buffer.writer]
        if not writers or buffers[0].is_held:
            return Sum(len(writers))
        bounds = [*needs_early, self._runs_now(writers[0], moment)]
        if needs_late := [need for need in needs_late if self._program.highest(need) > 0]:
            done_by = _last_done(moment, writers[0], COMPUTE, inclusive=True)
            dropped = self._timing.waiting(writers, done_by)
            bounds += [need - dropped for need in needs_late]
        return self._program.at_least(bounds, len(buffers))

    def _between(self, uses: Uses, size: int) -> Iterator[Sum]:
        """A copy lives from the issue of its first read through its last read."""
        yield from uses.active
        if uses.issued and uses.pending:
            program = self._program
            issued, pending = (program.at_least(u, size) for u in (uses.issued, uses.pending))
            yield issued if issued.key == pending.key else issued + pending - size

    def _note_first_run(
        self, read: Read, size: int, moment: Moment, uses: defaultdict[Pair, Uses]
    ) -> None:
        status = status_of(read, moment)
        for route, used in self._sharding.pairs(read).items():
            count, entry = used * size, uses[route]
            (entry.waited if status.is_waited else entry.unwaited).append(count)
            (entry.issued if status.is_issued else entry.unissued).append(count)
            if status.is_pending:
                entry.pending.append(count)
            if status.is_issued and status.is_pending:
                entry.active.append(count)

    def _note_second_run(
        self, reads: list[Read], moment: Moment, uses: defaultdict[Pair, Uses], is_exact: bool
    ) -> Sum:
        """Returns how many of the reads are still to come."""
        read, nodes, timing = reads[0], [read.node for read in reads], self._timing
        pairs, spread = self._sharding.pairs(read), self._program.spread
        pending = timing.waiting(nodes, _last_done(moment, read.node, COMPUTE, inclusive=False))
        pendings = spread(pending, pairs)
        for route, count in pendings.items():
            uses[route].pending += [count] if count else []
        if not is_exact or pairs.keys() == {None}:
            return pending
        issued_by = _last_done(moment, read.node, start_stage(read.slot), inclusive=True)
        if read.leads and read.buffer.moves_late_in_background:
            issued_by = timing.reach(issued_by)
        waited_by = _last_done(moment, read.node, wait_stage(read.slot), inclusive=False)
        every = spread(self._repeats.recomputed(nodes), pairs)
        unissued = spread(timing.waiting(nodes, issued_by), pairs)
        unwaited = spread(timing.waiting(nodes, waited_by), pairs)
        for route in pairs:
            entry = uses[route]
            for counts, count in (
                (entry.issued, every[route] - unissued[route]),
                (entry.unissued, unissued[route]),
                (entry.waited, every[route] - unwaited[route]),
                (entry.unwaited, unwaited[route]),
                (entry.active, pendings[route] - unissued[route]),
            ):
                counts += [count] if count else []
        return pending


def _last_done(moment: Moment, node: Node, stage: int, inclusive: bool) -> int:
    """The last position at which a recompute of the node would be past this stage by now."""
    position, *rest = moment
    is_past = [node.index, stage] <= rest if inclusive else [node.index, stage] < rest
    return position if is_past else position - 1
