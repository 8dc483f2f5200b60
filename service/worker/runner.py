"""Takes one job from its ticket to its end, whatever the solver or the database does."""

import logging
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import sqlalchemy as sa

from meshplan.schemas.document import decode_json
from meshplan.schemas.errors import InputError
from meshplan.schemas.job import Problem
from meshplan.schemas.plan import Answer, Choices, Plan
from meshplan.schemas.summary import Progress, Standing, Summary
from meshplan.service.db.connections import FAILURES, cause_of, is_disk_failure
from meshplan.service.db.queue import Ticket
from meshplan.service.db.store import Store
from meshplan.service.jobs.claims import Claim, Claims
from meshplan.service.problems import DISK_FAILURE, ProblemError, problem, unknown_graph
from meshplan.service.settings import Settings
from meshplan.service.worker.warm_start import no_worse_than
from meshplan.solver.process.child import WarmStart
from meshplan.solver.process.supervisor import SolverError, SolverProcess

T = TypeVar("T")

MAX_RUNS = 3
MOST_STANDINGS = 24
REPORT_INTERVAL_S = 0.25

log = logging.getLogger("meshplan.worker")


class _Reporter:
    """Writes a solve's progress now and then, and learns from that whether to go on."""

    def __init__(self, claims: Claims, claim: Claim, stopping: threading.Event) -> None:
        self._claims = claims
        self._claim = claim
        self._stopping = stopping
        self._began = self._reported = time.monotonic()
        self._progress = Progress(elapsed_s=0.0)
        self._course: list[Standing] = []

    @property
    def course(self) -> tuple[Standing, ...]:
        return tuple(self._course)

    def note(self, progress: Progress) -> None:
        before, self._progress = self._progress, progress
        figures = progress.model_dump(include={"step_time_s", "lower_bound_s"})
        if figures != before.model_dump(include=set(figures)):
            if len(self._course) >= MOST_STANDINGS:
                del self._course[1::2]
            self._course.append(Standing(elapsed_s=progress.elapsed_s, **figures))

    def should_stop(self) -> bool:
        now = time.monotonic()
        if self._stopping.is_set() or now < self._reported + REPORT_INTERVAL_S:
            return self._stopping.is_set()
        self._reported = now
        update = {"elapsed_s": now - self._began, "earlier": self.course}
        progress = self._progress.model_copy(update=update)
        try:
            return not self._claims.report(self._claim, progress)
        except FAILURES:  # The database may well be back before the solve ends.
            return False


class JobRunner:
    """Runs a ticket's job. Once `stopping` is set, it keeps the best plan and requeues the job."""

    def __init__(
        self, engine: sa.Engine, settings: Settings, solver: SolverProcess, worker_id: str
    ) -> None:
        self.stopping = threading.Event()
        self._worker_id = worker_id
        self._settings = settings
        self._solver = solver
        self._store = Store(engine, settings)
        self._claims = Claims(engine, settings)

    def run(self, ticket: Ticket) -> None:
        claim = self._patiently(lambda: self._claims.claim(ticket, self._worker_id))
        if claim is None:
            return
        log.info("The job starts.", extra={"run": claim.runs})
        try:
            self._run(claim)
        except Exception as error:
            if isinstance(error, FAILURES) and self.stopping.is_set():
                raise
            failure = _as_problem(error)
            log.warning("The job failed: %s", failure.detail)
            self._patiently(lambda: self._claims.fail(claim, failure))

    def _run(self, claim: Claim) -> None:
        if self.stopping.is_set():
            return self._claims.release(claim)
        if claim.runs > MAX_RUNS:
            raise SolverError(
                f"{MAX_RUNS} workers died on this job. Check the service's log and memory."
            )
        if self._patiently(lambda: self._claims.answer_from_cache(claim)):
            return log.info("The job is answered from the cache.")
        reporter = _Reporter(self._claims, claim, self.stopping)
        answer = self._solve(claim, reporter)
        if (plan := answer.plan) is not None:
            self._patiently(lambda: self._store_plan(claim.ticket.project, plan))
        if answer.summary.interrupted and self.stopping.is_set():
            log.info("The job goes back to the queue.")
            return self._claims.release(claim)
        self._patiently(lambda: self._claims.succeed(claim, answer, reporter.course))
        figures = answer.summary.model_dump(include={"status", "plan_id", "gap", "solve_time_s"})
        log.info("The solve has ended.", extra=figures)

    def _solve(self, claim: Claim, reporter: _Reporter) -> Answer:
        project, request = claim.ticket.project, claim.request
        graph_json = self._patiently(lambda: self._store.graph(project, request.graph_hash))
        if graph_json is None:
            raise unknown_graph(request.graph_hash)
        start = self._patiently(lambda: self._store.best_plan(project, request))
        try:
            answer = self._solver.solve(
                graph_json,
                request,
                start=WarmStart(
                    choices=Choices(**decode_json(start.content).get("choices", {})),
                    cost=start.cost,
                )
                if start
                else None,
                workers=self._settings.threads_per_solve,
                on_progress=reporter.note,
                should_stop=reporter.should_stop,
            )
        except SolverError as error:
            if start is None:
                raise
            summary = Summary.unknown(request, str(error))
            answer = Answer(summary.model_copy(update={"interrupted": True}), None)
        if start is None or (answer.summary.interrupted and self.stopping.is_set()):
            return answer
        return no_worse_than(start, answer, graph_json)

    def _store_plan(self, project: str, plan: Plan) -> None:
        try:
            self._store.add_plan(project, plan)
        except FAILURES as error:
            if is_disk_failure(error):  # There may still be room to tell the client so.
                raise ProblemError("unavailable", DISK_FAILURE) from error
            raise

    def _patiently(self, call: Callable[[], T]) -> T:
        """Waits out a failure of the database, unless the worker is stopping."""
        while True:
            try:
                return call()
            except FAILURES as error:
                if isinstance(error, sa.exc.DataError | sa.exc.IntegrityError):
                    raise
                log.warning("Waiting for the database: %s.", cause_of(error))
                if self.stopping.wait(self._settings.heartbeat_s):
                    raise


def _as_problem(error: Exception) -> Problem:
    match error:
        case ProblemError():
            return error.problem
        case InputError():
            return problem("bad-input", str(error))
        case SolverError():
            return problem("solver-failed", str(error))
    log.error("The worker met a bug.", exc_info=error)
    return problem("internal", "The worker failed; see the service's log.")
