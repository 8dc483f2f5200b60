"""Heartbeats, and the sweep for jobs that nobody is going to finish. No clocks are compared.

DBOS recovers a workflow only when an executor of the same id starts again. It has no heartbeat, so
it cannot tell that a worker, or its whole host, is gone for good.
"""

import logging
from collections import Counter
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from meshplan.service.db.connections import FAILURES, upsert
from meshplan.service.db.queue import Queue
from meshplan.service.db.tables import jobs, workers
from meshplan.service.jobs.lifecycle import Jobs, job_update
from meshplan.service.settings import Settings

SILENT_SWEEPS = 10
AnyRow = sa.Row[*tuple[Any, ...]]

log = logging.getLogger("meshplan.liveness")


def beat(engine: sa.Engine, worker_id: str, captures: bool = False) -> None:
    with engine.begin() as transaction:
        insert = upsert(transaction, workers).values(id=worker_id, beats=0, captures=int(captures))
        one_more = {"beats": workers.c.beats + 1}
        transaction.execute(insert.on_conflict_do_update(index_elements=["id"], set_=one_more))


def count_workers(engine: sa.Engine) -> int:
    with engine.connect() as connection:
        return connection.execute(sa.select(sa.func.count()).select_from(workers)).scalar_one()


def sign_off(engine: sa.Engine, worker_id: str) -> None:
    with engine.begin() as transaction:
        transaction.execute(workers.delete().filter_by(id=worker_id))


class Sweeper:
    """Requeues a running job whose worker is silent, and a queued one whose ticket is gone.

    A ticket is gone if a worker died between taking it and starting, or after a restore.
    """

    def __init__(self, engine: sa.Engine, settings: Settings) -> None:
        self._engine = engine
        self._jobs = Jobs(engine, settings)
        self._job_sightings, self._worker_sightings = _Sightings(), _Sightings()
        is_running = jobs.c.state == "running"
        is_ticketless = (jobs.c.state == "queued") & ~Queue(engine).is_waiting(jobs.c.ticket)
        self._suspects = (
            sa.select(*jobs.c["project", "id", "ticket", "state"], workers.c.beats)
            .outerjoin_from(jobs, workers, is_running & (workers.c.id == jobs.c.worker))
            .where(is_running | is_ticketless)
            .order_by(jobs.c.created_at_s)
        )

    def sweep(self) -> None:
        with self._engine.connect() as connection:
            suspects = connection.execute(self._suspects).all()
            known = connection.execute(workers.select()).all()
        for job in self._job_sightings.unchanged(suspects):
            update = job_update(job.project, job.id).filter_by(ticket=job.ticket, state=job.state)
            try:
                is_requeued = self._jobs.requeue(update, is_resumed=True)
            except FAILURES:  # Where nothing can be written, a worker cannot beat either.
                self._job_sightings = _Sightings()
                raise
            if is_requeued:
                names = {"job_id": job.id, "project": job.project}
                log.warning("The job was abandoned, and is back in the queue.", extra=names)
        for worker in self._worker_sightings.unchanged(known):
            with self._engine.begin() as transaction:
                transaction.execute(workers.delete().filter_by(id=worker.id, beats=worker.beats))


class _Sightings:
    """Counts for how many sweeps each row has stayed the same."""

    def __init__(self) -> None:
        self._counts: Counter[AnyRow] = Counter()

    def unchanged(self, rows: Iterable[AnyRow]) -> list[AnyRow]:
        """Those that have been just the same in the last sweeps."""
        self._counts = Counter({row: self._counts[row] + 1 for row in rows})
        return [row for row, count in self._counts.items() if count > SILENT_SWEEPS]
