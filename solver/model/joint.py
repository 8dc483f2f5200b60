"""The joint model: the least step time with memory within the budget, or the least memory."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

from meshplan.solver.engines.program import Program, Sum, weighted
from meshplan.solver.model.memory import MemoryRows
from meshplan.solver.model.repeats import RepeatVariables
from meshplan.solver.model.scope import Scope
from meshplan.solver.model.sharding import ShardingVariables
from meshplan.solver.schedule.events import COMPUTE, Moment
from meshplan.solver.space.flow import BACKWARD, OPTIMIZER, Node
from meshplan.solver.space.space import Decisions, Space

# Times and sizes are scaled to about this many units and rounded down, so bounds stay bounds.
RESOLUTION = 2**31
# A coefficient above this is out of reach anyway, and capping it keeps sums within 64 bits.
CEILING = 16 * RESOLUTION


class JointModel:
    """Memory rows are added lazily, at the moments at which a replay finds too much."""

    def __init__(self, space: Space, scope: Scope, typical_s: float, typical_bytes: int) -> None:
        self.space, self.scope = space, scope
        self.unit_s = (typical_s or 1.0) / RESOLUTION
        self.unit_bytes = max(1, -(-typical_bytes // RESOLUTION))
        self.program = Program()
        self.sharding = ShardingVariables(space, scope, self.program)
        self.repeats = RepeatVariables(space, scope, self.program, self.sharding)
        self.held: dict[Moment, Sum] = {}
        self.peak = self.program.variable(
            typical_bytes // self.unit_bytes, lambda _, s: s.peak_bytes // self.unit_bytes
        )

    @cached_property
    def time(self) -> Sum:
        return self._step_time()

    @cached_property
    def _memory(self) -> MemoryRows:
        return MemoryRows(self.space, self.program, self.sharding, self.repeats, self.unit_bytes)

    def watch(self, moment: Moment) -> bool:
        """Adds the memory row of a moment. Returns whether it is new."""
        position, index, _ = moment
        node = self.space.flow.nodes[index]
        cell = self.repeats.cell_of.get(node)
        if cell and len(cell.nodes) > 1 and position >= self.space.flow.backward_start:
            # A count does not know one block's recompute; watch the op that calls for it.
            moment = (position, position, COMPUTE)
        is_new = moment not in self.held
        if is_new:
            self.held[moment] = self._memory.held_at(moment)
        return is_new

    def round(self, point: Sequence[float]) -> Decisions:
        """The decisions nearest to a fractional point, erring towards less memory."""
        values = [math.ceil(value - 1e-4) for value in point]
        for group in self.sharding.labels:
            variables = [variable for chosen in group.values() for variable in chosen.terms]
            largest = max(variables, key=point.__getitem__, default=None)
            for variable in variables:
                values[variable] = int(variable == largest)
        return self.decode(values)

    def most_blended(self, point: Sequence[float]) -> int | None:
        """The yes-or-no choice with the most bytes at stake that a fractional point leaves open."""
        stakes: list[tuple[Sum, Node]] = [
            (chosen, group.leader)
            for group, labels in zip(self.space.groups, self.sharding.labels, strict=True)
            if isinstance(group.leader, Node)
            for chosen in labels.values()
        ]
        stakes += [(c.recomputed, c.nodes[0]) for c in self.repeats.cells if len(c.nodes) == 1]
        scored = [
            (doubt * sum(b.tensor.size_bytes for b in node.writes), variable)
            for choice, node in stakes
            for variable in choice.terms
            if (doubt := min(point[variable], 1 - point[variable])) > 1e-3
        ]
        return max(scored)[1] if scored else None

    def decode(self, values: Sequence[int]) -> Decisions:
        labels = tuple(
            next(label for label, chosen in group.items() if chosen.at(values))
            for group in self.sharding.labels
        )
        return self.repeats.decode(values, labels)

    def _step_time(self) -> Sum:
        """Each phase takes the larger of its busy time and its traffic on any one axis."""
        space = self.space
        axes = range(len(space.mesh))
        busy: list[list[tuple[float, Sum]]] = [[], [], []]
        traffic: list[list[list[tuple[float, Sum]]]] = [[[] for _ in axes] for _ in busy]
        for phase, time_s, count in self._op_times():
            busy[phase].append((time_s, count))
        for family in self.repeats.families:
            buffer, size = family.buffers[0], len(family.buffers)
            early = [read.node.phase for read in buffer.reads if not read.is_late]
            for is_late, copies in ((False, family.made_early), (True, family.made_late)):
                for route, count in copies.items():
                    phase, made = (BACKWARD, count) if is_late else (early[0], count * size)
                    _, price, _, least_wire_s = space.routers[buffer].route(*route)
                    hides = space.flow.moves_in_background(buffer, is_late)
                    busy[phase].append((price.local_s if hides else price.total_s, made))
                    for axis in axes:
                        traffic[phase][axis].append(
                            ((least_wire_s if hides else price.wire_s)[axis], made)
                        )
        phases = []
        for phase in range(len(busy)):
            repeat = 1 if phase == OPTIMIZER else space.flow.passes
            hides = space.flow.overlaps and phase != OPTIMIZER
            spans = [
                self._scaled(parts, repeat) for parts in (busy[phase], *traffic[phase] * hides)
            ]
            longest = max(self.program.highest(span) for span in spans)
            phases.append(
                self.program.at_least(spans, min(longest, 64 * CEILING)) if hides else spans[0]
            )
        return weighted((1, phase) for phase in phases)

    def _op_times(self) -> Iterator[tuple[int, float, Sum]]:
        space = self.space
        for (costs, phase), count in space.op_counts.items():
            for label, chosen in self.sharding.labels[costs.group.index].items():
                yield phase, count * costs.runs[label].time_s, chosen
        for cell in self.repeats.cells:
            costs = space.costs[cell.nodes[0]]
            cases = self.sharding.cases(costs.group, costs.runs.__getitem__)
            for cost, recomputed in self.program.spread(cell.recomputed, cases).items():
                yield BACKWARD, cost.time_s, recomputed

    def _scaled(self, parts: list[tuple[float, Sum]], repeat: int) -> Sum:
        return weighted(
            (min(CEILING, int(repeat * time_s / self.unit_s)), count) for time_s, count in parts
        )
