"""Runs any study as a series of ordinary jobs.

The service keeps nothing but the jobs, and the caller names those so far, so any process can take
the next turn. A turn matches the named jobs to the study's trials, and submits those then due.
"""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

import sqlalchemy as sa
from anyio.to_thread import run_sync

from meshplan.schemas.errors import InputError, MeshplanError
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import Job
from meshplan.schemas.plan import Plan
from meshplan.schemas.request import Options, Request
from meshplan.schemas.runtime import OWN_RUNTIME
from meshplan.schemas.studies import SetupRequest, SetupSearch
from meshplan.schemas.summary import Summary
from meshplan.service.api.bodies import Bodies
from meshplan.service.api.coalescing import Memo
from meshplan.service.db.cache import cache_key
from meshplan.service.db.store import Store
from meshplan.service.db.tables import PackedGraph
from meshplan.service.jobs.intake import (
    Rewritten,
    Submission,
    pack_parts,
    pack_pipeline,
    pack_restated,
    read_stored_graph,
)
from meshplan.service.jobs.lifecycle import Jobs, document
from meshplan.service.jobs.liveness import count_workers
from meshplan.service.limits import Limits, check_request
from meshplan.service.problems import ProblemError, unknown_graph
from meshplan.solver.studies.pipelines.study import DegreeStudy, Winner
from meshplan.solver.studies.setups import setup_study
from meshplan.solver.studies.study import JobCancelledError, Study, StudyAttempt, Trial

T = TypeVar("T")

# A search for the longest sequence comes back to three reads for each of up to 24 lengths.
REMEMBERED_READS, REMEMBERED_PARTS = 80, 256


