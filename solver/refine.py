"""Solves one model of the space, adding memory rows until its solutions replay as promised."""

import logging
import math
import time
from collections.abc import Sequence

from meshplan.solver.cpsat import Effort, minimise
from meshplan.solver.goals import Goal
from meshplan.solver.incumbents import OPTIMAL_GAP
from meshplan.solver.model.scope import Scope
from meshplan.solver.relaxation import Relaxed, relax
from meshplan.solver.schedule import Load, Schedule

ROWS_PER_ROUND = 6
SOLUTIONS_REPLAYED = 3
FIRST_SLICE_S = 1.0

log = logging.getLogger(__name__)


class Refinement:
    """Only a model of the whole space proves a bound; a narrower one just finds plans."""

    def __init__(self, goal: Goal, scope: Scope, seconds: float, is_whole: bool) -> None:
        self._goal, self._state, self._is_whole = goal, goal.state, is_whole
        self._deadline = min(time.monotonic() + seconds, self._state.deadline)
        self.model = goal.model(scope)
        self._objective = goal.objective(self.model)
        self._margin_bytes = 0
        self.bound = -math.inf
        self.relaxed: Relaxed | None = None
        for moment in self._state.crowded:
            if self._seconds_left > 0:
                self.model.watch(moment)

    @property
    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def is_over(self) -> bool:
        is_closed = self.bound >= self._goal.to_beat(self.model) * (1 - OPTIMAL_GAP / 2)
        return is_closed or self._seconds_left <= 0 or self._goal.is_reached

    def relax(self, rounds: int) -> None:
        """Adds the rows that the relaxation's rounded solutions break."""
        goal, model = self._goal, self.model
        for _ in range(rounds):
            if self.is_over:
                return
            relaxed = relax(model.program, self._objective, goal.rows(model, 0), self._seconds_left)
            if relaxed is None:
                return
            self.relaxed = relaxed
            self._prove(relaxed.bound)
            point = relaxed.point.tolist()
            schedule = self._state.evaluate(model.round(point))
            self._log("relaxed", schedule)
            if not self._watch(schedule, goal.promised_bytes(model, [math.ceil(v) for v in point])):
                return

    def support(self) -> list[list[int]]:
        """The labels that the relaxation uses."""
        assert self.relaxed is not None
        point = self.relaxed.point.tolist()
        return [
            [label for label, chosen in group.items() if chosen.at(point) > 0.01]
            for group in self.model.sharding.labels
        ]

    def solve(self) -> None:
        """Runs CP-SAT in slices of growing length, so that no slice is long spent on too few rows."""
        goal, model, state = self._goal, self.model, self._state
        slice_s = FIRST_SLICE_S
        while not self.is_over:
            effort = Effort(min(slice_s, self._seconds_left), state.workers, OPTIMAL_GAP / 4)
            rows = goal.rows(model, self._margin_bytes)
            hint = model.program.values_in(goal.best)
            result = minimise(model.program, self._objective, rows, effort, hint, self._limits())
            if not self._margin_bytes:
                self._prove(math.inf if result.bound is None else result.bound)
            excess_bytes, has_grown = 0, False
            for values in result.solutions[-SOLUTIONS_REPLAYED:]:
                schedule = state.evaluate(model.decode(values))
                promised_bytes = goal.promised_bytes(model, values)
                excess_bytes = schedule.peak_bytes - promised_bytes
                self._log("solved", schedule)
                if values is result.solutions[-1]:
                    has_grown = self._watch(schedule, promised_bytes)
            if has_grown:
                continue
            if not result.is_finished:
                slice_s *= 3
            if excess_bytes > 0 and goal.rows(model, 0) and self._tighten(excess_bytes):
                continue
            if result.is_finished:
                return

    def _tighten(self, excess_bytes: int) -> bool:
        """Counts and rounded sizes can understate a row; then ask the model for that much less."""
        if self._objective is self.model.peak:
            return False
        self._margin_bytes += max(excess_bytes, self.model.unit_bytes, self._margin_bytes // 2)
        return True

    def _limits(self) -> Sequence[tuple[int, int]] | None:
        if self.relaxed is None:
            return None
        upper = self.model.program.upper
        known = len(self.relaxed.point)
        limits = self.relaxed.limits(upper[:known], self._goal.to_beat(self.model))
        return limits + [(0, high) for high in upper[known:]]

    def _prove(self, bound: float) -> None:
        self.bound = max(self.bound, bound)
        if self._is_whole:
            self._goal.prove(self.model, bound)

    def _watch(self, schedule: Schedule, limit_bytes: int) -> bool:
        added = 0
        for load in crests(schedule.loads, limit_bytes):
            if added == ROWS_PER_ROUND or self._seconds_left <= 0:
                break
            if self.model.watch(load.moment):
                self._state.crowded[load.moment] = None
                added += 1
        return added > 0

    def _log(self, event: str, schedule: Schedule) -> None:
        program = self.model.program
        log.debug(
            "%s: %.6g s, %d bytes; bound %.6g of %.6g; %d variables, %d memory rows; %.1f s left",
            event, schedule.time_s, schedule.peak_bytes, self.bound,
            self._goal.to_beat(self.model), len(program.upper), len(self.model.held),
            self._state.seconds_left,
        )  # fmt: skip


def crests(loads: list[Load], limit_bytes: int) -> list[Load]:
    """The highest load of each stretch that is over the limit, highest first."""
    stretches: list[Load] = []
    was_over = False
    for load in loads:
        is_over = load.size_bytes > limit_bytes
        if is_over and was_over:
            stretches[-1] = max(stretches[-1], load)
        elif is_over:
            stretches.append(load)
        was_over = is_over
    return sorted(stretches, reverse=True)
