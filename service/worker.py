"""A worker process: takes one job at a time from the queue and solves it in a warm child.

It reads its settings from the first line of standard input, and stops when that closes.
"""

import logging
import os
import signal
import sys
import threading
import time
import uuid

import sqlalchemy as sa

from meshplan.schemas.errors import InputError
from meshplan.schemas.summary import Progress
from meshplan.service import queue
from meshplan.service.database import connect
from meshplan.service.jobs import Claim, Jobs
from meshplan.service.liveness import Liveness
from meshplan.service.problems import problem
from meshplan.service.settings import Settings
from meshplan.service.store import Store
from meshplan.solver.supervisor import SolverError, SolverProcess

MAX_RUNS = 3
REPORT_INTERVAL_S = 0.25

log = logging.getLogger("meshplan.worker")


class _Reporter:
    """Writes a solve's progress now and then, and learns from that whether to go on."""

    def __init__(self, jobs: Jobs, claim: Claim, stopping: threading.Event) -> None:
        self._jobs = jobs
        self._claim = claim
        self._stopping = stopping
        self._began = self._reported = time.monotonic()
        self._progress = Progress(elapsed_s=0.0)

    def note(self, progress: Progress) -> None:
        self._progress = progress

    def should_stop(self) -> bool:
        now = time.monotonic()
        if self._stopping.is_set() or now < self._reported + REPORT_INTERVAL_S:
            return self._stopping.is_set()
        self._reported = now
        progress = self._progress.model_copy(update={"elapsed_s": now - self._began})
        return not self._jobs.report(self._claim, progress)


class Worker:
    def __init__(self, settings: Settings, solver: SolverProcess) -> None:
        engine = connect(settings)
        self.stopping = threading.Event()
        self._id = uuid.uuid4().hex
        self._settings = settings
        self._solver = solver
        self._solving = threading.Lock()
        self._store = Store(engine)
        self._jobs = Jobs(engine, settings.remember_failure_s)
        self._liveness = Liveness(engine, self._id)

    def work(self) -> None:
        """Until `stopping` is set. A job in hand then goes back to the queue."""
        self._liveness.beat()
        queue.start_consuming(self._settings.database_url, self._id, self._take)
        while not self.stopping.wait(self._settings.heartbeat_s):
            try:
                self._liveness.beat()
                self._liveness.sweep(queue.requeue_tickets_of)
            except sa.exc.DBAPIError as error:
                log.warning("No heartbeat: %s", error.orig)
        queue.stop_consuming()

    def _take(self, ticket: queue.Ticket) -> None:
        try:
            with self._solving:
                if claim := self._jobs.claim(ticket, self._id):
                    self._run(claim)
                    self._solver.warm()
        except Exception:
            # Raising would use up the ticket and strand the job. A dead worker's is requeued.
            log.exception("Cannot record the end of job %s; exiting.", ticket.job_id)
            os._exit(1)

    def _run(self, claim: Claim) -> None:
        try:
            if claim.runs > MAX_RUNS:
                raise SolverError(
                    f"{MAX_RUNS} workers died on this job. Check the service's log and memory."
                )
            if not self._jobs.answer_from_cache(claim):
                self._solve(claim)
        except InputError as error:
            self._jobs.fail(claim, problem("bad-input", str(error)))
        except SolverError as error:
            self._jobs.fail(claim, problem("solver-failed", str(error)))
        except Exception:
            log.exception("Job %s failed.", claim.ticket.job_id)
            self._jobs.fail(claim, problem("internal", "The worker failed; see the service's log."))

    def _solve(self, claim: Claim) -> None:
        project = claim.ticket.project
        graph_json = self._store.graph(project, claim.request.graph_hash)
        if graph_json is None:
            raise InputError("The graph is no longer stored. Upload it again.")
        start_id = self._jobs.starting_plan_id(claim)
        reporter = _Reporter(self._jobs, claim, self.stopping)
        answer = self._solver.solve(
            graph_json,
            claim.request,
            start_json=self._store.plan(project, start_id) if start_id else None,
            workers=self._settings.solver_threads,
            on_progress=reporter.note,
            should_stop=reporter.should_stop,
        )
        if answer.interrupted and self.stopping.is_set():
            self._jobs.release(claim)
            return
        if answer.plan is not None:
            self._store.add_plan(project, answer.plan)
        self._jobs.succeed(claim, answer)


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
    settings = Settings.model_validate_json(sys.stdin.readline())
    with SolverProcess(
        memory_cap_bytes=settings.solver_memory_bytes, grace_s=settings.solver_grace_s
    ) as solver:
        worker = Worker(settings, solver)

        def stop_with_parent() -> None:
            os.read(sys.stdin.fileno(), 1)
            worker.stopping.set()

        threading.Thread(target=stop_with_parent, daemon=True).start()
        signal.signal(signal.SIGTERM, lambda *_: worker.stopping.set())
        worker.work()


if __name__ == "__main__":
    main()
