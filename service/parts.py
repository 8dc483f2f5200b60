"""What one API process is made of."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import anyio.to_thread

from meshplan.service.access import Access
from meshplan.service.bodies import Bodies
from meshplan.service.cache import JobRow
from meshplan.service.chores import chore
from meshplan.service.coalescing import Batcher, SingleFlight
from meshplan.service.database import connect
from meshplan.service.expiry import expire, expiry_interval_s
from meshplan.service.jobs import Jobs
from meshplan.service.liveness import Sweeper
from meshplan.service.metrics import Metrics
from meshplan.service.reports import Reports
from meshplan.service.settings import Settings
from meshplan.service.setups import SetupSearches
from meshplan.service.store import Store
from meshplan.service.waiting import Waiting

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
