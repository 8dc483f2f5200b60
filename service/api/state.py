"""What one API process is made of."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import anyio.to_thread

from meshplan.service.api.access import Access
from meshplan.service.api.bodies import Bodies
from meshplan.service.api.coalescing import Batcher, SingleFlight
from meshplan.service.api.metrics import Metrics
from meshplan.service.api.reports import Reports
from meshplan.service.api.studies import SetupSearches
from meshplan.service.api.waiting import Waiting
from meshplan.service.db.cache import JobRow
from meshplan.service.db.connections import connect
from meshplan.service.db.expiry import expire, expiry_interval_s
from meshplan.service.db.store import Store
from meshplan.service.jobs.lifecycle import Jobs
from meshplan.service.jobs.liveness import Sweeper
from meshplan.service.jobs.periodic import chore
from meshplan.service.settings import Settings

T = TypeVar("T")


class Parts:
    def __init__(self, settings: Settings, is_exposed: bool) -> None:
        self.settings = settings
        self.engine = connect(settings)
        self.access = Access(self.engine, settings, is_exposed)
        self.bodies = Bodies(settings)
        self.store = Store(self.engine, settings)
        self.jobs = Jobs(self.engine, settings)
        self.jobs_by_key = Batcher(self.jobs.with_keys)
        self.submissions: SingleFlight[object, JobRow] = SingleFlight()
        self._reads: SingleFlight[object, Any] = SingleFlight()
        self.setups = SetupSearches(self.engine, settings, self.bodies, self.store, self.jobs)
        self.reports = Reports(self.bodies)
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
        engine, settings = self.engine, self.settings
        with (
            chore("sweep", Sweeper(engine, settings).sweep, settings.heartbeat_s),
            chore("expire", self._expire, expiry_interval_s(settings)),
        ):
            yield
        engine.dispose()

    def _expire(self) -> None:
        expire(self.engine, self.settings, time.time())
