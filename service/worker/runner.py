"""Takes one job from its ticket to its end, whatever the solver or the database does."""

import contextlib
import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

import sqlalchemy as sa

from meshplan.schemas.errors import InputError
from meshplan.schemas.job import Problem
from meshplan.schemas.plan import Answer
from meshplan.schemas.summary import Progress, Standing, Summary
from meshplan.service.db.connections import FAILURES, cause_of
from meshplan.service.db.queue import Ticket
from meshplan.service.db.store import Store
from meshplan.service.jobs.claims import Claim, Claims
from meshplan.service.problems import ProblemError, problem, unknown_graph
from meshplan.service.settings import Settings
from meshplan.service.worker.warm_start import StoredPlan, no_worse_than
from meshplan.solver.process.child import WarmStart
from meshplan.solver.process.supervisor import SolverError, SolverProcess

T = TypeVar("T")

# A job seldom kills its worker, as it is solved elsewhere; hosts that flap may well hit it again.
MAX_RUNS = 8
MOST_STANDINGS = 24
REPORT_INTERVAL_S = 0.25

log = logging.getLogger("meshplan.worker")


class StoppingError(Exception):
    """The worker stops, and leaves the job to another."""


class _Reporter:
    """Writes a solve's progress now and then, and learns from that whether to go on."""

    def __init__(self, claims: Claims, claim: Claim, stopping: threading.Event) -> None:
        self._claims = claims
        self._claim = claim
        self._stopping = stopping
        self._began = self._reported = time.monotonic()
        self._progress = Progress(elapsed_s=0.0)
        self._unsaved: WarmStart | None = None
        self.course: list[Standing] = []

    def note_best(self, best: WarmStart) -> None:
        self._unsaved = best

    def note(self, progress: Progress) -> None:
        before, self._progress = self._progress, progress
        figures = progress.model_dump(include={"step_time_s", "lower_bound_s"})
        if figures != before.model_dump(include=set(figures)):
            if len(self.course) >= MOST_STANDINGS:
                del self.course[1::2]
            self.course.append(Standing(elapsed_s=progress.elapsed_s, **figures))

    def should_stop(self) -> bool:
        now, is_stopping = time.monotonic(), self._stopping.is_set()
        if now < self._reported + REPORT_INTERVAL_S and not is_stopping:
            return False
        self._reported, is_held = now, True
        update = {"elapsed_s": now - self._began, "earlier": tuple(self.course)}
        progress = self._progress.model_copy(update=update)
        with contextlib.suppress(*FAILURES):  # The database may well be back before the solve ends.
            is_held = self._claims.report(self._claim, progress, self._unsaved)
            self._unsaved = None
        if is_stopping:
            raise StoppingError
        return not is_held


class Runner(ABC):
    """Takes a ticket's job to its end. Once `stopping` is set, the job goes back to the queue."""

    def __init__(self, engine: sa.Engine, settings: Settings, worker_id: str) -> None:
        self.stopping = threading.Event()
        self._worker_id = worker_id
        self._settings = settings
        self._store = Store(engine, settings)
        self._claims = Claims(engine, settings)

    def run(self, ticket: Ticket) -> None:
        claim = self._patiently(lambda: self._claims.claim(ticket, self._worker_id))
        if claim is None:
            return
        log.info("The job starts.", extra={"run": claim.row.runs})
        try:
            if self.stopping.is_set():
                raise StoppingError
            self._run(claim)
        except StoppingError:
            log.info("The job goes back to the queue.")
            self._claims.release(claim)
        except Exception as error:
            failure = _as_problem(error)
            log.warning("The job failed: %s", failure.detail)
            self._patiently(lambda: self._claims.fail(claim, failure))

    @abstractmethod
    def _run(self, claim: Claim) -> None:
        """Records the job's success, or raises the cause of its failure."""

    def _patiently(self, call: Callable[[], T]) -> T:
        """Waits while the database is away or full, unless the worker is stopping."""
        while True:
            try:
                return call()
            except FAILURES as error:
                if isinstance(error, sa.exc.DataError | sa.exc.IntegrityError):
                    raise
                log.warning("Waiting for the database: %s.", cause_of(error))
                if self.stopping.wait(self._settings.heartbeat_s):
                    raise StoppingError from error


class JobRunner(Runner):
    """Runs a solve. One that goes back to the queue keeps its best choices."""

    def __init__(
        self, engine: sa.Engine, settings: Settings, solver: SolverProcess, worker_id: str
    ) -> None:
        super().__init__(engine, settings, worker_id)
        self._solver = solver

    def _run(self, claim: Claim) -> None:
        # After so many deaths, one last run may write the best plan so far, with no search.
        if claim.row.runs > MAX_RUNS + (claim.warm_start is not None):
            raise SolverError(
                f"{MAX_RUNS} workers died on this job. Check the service's log and memory."
            )
        if self._patiently(lambda: self._claims.answer_from_cache(claim)):
            return log.info("The job is answered from the cache.")
        reporter = _Reporter(self._claims, claim, self.stopping)
        answer = self._solve(claim, reporter)
        if (plan := answer.plan) is not None:
            self._patiently(
                lambda: self._store.add_plan(claim.ticket.project, plan, claim.row.kind)
            )
        self._patiently(lambda: self._claims.succeed(claim, answer.summary, tuple(reporter.course)))
        figures = answer.summary.model_dump(include={"status", "plan_id", "gap", "solve_time_s"})
        log.info("The solve has ended.", extra=figures)

    def _solve(self, claim: Claim, reporter: _Reporter) -> Answer:
        project, request = claim.ticket.project, claim.request
        graph_json = self._patiently(lambda: self._store.graph(project, request.graph_hash))
        if graph_json is None:
            raise unknown_graph(request.graph_hash)
        content = self._patiently(lambda: self._store.best_plan(project, request))
        stored = StoredPlan(content) if content else None
        starts = filter(None, (claim.warm_start, stored.start if stored else None))
        try:
            answer = self._solver.solve(
                graph_json,
                request,
                start=min(starts, key=lambda start: start.cost or 0.0, default=None),
                workers=self._settings.threads_per_solve,
                on_progress=reporter.note,
                on_best=reporter.note_best,
                should_stop=reporter.should_stop if claim.row.runs <= MAX_RUNS else lambda: True,
            )
        except SolverError as error:
            if stored is None:
                raise
            summary = Summary.unknown(request, str(error))
            answer = Answer(summary.model_copy(update={"interrupted": True}), None)
        return no_worse_than(stored, answer, graph_json) if stored else answer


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
