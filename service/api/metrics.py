"""Prometheus metrics. No label holds a project or a user's text, so a scrape needs no token."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import prometheus_client as prometheus
import sqlalchemy as sa
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from meshplan.schemas.job import OPEN_STATES
from meshplan.service.db.connections import FAILURES
from meshplan.service.db.tables import jobs, tallies
from meshplan.service.db.tallies import ENDED, GAP, SOLVING, WAITING, Histogram
from meshplan.service.jobs.liveness import count_workers

REQUEST_BOUNDS_S = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0)


class Metrics:
    """This process's own counts, and the whole fleet's from the database."""

    def __init__(self, engine: sa.Engine) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        self.requests = prometheus.Histogram(
            "meshplan_request_seconds",
            "Of this process's requests to /v1.",
            ["operation", "status"],
            buckets=REQUEST_BOUNDS_S,
            registry=registry,
        )
        self._hits, self._joins, self._misses = (
            prometheus.Counter(f"meshplan_cache_{name}", f"Submissions {what}.", registry=registry)
            for name, what in (
                ("hits", "that got a job which had ended"),
                ("joins", "that joined an open job"),
                ("misses", "that made a new job"),
            )
        )
        registry.register(_Fleet(engine))
        prometheus.ProcessCollector(registry=registry)

    def count_submission(self, has_ended: bool, is_new: bool) -> None:
        (self._misses if is_new else self._hits if has_ended else self._joins).inc()

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)


class _Fleet(Collector):
    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[prometheus.Metric]:
        try:
            found = list(self._read())
        except FAILURES:
            found = []
        yield GaugeMetricFamily("meshplan_database_up", "The database answers.", bool(found))
        yield from found

    def _read(self) -> Iterator[prometheus.Metric]:
        count = sa.func.count()
        by_state = sa.select(jobs.c.state, count).where(jobs.c.state.in_(OPEN_STATES))
        with self._engine.connect() as connection:
            states = {state: n for state, n in connection.execute(by_state.group_by(jobs.c.state))}
            rows = connection.execute(tallies.select()).all()
        alive = count_workers(self._engine)
        yield GaugeMetricFamily("meshplan_queue_depth", "Queued jobs.", states.get("queued", 0))
        yield GaugeMetricFamily("meshplan_jobs_running", "Running jobs.", states.get("running", 0))
        yield GaugeMetricFamily("meshplan_workers", "Workers with a heartbeat.", alive)
        ended = CounterMetricFamily(ENDED, "Jobs that have ended.", labels=["state"])
        for state in ("succeeded", "failed", "cancelled"):
            ended.add_metric([state], _count(rows, ENDED, state))
        yield ended
        yield from (_histogram(histogram, rows) for histogram in (WAITING, SOLVING, GAP))


def _count(rows: Sequence[sa.Row[Any]], name: str, label: str) -> int:
    return sum(row._mapping["count"] for row in rows if (row.name, row.label) == (name, label))


def _histogram(histogram: Histogram, rows: Sequence[sa.Row[Any]]) -> HistogramMetricFamily:
    name, meaning, bounds = histogram
    counts = itertools.accumulate(_count(rows, name, str(bound)) for bound in bounds)
    buckets = [
        (str(bound).replace("inf", "+Inf"), n) for bound, n in zip(bounds, counts, strict=True)
    ]
    total = sum(row.total for row in rows if row.name == name)
    return HistogramMetricFamily(name, meaning, buckets=buckets, sum_value=total)
