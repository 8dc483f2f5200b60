"""Periodic tasks, such as a worker's heartbeat."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator

from meshplan.service.db.connections import FAILURES, cause_of

STOP_TIMEOUT_S = 2.0

log = logging.getLogger("meshplan.periodic")


@contextlib.contextmanager
def periodic_task(name: str, task: Callable[[], None], interval_s: float) -> Iterator[None]:
    """Runs `task` now and after each interval, on a thread of its own. No failure ends that."""
    done = threading.Event()

    def repeat() -> None:
        while not done.is_set():
            try:
                task()
            except (OSError, *FAILURES) as error:
                log.warning("Cannot %s: %s.", name, cause_of(error))
            except Exception:
                log.exception("Cannot %s.", name)
            done.wait(interval_s)

    thread = threading.Thread(target=repeat, name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(STOP_TIMEOUT_S)
