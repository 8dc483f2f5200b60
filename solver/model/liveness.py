"""What is in memory at one moment: results, their copies, and the scratch of reshards.

Each is a count over n like buffers, held up by one inequality for each read that could need it.
These are exact where n is 1, and never too high elsewhere.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from meshplan.solver.engines.program import ONE, ZERO, Sum, total
from meshplan.solver.model.symmetry import status_of
from meshplan.solver.model.timing import Timing
from meshplan.solver.model.variables import Copies, Pair, Variables
from meshplan.solver.schedule.events import COMPUTE, Moment, away, start_substep, wait_substep
from meshplan.solver.space.flow import Buffer, Node, Read


@dataclass(slots=True)
class _ReadCounts:
    """The reads by one pair, counted by state.

    A read issues its reshard, waits for it, and is pending until its op has run. It is active if
    it is both issued and pending.
    """

    issued: list[Sum] = field(default_factory=list)
    unissued: list[Sum] = field(default_factory=list)
    waited: list[Sum] = field(default_factory=list)
    unwaited: list[Sum] = field(default_factory=list)
    pending: list[Sum] = field(default_factory=list)
    active: list[Sum] = field(default_factory=list)

    def not_waited(self, counts: list[Sum]) -> list[Sum]:
        """Each count, as far as no read has waited for the copy yet."""
        if not (counts and self.waited):
            return [*counts]
        known = {count.key for count in self.waited}
        waited = total(self.waited)
        return [count - waited for count in counts if count.key not in known]


_NO_READS = _ReadCounts()


class Alive(NamedTuple):
    """How many of some like buffers are in memory, and of their copies and transfers."""

    originals: Sum
    copies: dict[Pair, Sum]
    transfers: dict[Pair, Sum]


@dataclass
class _Side:
    """The reads of the forward pass, or those of the backward pass with its recomputes."""

    by_pair: defaultdict[Pair | None, _ReadCounts] = field(
        default_factory=lambda: defaultdict(_ReadCounts)
    )
    pending: list[Sum] = field(default_factory=list)


class Liveness:
    """The inequalities for what is in memory: one method for each kind of thing."""

    def __init__(self, variables: Variables) -> None:
        self._variables, self._program = variables, variables.program
        self._timing = Timing(variables)

    def is_idle(self, like: Copies, members: list[int], moment: Moment) -> bool:
        """Whether forward has ended, and nothing in backward can have touched these buffers yet."""
        if moment[0] < self._variables.space.flow.backward_start:
            return False
        reach, touched = self._timing.reach(moment[0]), self._variables.symmetry.first_touch
        return all(reach < touched[like.buffers[member]] for member in members)

    def away(self, like: Copies, members: list[int], moment: Moment) -> tuple[Buffer, ...]:
        """The members that are on the host alone at the moment, if they are offloaded."""
        if not like.offloaded:
            return ()
        trips = self._variables.space.offloads.trips
        spans = ((b, away(trips[b])) for b in map(like.buffers.__getitem__, members) if b in trips)
        return tuple(buffer for buffer, (gone, back) in spans if gone < moment < back)

    def alive(self, like: Copies, members: list[int], moment: Moment) -> Alive:
        """What is in memory of some buffers of a class, which are all in one state."""
        size, buffers = len(members), [like.buffers[member] for member in members]
        early, late = _Side(), _Side()
        is_exact = self._count_reads(like, members, moment, early, late)
        copies: dict[Pair, Sum] = {}
        transfers: dict[Pair, Sum] = {}
        needs_early, needs_late = [*early.by_pair[None].pending], [*late.by_pair[None].pending]
        for pair in [pair for pair in {**early.by_pair, **late.by_pair} if pair]:
            first, second = early.by_pair[pair], late.by_pair[pair]
            if not (first.pending or second.pending):
                continue
            again = self._variables.made_late(like, pair, buffers) if second.pending else ZERO
            kept = size - again if is_exact and pair in like.made_early else ZERO
            # A count cannot tell which of its late reshards are under way, so it assumes none.
            known = second if is_exact else _NO_READS
            copies[pair] = self.copy_is_alive(first, second, again, size)
            transfers[pair] = self.reshard_is_under_way(first, known, again, kept, size)
            needs_early += first.not_waited(first.unwaited)
            needs_late += [count - kept for count in known.not_waited(known.unwaited)]
        # A read to come needs the buffer unless a copy is ready. This keeps the relaxation tight.
        ready = total(copies.values()) - total(transfers.values())
        needs_early += [pending - ready for pending in early.pending]
        needs_late += [pending - ready for pending in late.pending]
        originals = self.result_is_alive(like, members, needs_early, needs_late, moment)
        return Alive(originals, copies, transfers)

    def alive_in_some_layout(self, like: Copies, members: list[int], moment: Moment) -> Sum:
        """How many of such buffers are in memory themselves or as a copy. This needs no pairs."""
        needs_early: list[Sum] = []
        needs_late: list[Sum] = []
        for column in like.reads:
            reads = [column[member] for member in members]
            if status_of(reads[0], moment).is_pending:
                (needs_late if reads[0].is_late else needs_early).append(Sum(len(reads)))
            needs_late.append(self._second_runs_pending(reads, moment))
        return self.result_is_alive(like, members, needs_early, needs_late, moment)

    def copy_is_alive(self, first: _ReadCounts, second: _ReadCounts, again: Sum, size: int) -> Sum:
        """A copy lives from its first read's issue through its last read, and between if kept.

        copy >= active                   for each read
        copy >= issued + pending - n     for any two reads of one pass
        copy >= pending - z - unmade     for each read in backward
        """
        bounds = [*self._between(first, size), *self._between(second, size)]
        if first.issued:
            # Until the forward pass has made the copy, there is nothing to keep.
            made = self._program.at_least("issued", first.issued, size) if first.unissued else size
            bounds += [pending - again - (size - made) for pending in second.pending]
        return self._program.at_least("copy_alive", bounds, size)

    def reshard_is_under_way(
        self, first: _ReadCounts, second: _ReadCounts, again: Sum, kept: Sum, size: int
    ) -> Sum:
        """A reshard holds its scratch from its first read's issue until a read waits for it.

        under_way >= issued - waited              for each read in forward
        under_way >= issued - waited - kept       for each read in backward
        under_way >= z - unissued - waited        over all reads in backward
        """
        if not (first.unwaited or second.issued):
            return ZERO
        bounds = first.not_waited(first.issued)
        bounds += [count - kept for count in second.not_waited(second.issued)]
        if second.issued:
            bounds.append(again - total(second.unissued + second.waited))
        return self._program.at_least("under_way", bounds, size)

    def result_is_alive(
        self,
        like: Copies,
        members: list[int],
        needs_early: list[Sum],
        needs_late: list[Sum],
        moment: Moment,
    ) -> Sum:
        """A result lives while it is written, and while a read needs it, unless it is made again.

        result >= runs_now[writer]
        result >= need                     for each read in forward
        result >= need - waiting[writer]   for each read in backward, less f while it is away
        """
        buffers = [like.buffers[member] for member in members]
        writers = [buffer.writer for buffer in buffers if buffer.writer]
        if not writers or buffers[0].is_held:
            return Sum(len(writers))
        bounds = [*needs_early, self.runs_now(writers[0], moment)]
        if gone := self.away(like, members, moment):
            offloaded = self._variables.offloaded(like, gone)
            needs_late = [need - offloaded for need in needs_late]
        if needs_late := [need for need in needs_late if self._program.highest(need) > 0]:
            done_by = _last_done(moment, writers[0], COMPUTE, inclusive=True)
            dropped = self._timing.waiting(writers, done_by)
            bounds += [need - dropped for need in needs_late]
        return self._program.at_least("result_alive", bounds, len(buffers))

    def runs_now(self, node: Node, moment: Moment) -> Sum:
        """Whether the node computes at the moment, for the first time or again."""
        position, index, substep = moment
        if (index, substep) != (node.index, COMPUTE):
            return ZERO
        if position == node.at:
            return ONE
        like = self._variables.recomputes_of.get(node)
        if like is None or len(like.nodes) > 1:
            return ZERO
        return self._timing.waiting([node], position - 1) - self._timing.waiting([node], position)

    def _count_reads(
        self, like: Copies, members: list[int], moment: Moment, early: _Side, late: _Side
    ) -> bool:
        """Fills both sides. Returns whether each recompute among the readers has its own r."""
        is_exact = True
        for column in like.reads:
            reads = [column[member] for member in members]
            self._note_first_run(reads[0], len(reads), moment, late if reads[0].is_late else early)
            if readers := self._variables.recomputes_of.get(reads[0].node):
                is_exact &= len(readers.nodes) == 1
                self._note_second_run(reads, moment, late, len(readers.nodes) == 1)
        return is_exact

    def _between(self, reads: _ReadCounts, size: int) -> Iterator[Sum]:
        yield from reads.active
        if reads.issued and reads.pending:
            issued = self._program.at_least("issued", reads.issued, size)
            pending = self._program.at_least("pending", reads.pending, size)
            yield issued if issued.key == pending.key else issued + pending - size

    def _note_first_run(self, read: Read, size: int, moment: Moment, side: _Side) -> None:
        status = status_of(read, moment)
        side.pending += [Sum(size)] * status.is_pending
        for pair, used in self._variables.pairs(read).items():
            count, entry = used * size, side.by_pair[pair]
            (entry.waited if status.is_waited else entry.unwaited).append(count)
            (entry.issued if status.is_issued else entry.unissued).append(count)
            if status.is_pending:
                entry.pending.append(count)
            if status.is_issued and status.is_pending:
                entry.active.append(count)

    def _second_runs_pending(self, reads: list[Read], moment: Moment) -> Sum:
        done_by = _last_done(moment, reads[0].node, COMPUTE, inclusive=False)
        return self._timing.waiting([read.node for read in reads], done_by)

    def _note_second_run(
        self, reads: list[Read], moment: Moment, side: _Side, is_exact: bool
    ) -> None:
        read, nodes, timing = reads[0], [read.node for read in reads], self._timing
        pairs, spread = self._variables.pairs(read), self._program.spread
        pending = self._second_runs_pending(reads, moment)
        side.pending.append(pending)
        pendings = spread(pending, pairs)
        for pair, count in pendings.items():
            side.by_pair[pair].pending += [count] if count else []
        if not is_exact or pairs.keys() == {None}:
            return
        issued_by = _last_done(moment, read.node, start_substep(read.slot), inclusive=True)
        if read.leads and read.buffer.reshards_late_in_background:
            issued_by = timing.reach(issued_by)
        waited_by = _last_done(moment, read.node, wait_substep(read.slot), inclusive=False)
        every = spread(self._variables.recomputed(nodes), pairs)
        unissued = spread(timing.waiting(nodes, issued_by), pairs)
        unwaited = spread(timing.waiting(nodes, waited_by), pairs)
        for pair in pairs:
            entry = side.by_pair[pair]
            for counts, count in (
                (entry.issued, every[pair] - unissued[pair]),
                (entry.unissued, unissued[pair]),
                (entry.waited, every[pair] - unwaited[pair]),
                (entry.unwaited, unwaited[pair]),
                (entry.active, pendings[pair] - unissued[pair]),
            ):
                counts += [count] if count else []


def _last_done(moment: Moment, node: Node, substep: int, inclusive: bool) -> int:
    """The last position at which a recompute of the node would be past this substep by now."""
    position, *rest = moment
    is_past = [node.index, substep] <= rest if inclusive else [node.index, substep] < rest
    return position if is_past else position - 1
