"""Long polling. All who wait for one job share one reader of the database."""

import asyncio
from dataclasses import dataclass

import anyio.to_thread

from meshplan.schemas.job import Job
from meshplan.service.jobs import Jobs

POLL_INTERVAL_S = 0.05


@dataclass
class _Watch:
    task: asyncio.Task[Job | None]
    waiters: int = 0


class Waiting:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._watches: dict[tuple[str, str], _Watch] = {}

    async def job(self, project: str, job_id: str, wait_s: float) -> Job | None:
        """The job when it ends, or as it stands after `wait_s`."""
        if wait_s > 0:
            key = (project, job_id)
            if key not in self._watches:
                self._watches[key] = _Watch(asyncio.create_task(self._until_end(*key)))
            watch = self._watches[key]
            watch.waiters += 1
            try:
                await asyncio.wait([watch.task], timeout=wait_s)
                if watch.task.done():
                    return watch.task.result()
            finally:
                watch.waiters -= 1
                if not watch.waiters:
                    self._watches.pop(key).task.cancel()
        return await anyio.to_thread.run_sync(self._jobs.get, project, job_id)

    async def _until_end(self, project: str, job_id: str) -> Job | None:
        while True:
            job = await self.job(project, job_id, wait_s=0)
            if job is None or job.ended:
                return job
            await asyncio.sleep(POLL_INTERVAL_S)
