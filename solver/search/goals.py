"""The two things that the joint model can minimise: step time under the budget, and memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from meshplan.solver.engines import OPTIMAL_GAP, PROVED_MEMORY_GAP
from meshplan.solver.engines.arrays import Floats
from meshplan.solver.engines.clock import Clock
from meshplan.solver.engines.program import Row, Sum
from meshplan.solver.model.joint import JointModel
from meshplan.solver.model.subspace import Subspace
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.search.bounds import Bounds
from meshplan.solver.search.incumbent import Bound, Incumbent, MemoryBound, TimeBound

GoalName = Literal["time", "memory"]


class Goal(Protocol):
    """An incumbent, as one objective sees it."""

    @property
    def name(self) -> GoalName: ...

    @property
    def best(self) -> Schedule: ...

    @property
    def value(self) -> float:
        """The best schedule's seconds or bytes."""

    @property
    def target(self) -> float:
        """What a schedule must be below to be of use."""

    def enough(self, gap: float) -> float:
        """The bound at which a model that allows itself this gap may stop."""

    @property
    def bounds(self) -> Bounds: ...

    @property
    def is_reached(self) -> bool: ...

    def model(self, subspace: Subspace) -> JointModel: ...

    def objective(self, model: JointModel) -> Sum: ...

    def unit(self, model: JointModel) -> float:
        """The seconds or bytes in one unit of the objective."""

    def rows(self, model: JointModel, margin_bytes: int = 0) -> list[Row]:
        """The rows for the model's cuts, with a margin for what it misses."""

    def promised_bytes(self, model: JointModel, values: Sequence[int]) -> int:
        """The peak that a solution's schedule should stay within."""

    def bound(self, value: float, by_label: Sequence[Floats] | None = None) -> Bound: ...


@dataclass(frozen=True)
class LeastTime:
    """The least step time within the budget, once some schedule fits.

    Once `punctual` is up the answer will be late, which only a gap above `late_gap` is worth.
    """

    incumbent: Incumbent
    punctual: Clock | None = None
    late_gap: float = OPTIMAL_GAP
    name: GoalName = "time"

    @property
    def best(self) -> Schedule:
        assert self.incumbent.fastest is not None
        return self.incumbent.fastest

    @property
    def value(self) -> float:
        return self.best.time_s

    @property
    def target(self) -> float:
        return self.value

    def enough(self, gap: float) -> float:
        return self.target * (1 - gap)

    @property
    def bounds(self) -> Bounds:
        return self.incumbent.time_bounds

    @property
    def is_reached(self) -> bool:
        gap = self.late_gap if self.punctual and self.punctual.is_up else OPTIMAL_GAP
        return self.incumbent.bound_s >= self.best.time_s * (1 - gap)

    def model(self, subspace: Subspace) -> JointModel:
        time_s, budget_bytes = self.best.time_s, self.incumbent.budget_bytes
        subspace = subspace._replace(beats_s=time_s, longest_lanes=self.best.longest_lanes)
        return JointModel(self.best.space, subspace, time_s, budget_bytes)

    def objective(self, model: JointModel) -> Sum:
        return model.time

    def unit(self, model: JointModel) -> float:
        return model.unit_s

    def rows(self, model: JointModel, margin_bytes: int = 0) -> list[Row]:
        return model.memory_within((self.incumbent.budget_bytes - margin_bytes) // model.unit_bytes)

    def promised_bytes(self, model: JointModel, values: Sequence[int]) -> int:
        return self.incumbent.budget_bytes

    def bound(self, value: float, by_label: Sequence[Floats] | None = None) -> Bound:
        return TimeBound(value, by_label)


@dataclass(frozen=True)
class LeastMemory:
    """The least peak; or with `until_fit`, any schedule within the budget.

    Once `polishing` is up, a refusal no longer waits for more than a proved minimum. Without
    `seeks_minimum` it waits for none.
    """

    incumbent: Incumbent
    until_fit: bool
    polishing: Clock
    seeks_minimum: bool = True
    name: GoalName = "memory"

    @property
    def best(self) -> Schedule:
        assert self.incumbent.leanest is not None
        return self.incumbent.leanest

    @property
    def value(self) -> float:
        return self.best.needed_bytes

    @property
    def target(self) -> float:
        known = self.incumbent
        if not (self.until_fit and known.nested):
            return self.value
        # The room keeps a model going until it can tell whether the budget itself is met.
        useful_bytes = max(known.nested.needed_bytes, known.budget_bytes)
        return min(self.value, useful_bytes * (1 + PROVED_MEMORY_GAP))

    def enough(self, gap: float) -> float:
        """However close the best schedule is to the budget, the gap must not hide one within it."""
        over_budget = min(self.target, self.incumbent.budget_bytes + 1) * self.until_fit
        return max(self.target * (1 - gap), over_budget)

    @property
    def bounds(self) -> Bounds:
        return self.incumbent.memory_bounds

    @property
    def is_reached(self) -> bool:
        known = self.incumbent
        if self.until_fit and known.fastest:
            return True
        if known.fastest is None and known.bound_bytes <= known.budget_bytes:
            return False
        if not self.seeks_minimum:
            return True
        if self.until_fit and known.nested and known.nested.needed_bytes < known.bound_bytes:
            return True
        gap = PROVED_MEMORY_GAP if self.until_fit and self.polishing.is_up else OPTIMAL_GAP
        return known.bound_bytes > self.best.needed_bytes * (1 - gap)

    def model(self, subspace: Subspace) -> JointModel:
        return JointModel(self.best.space, subspace, self.best.time_s, self.best.needed_bytes)

    def objective(self, model: JointModel) -> Sum:
        return model.peak

    def unit(self, model: JointModel) -> float:
        return model.unit_bytes

    def rows(self, model: JointModel, margin_bytes: int = 0) -> list[Row]:
        return model.memory_within(model.peak)

    def promised_bytes(self, model: JointModel, values: Sequence[int]) -> int:
        return model.peak.at(values) * model.unit_bytes

    def bound(self, value: float, by_label: Sequence[Floats] | None = None) -> Bound:
        return MemoryBound(value, by_label)
