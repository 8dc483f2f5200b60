"""A project's share of the service. Past it, the answer is 429 with `Retry-After`."""

import contextlib
from collections import Counter
from collections.abc import Iterator

import sqlalchemy as sa

from meshplan.schemas.units import format_bytes
from meshplan.service.db.tables import graphs, jobs, plans, questions
from meshplan.service.limits import Limits
from meshplan.service.problems import ProblemError

BUSY_RETRY_S = 2
QUEUE_RETRY_S = 10
STORAGE_RETRY_S = 3600


def require_storage(project_lock: sa.Connection, project: str, size: int, limits: Limits) -> None:
    sums = (
        sa.select(sa.func.sum(table.c.size_bytes)).filter_by(project=project)
        for table in (graphs, plans, jobs, questions)
    )
    stored_bytes = sum(int(project_lock.scalar(query) or 0) for query in sums)
    if stored_bytes + size > limits.max_stored_bytes:
        raise ProblemError(
            "too-many",
            f"The project stores {format_bytes(stored_bytes)}, and {format_bytes(size)} more would "
            f"pass its limit of {format_bytes(limits.max_stored_bytes)}. What is unused expires "
            f"in time. {limits.advice('max_stored_bytes')}",
            STORAGE_RETRY_S,
        )


def require_place_in_queue(project_lock: sa.Connection, project: str, limits: Limits) -> None:
    query = sa.select(sa.func.count()).select_from(jobs).filter_by(project=project, state="queued")
    if project_lock.execute(query).scalar_one() >= limits.max_queued_jobs:
        raise ProblemError(
            "too-many",
            f"The project has its limit of {limits.max_queued_jobs:,} queued jobs. Wait, or "
            f"cancel some. {limits.advice('max_queued_jobs')}",
            QUEUE_RETRY_S,
        )


class Allowance:
    """How much of something each project holds in this process, such as open waits."""

    def __init__(self, limits: Limits, name: str, what: str) -> None:
        self._limit: int = getattr(limits, name)
        self._refusal = f"The project has its limit of {self._limit:,} {what}. Try again shortly."
        self._refusal += f" {limits.advice(name)}"
        self._held: Counter[str] = Counter()

    @contextlib.contextmanager
    def holding(self, project: str, amount: int = 1) -> Iterator[None]:
        if self._held[project] + amount > self._limit:
            raise ProblemError("too-many", self._refusal, BUSY_RETRY_S)
        self._held[project] += amount
        try:
            yield
        finally:
            self._held[project] -= amount
