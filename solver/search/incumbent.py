"""The incumbent, which is all that a search knows, and the findings that improve it."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, assert_never

from meshplan.schemas.graph import Op
from meshplan.solver.heuristics.nested import NestedSchedule
from meshplan.solver.heuristics.recipes import PricedRecipe
from meshplan.solver.model.subspace import Domains
from meshplan.solver.schedule.buckets import SAME_TIME, bucketed_if_faster
from meshplan.solver.schedule.events import Moment
from meshplan.solver.schedule.schedule import Schedule


class TimeBound(NamedTuple):
    """No schedule that fits, and beats the fastest so far, takes less than this."""

    time_s: float


class MemoryBound(NamedTuple):
    """No schedule that beats the leanest so far needs less than this."""

    size_bytes: float


class ViolatedPeak(NamedTuple):
    """A moment at which a schedule has held too much: a cut for the pool."""

    moment: Moment


class BindingCuts(NamedTuple):
    """The cuts that hold a relaxation's bound up, by falling weight of their duals."""

    moments: tuple[Moment, ...]


class Searched(NamedTuple):
    """Labels that need no second search for the present goal."""

    domains: Domains


class Swept(NamedTuple):
    """A sweep over the mesh axes has ended, with other layouts or with the same."""

    has_gained: bool


class WholeRelaxation(NamedTuple):
    """The relaxation of all layouts: how long its building took, and whether it was solved."""

    building: float
    is_solved: bool


class OtherOrder(NamedTuple):
    """An order of the ops that deserves a search of its own."""

    ops: tuple[Op, ...]


Candidate = Schedule | PricedRecipe
Bound = TimeBound | MemoryBound
Hint = ViolatedPeak | BindingCuts | Searched | Swept | WholeRelaxation | OtherOrder
Finding = Candidate | Bound | Hint
"""What a stage yields: a candidate, a bound, or a hint to later stages."""


@dataclass(frozen=True)
class Incumbent:
    """The best schedules, the bounds and the hints so far.

    `fastest` fits the budget, and `leanest` need not. `nested` lies beyond the joint model, so
    the bounds do not cover it.
    """

    budget_bytes: int
    fastest: Schedule | None = None
    leanest: Schedule | None = None
    nested: Schedule | None = None
    bound_s: float = 0.0
    bound_bytes: int = 0
    recipes: tuple[PricedRecipe, ...] = ()
    cut_pool: tuple[Moment, ...] = ()
    binding_cuts: tuple[Moment, ...] = ()
    searched: tuple[Domains, ...] = ()
    sweep_has_gained: bool = False
    whole_relaxation: WholeRelaxation | None = None
    other_order: tuple[Op, ...] | None = None

    @property
    def time_s(self) -> float:
        """The step time to beat."""
        return self.fastest.time_s if self.fastest else math.inf

    @property
    def leanest_of_all(self) -> Schedule:
        return min(filter(None, (self.leanest, self.nested)), key=lambda s: s.needed_bytes)

    def for_new_goal(self) -> Self:
        """The incumbent without the hints that hold for one goal only."""
        return replace(self, searched=(), sweep_has_gained=False, whole_relaxation=None)

    def updated(self, finding: Finding) -> Self:
        """The incumbent that also knows this."""
        match finding:
            case NestedSchedule():
                return replace(self, nested=finding)
            case Schedule():
                return self._with_candidate(finding)
            case PricedRecipe(schedule):
                return replace(self, recipes=(*self.recipes, finding))._with_candidate(schedule)
            case TimeBound(time_s):
                return replace(self, bound_s=max(self.bound_s, min(time_s, self.time_s)))
            case MemoryBound(size_bytes):
                assert self.leanest is not None
                size_bytes = math.ceil(min(size_bytes, self.leanest.needed_bytes))
                return replace(self, bound_bytes=max(self.bound_bytes, size_bytes))
            case ViolatedPeak(moment):
                return replace(self, cut_pool=tuple(dict.fromkeys((*self.cut_pool, moment))))
            case BindingCuts(moments):
                return replace(self, binding_cuts=moments)
            case Searched(domains):
                return replace(self, searched=(*self.searched, domains))
            case Swept(has_gained):
                return replace(self, sweep_has_gained=has_gained)
            case WholeRelaxation():
                return replace(self, whole_relaxation=finding)
            case OtherOrder(ops):
                return replace(self, other_order=ops)
        assert_never(finding)

    def _with_candidate(self, schedule: Schedule) -> Self:
        leanest, needed_bytes = self.leanest, schedule.needed_bytes
        is_leaner = leanest is None or (
            (needed_bytes, schedule.time_s) < (leanest.needed_bytes, leanest.time_s)
        )
        fits = needed_bytes <= self.budget_bytes
        if fits and schedule.least_time_s < self.time_s:
            schedule = bucketed_if_faster(schedule, self.budget_bytes)
        fastest = schedule if fits and self._is_faster(schedule) else self.fastest
        return replace(self, fastest=fastest, leanest=schedule if is_leaner else leanest)

    def _is_faster(self, schedule: Schedule) -> bool:
        """Where traffic hides work, the plan that repeats less wins the tie."""
        best = self.fastest
        if best is None or schedule.time_s < best.time_s * (1 - SAME_TIME):
            return True
        is_tie = schedule.time_s <= best.time_s * (1 + SAME_TIME)
        return is_tie and len(schedule.events.lives.born) < len(best.events.lives.born)
