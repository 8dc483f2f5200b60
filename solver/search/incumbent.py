"""The incumbent, which is all that a search knows, and the findings that improve it."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, assert_never

from meshplan.schemas.graph import Op
from meshplan.solver.engines import ROUNDING, UnsoundBoundWarning
from meshplan.solver.engines.arrays import Floats
from meshplan.solver.heuristics.nested import NestedSchedule
from meshplan.solver.heuristics.recipes import PricedRecipe
from meshplan.solver.model.subspace import Domains
from meshplan.solver.schedule.buckets import SAME_TIME, bucketed_if_faster
from meshplan.solver.schedule.events import Moment
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.search.bounds import Bounds


class TimeBound(NamedTuple):
    """No schedule that fits takes less than this; see `Bounds` for `by_label`."""

    time_s: float
    by_label: Sequence[Floats] | None = None


class MemoryBound(NamedTuple):
    """No schedule needs less than this."""

    size_bytes: float
    by_label: Sequence[Floats] | None = None


class ViolatedPeak(NamedTuple):
    """A moment at which a schedule has held too much: a cut for the pool."""

    moment: Moment


class BindingCuts(NamedTuple):
    """The cuts that hold a relaxation's bound up, by falling weight of their duals."""

    moments: tuple[Moment, ...]


class Searched(NamedTuple):
    """Labels that need no second search for the present goal."""

    domains: Domains


class OtherOrder(NamedTuple):
    """An order of the ops that deserves a search of its own."""

    ops: tuple[Op, ...]


Candidate = Schedule | PricedRecipe
Bound = TimeBound | MemoryBound
Hint = ViolatedPeak | BindingCuts | Searched | OtherOrder
Finding = Candidate | Bound | Hint
"""What a stage yields: a candidate, a bound, or a hint to later stages."""


@dataclass(frozen=True)
class Incumbent:
    """The best schedules, the bounds and the hints so far.

    `fastest` fits the budget, and `leanest` need not. `nested` lies beyond the joint model, so
    the bounds do not cover it. `refutations` tells of the bounds that were discarded.
    """

    budget_bytes: int
    fastest: Schedule | None = None
    leanest: Schedule | None = None
    nested: Schedule | None = None
    time_bounds: Bounds = field(default_factory=Bounds)
    memory_bounds: Bounds = field(default_factory=Bounds)
    refutations: tuple[str, ...] = ()
    recipes: tuple[PricedRecipe, ...] = ()
    cut_pool: tuple[Moment, ...] = ()
    binding_cuts: tuple[Moment, ...] = ()
    searched: tuple[Domains, ...] = ()
    other_order: tuple[Op, ...] | None = None

    @property
    def time_s(self) -> float:
        """The step time to beat."""
        return self.fastest.time_s if self.fastest else math.inf

    @property
    def bound_s(self) -> float:
        return self.time_bounds.value

    @property
    def bound_bytes(self) -> int:
        return math.ceil(self.memory_bounds.value)

    @property
    def leanest_of_all(self) -> Schedule:
        return min(filter(None, (self.leanest, self.nested)), key=lambda s: s.needed_bytes)

    def for_new_goal(self) -> Self:
        """The incumbent without the hints that hold for one goal only."""
        return replace(self, searched=())

    def updated(self, finding: Finding, stage: str) -> Self:
        """The incumbent that also knows this, which that stage has found."""
        match finding:
            case NestedSchedule():
                return replace(self, nested=finding.credited_to(stage))
            case Schedule():
                return self._with_candidate(finding.credited_to(stage)).checked()
            case PricedRecipe(schedule):
                return replace(self, recipes=(*self.recipes, finding)).updated(schedule, stage)
            case TimeBound(time_s, by_label):
                bounds = self.time_bounds.raised(time_s, stage, by_label)
                return replace(self, time_bounds=bounds).checked()
            case MemoryBound(size_bytes, by_label):
                bounds = self.memory_bounds.raised(size_bytes, stage, by_label)
                return replace(self, memory_bounds=bounds).checked()
            case ViolatedPeak(moment):
                return replace(self, cut_pool=tuple(dict.fromkeys((*self.cut_pool, moment))))
            case BindingCuts(moments):
                return replace(self, binding_cuts=tuple(dict.fromkeys(moments + self.binding_cuts)))
            case Searched(domains):
                return replace(self, searched=(*self.searched, domains))
            case OtherOrder(ops):
                return replace(self, other_order=ops)
        assert_never(finding)

    def checked(self, replayed_s: float = math.inf) -> Self:
        """The incumbent without any bounds that its schedules refute.

        Later bounds rest on earlier ones, so one that fails takes the others with it.
        """
        known, fastest, leanest = self, self.fastest, self.leanest
        time_s = min(self.time_s, replayed_s)
        if fastest and (text := _refutation(self.time_bounds, fastest, time_s, "s")):
            known = replace(known, time_bounds=Bounds(), refutations=(*known.refutations, text))
        if leanest and (
            text := _refutation(self.memory_bounds, leanest, leanest.needed_bytes, "B")
        ):
            known = replace(known, memory_bounds=Bounds(), refutations=(*known.refutations, text))
        return known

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


def _refutation(bounds: Bounds, schedule: Schedule, value: float, unit: str) -> str | None:
    claimed = bounds.claim_for(schedule.layouts.labels)
    if claimed <= value * (1 + ROUNDING):
        return None
    text = (
        f"A bound of {claimed:.9g} {unit} was above a real plan's {value:.9g} {unit}, so the "
        f"bounds up to the stage {bounds.stage} were discarded. This is a fault in meshplan; "
        "please report it. The plan itself is verified."
    )
    warnings.warn(text, UnsoundBoundWarning, stacklevel=1)
    return text
