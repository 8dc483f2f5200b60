"""The application's state in one API process, and how a route gets it."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeVar

import anyio.to_thread
from fastapi import Depends, Query, Request

from meshplan.service.api.access import Access
from meshplan.service.api.bodies import Bodies
from meshplan.service.api.coalescing import Batcher, Memo, SingleFlight
from meshplan.service.api.metrics import Metrics
from meshplan.service.api.studies import Studies
from meshplan.service.api.waiting import Waiting
from meshplan.service.db.cache import JobRow
from meshplan.service.db.connections import connect
from meshplan.service.db.expiry import expire, expiry_interval_s
from meshplan.service.db.integrity import Integrity
from meshplan.service.db.questions import Questions
from meshplan.service.db.store import Store
from meshplan.service.jobs.captures import Captures
from meshplan.service.jobs.lifecycle import Jobs
from meshplan.service.jobs.liveness import Sweeper
from meshplan.service.jobs.periodic import periodic_task
from meshplan.service.jobs.reports import Naming, Written
from meshplan.service.settings import Settings

T = TypeVar("T")

REMEMBERED_REPORTS = 64


class AppState:
    """What the routes of one process share. All that lasts is in the database."""

    def __init__(self, settings: Settings, is_exposed: bool) -> None:
        self.settings = settings
        self.engine = connect(settings)
        self.integrity = Integrity(self.engine)
        self.access = Access(self.engine, settings, is_exposed)
        self.bodies = Bodies(settings)
        self.store = Store(self.engine, settings)
        self.questions = Questions(self.engine, settings)
        self.jobs = Jobs(self.engine, settings)
        self.jobs_by_key = Batcher(self.jobs.with_keys)
        self.submissions: SingleFlight[object, JobRow] = SingleFlight()
        self._reads: SingleFlight[object, Any] = SingleFlight()
        checks = Jobs(self.engine, settings, "check")
        self.studies = Studies(self.engine, settings, self.bodies, self.store, checks)
        self.captures = Captures(self.engine, settings)
        self.waiting_for_captures = Waiting(self.captures.jobs, settings)
        self.reports: Memo[tuple[str, str, Naming], Written] = Memo(REMEMBERED_REPORTS)
        self.waiting = Waiting(self.jobs, settings)
        self.metrics = Metrics(self.engine)

    async def shared_read(self, read: Callable[[str, str], T], project: str, name: str) -> T:
        """Reads on a thread, once for all the ranks that ask for one graph or plan at once."""
        found: T = await self._reads.run(
            (read, project, name), lambda: anyio.to_thread.run_sync(read, project, name)
        )
        return found

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Runs the periodic tasks of an API process."""
        engine, settings = self.engine, self.settings
        with (
            periodic_task("sweep", Sweeper(engine, settings).sweep, settings.heartbeat_s),
            periodic_task("check the database", self.integrity.check, settings.heartbeat_s),
            periodic_task("expire", self._expire, expiry_interval_s(settings)),
        ):
            yield
        engine.dispose()

    def _expire(self) -> None:
        expire(self.engine, self.settings, time.time())


def state_of(request: Request) -> AppState:
    service: AppState = request.app.state.service
    return service


def project_of(request: Request) -> str:
    """The caller's project, as the gate found it."""
    project: str = request.state.project
    return project


# FastAPI would run a plain function on a thread.
async def _state(request: Request) -> AppState:
    return state_of(request)


async def _project(request: Request) -> str:
    return project_of(request)


Service = Annotated[AppState, Depends(_state)]
Project = Annotated[str, Depends(_project)]
PageSize = Annotated[int, Query(ge=1, le=200, description="The most rows in a page.")]
Cursor = Annotated[str | None, Query(description="The last page's `next_cursor`.")]
