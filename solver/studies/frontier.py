"""Step time against memory, from ordinary requests. Each follows from the answers so far.

The first solve has all the memory that it wants, the second seeks the least, and each later one
halves the stretch between them in which most could still be gained.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from meshplan.schemas.errors import InputError
from meshplan.schemas.request import Request
from meshplan.schemas.studies import DEFAULT_SOLVE_S, Frontier, FrontierRequest, Point
from meshplan.schemas.summary import Summary, other_warnings
from meshplan.simulator.resolve import resolve_request
from meshplan.simulator.verifier.replay import TIME_TOLERANCE
from meshplan.solver.studies.study import (
    JobCancelledError,
    Study,
    StudyAttempt,
    Trial,
    with_options,
)

UNLIMITED_BYTES = 2**50
# More memory "helps" if it saves this share of the time. Budgets closer than the other are one.
LEAST_GAIN, LEAST_STRETCH = 0.001, 0.01


def first_request(asked: FrontierRequest) -> Request:
    """The request of a frontier's first solve, from which the others follow."""
    if asked.options.objective != "time" or asked.options.recipe:
        raise InputError("A frontier has every budget and recipe. Give no objective or recipe.")
    memory = UNLIMITED_BYTES if asked.memory is None else asked.memory
    time_limit_s = asked.time_limit_s or DEFAULT_SOLVE_S
    return resolve_request(asked.graph_hash, asked.devices, memory, time_limit_s, asked.options)


@dataclass(frozen=True)
class FrontierStudy(Study[Frontier]):
    """At most `solves` solves, one at a time. One that fails ends the frontier."""

    first: Request
    solves: int

    def due(self, attempts: Sequence[StudyAttempt]) -> list[Trial]:
        if not attempts:
            return [Trial(self.first)]
        done = _summaries(attempts)
        if len(done) < len(attempts) or len(done) >= self.solves or done[0].plan_id is None:
            return []
        if len(done) == 1:
            request = with_options(self.first, objective="memory")
        elif budget_bytes := _next_budget(self.first, done):
            request = self.first.model_copy(update={"memory_budget_bytes": budget_bytes})
        else:
            return []
        return [Trial(request, warm_start=_neighbour(request, done).plan_id)]

    def result(self, attempts: Sequence[StudyAttempt]) -> Frontier:
        """The frontier so far. A job's failure is a warning in it, and any other is raised."""
        last = attempts[-1]
        found = frontier_of(self.first, _summaries(attempts), ended=not last.is_open)
        warnings = found.warnings
        if last.error:
            if last.job_id is None:
                raise last.error
            is_cancelled = isinstance(last.error, JobCancelledError)
            cause = "was cancelled." if is_cancelled else f"failed: {last.error}"
            warnings += (f"The frontier is cut short, since solve {len(attempts)} {cause}",)
        jobs = tuple(attempt.job_id for attempt in attempts if attempt.job_id)
        return found.model_copy(update={"jobs": jobs, "warnings": warnings})

    def plans_to_keep(self, attempts: Sequence[StudyAttempt]) -> list[str | None]:
        return [summary.plan_id for summary in _summaries(attempts)]


def frontier_of(first: Request, done: Sequence[Summary], ended: bool) -> Frontier:
    """The plans and recipes that none beats in both time and memory."""
    recipes = max((summary.baselines for summary in done), key=len, default=())
    candidates = [_point(summary) for summary in done if summary.plan_id]
    if not (first.options.pins or first.options.arena):  # A recipe may break either.
        fitting = (r for r in recipes if r.peak_bytes <= first.memory_budget_bytes)
        candidates += map(Point.of_recipe, fitting)
    points: list[Point] = []
    for point in sorted(candidates, key=lambda p: (p.memory_budget_bytes, p.step_time_s)):
        if not points or point.step_time_s < points[-1].step_time_s * (1 - LEAST_GAIN):
            points.append(point.model_copy(update={"lower_bound_s": _bound_s(point, done)}))
    stated = [summary for summary in done if summary.min_memory_bytes]
    sizes = [p.memory_budget_bytes for p in points] + [s.min_memory_bytes or 0 for s in stated]
    device_bytes = first.devices.memory_bytes
    return Frontier(
        request=first,
        ended=ended,
        points=tuple(points),
        baselines=tuple(
            r.model_copy(update={"fits": r.peak_bytes <= device_bytes}) for r in recipes
        ),
        min_memory_bytes=min(sizes, default=None),
        min_memory_proved=any(s.min_memory_proved for s in stated) if sizes else None,
        warnings=_warnings(done),
    )


