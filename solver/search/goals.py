"""The two things that the joint model can minimise: step time under the budget, and memory."""

import math
from collections.abc import Sequence
from typing import Protocol

from meshplan.solver.engines.program import Row, Sum
from meshplan.solver.model.joint import JointModel
from meshplan.solver.model.scope import Scope
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.search.incumbent import OPTIMAL_GAP, PROVED_MEMORY_GAP, Incumbents

# A refusal whose minimum is proved spends no longer than this on its last percent.
POLISH_S = 10.0


class Goal(Protocol):
    state: Incumbents

    @property
    def best(self) -> Schedule: ...

    @property
    def is_reached(self) -> bool: ...

    def model(self, scope: Scope) -> JointModel: ...

    def objective(self, model: JointModel) -> Sum: ...

    def to_beat(self, model: JointModel) -> float:
        """The best schedule's value, in the objective's units."""

    def rows(self, model: JointModel, margin_bytes: int) -> list[Row]:
        """Holds each watched moment's memory down, with a margin for what the model misses."""

    def promised_bytes(self, model: JointModel, values: Sequence[int]) -> int:
        """The peak that a solution's schedule should stay within."""

    def prove(self, model: JointModel, bound: float) -> None: ...


class LeastTime:
    def __init__(self, state: Incumbents) -> None:
        self.state = state

    @property
    def best(self) -> Schedule:
        assert self.state.fastest is not None
        return self.state.fastest

    @property
    def is_reached(self) -> bool:
        return self.state.bound_s >= self.best.time_s * (1 - OPTIMAL_GAP)

    def model(self, scope: Scope) -> JointModel:
        time_s = self.best.time_s
        budget_bytes = self.state.budget_bytes
        return JointModel(self.state.space, scope._replace(beats_s=time_s), time_s, budget_bytes)

    def objective(self, model: JointModel) -> Sum:
        return model.time

    def to_beat(self, model: JointModel) -> float:
        return self.best.time_s / model.unit_s

    def rows(self, model: JointModel, margin_bytes: int) -> list[Row]:
        limit = (self.state.budget_bytes - margin_bytes) // model.unit_bytes
        return [Row(held - limit, is_equality=False) for held in model.held.values()]

    def promised_bytes(self, model: JointModel, values: Sequence[int]) -> int:
        return self.state.budget_bytes

    def prove(self, model: JointModel, bound: float) -> None:
        self.state.prove_time(min(bound * model.unit_s, self.best.time_s))


class LeastMemory:
    """With `until_fit`, the search ends at the first schedule within the budget."""

    def __init__(self, state: Incumbents, until_fit: bool) -> None:
        self.state, self._until_fit = state, until_fit
        self._polish_until = state.clock.now + POLISH_S

    @property
    def best(self) -> Schedule:
        assert self.state.leanest is not None
        return self.state.leanest

    @property
    def is_reached(self) -> bool:
        state = self.state
        if self._until_fit and state.fastest:
            return True
        if state.fastest is None and state.bound_bytes <= state.budget_bytes:
            return False
        if self._until_fit and state.nested and state.nested.needed_bytes < state.bound_bytes:
            return True
        is_refusal_due = self._until_fit and state.clock.now > self._polish_until
        gap = PROVED_MEMORY_GAP if is_refusal_due else OPTIMAL_GAP
        return state.bound_bytes > self.best.needed_bytes * (1 - gap)

    def model(self, scope: Scope) -> JointModel:
        return JointModel(self.state.space, scope, self.best.time_s, self.best.needed_bytes)

    def objective(self, model: JointModel) -> Sum:
        return model.peak

    def to_beat(self, model: JointModel) -> float:
        return self.best.needed_bytes / model.unit_bytes

    def rows(self, model: JointModel, margin_bytes: int) -> list[Row]:
        return [Row(held - model.peak, is_equality=False) for held in model.held.values()]

    def promised_bytes(self, model: JointModel, values: Sequence[int]) -> int:
        return model.peak.at(values) * model.unit_bytes

    def prove(self, model: JointModel, bound: float) -> None:
        bound_bytes = math.ceil(min(bound * model.unit_bytes, self.best.needed_bytes))
        self.state.bound_bytes = max(self.state.bound_bytes, bound_bytes)
