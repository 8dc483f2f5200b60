"""What a stage is given, and what is reported of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self

from meshplan.schemas.plan import Choices
from meshplan.solver.engines import OPTIMAL_GAP
from meshplan.solver.engines.clock import Clock
from meshplan.solver.engines.cpsat import Effort, Style
from meshplan.solver.heuristics.repair import repairs
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.search.goals import Goal, GoalName
from meshplan.solver.search.incumbent import Finding, Incumbent
from meshplan.solver.search.parameters import Parameters
from meshplan.solver.search.subspaces import Subspaces
from meshplan.solver.space.space import Space

Findings = Iterator[Finding]


@dataclass(frozen=True)
class StageContext:
    """All that a stage may read. It changes the search only by what it yields.

    `start` is an earlier plan's choices, if there are any for this graph.
    """

    space: Space
    subspaces: Subspaces
    parameters: Parameters
    clock: Clock
    workers: int
    start: Choices | None
    _latest: Callable[[], Incumbent]
    _goal_of: Callable[[Incumbent], Goal]

    @property
    def incumbent(self) -> Incumbent:
        """The incumbent, with all that has been yielded so far."""
        return self._latest()

    @property
    def goal(self) -> Goal:
        return self._goal_of(self.incumbent)

    @property
    def is_open(self) -> bool:
        """Whether there is both something to gain and time to gain it."""
        return not (self.goal.is_reached or self.clock.is_up)

    def effort(
        self, clock: Clock, style: Style = Style.RELAXATION, gap: float = OPTIMAL_GAP / 4
    ) -> Effort:
        return Effort(clock, self.workers, gap, style, self.space.request.options.seed)

    def repaired(self, schedule: Schedule) -> Iterator[Schedule]:
        """Greedy repairs of a schedule that is a little over the budget."""
        budget_bytes, tuning = self.incumbent.budget_bytes, self.parameters
        leaner = islice(
            repairs(schedule, budget_bytes, self.incumbent.time_s), tuning.repair_rounds
        )
        while schedule.needed_bytes <= budget_bytes * (1 + tuning.repair_reach):
            if self.clock.is_up or (following := next(leaner, None)) is None:
                return
            yield (schedule := following)


SearchStage = Callable[[StageContext], Findings]
"""A step of the search. Its function's name is its name in reports and in `Parameters.off`."""


class SearchFigures(NamedTuple):
    """Where a search stands. The time is infinite while nothing fits."""

    step_time_s: float
    bound_s: float
    least_bytes: int | None
    bound_bytes: int

    @classmethod
    def of(cls, known: Incumbent) -> Self:
        least_bytes = known.leanest_of_all.needed_bytes if known.leanest else None
        return cls(known.time_s, known.bound_s, least_bytes, known.bound_bytes)


class StageReport(NamedTuple):
    """What one run of a stage cost and gave. `spent` is in seconds, or work under a work limit."""

    stage: str
    goal: GoalName
    spent: float
    candidates: int
    before: SearchFigures
    after: SearchFigures
