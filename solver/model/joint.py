"""The joint model: the least step time with memory within the budget, or the least memory."""

import math
from collections.abc import Sequence
from functools import cached_property

from meshplan.solver.engines.program import Row, Sum
from meshplan.solver.model.constraints import Constraints
from meshplan.solver.model.memory import MemoryRows
from meshplan.solver.model.objective import RESOLUTION, step_time
from meshplan.solver.model.subspace import Subspace
from meshplan.solver.model.variables import Variables
from meshplan.solver.schedule.events import COMPUTE, Moment
from meshplan.solver.space.flow import Node
from meshplan.solver.space.space import Decisions, Space


class JointModel:
    """The integer program of a subspace, whose two objectives are `time` and `peak`.

    They are in units of `unit_s` and `unit_bytes`, which suit figures near the typical ones given.
    Memory is a lazy constraint: `held` has it only at the moments that have been added as cuts.
    """

    def __init__(
        self, space: Space, subspace: Subspace, typical_s: float, typical_bytes: int
    ) -> None:
        self.space, self.subspace = space, subspace
        self.unit_s = (typical_s or 1.0) / RESOLUTION
        self.unit_bytes = max(1, -(-typical_bytes // RESOLUTION))
        self.variables = Variables(space, subspace)
        self.program = self.variables.program
        Constraints(self.variables).add_all()
        self.peak = self.variables.count(
            "peak", typical_bytes // self.unit_bytes, lambda s: s.peak_bytes // self.unit_bytes
        )
        self.held: dict[Moment, Sum] = {}

    @cached_property
    def time(self) -> Sum:
        return step_time(self.variables, self.unit_s)

    @cached_property
    def _memory(self) -> MemoryRows:
        return MemoryRows(self.variables, self.unit_bytes)

    def add_cut(self, moment: Moment) -> bool:
        """Adds the memory at a moment to `held`. Returns whether it is new."""
        position, index, _ = moment
        like = self.variables.recomputes_of.get(self.space.flow.nodes[index])
        if like and len(like.nodes) > 1 and position >= self.space.flow.backward_start:
            # A count does not know one block's recompute; take the op that calls for it.
            moment = (position, position, COMPUTE)
        is_new = moment not in self.held
        if is_new:
            self.held[moment] = self._memory.held_at(moment)
        return is_new

    def memory_within(self, limit: Sum | int) -> list[Row]:
        """The rows that hold memory to a budget, or to `peak`.

        held[t] <= limit   for each cut t
        """
        return [Row(held - limit, is_equality=False) for held in self.held.values()]

    def round(self, point: Sequence[float]) -> Decisions:
        """The decisions nearest to a fractional point, erring towards less memory."""
        values = [math.ceil(value - 1e-4) for value in point]
        for group in self.variables.label:
            indices = [index for chosen in group.values() for index in chosen.terms]
            largest = max(indices, key=point.__getitem__, default=None)
            for index in indices:
                values[index] = int(index == largest)
        return self.variables.decode(values)

    def most_fractional(self, point: Sequence[float]) -> int | None:
        """The most fractional label or recompute at a point, weighted by the bytes at stake."""
        stakes: list[tuple[Sum, Node]] = [
            (chosen, group.leader)
            for group, labels in zip(self.space.groups, self.variables.label, strict=True)
            if isinstance(group.leader, Node)
            for chosen in labels.values()
        ]
        stakes += [
            (c.recomputed, c.nodes[0]) for c in self.variables.recomputes if len(c.nodes) == 1
        ]
        scored = [
            (doubt * sum(b.tensor.size_bytes for b in node.writes), index)
            for choice, node in stakes
            for index in choice.terms
            if (doubt := min(point[index], 1 - point[index])) > 1e-3
        ]
        return max(scored)[1] if scored else None
