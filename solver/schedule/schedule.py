"""Turns decisions into timed events, and finds their memory and step time."""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from functools import cached_property
from operator import attrgetter
from typing import Self

import numpy as np

from meshplan.simulator.cost.prices import phase_time_s
from meshplan.solver.engines.arrays import Bools, Ints
from meshplan.solver.schedule.arena import Offsets, place
from meshplan.solver.schedule.events import EARLY, LATE, Events, Holds, Loads, Moment, moment_of
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.schedule.timeline import Issue, holds_of, lay_out, loads_of, with_other_passes
from meshplan.solver.space.flow import BACKWARD, OPTIMIZER, Buffer, Node
from meshplan.solver.space.space import Copy, Decisions, Space
from meshplan.solver.space.tables import ABSENT, flags, integers


class Timed:
    """Events, with the memory and the time that follow from them."""

    def __init__(self, space: Space, layouts: Layouts, events: Events) -> None:
        self.space, self.layouts, self.events = space, layouts, events

    @cached_property
    def own_time_s(self) -> float:
        return self._time(are_buckets_full=False)

    @cached_property
    def least_time_s(self) -> float:
        """The time if every bucket were full, which is what the joint model counts."""
        return self._time(are_buckets_full=True)

    @property
    def holds(self) -> Holds:
        return holds_of(self.space.tables, self.layouts, self.events)

    @cached_property
    def loads(self) -> Loads:
        flow, holds = self.space.flow, self.holds
        loads = loads_of(self.events, holds, self.layouts.standing_bytes)
        if flow.in_flight == 1:
            return loads
        return with_other_passes(loads, holds, flow, self.layouts.second_sum_bytes)

    @cached_property
    def peak_bytes(self) -> int:
        return int(self.loads.size_bytes.max())

    @property
    def peak_moment(self) -> Moment:
        """The last, if there are several."""
        return moment_of(int(self.loads.at[self.loads.size_bytes == self.peak_bytes][-1]))

    @cached_property
    def placed(self) -> Offsets:
        return place(self.space.request, self.layouts, self.events, self.holds)

    @property
    def needed_bytes(self) -> int:
        """What the budget must cover."""
        if self.space.request.options.arena:
            outside_bytes = self.layouts.standing_bytes + self.layouts.second_sum_bytes
            arenas_bytes = self.space.flow.in_flight * self.placed.size_bytes
            return max(outside_bytes + arenas_bytes, self.peak_bytes)
        return self.peak_bytes

    @property
    def longest_lanes(self) -> tuple[int, ...]:
        """For each phase, which of its lanes sets its time."""
        return tuple(lanes.index(max(lanes)) for lanes in self._lanes_s(are_buckets_full=True))

    def _time(self, are_buckets_full: bool) -> float:
        passes, phases = self.space.flow.passes, enumerate(self._lanes_s(are_buckets_full))
        return float(
            sum(
                phase_time_s(busy_s, others_s) * (1 if phase == OPTIMIZER else passes)
                for phase, (busy_s, *others_s) in phases
            )
        )

    def _lanes_s(self, are_buckets_full: bool) -> Iterator[list[float]]:
        """For each phase, the time of the device, of each queue of collectives, and of the host."""
        layouts, (runs, _, lives, reshards, trips, buckets) = self.layouts, self.events
        hides, wire_s = reshards.is_background, layouts.wire_s[reshards.copy]
        prices, latency_s = self.space.prices, layouts.latency_s[reshards.copy]
        saved_s = np.array(prices.hidden)[reshards.phase] * (wire_s - latency_s)
        saved_s += (1 - np.array(prices.waited))[reshards.phase, None] * latency_s
        wire_s -= saved_s * ~hides[:, None]
        resharding_s = layouts.local_s[reshards.copy] + np.where(hides, 0.0, wire_s.sum(axis=1))
        if are_buckets_full:
            wire_s[hides] = layouts.least_wire_s[reshards.copy[hides]]
        elif followers := [reshard for bucket in buckets for reshard in bucket[1:]]:
            wire_s[followers] -= layouts.latency_s[reshards.copy[followers]]
        phases = np.where(runs.is_repeat, BACKWARD, self.space.tables.nodes.phase[runs.node])
        host = self.space.host
        trips_s = sum(map(host.local_s, lives.size_bytes[trips.source].tolist())) if host else 0.0
        launches = np.bincount(phases, layouts.launches[runs.node], 3)
        launches += np.bincount(reshards.phase, layouts.copy_launches[reshards.copy], 3)
        launches[:OPTIMIZER] += len(trips.source)
        background_s = hides * wire_s.sum(axis=1)
        for phase, running_s in enumerate(np.bincount(phases, layouts.time_s[runs.node], 3)):
            within = reshards.phase == phase
            busy_s = running_s + resharding_s @ within + trips_s * (phase != OPTIMIZER)
            queues_s = prices.queues_s(within @ wire_s, within @ background_s)
            yield [busy_s, *queues_s, launches[phase] * prices.dispatch_s]


