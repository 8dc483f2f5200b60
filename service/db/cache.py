"""The rules of the plan cache: which earlier job, if any, stands for a request."""

import time
from collections.abc import Sequence
from typing import Any, Literal

import sqlalchemy as sa

from meshplan.schemas.document import content_hash
from meshplan.schemas.job import OPEN_STATES
from meshplan.schemas.request import Request
from meshplan.schemas.summary import Summary
from meshplan.solver import PLANNER_VERSION

JobRow = sa.Row[Any]
CacheScope = Literal["any", "within_limit", "own_limit", "repeats"]
"""Which requests with its key an ended job answers. A failure answers repeats, for a while."""
LASTING_SCOPES: tuple[CacheScope, ...] = ("any", "within_limit", "own_limit")


def cache_key(request: Request) -> str:
    """The hash of all that decides a plan, but for the time limit. Rows add the project."""
    return _key(request, {"time_limit_s"})


def family_key(request: Request) -> str:
    """The hash that requests share if they differ only in budget and time limit."""
    return _key(request, {"time_limit_s", "memory_budget_bytes"})


def cost_of(summary: Summary) -> float:
    """What the request's objective makes least."""
    is_memory = summary.request.options.objective == "memory"
    return (summary.needed_bytes if is_memory else summary.step_time_s) or 0.0


def what_it_answers(summary: Summary) -> CacheScope | None:
    """Even a plan that was cut short is kept, as some ranks may have begun to train under it."""
    if summary.status == "unknown":
        return None
    if summary.interrupted:
        return "own_limit"
    return "within_limit" if summary.status == "feasible" else "any"


def cached_job(earlier: Sequence[JobRow], time_limit_s: float) -> JobRow | None:
    """The first to finish, of the jobs with a request's key that answer this time limit.

    The first and not the best, so that a rank that asks late gets the plan of the others.
    """
    hits = [
        row
        for row in earlier
        if row.answers == "any"
        or (row.answers == "within_limit" and row.time_limit_s >= time_limit_s)
    ]
    return min(hits, key=lambda row: row.finished_at_s, default=None)


def shared_job(
    earlier: Sequence[JobRow], time_limit_s: float, remember_failure_s: float
) -> JobRow | None:
    """The job to give a new request, or `None` if it needs one of its own."""
    same = [row for row in earlier if row.time_limit_s == time_limit_s]
    last = max(same, key=lambda row: row.generation, default=None)
    if last and (last.state in OPEN_STATES or last.answers in LASTING_SCOPES):
        return last
    if hit := cached_job(earlier, time_limit_s):
        return hit
    if last and last.answers and time.time() < last.finished_at_s + remember_failure_s:
        return last
    return None


def _key(request: Request, left_out: set[str]) -> str:
    content = request.model_dump(mode="json", exclude_defaults=True, exclude=left_out)
    return content_hash({"request": content, "planner": PLANNER_VERSION})
