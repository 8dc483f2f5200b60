"""Jobs as the API sees them. Each change of state is one guarded update, so processes may race.

queued ──▶ running ──▶ succeeded | failed
   ▲──────────┘ (its worker stops)            cancelled, from queued or running
"""

import contextlib
import logging
import time
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from typing import get_args

import sqlalchemy as sa
from pydantic_core import to_json

from meshplan.schemas.job import OPEN_STATES, Job, JobList, JobState
from meshplan.service.db.cache import JobRow, shared_job
from meshplan.service.db.connections import FAILURES, locked, read_page
from meshplan.service.db.expiry import is_use_news, record_use
from meshplan.service.db.queue import Queue, Ticket
from meshplan.service.db.quotas import require_place_in_queue, require_storage
from meshplan.service.db.tables import JobKind, graphs, jobs, plans
from meshplan.service.db.tallies import tally_end
from meshplan.service.jobs.intake import Submission
from meshplan.service.limits import check_layout_pairs
from meshplan.service.problems import unknown_graph
from meshplan.service.settings import Settings

FORMAT = Job.model_fields["format"].default
ProjectKey = tuple[str, str]
"""A project, and a job's id or cache key within it."""

LATEST_MOMENT_S = 1e11

log = logging.getLogger("meshplan.jobs")

_STATES = get_args(JobState)
_PROJECT = sa.bindparam("project", type_=sa.Text)
_NAMES = sa.bindparam("names", type_=sa.Text, expanding=True)
_IS_OPEN = sa.or_(*(jobs.c.state == state for state in OPEN_STATES))
_BY_ID = jobs.select().where(jobs.c.project == _PROJECT, jobs.c.id.in_(_NAMES))
_OPEN_BY_ID = _BY_ID.with_only_columns(jobs.c.project, jobs.c.id).where(_IS_OPEN)
_BY_KEY = jobs.select().where(
    jobs.c.project == _PROJECT, jobs.c.cache_key.in_(_NAMES), _IS_OPEN | jobs.c.answers.is_not(None)
)


