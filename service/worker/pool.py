"""Keeps a number of worker processes running."""

import contextlib
import logging
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from typing import Self

from meshplan.service import logs
from meshplan.service.db.migrations import migrate
from meshplan.service.settings import Settings
from meshplan.solver.process.spawning import spawn

CHECK_INTERVAL_S = 0.1
RESTART_DELAY_S = 0.5
STOP_TIMEOUT_S = 15.0

log = logging.getLogger("meshplan.pool")


class WorkerPool:
    """The worker processes of one command, each replaced if it ends.

    Leaving the pool waits for a drain that has begun; otherwise the workers stop at once.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # Plain values, since signal handlers set them and must take no lock.
        self._is_draining = self._is_stopping = False
        self._slots = [
            threading.Thread(target=self._keep_worker, daemon=True) for _ in range(settings.workers)
        ]

    def __enter__(self) -> Self:
        for slot in self._slots:
            slot.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_stopping |= not self._is_draining
        self.wait()

    def wind_down(self, sig: int, *_: object) -> None:
        """Stops the workers. On SIGTERM each gets `drain_s` to end its job first."""
        self._is_draining |= sig == signal.SIGTERM
        self._is_stopping |= sig != signal.SIGTERM

    def wait(self) -> None:
        for slot in self._slots:
            slot.join()

    @property
    def _is_ending(self) -> bool:
        return self._is_draining or self._is_stopping

    def _keep_worker(self) -> None:
        while not self._is_ending:
            process = spawn("meshplan.service.worker.main")
            assert process.stdin is not None
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(self._settings.model_dump_json().encode() + b"\n")
                process.stdin.flush()
                self._watch(process)
            try:
                process.wait(STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            if not self._is_ending:
                log.warning("A worker ended with status %s; replacing it.", process.returncode)
                time.sleep(RESTART_DELAY_S)

    def _watch(self, process: subprocess.Popen[bytes]) -> None:
        """Returns when the worker has ended or must stop."""
        while process.poll() is None and not self._is_ending:
            time.sleep(CHECK_INTERVAL_S)
        if not self._is_stopping:
            process.terminate()
        deadline = time.monotonic() + self._settings.drain_s
        while process.poll() is None and not self._is_stopping and time.monotonic() < deadline:
            time.sleep(CHECK_INTERVAL_S)


def work(settings: Settings, on_started: Callable[[], None]) -> None:
    """Runs workers with no API, until SIGINT or SIGTERM."""
    migrate(settings)
    logs.configure(settings.log_level)
    with WorkerPool(settings) as pool:
        for sig in (signal.SIGINT, signal.SIGTERM):
            signal.signal(sig, pool.wind_down)
        on_started()
        pool.wait()
