"""A worker process: takes one job at a time from the queue and solves it in a warm child.

With the torch extra, it also takes one capture at a time, which need not wait for a solve.

It reads its settings from the first line of standard input, and stops at once when that closes.
SIGTERM drains it: the job in hand gets `drain_s` to end.
"""

import contextlib
import gc
import logging
import os
import signal
import sys
import threading
import time
import uuid
from functools import partial

from meshplan.service import logs
from meshplan.service.db import queue
from meshplan.service.db.connections import FAILURES, connect
from meshplan.service.jobs import liveness
from meshplan.service.jobs.captures import has_torch_extra
from meshplan.service.jobs.periodic import periodic_task
from meshplan.service.settings import Settings
from meshplan.service.worker.captures import CaptureRunner
from meshplan.service.worker.runner import JobRunner, Runner
from meshplan.solver.collector import patient_collector
from meshplan.solver.process.supervisor import SolverProcess

log = logging.getLogger("meshplan.worker")


class Worker:
    """Runs the jobs that the queue hands it, and keeps a heartbeat meanwhile."""

    def __init__(self, settings: Settings, solver: SolverProcess) -> None:
        self._id = uuid.uuid4().hex
        self._settings = settings
        self._engine = connect(settings)
        self._solver = solver
        self._runners: dict[str, Runner] = {
            queue.SOLVES: JobRunner(self._engine, settings, solver, self._id)
        }
        if has_torch_extra():
            self._runners[queue.CAPTURES] = CaptureRunner(self._engine, settings, self._id)
        self._busy = {name: threading.Lock() for name in self._runners}
        self._draining = threading.Event()

    def drain(self) -> None:
        self._draining.set()

    def stop(self) -> None:
        for runner in self._runners.values():
            runner.stopping.set()
        self._draining.set()

    def work(self) -> None:
        """Takes jobs until it is drained or stopped."""
        interval_s = self._settings.heartbeat_s
        sweeper = liveness.Sweeper(self._engine, self._settings)
        with (
            periodic_task("beat", self._beat, interval_s),
            periodic_task("sweep", sweeper.sweep, interval_s),
        ):
            runs = {name: partial(self._take, name) for name in self._runners}
            queue.start_consuming(self._engine, self._id, runs)
            gc.freeze()
            log.info("The worker is ready.", extra={"worker_id": self._id})
            self._draining.wait()
            log.info("The worker drains.", extra={"worker_id": self._id})
            deadline = time.monotonic() + self._settings.drain_s
            for busy in self._busy.values():
                if busy.acquire(timeout=max(0.0, deadline - time.monotonic())):
                    busy.release()
            self.stop()
            with contextlib.ExitStack() as idle:
                for busy in self._busy.values():
                    idle.enter_context(busy)
                log.info("The worker stops.", extra={"worker_id": self._id})
            queue.stop_consuming()
        with contextlib.suppress(*FAILURES):
            liveness.sign_off(self._engine, self._id)

    def _beat(self) -> None:
        liveness.beat(self._engine, self._id, queue.CAPTURES in self._runners)
        if self._settings.heartbeat_file:
            self._settings.heartbeat_file.touch()

    def _take(self, name: str, ticket: queue.Ticket) -> None:
        runner, is_solve = self._runners[name], name == queue.SOLVES
        with self._busy[name], logs.context(job_id=ticket.job_id, project=ticket.project):
            if self._draining.is_set():
                runner.stopping.set()
            try:
                # Reading a large plan must not hold up the heartbeat.
                with patient_collector() if is_solve else contextlib.nullcontext():
                    runner.run(ticket)
            except Exception:
                # The job is still ours, and others take over only from a worker that is dead.
                log.exception("Cannot record the end of the job; exiting.")
                os._exit(1)
            if is_solve and not self._draining.is_set():
                self._solver.warm()


def main() -> None:
    settings = Settings.model_validate_json(sys.stdin.readline())
    logs.configure(settings.log_level)
    with SolverProcess(
        memory_cap_bytes=settings.bytes_per_solve, grace_s=settings.solver_grace_s
    ) as solver:
        worker = Worker(settings, solver)

        def stop_with_parent() -> None:
            os.read(sys.stdin.fileno(), 1)
            worker.stop()

        threading.Thread(target=stop_with_parent, daemon=True).start()
        # From a thread, as the code that the signal interrupts may hold the event's own lock.
        signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=worker.drain).start())
        worker.work()


if __name__ == "__main__":
    main()
