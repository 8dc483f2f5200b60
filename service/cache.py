"""The rules of the plan cache: which earlier job, if any, stands for a request."""

import time
from collections.abc import Sequence
from typing import Any, Literal

import sqlalchemy as sa

from meshplan.schemas.document import content_hash
from meshplan.schemas.job import OPEN_STATES
from meshplan.schemas.request import Request
from meshplan.solver import PLANNER_VERSION
from meshplan.solver.supervisor import SupervisedAnswer

JobRow = sa.Row[Any]
Answers = Literal["any", "within_limit"]


def cache_key(request: Request) -> str:
    """Of everything that decides a plan but the time limit. Rows add the project."""
    content = request.model_dump(mode="json", exclude_defaults=True, exclude={"time_limit_s"})
    return content_hash({"request": content, "planner": PLANNER_VERSION})


def what_it_answers(answer: SupervisedAnswer) -> Answers | None:
    if answer.interrupted or answer.summary.status == "unknown":
        return None
    return "within_limit" if answer.summary.status == "feasible" else "any"


def cached_job(earlier: Sequence[JobRow], time_limit_s: float) -> JobRow | None:
    """Of the jobs with a request's key, the first to finish with an answer for this time limit.

    The first and not the best, so that a rank that asks late gets the plan of the others.
    """
    hits = [
        row
        for row in earlier
        if row.answers == "any" or (row.answers and row.time_limit_s >= time_limit_s)
    ]
    return min(hits, key=lambda row: row.finished_at_s, default=None)


def shared_job(
    earlier: Sequence[JobRow], time_limit_s: float, remember_failure_s: float
) -> JobRow | None:
    """The job to give a new request, or `None` if it needs one of its own."""
    same = [row for row in earlier if row.time_limit_s == time_limit_s]
    last = max(same, key=lambda row: row.generation, default=None)
    if last and (last.state in OPEN_STATES or last.answers):
        return last
    if hit := cached_job(earlier, time_limit_s):
        return hit
    if last and last.state == "failed" and time.time() < last.finished_at_s + remember_failure_s:
        return last
    return None
