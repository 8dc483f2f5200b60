"""The joint model: the least step time with memory within the budget, or the least memory."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from meshplan.schemas.graph import Tensor
from meshplan.solver.engines.arrays import Floats
from meshplan.solver.engines.program import Row, Sum
from meshplan.solver.model.constraints import Constraints
from meshplan.solver.model.memory import MemoryRows
from meshplan.solver.model.objective import RESOLUTION, step_time
from meshplan.solver.model.offloading import OffloadConstraints
from meshplan.solver.model.subspace import Domains, Subspace
from meshplan.solver.model.variables import Variables
from meshplan.solver.schedule.events import COMPUTE, Moment
from meshplan.solver.space.flow import Node
from meshplan.solver.space.space import Decisions, Space

# A label with more than this weight in a relaxation is worth trying.
LEAST_SUPPORT = 0.002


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
        # A power of two, so that the usual sizes are whole units.
        self.unit_bytes = 1 << (max(typical_bytes - 1, 0) // RESOLUTION).bit_length()
        self.variables = Variables(space, subspace)
        self.program = self.variables.program
        Constraints(self.variables).add_all()
        OffloadConstraints(self.variables).add_all()
        self.peak = self.variables.count(
            "peak", typical_bytes // self.unit_bytes, lambda s: s.peak_bytes // self.unit_bytes
        )
        self.held: dict[Moment, Sum] = {}

    @cached_property
    def time(self) -> Sum:
        return step_time(self.variables, self.unit_s, self.subspace)

    @cached_property
    def _memory(self) -> MemoryRows:
        return MemoryRows(self.variables, self.unit_bytes, self.subspace.is_rough)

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

    def round(self, point: Floats) -> Decisions:
        """The decisions nearest to a fractional point, erring towards less memory."""
        values = np.ceil(point - 1e-4).astype(int).tolist()
        for group in self.variables.label:
            indices = [index for chosen in group.values() for index in chosen.terms]
            largest = max(indices, key=point.__getitem__, default=None)
            for index in indices:
                values[index] = int(index == largest)
        return self.variables.decode(values)

    def labelings(self, point: Floats) -> Iterator[tuple[int, ...]]:
        """The labelings of which a point is a mixture, heaviest first.

        Where a limit binds, the heaviest often breaks it, and a light one is what keeps it.
        """
        values = point.tolist()
        left = [{at: x.at(values) for at, x in group.items()} for group in self.variables.label]
        while True:
            labels = tuple(max(weights, key=weights.__getitem__) for weights in left)
            weight = min(weights[label] for weights, label in zip(left, labels, strict=True))
            yield labels
            for weights, label in zip(left, labels, strict=True):
                weights[label] -= weight
            if min(max(weights.values()) for weights in left) < LEAST_SUPPORT:
                return

    def support(self, point: Floats, labels: Sequence[int]) -> Domains:
        """The labels that a point uses, and the given ones."""
        values = point.tolist()
        return [
            sorted({own, *(at for at, x in group.items() if x.at(values) > LEAST_SUPPORT)})
            for group, own in zip(self.variables.label, labels, strict=True)
        ]

    def stakes(self) -> dict[int, float]:
        """The variables that are free choices, each with the bytes that hang on it."""
        variables = self.variables
        choices = [
            (chosen, _bytes_of(group.leader))
            for group, labels in zip(self.space.groups, variables.label, strict=True)
            for chosen in labels.values()
        ]
        choices += [(like.recomputed, _bytes_of(like.nodes[0])) for like in variables.recomputes]
        choices += [
            (again, self.space.routers[like.buffers[0]].route(*pair).size_bytes)
            for like in variables.copies
            for pair, again in like.made_late.items()
            if pair in like.made_early
        ]
        choices += [
            (like.offloaded, like.buffers[0].tensor.size_bytes) for like in variables.copies
        ]
        choices += [
            (has_room, len(part) * part[0].tensor.size_bytes)
            for has_room, part in zip(variables.has_room, self.space.offloads.parts, strict=False)
        ]
        return {variable: size_bytes for choice, size_bytes in choices for variable in choice.terms}


def _bytes_of(maker: Node | Tensor | None) -> int:
    if isinstance(maker, Node):
        return sum(buffer.tensor.size_bytes for buffer in maker.writes)
    return maker.size_bytes if maker else 0