class Studies:
    """The driver of studies on a service."""

    def __init__(
        self, engine: sa.Engine, limits: Limits, bodies: Bodies, store: Store, jobs: Jobs
    ) -> None:
        self._engine, self._limits = engine, limits
        self._bodies, self._store, self._jobs = bodies, store, jobs
        self._reads: Memo[Hashable, Any] = Memo(REMEMBERED_READS)
        self._parts: Memo[Hashable, Rewritten | InputError] = Memo(REMEMBERED_PARTS)

    async def search(
        self, project: str, asked: SetupRequest, jobs: Sequence[str], is_answer: bool = True
    ) -> SetupSearch:
        """Takes one turn of a search over set-ups, for a graph that is stored."""
        make = partial(setup_study, asked=asked)
        study = await self.from_graph(project, asked.graph_hash, asked.to_bytes(), make)
        attempts = await self.advance(project, study, jobs, asked.priority)
        search: SetupSearch = await run_sync(study.result, attempts)
        winner = None
        if search.ended and isinstance(study, DegreeStudy):
            winner = await run_sync(study.winner, attempts)
        if winner:
            search = search.with_best(await self.store_pipeline(project, winner))
        if is_answer:
            await self.list_answer(project, search)
        return search.with_run(asked)

    async def list_answer(self, project: str, search: SetupSearch) -> None:
        """Shows the best plan of a search that has ended among the project's plans."""
        if search.ended and search.best and search.best.summary:
            await run_sync(self._store.list_as_answer, project, search.best.summary.plan_id)

    async def restated(self, project: str, graph_hash: str, runtime: str) -> str:
        """The stored graph that a runtime would run in place of this one."""
        if runtime == OWN_RUNTIME:
            return graph_hash
        make = partial(pack_restated, runtime)
        graph = await self.from_graph(project, graph_hash, ("restated", runtime), make)
        await run_sync(self._store.add_graph, project, graph)
        return graph.hash

    async def from_graph(
        self, project: str, graph_hash: str, key: Hashable, make: Callable[[Graph], T]
    ) -> T:
        """Calls `make` on a stored graph in another process, and remembers the result by `key`."""

        read = partial(self._read, project, graph_hash, make)
        made: T = await self._reads.get((project, graph_hash, key), read)
        return made

    async def advance(
        self, project: str, study: Study[Any], job_ids: Sequence[str], priority: int = 0
    ) -> list[StudyAttempt]:
        """Takes one turn, which keeps as many jobs open as there are workers."""
        named = await run_sync(self._named, project, job_ids)
        workers = await run_sync(count_workers, self._engine) or 1
        attempts: list[StudyAttempt] = []
        while due := await run_sync(study.due, attempts):
            if begun := await self._begun(project, due, named):
                attempts += begun
            elif sum(attempt.is_open for attempt in attempts) < workers:
                # One at a time, since a job may come from the cache and rule the next ones out.
                attempts.append(await self._begin(project, due, priority, study.remembers_unknown))
            else:
                break
        return attempts

    async def store_pipeline(self, project: str, winner: Winner) -> Summary:
        """Writes a search's best pipeline as a plan, and stores that with its graph."""

        async def write() -> tuple[PackedGraph, Plan]:
            names = filter(None, dict.fromkeys(winner.plan_ids))
            stages = [await run_sync(self._store.plan, project, name) for name in names]
            if None in stages:
                raise ProblemError("not-found", "A stage's plan has expired. Search again.")
            make = partial(pack_pipeline, winner, list(filter(None, stages)))
            graph, content = await self._read(project, winner.summary.graph_hash, make)
            return graph, await run_sync(Plan.from_bytes, content)

        key = (project, winner.summary.to_bytes(), winner.rows, winner.cuts, winner.plan_ids)
        graph, plan = await self._reads.get(key, write)
        await run_sync(self._store.add_graph, project, graph)
        await run_sync(self._store.add_plan, project, plan)
        summary: Summary = plan.summary
        return summary

    async def _read(self, project: str, graph_hash: str, make: Callable[[Graph], T]) -> T:
        if (content := await run_sync(self._store.graph, project, graph_hash)) is None:
            raise unknown_graph(graph_hash)
        return await self._bodies.read_stored(project, partial(read_stored_graph, make), content)

    def _named(self, project: str, job_ids: Sequence[str]) -> dict[str, Job]:
        rows = self._jobs.with_ids([(project, job_id) for job_id in job_ids])
        return {row.cache_key: document(row) for row in rows.values()}

    async def _begun(
        self, project: str, due: list[Trial], named: dict[str, Job]
    ) -> list[StudyAttempt]:
        """The attempts of the trials that have a job among those named, which are taken out."""
        # Comparing the options first spares rewriting the graph for trials that have no job.
        options = {_unpinned(job.request) for job in named.values()}
        found = []
        for trial in (trial for trial in due if _unpinned(trial.request) in options):
            with contextlib.suppress(InputError):
                if job := named.pop((await self._submission(project, trial, due)).key, None):
                    found.append(_attempt(trial, job))
        return found

    async def _begin(
        self, project: str, due: list[Trial], priority: int, remembers_unknown: bool
    ) -> StudyAttempt:
        trial = due[0]
        try:
            asked = (await self._submission(project, trial, due))._replace(priority=priority)
            if remembers_unknown and (job := await run_sync(self._jobs.unanswered, project, asked)):
                return _attempt(trial, job)
            if asked.graph:
                await run_sync(self._store.add_graph, project, asked.graph)
            row, _ = await run_sync(self._jobs.submit, project, asked)
        except InputError as error:  # This trial is past one of the service's limits.
            return StudyAttempt(trial, error=error)
        return _attempt(trial, document(row))

    async def _submission(self, project: str, trial: Trial, due: list[Trial]) -> Submission:
        request = trial.request
        check_request(request, self._limits)
        if trial.batch is None:
            return Submission(request, cache_key(request))
        graph, ends = await self._rewritten(project, trial, due)
        request = trial.request_for(graph.hash, ends)
        return Submission(request, cache_key(request), graph=graph)

    async def _rewritten(self, project: str, trial: Trial, due: list[Trial]) -> Rewritten:
        """A trial's graph. Stages are small, so all that are due are cut in one read."""
        graph_hash, own = trial.request.graph_hash, (trial.batch, trial.units)

        async def read() -> Rewritten | InputError:
            parts = dict.fromkeys([own, *((each.batch, each.units) for each in due if each.units)])
            packed = await self._read(project, graph_hash, partial(pack_parts, list(parts)))
            for part, each in packed.items():
                self._parts.put((project, graph_hash, part), each)
            return packed[own]

        found = await self._parts.get((project, graph_hash, own), read)
        if isinstance(found, InputError):
            raise InputError(str(found))
        return found


def _unpinned(request: Request) -> Options:
    return request.options.model_copy(update={"pins": ()})


def _attempt(trial: Trial, job: Job) -> StudyAttempt:
    error = MeshplanError(job.error.detail) if job.error else None
    if job.state == "cancelled":
        error = JobCancelledError("Its job was cancelled.")
    return StudyAttempt(trial, job.summary, error, job.id)
