"""The best schedules so far, and the bounds proved so far."""

import time
from collections.abc import Callable

from meshplan.solver.schedule import Layouts, Moment, Schedule
from meshplan.solver.space.space import Decisions, Space

OPTIMAL_GAP = 1e-4
# Times this close are equal but for the order of their sums.
SAME_TIME = 1e-12


class Incumbents:
    def __init__(
        self, space: Space, deadline: float, workers: int, on_change: Callable[[], None]
    ) -> None:
        self.space, self.deadline, self.workers = space, deadline, workers
        self.budget_bytes = space.request.memory_budget_bytes
        self.fastest: Schedule | None = None
        self.leanest: Schedule | None = None
        self.bound_s = 0.0
        self.bound_bytes = 0
        # Moments at which some solution has held too much, and those that have set a bound.
        self.crowded: dict[Moment, None] = {}
        self.binding: dict[Moment, None] = {}
        self._on_change = on_change
        self._layouts: Layouts | None = None

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def evaluate(self, decisions: Decisions) -> Schedule:
        if self._layouts is None or self._layouts.labels != decisions.labels:
            self._layouts = Layouts(self.space, decisions.labels)
        return self.offer(Schedule(self.space, decisions, self._layouts))

    def offer(self, schedule: Schedule) -> Schedule:
        if not schedule.layouts.is_legal:
            return schedule
        leanest = self.leanest
        if leanest is None or (schedule.peak_bytes, schedule.time_s) < (
            leanest.peak_bytes,
            leanest.time_s,
        ):
            self.leanest = schedule
        if schedule.peak_bytes <= self.budget_bytes and self._is_faster(schedule):
            self.fastest = schedule
            self._on_change()
        return schedule

    def prove_time(self, bound_s: float) -> None:
        if bound_s > self.bound_s:
            self.bound_s = bound_s
            self._on_change()

    def _is_faster(self, schedule: Schedule) -> bool:
        """Where traffic hides work, the plan that repeats less wins the tie."""
        best = self.fastest
        if best is None or schedule.time_s < best.time_s * (1 - SAME_TIME):
            return True
        is_tie = schedule.time_s <= best.time_s * (1 + SAME_TIME)
        return is_tie and len(schedule.due) + len(schedule.moves) < len(best.due) + len(best.moves)
