"""Step time against memory, from ordinary requests. Each follows from the answers so far.

The first solve has all the memory that it wants, the second seeks the least, and each later one
halves the stretch between them in which most could still be gained.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

from meshplan.schemas.errors import InputError
from meshplan.schemas.request import Request
from meshplan.schemas.studies import DEFAULT_SOLVE_S, Frontier, FrontierRequest, Point
from meshplan.schemas.summary import Summary
from meshplan.simulator.resolve import resolve_request

UNLIMITED_BYTES = 2**50
# More memory "helps" if it saves this share of the time. Budgets closer than the other are one.
LEAST_GAIN, LEAST_STRETCH = 0.001, 0.01


def first_request(asked: FrontierRequest) -> Request:
    if asked.options.objective != "time" or asked.options.recipe:
        raise InputError("A frontier has every budget and recipe. Give no objective or recipe.")
    memory = UNLIMITED_BYTES if asked.memory is None else asked.memory
    time_limit_s = asked.time_limit_s or DEFAULT_SOLVE_S
    return resolve_request(asked.graph_hash, asked.devices, memory, time_limit_s, asked.options)


def next_request(first: Request, done: Sequence[Summary], solves: int) -> Request | None:
    if not done:
        return first
    if len(done) >= solves or done[0].plan_id is None:
        return None
    if len(done) == 1:
        options = first.options.model_copy(update={"objective": "memory"})
        return first.model_copy(update={"options": options})
    budget_bytes = _next_budget(first, done)
    return first.model_copy(update={"memory_budget_bytes": budget_bytes}) if budget_bytes else None


def start_for(request: Request, done: Sequence[Summary]) -> Summary | None:
    """The neighbour to start from: the fastest plan that fits, or else the leanest."""
    found = [summary for summary in done if summary.plan_id]
    fitting = [summary for summary in found if _needed(summary) <= request.memory_budget_bytes]
    return min(fitting, key=_time) if fitting else min(found, key=_needed, default=None)


def frontier_of(first: Request, done: Sequence[Summary], ended: bool) -> Frontier:
    """A plan serves every larger budget, so time never rises along the points."""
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
    sizes = [*(point.memory_budget_bytes for point in points), *map(_least, stated)]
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


def _next_budget(first: Request, done: Sequence[Summary]) -> int | None:
    plans = [summary for summary in done if summary.plan_id]
    tried = {*map(_needed, plans), *(summary.memory_budget_bytes for summary in done[2:])}
    least_bytes, reserve_bytes = min(map(_needed, plans)), first.devices.reserve_bytes - 1
    stretches = list(pairwise(sorted(size for size in tried if size >= least_bytes)))

    def best_s(budget_bytes: int) -> float:
        return min(_time(plan) for plan in plans if _needed(plan) <= budget_bytes)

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
        memory_budget_bytes=_needed(summary),
        peak_bytes=summary.peak_bytes or 0,
        step_time_s=_time(summary),
        plan_id=summary.plan_id,
        peak_at=summary.peak.at if summary.peak else "",
    )


def _bound_s(point: Point, done: Sequence[Summary]) -> float | None:
    """A bound holds for its own budget, and so for every smaller one."""
    bounds = [
        summary.lower_bound_s
        for summary in done
        if summary.lower_bound_s and point.memory_budget_bytes <= _bounded_bytes(summary)
    ]
    return min(max(bounds), point.step_time_s) if bounds else None


def _bounded_bytes(summary: Summary) -> int:
    is_leanest = summary.request.options.objective == "memory"
    return _needed(summary) if is_leanest else summary.memory_budget_bytes


def _warnings(done: Sequence[Summary]) -> tuple[str, ...]:
    """Without the warning that a budget is more than the device has, which is the aim here."""
    texts = (text for summary in done for text in summary.warnings)
    return tuple(dict.fromkeys(text for text in texts if not text.startswith("The budget of")))


def _needed(summary: Summary) -> int:
    return (summary.arena_peak_bytes if summary.request.options.arena else summary.peak_bytes) or 0


def _least(summary: Summary) -> int:
    return summary.min_memory_bytes or 0


def _time(summary: Summary) -> float:
    return summary.step_time_s or 0.0