def _summaries(attempts: Sequence[StudyAttempt]) -> list[Summary]:
    return [attempt.summary for attempt in attempts if attempt.summary]


def _neighbour(request: Request, done: Sequence[Summary]) -> Summary:
    """The plan to start from: the fastest that fits, or else the leanest."""
    found = [summary for summary in done if summary.plan_id]
    fitting = [summary for summary in found if summary.needed_bytes <= request.memory_budget_bytes]
    return min(fitting, key=_time) if fitting else min(found, key=lambda s: s.needed_bytes)


def _next_budget(first: Request, done: Sequence[Summary]) -> int | None:
    """The middle of the stretch between tried budgets in which most could still be gained."""
    plans = [summary for summary in done if summary.plan_id]
    needed = [plan.needed_bytes for plan in plans]
    tried = {*needed, *(summary.memory_budget_bytes for summary in done[2:])}
    least_bytes, reserve_bytes = min(needed), first.devices.reserve_bytes - 1
    stretches = list(pairwise(sorted(size for size in tried if size >= least_bytes)))

    def best_s(budget_bytes: int) -> float:
        return min(_time(plan) for plan in plans if plan.needed_bytes <= budget_bytes)

    def promise(stretch: tuple[int, int]) -> float:
        low, high = stretch
        gain = 1 - best_s(high) / best_s(low) if best_s(low) else 0.0
        width = math.log((high - reserve_bytes) / (low - reserve_bytes))
        return gain * width if gain > LEAST_GAIN and width > LEAST_STRETCH and high > low + 2 else 0

    stretches = list(filter(promise, stretches))
    if any(low < first.devices.memory_bytes < high for low, high in stretches):
        return first.devices.memory_bytes
    if not stretches:
        return None
    low, high = max(stretches, key=promise)
    middle = reserve_bytes + math.isqrt((low - reserve_bytes) * (high - reserve_bytes))
    return max(middle, low + 1)


def _point(summary: Summary) -> Point:
    return Point(
        memory_budget_bytes=summary.needed_bytes,
        peak_bytes=summary.peak_bytes or 0,
        step_time_s=_time(summary),
        plan_id=summary.plan_id,
        peak_at=summary.peak.at if summary.peak else "",
    )


def _bound_s(point: Point, done: Sequence[Summary]) -> float | None:
    """The best bound for a point. One holds for its own budget, and for every smaller one."""
    bounds = [
        summary.lower_bound_s
        for summary in done
        if summary.lower_bound_s and point.memory_budget_bytes <= _bounded_bytes(summary)
    ]
    # One above the point is for a space with another share of the state on the host.
    held = (bound for bound in bounds if bound <= point.step_time_s * (1 + TIME_TOLERANCE))
    return min(max(held, default=0.0), point.step_time_s) or None


def _bounded_bytes(summary: Summary) -> int:
    is_leanest = summary.request.options.objective == "memory"
    return summary.needed_bytes if is_leanest else summary.memory_budget_bytes


def _warnings(done: Sequence[Summary]) -> tuple[str, ...]:
    """The solves' warnings, but for a budget beyond the device's memory, which is meant here."""
    return tuple(dict.fromkeys(text for summary in done for text in other_warnings(summary)))


def _time(summary: Summary) -> float:
    return summary.step_time_s or 0.0
