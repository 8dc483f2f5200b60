"""Turns decisions into timed events, and finds their memory and step time."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from meshplan.schemas.layout import Layout
from meshplan.simulator.layouts import local_bytes
from meshplan.simulator.prices import phase_time_s
from meshplan.solver.arena import Placed, place
from meshplan.solver.events import (
    COMPUTE,
    END,
    Execution,
    Life,
    Load,
    Moment,
    Move,
    start_stage,
    wait_stage,
)
from meshplan.solver.space.flow import BACKWARD, OPTIMIZER, Buffer, Node, Read
from meshplan.solver.space.space import Decisions, Space

# The eras in which a buffer's copies are made. Each is shared by the reads of its era.
EARLY, LATE = 0, 1


class Layouts:
    """What follows from the labels alone; many schedules can share it."""

    def __init__(self, space: Space, labels: tuple[int, ...]) -> None:
        self.labels = labels
        self.rests = {b: p.layouts[labels[p.group.index]] for b, p in space.rests.items()}
        self.costs = {n: c.runs[labels[c.group.index]] for n, c in space.costs.items()}
        self.copied: dict[Read, Layout] = {}
        for read, port in space.wants.items():
            wanted = port.layouts[labels[port.group.index]]
            if wanted != self.rests[read.buffer]:
                self.copied[read] = wanted
        self.made_early = {(r.buffer, at) for r, at in self.copied.items() if not r.is_late}
        self.is_legal = all(
            not read.is_update and space.routers[read.buffer].connects(self.rests[read.buffer], at)
            for read, at in self.copied.items()
        )
        self.standing_bytes = space.request.devices.reserve_bytes + sum(
            local_bytes(tensor, port.layouts[labels[port.group.index]], space.mesh)
            for tensor, port in space.standing
        )


class Schedule:
    """Each recompute falls due at the position of its first reader."""

    def __init__(self, space: Space, decisions: Decisions, layouts: Layouts | None = None) -> None:
        self.space = space
        self.layouts = layouts or Layouts(space, decisions.labels)
        staying = {
            (read.buffer, layout)
            for read, layout in self.layouts.copied.items()
            if read.holds or read.buffer.is_moved_once
        }
        self.kept_copies = self.layouts.made_early - (decisions.repeated - staying)
        self.executions: list[Execution] = []
        self.moves: dict[tuple[Buffer, Layout, int], Move] = {}
        self.buckets: list[list[Move]] = []
        self.lives: list[Life] = []
        repeats = list(self._repeats(decisions.recomputed))
        self.due = dict(repeats)
        self._lay_out(repeats)
        self._reuse()
        made_late = {(buffer, layout) for buffer, layout, era in self.moves if era != EARLY}
        self.decisions = Decisions(
            decisions.labels, frozenset(self.due), frozenset(made_late & self.layouts.made_early)
        )
        # This schedule with its best buckets so far, if they have been needed.
        self.merged = self

    def twin(self) -> Schedule:
        """An equal schedule with events of its own."""
        return Schedule(self.space, self.decisions, self.layouts)

    @property
    def time_s(self) -> float:
        return self.merged.own_time_s

    @cached_property
    def own_time_s(self) -> float:
        return self._time(are_buckets_full=False)

    @cached_property
    def least_time_s(self) -> float:
        """The time if every bucket were full, which is what the joint model counts."""
        return self._time(are_buckets_full=True)

    @cached_property
    def placed(self) -> Placed:
        return place(self)

    @property
    def needed_bytes(self) -> int:
        """What the budget must cover."""
        if self.space.request.options.arena:
            return self.layouts.standing_bytes + self.placed.size_bytes
        return self.peak_bytes

    @cached_property
    def loads(self) -> list[Load]:
        """The memory at each moment at which something is allocated, in order."""
        changes: list[tuple[Moment, bool, int]] = []

        def hold(size_bytes: int, first: Moment, last: Moment) -> None:
            changes.append((first, False, size_bytes))
            changes.append((last, True, -size_bytes))

        for life in self.lives:
            hold(life.size_bytes, life.born, life.last)
        for move in self.moves.values():
            hold(move.route.price.scratch_bytes, move.target.born, move.ready)
        for run in self.executions:
            cost = run.cost
            if cost.slices:
                is_held = run.node.reads[0].holds
                hold(cost.sliced_bytes, run.moment, END if is_held else run.moment)
            saved = 0 if run.donor is None else cost.output_bytes[0]
            if cost.workspace_bytes != saved:
                hold(cost.workspace_bytes - saved, run.moment, run.moment)
        changes.sort()
        total = self.layouts.standing_bytes
        at_moment = {(0, 0, 0): total}
        for moment, is_release, size_bytes in changes:
            total += size_bytes
            if not is_release:
                at_moment[moment] = total
        return [Load(size_bytes, moment) for moment, size_bytes in at_moment.items()]

    @cached_property
    def peak_bytes(self) -> int:
        return max(self.loads).size_bytes

    def _repeats(self, recomputed: frozenset[Node]) -> Iterable[tuple[Node, int]]:
        """Each recompute and its position. One that nothing reads does not run."""
        flow, copied = self.space.flow, self.layouts.copied
        due: dict[Node, int] = {}
        for node in reversed(flow.nodes[: flow.backward_start]):
            is_chosen = node in recomputed
            if not node.can_repeat or not (is_chosen or flow.has_recompute_pins):
                continue
            positions = []
            for buffer in node.writes:
                for read in buffer.reads:
                    position = read.node.at if read.is_late else due.get(read.node)
                    if position is not None and (buffer, copied.get(read)) not in self.kept_copies:
                        positions.append(flow.ahead[position] if read.leads else position)
                        is_split = not (read.is_late or read in copied)
                        is_chosen |= not (
                            buffer.may_be_split_point if is_split else buffer.may_be_kept
                        )
            if positions and is_chosen:
                due[node] = min(positions)
        return due.items()

    def _late_copy(self, read: Read, run: Execution) -> tuple[int, int, bool]:
        """For a copy that is not kept from the forward pass: its era, start and concurrency."""
        flow, position = self.space.flow, run.moment[0]
        is_background = read.buffer.moves_late_in_background
        if not run.is_repeat:
            return LATE, read.issue_at, is_background
        return (
            LATE,
            flow.ahead[position] if read.leads and is_background else position,
            is_background,
        )

    def _lay_out(self, repeats: list[tuple[Node, int]]) -> None:
        flow, layouts = self.space.flow, self.layouts
        runs = [(node.at, node.index, False) for node in flow.nodes]
        runs += [(position, node.index, True) for node, position in repeats]
        current = {
            buffer: Life(buffer, layout, 0, (0, 0, 0), END)
            for buffer, layout in layouts.rests.items()
            if buffer.is_resident
        }
        for position, index, is_repeat in sorted(runs):
            node = flow.nodes[index]
            run = Execution(node, (position, index, COMPUTE), is_repeat, layouts.costs[node])
            for read in node.reads:
                life = (
                    current[read.buffer]
                    if read not in layouts.copied
                    else self._copy(read, run, current)
                )
                life.last = END if read.holds else max(life.last, run.moment)
                run.inputs.append(life)
            for buffer, size_bytes in zip(node.writes, run.cost.output_bytes, strict=True):
                last = END if buffer.is_held else run.moment
                current[buffer] = Life(buffer, layouts.rests[buffer], size_bytes, run.moment, last)
                run.outputs.append(current[buffer])
            self.lives += run.outputs
            self.executions.append(run)

    def _copy(self, read: Read, run: Execution, current: dict[Buffer, Life]) -> Life:
        buffer, layout = read.buffer, self.layouts.copied[read]
        is_late = (read.is_late or run.is_repeat) and (buffer, layout) not in self.kept_copies
        era, issue_at, is_background = EARLY, read.issue_at, buffer.moves_early_in_background
        if is_late:
            era, issue_at, is_background = self._late_copy(read, run)
        key = (buffer, layout, era)
        position, index, _ = run.moment
        born = (issue_at, index, start_stage(read))
        if key not in self.moves:
            source = current[buffer]
            route = self.space.routers[buffer].route(source.layout, layout)
            target = Life(buffer, layout, route.size_bytes, born, run.moment)
            ready = (position, index, wait_stage(read))
            source.last = max(source.last, ready)
            phase = BACKWARD if is_late else read.node.phase
            self.moves[key] = Move(source, target, route, ready, phase, is_background)
            self.lives.append(target)
        target = self.moves[key].target
        if is_late or not (read.is_late or run.is_repeat):
            target.born = min(target.born, born)
        return target

    def _reuse(self) -> None:
        for run in self.executions:
            for slot in run.cost.donors:
                if run.inputs[slot].last == run.moment:
                    run.donor, run.inputs[slot].is_overwritten = slot, True
                    break

    def _time(self, are_buckets_full: bool) -> float:
        busy_s = [0.0, 0.0, 0.0]
        traffic_s = [[0.0] * len(self.space.mesh) for _ in busy_s]
        for run in self.executions:
            busy_s[BACKWARD if run.is_repeat else run.node.phase] += run.cost.time_s
        for move in self.moves.values():
            price = move.route.price
            busy_s[move.phase] += price.local_s if move.is_background else price.total_s
            is_shared = are_buckets_full and move.is_background
            for axis, wire_s in enumerate(move.route.least_wire_s if is_shared else price.wire_s):
                traffic_s[move.phase][axis] += wire_s
        for move in () if are_buckets_full else (m for bucket in self.buckets for m in bucket[1:]):
            for axis, latency_s in enumerate(move.route.price.latency_s):
                traffic_s[move.phase][axis] -= latency_s
        return sum(
            phase_time_s(busy, traffic) * (1 if phase == OPTIMIZER else self.space.flow.passes)
            for phase, (busy, traffic) in enumerate(zip(busy_s, traffic_s, strict=True))
        )