class Jobs:
    """The changes that callers and the sweep make to jobs, and the reads of them.

    New jobs are of this `kind`. By id, it finds captures if that is its kind, and otherwise solves.
    """

    def __init__(self, engine: sa.Engine, settings: Settings, kind: JobKind = "solve") -> None:
        self._kind = kind
        self._kinds = ("capture",) if kind == "capture" else ("solve", "check")
        self._engine = engine
        self._settings = settings
        self._queue = Queue(engine)

    def with_ids(self, names: Collection[ProjectKey]) -> dict[ProjectKey, JobRow]:
        rows = self.sound(self._read(_BY_ID, names))
        return {(row.project, row.id): row for row in rows if row.kind in self._kinds}

    def still_open(self, names: Collection[ProjectKey]) -> set[ProjectKey]:
        return {(row.project, row.id) for row in self._read(_OPEN_BY_ID, names)}

    def with_keys(self, names: Collection[ProjectKey]) -> dict[ProjectKey, list[JobRow]]:
        """The jobs that could stand for a request with each of these keys."""
        found: dict[ProjectKey, list[JobRow]] = defaultdict(list)
        for row in self.sound(self._read(_BY_KEY, names)):
            found[row.project, row.cache_key].append(row)
        return found

    def with_key_in(self, transaction: sa.Connection, project: str, key: str) -> list[JobRow]:
        rows = transaction.execute(_BY_KEY, {"project": project, "names": [key]})
        return list(filter(_is_sound, rows))

    def unanswered(self, project: str, asked: Submission) -> Job | None:
        """A job that had as long for this request, and found neither a plan nor a proof."""
        same = {"cache_key": asked.key, "time_limit_s": asked.request.time_limit_s}
        query = jobs.select().filter_by(project=project, state="succeeded", **same)
        with self._engine.connect() as connection:
            found = map(document, filter(_is_sound, connection.execute(query).all()))
        return next((job for job in found if job.summary and job.summary.status == "unknown"), None)

    def get(self, project: str, job_id: str) -> Job | None:
        return next(map(document, self.with_ids([(project, job_id)]).values()), None)

    def page(
        self,
        project: str,
        state: JobState | None,
        limit: int,
        cursor: str | None,
    ) -> JobList:
        query = jobs.select().filter_by(project=project, **({"state": state} if state else {}))
        query = query.where(jobs.c.kind.in_(self._kinds))
        rows, next_cursor = read_page(self._engine, query, limit, cursor)
        return JobList(jobs=tuple(map(document, self.sound(rows))), next_cursor=next_cursor)

    def sound(self, rows: Iterable[JobRow]) -> list[JobRow]:
        """The rows that are not damaged. The others are dropped, so their callers ask again."""
        kept = []
        for row in rows:
            if _is_sound(row):
                kept.append(row)
                continue
            log.error("The job %s was damaged, and is dropped. Check the database's disk.", row.id)
            with contextlib.suppress(*FAILURES), self._engine.begin() as transaction:
                transaction.execute(jobs.delete().filter_by(project=row.project, id=row.id))
        return kept

    def ready_answer(self, earlier: list[JobRow], asked: Submission) -> JobRow | None:
        """The earlier job that stands for a request, if giving it out needs no write."""
        row = self._shared(earlier, asked)
        if row is None or _is_outranked(row, asked) or self._is_use_news(row):
            return None
        return None if self._adopts(row) else row

    def submit(self, project: str, asked: Submission) -> tuple[JobRow, bool]:
        """The job that stands for a request, and whether it is new."""
        row = self._shared(self.with_keys([(project, asked.key)])[project, asked.key], asked)
        if row is None:
            with locked(self._engine, project) as transaction:
                row = self._shared(self.with_key_in(transaction, project, asked.key), asked)
                if row is None:
                    return self._create_solve(transaction, project, asked), True
        if self._adopts(row):
            self._adopt(row)
        if _is_outranked(row, asked):
            row = self._raise_priority(row, asked.priority)
        elif self._is_use_news(row):
            record_use(self._engine, jobs, project=project, id=row.id)
        return row, False

    def cancel(self, project: str, job_id: str) -> Job | None:
        row = self.end_early(project, job_id)
        return document(row) if row else None

    def end_early(self, project: str, job_id: str) -> JobRow | None:
        """Cancels a job unless it has ended, and gives its row."""
        update = job_update(project, job_id).where(_IS_OPEN, jobs.c.kind.in_(self._kinds))
        update = update.values(**ending("cancelled"))
        with self._engine.begin() as transaction:
            if row := transaction.execute(update.returning(jobs)).first():
                tally_end(transaction, row)
        if row and row.started_at_s is None:
            self._withdraw(row.ticket)
        return self.with_ids([(project, job_id)]).get((project, job_id))

    def requeue(self, update: sa.Update, *, is_resumed: bool) -> JobRow | None:
        """Gives a job a new ticket. One that had its turn goes ahead of others of its priority."""
        fresh = {"ticket": uuid.uuid4().hex, "progress": None, "started_at_s": None}
        update = update.values(state="queued", **fresh).returning(jobs)
        with self._engine.begin() as transaction:
            if row := transaction.execute(update).first():
                ticket = Ticket(row.project, row.id, row.ticket)
                self._queue.put(transaction, ticket, row.priority + is_resumed, row.kind)
        return row

    def _shared(self, earlier: list[JobRow], asked: Submission) -> JobRow | None:
        return shared_job(earlier, asked.request.time_limit_s, self._settings.remember_failure_s)

    def _is_use_news(self, row: JobRow) -> bool:
        return row.state == "succeeded" and is_use_news(row.used_at_s, self._settings)

    def _adopts(self, row: JobRow) -> bool:
        return (row.kind, self._kind) == ("check", "solve")

    def _adopt(self, row: JobRow) -> None:
        """Makes a check a solve in its own right. The answer must not wait on a full disk."""
        its_plan = plans.update().filter_by(project=row.project, id=row.plan_id)
        with contextlib.suppress(*FAILURES), self._engine.begin() as transaction:
            for update in (job_update(row.project, row.id), its_plan):
                transaction.execute(update.values(kind="solve"))

    def _create_solve(self, transaction: sa.Connection, project: str, asked: Submission) -> JobRow:
        request = asked.request
        graph = sa.select(graphs.c.strategies).filter_by(project=project, hash=request.graph_hash)
        if (strategies := transaction.scalar(graph)) is None:
            raise unknown_graph(request.graph_hash)
        check_layout_pairs(strategies, request, self._settings)
        series = (project, asked.key, request.time_limit_s)
        return self.create(
            transaction, *series, request.model_dump_json(), request.graph_hash, asked.priority
        )

    def create(
        self,
        transaction: sa.Connection,
        project: str,
        key: str,
        time_limit_s: float,
        request_json: str,
        graph_hash: str = "",
        priority: int = 0,
    ) -> JobRow:
        """Writes and queues a new job, in a transaction that holds the project's lock."""
        require_place_in_queue(transaction, project, self._settings)
        require_storage(transaction, project, len(request_json), self._settings)
        ticket = Ticket(project, uuid.uuid4().hex, uuid.uuid4().hex)
        series = {"project": project, "cache_key": key, "time_limit_s": time_limit_s}
        last = transaction.scalar(sa.select(sa.func.max(jobs.c.generation)).filter_by(**series))
        insert = jobs.insert().values(
            **series,
            generation=1 + (last or 0),
            id=ticket.job_id,
            kind=self._kind,
            graph_hash=graph_hash,
            request=request_json,
            size_bytes=len(request_json),
            priority=priority,
            state="queued",
            ticket=ticket.id,
            runs=0,
            created_at_s=time.time(),
            used_at_s=time.time(),
        )
        row = transaction.execute(insert.returning(jobs)).one()
        self._queue.put(transaction, ticket, priority, self._kind)
        return row

    def _raise_priority(self, row: JobRow, priority: int) -> JobRow:
        update = job_update(row.project, row.id).where(jobs.c.priority < priority)
        update = update.values(priority=priority)
        if moved := self.requeue(update.filter_by(state="queued"), is_resumed=False):
            self._withdraw(row.ticket)
            return moved
        with self._engine.begin() as transaction:  # It runs, but may yet come back to the queue.
            return transaction.execute(update.where(_IS_OPEN).returning(jobs)).first() or row

    def _withdraw(self, ticket_id: str) -> None:
        with contextlib.suppress(*FAILURES):  # A stale ticket costs a worker only a moment.
            self._queue.withdraw(ticket_id)

    def _read(self, query: sa.Executable, names: Iterable[ProjectKey]) -> list[JobRow]:
        by_project = defaultdict(list)
        for project, name in names:
            by_project[project].append(name)
        rows: list[JobRow] = []
        with self._engine.connect() as connection:
            for project, listed in by_project.items():
                rows += connection.execute(query, {"project": project, "names": listed}).all()
        return rows


