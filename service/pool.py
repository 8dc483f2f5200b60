"""Keeps a number of worker processes running beside the API."""

import contextlib
import logging
import subprocess
import threading
from collections.abc import Iterator

from meshplan.service.settings import Settings
from meshplan.solver.supervisor import spawn

CHECK_INTERVAL_S = 0.5
STOP_TIMEOUT_S = 15.0

log = logging.getLogger("meshplan.pool")


@contextlib.contextmanager
def worker_pool(settings: Settings) -> Iterator[None]:
    stopping = threading.Event()
    slots = [
        threading.Thread(target=_keep_worker, args=(settings, stopping), daemon=True)
        for _ in range(settings.workers)
    ]
    for slot in slots:
        slot.start()
    try:
        yield
    finally:
        stopping.set()
        for slot in slots:
            slot.join()


def _keep_worker(settings: Settings, stopping: threading.Event) -> None:
    while not stopping.is_set():
        process = spawn("meshplan.service.worker")
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(settings.model_dump_json().encode() + b"\n")
            process.stdin.flush()
            while not stopping.wait(CHECK_INTERVAL_S):
                if process.poll() is not None:
                    log.warning("A worker ended with status %s; replacing it.", process.returncode)
                    break
        try:
            process.wait(STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