class Schedule(Timed):
    """One point of the search space, laid out in time. A recompute runs for its first reader."""

    found_by: str | None = None

    def __init__(self, space: Space, decisions: Decisions, layouts: Layouts | None = None) -> None:
        self.space, self.layouts = space, layouts or Layouts(space, decisions.labels)
        early = self.layouts.made_early
        is_dropped = np.zeros_like(self.layouts.must_stay)
        is_dropped[[early[each] for each in decisions.repeated if each in early]] = True
        is_kept = self.layouts.is_made_early & (self.layouts.must_stay | ~is_dropped)
        # By read: a copy kept from the forward pass serves it. An absent copy indexes the end.
        self._is_served: Bools = np.append(is_kept, False)[self.layouts.copy_of]
        repeats = self._repeats(decisions.recomputed)
        nodes = map(space.flow.nodes.__getitem__, repeats[:, 0].tolist())
        self.due: dict[Node, int] = dict(zip(nodes, repeats[:, 1].tolist(), strict=True))
        self.offloaded = {b: space.offloads.trips[b] for b in self._offloads(decisions.offloaded)}
        events = lay_out(
            space.tables, self.layouts, repeats, is_kept, self._late_copies, self.offloaded
        )
        super().__init__(space, self.layouts, events)
        # These events with buckets, where those have been worked out.
        self.merged: Timed | None = None

    @property
    def time_s(self) -> float:
        return (self.merged or self).own_time_s

    def with_buckets(self, merged: Timed | None) -> Self:
        """A copy whose time is that of `merged`."""
        other = copy(self)
        other.merged = merged
        return other

    def within(self, space: Space) -> Self:
        """A copy for a space that serves another request. Neither may bind an arena."""
        other = copy(self)
        other.space = space
        return other

    def credited_to(self, stage: str) -> Self:
        """This schedule, which now names the first stage that found it."""
        self.found_by = self.found_by or stage
        return self

    @cached_property
    def made_late(self) -> frozenset[Copy]:
        reshards, copies = self.events.reshards, self.layouts.copies
        return frozenset([copies[each] for each in reshards.copy[reshards.era != EARLY].tolist()])

    @cached_property
    def decisions(self) -> Decisions:
        """The decisions that took effect."""
        repeated = self.made_late.intersection(self.layouts.made_early)
        return Decisions(
            self.layouts.labels, frozenset(self.due), repeated, frozenset(self.offloaded)
        )

    def _repeats(self, recomputed: frozenset[Node]) -> Ints:
        """A row of node and position for each recompute. One that nothing reads does not run."""
        flow, (nodes, reads, buffers) = self.space.flow, self.space.tables
        never = len(nodes.at)
        is_chosen = np.zeros(never, dtype=np.bool_)
        is_chosen[integers(map(attrgetter("index"), recomputed))] = True
        is_chosen &= nodes.can_repeat
        may_run = np.append(nodes.can_repeat if flow.has_recompute_pins else is_chosen, False)
        writer = buffers.writer[reads.buffer]
        is_asking = may_run[writer] & ~self._is_served
        # A pin calls for the recompute of a result that may not be kept for this read.
        is_split = ~reads.is_late & (self.layouts.copy_of == ABSENT)
        forces = ~np.where(
            is_split, buffers.may_be_split_point[reads.buffer], buffers.may_be_kept[reads.buffer]
        )
        late = np.flatnonzero(is_asking & reads.is_late)
        asked_at, first = nodes.at[reads.node[late]], np.full(never, never)
        np.minimum.at(
            first, writer[late], np.where(reads.leads[late], nodes.ahead[asked_at], asked_at)
        )
        is_chosen[writer[late[forces[late]]]] = True

        # Recomputes ask for others, so the last readers go first.
        again = np.flatnonzero(is_asking & may_run[reads.node])[::-1]
        columns = (writer, reads.node, reads.leads, forces)
        due, runs = first.tolist(), is_chosen.tolist()
        for node, reader, leads, is_forced in zip(
            *(c[again].tolist() for c in columns), strict=True
        ):
            if runs[reader] and (position := due[reader]) < never:
                position = flow.ahead[position] if leads else position
                if position < due[node]:
                    due[node] = position
                runs[node] |= is_forced
        first = integers(due)
        repeated = np.flatnonzero(flags(runs) & (first < never))[::-1]
        return np.stack((repeated, first[repeated]), 1)

    def _offloads(self, wanted: frozenset[Buffer]) -> Iterator[Buffer]:
        """Those that backward reads, that no recompute blocks, and that link and host can take."""
        offloads, host, due = self.space.offloads, self.space.host, self.due
        if not (host and wanted):
            return
        useful = (
            buffer
            for buffer in offloads.trips.keys() & wanted
            if due.keys().isdisjoint(offloads.trips[buffer].blockers)
            and any(
                (r.is_late or r.node in due) and not self._is_served[r.index] for r in buffer.reads
            )
        )
        room_bytes, sizes = self.layouts.host_room_bytes, self.layouts.size_bytes.tolist()
        for buffer in offloads.carried(useful, sizes):
            held_bytes = self.space.flow.in_flight * host.held_bytes(sizes[buffer.index])
            if held_bytes <= room_bytes:
                room_bytes -= held_bytes
                yield buffer

    def _late_copies(self, read: Ints, position: Ints, is_repeat: Bools) -> Issue:
        nodes, reads, buffers = self.space.tables
        is_background = buffers.reshards_late_in_background[reads.buffer[read]]
        for_repeat = np.where(reads.leads[read] & is_background, nodes.ahead[position], position)
        issue_at = np.where(is_repeat, for_repeat, reads.issue_at[read])
        return Issue(np.full(len(read), LATE), issue_at, is_background)
