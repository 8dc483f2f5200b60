"""Counts of how jobs end. They live in the database, as workers have no port to scrape."""

import math
from typing import Any, NamedTuple

import sqlalchemy as sa

from meshplan.service.db.connections import upsert
from meshplan.service.db.tables import tallies

ENDED = "meshplan_jobs_ended"
_SECONDS = (0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 60.0, 120.0, 300.0, 900.0, 3600.0, math.inf)


class Histogram(NamedTuple):
    """A Prometheus histogram whose counts are rows of `tallies`."""

    name: str
    meaning: str
    bounds: tuple[float, ...]


WAITING = Histogram("meshplan_job_waiting_seconds", "From submission to the last start.", _SECONDS)
SOLVING = Histogram("meshplan_job_solving_seconds", "From the last start to the end.", _SECONDS)
GAP = Histogram(
    "meshplan_plan_gap",
    "Of the plans with which jobs ended: 1 - bound / time.",
    (0.0001, 0.001, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, math.inf),
)


def tally_end(transaction: sa.Connection, job: sa.Row[Any], gap: float | None = None) -> None:
    """Counts a job's end. Rows are always taken in this order, so that two cannot deadlock."""
    _add(transaction, ENDED, job.state, 0.0)
    if job.started_at_s is not None:
        _observe(transaction, WAITING, job.started_at_s - job.created_at_s)
        _observe(transaction, SOLVING, job.finished_at_s - job.started_at_s)
    if gap is not None:
        _observe(transaction, GAP, gap)


def _observe(transaction: sa.Connection, histogram: Histogram, value: float) -> None:
    value = max(value, 0.0)  # Two hosts' clocks may differ.
    bound = next(bound for bound in histogram.bounds if value <= bound)
    _add(transaction, histogram.name, str(bound), value)


def _add(transaction: sa.Connection, name: str, label: str, value: float) -> None:
    insert = upsert(transaction, tallies).values(name=name, label=label, count=1, total=value)
    added = {"count": tallies.c["count"] + 1, "total": tallies.c.total + value}
    transaction.execute(
        insert.on_conflict_do_update(index_elements=tallies.primary_key, set_=added)
    )
