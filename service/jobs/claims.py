"""Jobs as workers see them. Only the worker that holds the latest claim can end a job."""

import time
from http import HTTPStatus
from typing import Any, NamedTuple

import sqlalchemy as sa

from meshplan.schemas.job import JobState, Problem
from meshplan.schemas.request import Request
from meshplan.schemas.summary import Progress, Standing, Summary
from meshplan.service.db.cache import JobRow, cache_key, cached_job, what_it_answers
from meshplan.service.db.queue import Ticket
from meshplan.service.db.tables import jobs, plans
from meshplan.service.db.tallies import tally_end
from meshplan.service.jobs.captures import Captured
from meshplan.service.jobs.lifecycle import Jobs, ending, job_update
from meshplan.service.settings import Settings
from meshplan.solver.process.child import WarmStart


class Claim(NamedTuple):
    """A worker's hold on a job. It lapses if the job is cancelled or gets a new ticket."""

    ticket: Ticket
    row: JobRow

    @property
    def request(self) -> Request:
        return Request.model_validate_json(self.row.request)

    @property
    def is_true_to_key(self) -> bool:
        """In an upgrade, the key may name another version of the planner than this one."""
        return bool(self.row.cache_key == cache_key(self.request))

    @property
    def warm_start(self) -> WarmStart | None:
        """The best plan that an earlier run of the job showed."""
        stored = self.row.warm_start
        return WarmStart.model_validate_json(stored) if stored and self.is_true_to_key else None


class Claims:
    """The changes that a worker makes to a job."""

    def __init__(self, engine: sa.Engine, settings: Settings) -> None:
        self._engine = engine
        self._jobs = Jobs(engine, settings)

    def claim(self, ticket: Ticket, worker_id: str) -> Claim | None:
        """Starts the job, unless it has ended or holds a newer ticket. Safe to repeat."""
        is_queued = jobs.c.state == "queued"
        is_ours = (jobs.c.state == "running") & (jobs.c.worker == worker_id)
        runs = jobs.c.runs + sa.case((is_queued, 1), else_=0)
        update = _holding(ticket).where(is_queued | is_ours)
        update = update.values(
            state="running", worker=worker_id, runs=runs, started_at_s=time.time()
        )
        with self._engine.begin() as transaction:
            rows = transaction.execute(update.returning(jobs)).all()
        return next((Claim(ticket, row) for row in self._jobs.sound(rows)), None)

    def answer_from_cache(self, claim: Claim) -> bool:
        """Ends the job with a result that arrived while it waited, if there is one."""
        name = (claim.ticket.project, claim.row.cache_key)
        if hit := cached_job(self._jobs.with_keys([name])[name], claim.request.time_limit_s):
            result = {"summary": hit.summary, "plan_id": hit.plan_id, "answers": hit.answers}
            self._end(claim, "succeeded", **result)
        return hit is not None

    def report(self, claim: Claim, progress: Progress, best: WarmStart | None = None) -> bool:
        """Records progress together with the plan that it shows. Says if the claim still holds."""
        update = _held(claim).values(progress=progress.model_dump_json())
        if best is not None:
            update = update.values(warm_start=best.model_dump_json())
        with self._engine.begin() as transaction:
            return transaction.execute(update).rowcount > 0

    def succeed(self, claim: Claim, summary: Summary, course: tuple[Standing, ...] = ()) -> None:
        progress = Progress(
            elapsed_s=summary.solve_time_s,
            step_time_s=summary.step_time_s,
            lower_bound_s=summary.lower_bound_s,
            gap=summary.gap,
            earlier=course,
        )
        self._end(
            claim,
            "succeeded",
            gap=summary.gap,
            summary=summary.model_dump_json(),
            progress=progress.model_dump_json(),
            plan_id=summary.plan_id,
            answers=what_it_answers(summary) if claim.is_true_to_key else None,
        )

    def succeed_with_graph(self, claim: Claim, captured: Captured) -> None:
        result = {"summary": captured.model_dump_json(), "graph_hash": captured.graph_hash}
        self._end(claim, "succeeded", None, answers="any", **result)

    def fail(self, claim: Claim, problem: Problem) -> None:
        # A client can mend a lost graph by asking again, so that is not remembered.
        answers = None if problem.status == HTTPStatus.NOT_FOUND else "repeats"
        self._end(claim, "failed", error=problem.model_dump_json(), answers=answers)

    def release(self, claim: Claim) -> None:
        """Hands the job back to the queue; the run does not count against it."""
        self._jobs.requeue(_held(claim).values(runs=jobs.c.runs - 1), is_resumed=True)

    def _end(self, claim: Claim, state: JobState, gap: float | None = None, **values: Any) -> None:
        update = _held(claim).values(**ending(state), **values).returning(jobs)
        with self._engine.begin() as transaction:
            if row := transaction.execute(update).first():
                tally_end(transaction, row, gap)
                if row.plan_id and row.kind == "solve":  # It may have been a check until now.
                    its_plan = plans.update().filter_by(project=row.project, id=row.plan_id)
                    transaction.execute(its_plan.filter_by(kind="check").values(kind="solve"))


def _holding(ticket: Ticket) -> sa.Update:
    return job_update(ticket.project, ticket.job_id).filter_by(ticket=ticket.id)


def _held(claim: Claim) -> sa.Update:
    return _holding(claim.ticket).filter_by(state="running")
