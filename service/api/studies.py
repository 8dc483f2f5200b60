"""Searches over set-ups. The service keeps only their jobs, so any process can take the next turn.

Each request reads the jobs that it names, and submits the set-ups that are then due.
"""

import functools
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

import anyio.to_thread
import sqlalchemy as sa

from meshplan.schemas.document import decode_json
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import Job
from meshplan.schemas.studies import Setup, SetupRequest, SetupSearch
from meshplan.service.api.bodies import Bodies
from meshplan.service.api.coalescing import SingleFlight
from meshplan.service.db.store import Store
from meshplan.service.db.tables import workers
from meshplan.service.jobs import intake
from meshplan.service.jobs.intake import PackedGraph
from meshplan.service.jobs.lifecycle import Jobs, document
from meshplan.service.limits import Limits, check_graph_content
from meshplan.service.problems import unknown_graph
from meshplan.solver.studies.candidates import batches, in_order, job_of
from meshplan.solver.studies.setups import due, standing

REMEMBERED_SEARCHES = 32


class Candidates(NamedTuple):
    setups: list[Setup]
    graphs: dict[int, PackedGraph]


class SetupSearches:
    def __init__(
        self, engine: sa.Engine, limits: Limits, bodies: Bodies, store: Store, jobs: Jobs
    ) -> None:
        self._engine, self._limits = engine, limits
        self._bodies, self._store, self._jobs = bodies, store, jobs
        self._flights: SingleFlight[Hashable, Candidates] = SingleFlight()
        self._remembered: OrderedDict[Hashable, Candidates] = OrderedDict()

    async def advance(self, project: str, turn: intake.Turn) -> SetupSearch:
        asked = turn.asked
        if turn.graph is not None:
            await anyio.to_thread.run_sync(self._store.add_graph, project, turn.graph)
        key = (project, turn.key, asked.global_batch, asked.options.mesh is None)
        found = self._remembered.pop(key, None) or await self._flights.run(
            key, lambda: self._list(project, asked)
        )
        self._remembered[key] = found
        if len(self._remembered) > REMEMBERED_SEARCHES:
            self._remembered.popitem(last=False)
        return await anyio.to_thread.run_sync(self._submit_due, project, asked, found)

    async def _list(self, project: str, asked: SetupRequest) -> Candidates:
        content = await anyio.to_thread.run_sync(self._store.graph, project, asked.graph_hash)
        if content is None:
            raise unknown_graph(asked.graph_hash)
        return await self._bodies.read_stored(project, functools.partial(_read, asked), content)

    def _submit_due(self, project: str, asked: SetupRequest, found: Candidates) -> SetupSearch:
        rows = self._jobs.with_ids([(project, job_id) for job_id in asked.jobs])
        named = {row.cache_key: document(row) for row in rows.values()}
        setups = list(found.setups)

        def submission(setup: Setup) -> intake.Submission:
            job = job_of(setup, found.graphs[setup.batch].hash, asked)
            return intake.submission_of(job, self._limits)

        for at, setup in enumerate(setups):
            if setup.state == "waiting" and named and (job := named.get(submission(setup).key)):
                setups[at] = _as_its_job_stands(setup, job)
        with self._engine.connect() as connection:
            at_once = connection.scalar(sa.select(sa.func.count()).select_from(workers)) or 1
        # One at a time, since a job may come from the cache and rule the next ones out.
        while places := due(setups, asked.max_solves, at_once):
            setup = setups[places[0]]
            try:
                self._store.add_graph(project, found.graphs[setup.batch])
                row, _ = self._jobs.submit(project, submission(setup))
                setups[places[0]] = _as_its_job_stands(setup, document(row))
            except InputError as error:  # This mesh is past a limit.
                failure = {"state": "failed", "error": str(error)}
                setups[places[0]] = setup.model_copy(update=failure)
        return standing(setups, asked.global_batch)


def _read(asked: SetupRequest, content: bytes, limits: Limits) -> Candidates:
    decoded = decode_json(content)
    check_graph_content(decoded, limits)
    setups, graphs = [], {}
    for batch in batches(Graph.parse(decoded), asked):
        setups.append(batch.setups)
        if batch.setups[0].state == "waiting":
            graphs[batch.setups[0].batch] = intake.pack(batch.graph)
    return Candidates(in_order(setups), graphs)


def _as_its_job_stands(setup: Setup, job: Job) -> Setup:
    state = "solved" if job.summary else "failed" if job.ended else "solving"
    error = job.error.detail if job.error else "Its job was cancelled."
    fields = {"state": state, "job_id": job.id, "summary": job.summary}
    return setup.model_copy(update=fields | {"error": error if state == "failed" else None})