def job_update(project: str, job_id: str) -> sa.Update:
    return jobs.update().filter_by(project=project, id=job_id)


def ending(state: JobState) -> dict[str, object]:
    now_s = time.time()
    return {"state": state, "finished_at_s": now_s, "used_at_s": now_s, "warm_start": None}


def job_json(row: JobRow) -> bytes:
    """The `Job` document. Its stored parts are spliced in, which halves the cost of a reply."""
    moments = {
        "created_at": row.created_at_s,
        "started_at": row.started_at_s,
        "finished_at": row.finished_at_s,
    }
    head = {"format": FORMAT, "id": row.id, "state": row.state, "priority": row.priority}
    tail = {name: at_s and datetime.fromtimestamp(at_s, UTC) for name, at_s in moments.items()}
    stored = (
        f',"request":{row.request},"progress":{row.progress or "null"},'
        f'"summary":{row.summary or "null"},"error":{row.error or "null"},'
    )
    return to_json(head)[:-1] + stored.encode() + to_json({"plan_id": row.plan_id} | tail)[1:]


def document(row: JobRow) -> Job:
    return Job.model_validate_json(job_json(row))


def _is_sound(row: JobRow) -> bool:
    """Whether the documents passed their checksums, and the rest could be a job's.

    A job can do without its progress and its warm start.
    """
    moments = (row.created_at_s, row.used_at_s, row.started_at_s or 0.0, row.finished_at_s or 0.0)
    return bool(
        row.request
        and (row.summary or row.state != "succeeded")
        and (row.error or row.state != "failed")
        and row.state in _STATES
        and (row.state in OPEN_STATES) == (row.finished_at_s is None)
        and (row.plan_id is None or f'"plan_id":"{row.plan_id}"' in (row.summary or ""))
        and all(isinstance(name, str) and name.isascii() for name in (row.id, row.ticket))
        and all(isinstance(at_s, float) and 0 <= at_s < LATEST_MOMENT_S for at_s in moments)
    )


def _is_outranked(row: JobRow, asked: Submission) -> bool:
    return row.state in OPEN_STATES and asked.priority > row.priority
