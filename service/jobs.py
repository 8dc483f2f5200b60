"""Jobs and their states. Each change is one guarded update, so processes may race freely.

queued ──▶ running ──▶ succeeded | failed
   ▲──────────┘ (its worker stops)            cancelled, from queued or running
"""

import time
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from meshplan.schemas.job import OPEN_STATES, Job, Problem
from meshplan.schemas.request import Request
from meshplan.schemas.summary import Progress, Summary
from meshplan.service.cache import JobRow, cache_key, cached_job, shared_job, what_it_answers
from meshplan.service.queue import Queue, Ticket
from meshplan.service.tables import jobs
from meshplan.solver.supervisor import SupervisedAnswer


class Claim(NamedTuple):
    """A worker's hold on a job. It lapses if the job is cancelled or taken over."""

    ticket: Ticket
    worker_id: str
    request: Request
    priority: int
    runs: int


class Jobs:
    def __init__(self, engine: sa.Engine, remember_failure_s: float) -> None:
        self._engine = engine
        self._queue = Queue(engine)
        self._remember_failure_s = remember_failure_s

    # For the API.

    def submit(self, project: str, request: Request, priority: int) -> Job:
        """The job that stands for this request: shared, cached or new."""
        try:
            return self._submit(project, request, priority)
        except sa.exc.IntegrityError:  # An equal request got in first; join it.
            return self._submit(project, request, priority)

    def get(self, project: str, job_id: str) -> Job | None:
        with self._engine.connect() as connection:
            row = connection.execute(jobs.select().filter_by(project=project, id=job_id)).first()
        return None if row is None else _document(row)

    def cancel(self, project: str, job_id: str) -> Job | None:
        update = _update(project, job_id).where(jobs.c.state.in_(OPEN_STATES))
        self._apply(update.values(state="cancelled", finished_at_s=time.time()))
        return self.get(project, job_id)

    def _submit(self, project: str, request: Request, priority: int) -> Job:
        earlier = self._with_key(project, request)
        row = shared_job(earlier, request.time_limit_s, self._remember_failure_s)
        if row is None:
            same = (job for job in earlier if job.time_limit_s == request.time_limit_s)
            generation = 1 + max((job.generation for job in same), default=0)
            return _document(self._create(project, request, priority, generation))
        if row.state == "queued" and priority > row.priority:
            update = _update(project, row.id).filter_by(state="queued")
            row = self._requeue(update.where(jobs.c.priority < priority), priority) or row
        return _document(row)

    def _create(self, project: str, request: Request, priority: int, generation: int) -> JobRow:
        ticket = Ticket(project, uuid.uuid4().hex, uuid.uuid4().hex)
        insert = jobs.insert().values(
            project=project,
            id=ticket.job_id,
            cache_key=cache_key(request),
            time_limit_s=request.time_limit_s,
            generation=generation,
            request=request.model_dump_json(),
            priority=priority,
            state="queued",
            ticket=ticket.id,
            runs=0,
            created_at_s=time.time(),
        )
        with self._engine.begin() as transaction:
            row = transaction.execute(insert.returning(jobs)).one()
            self._queue.put(transaction, ticket, priority)
        return row

    # For workers.

    def claim(self, ticket: Ticket, worker_id: str) -> Claim | None:
        """Starts the job, unless it has ended or holds a newer ticket."""
        row = self._apply(
            _update(ticket.project, ticket.job_id)
            .filter_by(ticket=ticket.id)
            .where(jobs.c.state.in_(OPEN_STATES))
            .values(
                state="running", worker=worker_id, runs=jobs.c.runs + 1, started_at_s=time.time()
            )
        )
        if row is None:
            return None
        request = Request.model_validate_json(row.request)
        return Claim(ticket, worker_id, request, row.priority, row.runs)

    def answer_from_cache(self, claim: Claim) -> bool:
        """Ends the job with a result that arrived while it waited, if there is one."""
        earlier = self._with_key(claim.ticket.project, claim.request)
        if hit := cached_job(earlier, claim.request.time_limit_s):
            result = {"summary": hit.summary, "plan_id": hit.plan_id, "answers": hit.answers}
            self._end(claim, "succeeded", **result)
        return hit is not None

    def starting_plan_id(self, claim: Claim) -> str | None:
        """The plan of the last solve with this key, which began from the one before it."""
        earlier = [r for r in self._with_key(claim.ticket.project, claim.request) if r.plan_id]
        return max(earlier, key=lambda row: row.finished_at_s).plan_id if earlier else None

    def report(self, claim: Claim, progress: Progress) -> bool:
        """Records progress. Returns whether the claim still holds."""
        return self._apply(_held(claim).values(progress=progress.model_dump_json())) is not None

    def succeed(self, claim: Claim, answer: SupervisedAnswer) -> None:
        summary = answer.summary
        progress = Progress(
            elapsed_s=summary.solve_time_s,
            step_time_s=summary.step_time_s,
            lower_bound_s=summary.lower_bound_s,
            gap=summary.gap,
        )
        self._end(
            claim,
            "succeeded",
            summary=summary.model_dump_json(),
            progress=progress.model_dump_json(),
            plan_id=summary.plan_id,
            answers=what_it_answers(answer),
        )

    def fail(self, claim: Claim, problem: Problem) -> None:
        self._end(claim, "failed", error=problem.model_dump_json())

    def release(self, claim: Claim) -> None:
        """Hands the job back to the queue; the run does not count against it."""
        update = _held(claim).values(runs=jobs.c.runs - 1, progress=None, started_at_s=None)
        self._requeue(update, claim.priority)

    def _end(self, claim: Claim, state: str, **values: Any) -> None:
        self._apply(_held(claim).values(state=state, finished_at_s=time.time(), **values))

    def _requeue(self, update: sa.Update, priority: int) -> JobRow | None:
        update = update.values(state="queued", ticket=uuid.uuid4().hex, priority=priority)
        with self._engine.begin() as transaction:
            if row := transaction.execute(update.returning(jobs)).first():
                self._queue.put(transaction, Ticket(row.project, row.id, row.ticket), priority)
        return row

    def _apply(self, update: sa.Update) -> JobRow | None:
        with self._engine.begin() as transaction:
            return transaction.execute(update.returning(jobs)).first()

    def _with_key(self, project: str, request: Request) -> Sequence[JobRow]:
        query = jobs.select().filter_by(project=project, cache_key=cache_key(request))
        with self._engine.connect() as connection:
            return connection.execute(query).all()


def _update(project: str, job_id: str) -> sa.Update:
    return jobs.update().filter_by(project=project, id=job_id)


def _held(claim: Claim) -> sa.Update:
    update = _update(claim.ticket.project, claim.ticket.job_id)
    return update.filter_by(state="running", worker=claim.worker_id, runs=claim.runs)


def _document(row: JobRow) -> Job:
    return Job(
        id=row.id,
        state=row.state,
        priority=row.priority,
        request=Request.model_validate_json(row.request),
        progress=row.progress and Progress.model_validate_json(row.progress),
        summary=row.summary and Summary.model_validate_json(row.summary),
        plan_id=row.plan_id,
        error=row.error and Problem.model_validate_json(row.error),
        created_at=datetime.fromtimestamp(row.created_at_s, UTC),
        started_at=row.started_at_s and datetime.fromtimestamp(row.started_at_s, UTC),
        finished_at=row.finished_at_s and datetime.fromtimestamp(row.finished_at_s, UTC),
    )
