"""Long polling. One query watches all the jobs that anyone is waiting for."""

import asyncio
import contextlib

from meshplan.service.api.coalescing import Batcher
from meshplan.service.db.cache import JobRow
from meshplan.service.db.connections import FAILURES
from meshplan.service.db.quotas import Allowance
from meshplan.service.jobs.lifecycle import Jobs, ProjectKey
from meshplan.service.limits import Limits

POLL_INTERVAL_S = 0.05


class Waiting:
    """The open long polls of one process."""

    def __init__(self, jobs: Jobs, limits: Limits) -> None:
        self._jobs = jobs
        self._reads = Batcher(jobs.with_ids)
        self._allowance = Allowance(limits, "max_open_waits", "open waits")
        self._waiters: dict[asyncio.Event, ProjectKey] = {}
        self._watcher: asyncio.Task[None] | None = None
        self._is_closed = False

    async def job(self, project: str, job_id: str, wait_s: float) -> JobRow | None:
        """The job when it ends, or as it stands after `wait_s`."""
        name = (project, job_id)
        row = await self._reads.get(name)
        if row and row.finished_at_s is None and wait_s > 0 and not self._is_closed:
            with self._allowance.holding(project):
                await self._until_end(name, wait_s)
            row = await self._reads.get(name)
        return row

    def close(self) -> None:
        """Ends every wait, now and from now on, so that a shutdown cuts no reply off."""
        self._is_closed = True
        for waiter in self._waiters:
            waiter.set()

    async def _until_end(self, name: ProjectKey, wait_s: float) -> None:
        waiter = asyncio.Event()
        self._waiters[waiter] = name
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(waiter.wait(), wait_s)
        finally:
            del self._waiters[waiter]

    async def _watch(self) -> None:
        while watched := dict(self._waiters):
            with contextlib.suppress(*FAILURES):  # A wait can outlast a restart of the database.
                still_open = await asyncio.to_thread(self._jobs.still_open, {*watched.values()})
                for waiter, name in watched.items():
                    if name not in still_open:
                        waiter.set()
            await asyncio.sleep(POLL_INTERVAL_S)
