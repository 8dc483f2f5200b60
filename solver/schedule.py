"""Turns decisions into timed events, and finds their memory and step time.

A moment is (position, node, stage). At each position the recomputes that fall due there run in
forward order, then the position's own node. A run's stages are the start and the wait of each
operand's copy, then the compute. A recompute falls due at the position of its first reader.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from meshplan.schemas.layout import Layout
from meshplan.simulator.layouts import local_bytes
from meshplan.simulator.prices import phase_time_s
from meshplan.solver.space.flow import BACKWARD, OPTIMIZER, Buffer, Node, Read
from meshplan.solver.space.routes import Route
from meshplan.solver.space.space import Decisions, RunCost, Space

Moment = tuple[int, int, int]
COMPUTE = 1 << 30
END: Moment = (1 << 30, 0, 0)


def start_stage(read: Read) -> int:
    return 2 * read.slot


def wait_stage(read: Read) -> int:
    return 2 * read.slot + 1


@dataclass(eq=False, slots=True)
class Life:
    """A buffer or a copy of it, in memory from `born` through `last`."""

    buffer: Buffer
    layout: Layout
    size_bytes: int
    born: Moment
    last: Moment
    is_overwritten: bool = False


@dataclass(eq=False, slots=True)
class Move:
    source: Life
    target: Life
    route: Route
    ready: Moment
    phase: int
    is_background: bool


@dataclass(eq=False, slots=True)
class Execution:
    node: Node
    moment: Moment
    is_repeat: bool
    cost: RunCost
    inputs: list[Life] = field(default_factory=list)
    outputs: list[Life] = field(default_factory=list)
    donor: int | None = None


class Load(NamedTuple):
    size_bytes: int
    moment: Moment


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
        self.is_legal = not any(read.is_update for read in self.copied)
        self.standing_bytes = space.request.devices.reserve_bytes + sum(
            local_bytes(tensor, port.layouts[labels[port.group.index]], space.mesh)
            for tensor, port in space.standing
        )


class Schedule:
    def __init__(self, space: Space, decisions: Decisions, layouts: Layouts | None = None) -> None:
        self.space = space
        self.layouts = layouts or Layouts(space, decisions.labels)
        held = {(r.buffer, at) for r, at in self.layouts.copied.items() if r.holds}
        self.kept_copies = self.layouts.made_early - (decisions.repeated - held)
        self.due = self._due_positions(decisions.recomputed)
        self.executions: list[Execution] = []
        self.moves: dict[tuple[Buffer, Layout, bool], Move] = {}
        self.lives: list[Life] = []
        self._lay_out()
        self._reuse()
        made_late = {(buffer, layout) for buffer, layout, is_late in self.moves if is_late}
        self.decisions = Decisions(
            decisions.labels, frozenset(self.due), frozenset(made_late & self.layouts.made_early)
        )
        self.time_s, self.traffic_s = self._time()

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
            if cost.sliced_bytes:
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

    def _due_positions(self, recomputed: frozenset[Node]) -> dict[Node, int]:
        """Where each recompute runs. One that nothing reads does not run."""
        flow, copied = self.space.flow, self.layouts.copied
        due: dict[Node, int] = {}
        for node in sorted(recomputed, key=lambda node: -node.index):
            positions = []
            for buffer in node.writes:
                for read in buffer.reads:
                    position = read.node.at if read.is_late else due.get(read.node)
                    if position is not None and (buffer, copied.get(read)) not in self.kept_copies:
                        positions.append(flow.ahead[position] if read.leads else position)
            if positions and node.can_repeat:
                due[node] = min(positions)
        return due

    def _lay_out(self) -> None:
        flow, layouts = self.space.flow, self.layouts
        runs = [(node.at, node.index, False) for node in flow.nodes]
        runs += [(position, node.index, True) for node, position in self.due.items()]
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
        key = (buffer, layout, is_late)
        position, index, _ = run.moment
        flow = self.space.flow
        is_background = flow.moves_in_background(buffer, is_late)
        issue_at = read.issue_at
        if run.is_repeat:
            issue_at = flow.ahead[position] if read.leads and is_background else position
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
        target.born = min(target.born, born)
        return target

    def _reuse(self) -> None:
        for run in self.executions:
            for slot in run.cost.donors:
                if run.inputs[slot].last == run.moment:
                    run.donor, run.inputs[slot].is_overwritten = slot, True
                    break

    def _time(self) -> tuple[float, float]:
        busy_s = [0.0, 0.0, 0.0]
        traffic_s = [[0.0] * len(self.space.mesh) for _ in busy_s]
        for run in self.executions:
            busy_s[BACKWARD if run.is_repeat else run.node.phase] += run.cost.time_s
        for move in self.moves.values():
            price = move.route.price
            busy_s[move.phase] += price.local_s if move.is_background else price.total_s
            for axis, wire_s in enumerate(price.wire_s):
                traffic_s[move.phase][axis] += wire_s
        time_s = sum(
            phase_time_s(busy, traffic) * (1 if phase == OPTIMIZER else self.space.flow.passes)
            for phase, (busy, traffic) in enumerate(zip(busy_s, traffic_s, strict=True))
        )
        return time_s, sum(map(sum, traffic_s))
