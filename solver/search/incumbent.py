"""The best schedules so far, and the bounds proved so far."""

from collections.abc import Callable

from meshplan.solver.engines.clock import Clock
from meshplan.solver.engines.cpsat import Effort, Style
from meshplan.solver.schedule.buckets import bucketed
from meshplan.solver.schedule.events import Moment
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.space.space import Decisions, Space

OPTIMAL_GAP = 1e-4
PROVED_MEMORY_GAP = 0.01
# Times this close are equal but for the order of their sums.
SAME_TIME = 1e-12
# In units of work: laying out a schedule, and each of its runs.
WORK_PER_SCHEDULE, WORK_PER_RUN = 1e-3, 2e-6


class Incumbents:
    def __init__(
        self, space: Space, clock: Clock, workers: int, on_change: Callable[[], None]
    ) -> None:
        self.space, self.clock, self.workers = space, clock, workers
        self.deadline = clock.limit
        self.budget_bytes = space.request.memory_budget_bytes
        self.fastest: Schedule | None = None
        self.leanest: Schedule | None = None
        # From beyond the joint model: the fastest that fits, or else the leanest.
        self.nested: Schedule | None = None
        self.bound_s = 0.0
        self.bound_bytes = 0
        # Moments at which some solution has held too much, and those that have set a bound.
        self.crowded: dict[Moment, None] = {}
        self.binding: dict[Moment, None] = {}
        self._on_change = on_change
        self._layouts: Layouts | None = None

    @property
    def seconds_left(self) -> float:
        return self.deadline - self.clock.now

    def effort(self, seconds: float, style: Style = Style.RELAXATION) -> Effort:
        seed = self.space.request.options.seed
        return Effort(seconds, self.workers, OPTIMAL_GAP / 4, style, seed, self.clock)

    def evaluate(self, decisions: Decisions) -> Schedule | None:
        """None if the decisions' layouts are not legal together."""
        if self._layouts is None or self._layouts.labels != decisions.labels:
            self._layouts = Layouts(self.space, decisions.labels)
        if not self._layouts.is_legal:
            return None
        return self.offer(Schedule(self.space, decisions, self._layouts))

    def offer(self, schedule: Schedule) -> Schedule:
        self.clock.charge(WORK_PER_SCHEDULE + WORK_PER_RUN * len(schedule.events.runs.node))
        leanest, best = self.leanest, self.fastest
        needed_bytes = schedule.needed_bytes
        if leanest is None or (needed_bytes, schedule.time_s) < (
            leanest.needed_bytes,
            leanest.time_s,
        ):
            self.leanest = schedule
        if needed_bytes <= self.budget_bytes:
            if best is None or schedule.least_time_s < best.time_s:
                merge_if_it_pays(schedule, self.budget_bytes)
            if self._is_faster(schedule):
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
        return is_tie and len(schedule.events.lives.born) < len(best.events.lives.born)


def merge_if_it_pays(schedule: Schedule, limit_bytes: int) -> None:
    """Buckets change the time only where traffic is not hidden; elsewhere they can wait."""
    if schedule.least_time_s < schedule.time_s * (1 - SAME_TIME):
        merged = bucketed(schedule, limit_bytes)
        if merged.own_time_s < schedule.time_s:
            schedule.merged = merged
