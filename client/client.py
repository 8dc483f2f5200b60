"""One method per route, and `solve` and `plan`, which string them together."""

import os
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx

from meshplan.client.connection import Connection, ServiceError, error_of
from meshplan.schemas.devices import Devices
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import GraphReceipt, Job, JobList, JobRequest, JobState, PlanList
from meshplan.schemas.plan import Answer, Plan
from meshplan.schemas.studies import (
    Frontier,
    FrontierRequest,
    SetupAnswer,
    SetupRequest,
    SetupSearch,
)
from meshplan.schemas.summary import Summary

Page = TypeVar("Page", JobList, PlanList)

QUIET_WAIT_S = 30.0
WATCHED_WAIT_S = 0.5
SEARCH_WAIT_S = 2.0
FRESH_STARTS = 2


class Client:
    """A connection to a service. Bad input raises `InputError`, as it does in a local solve.

    The token defaults to MESHPLAN_TOKEN. While the service is away or busy, a call is repeated
    for `retry_s`: by default 300 s, or 20 s if the service has never answered.
    """

    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        timeout_s: float = 120.0,
        retry_s: float | None = None,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        token = os.environ.get("MESHPLAN_TOKEN") if token is None else token
        self._service = Connection(url, token, timeout_s, retry_s, transport)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._service.close()

    def plan(
        self,
        graph: Graph | str,
        devices: str | Devices,
        memory: str | int | float | None = None,
        *,
        time_limit: float | None = None,
        priority: int = 0,
        **options: Any,
    ) -> Plan:
        """As `meshplan.plan`. The graph may be the hash of one that the service holds."""
        asked = JobRequest.of(graph, devices, memory, time_limit, options, priority)
        return self.solve(asked).require_plan()

    def solve(self, asked: JobRequest, on_update: Callable[[Job], None] | None = None) -> Answer:
        """Submits, waits for the job's end, and fetches the plan if there is one.

        Giving up here never cancels the job, because other ranks may share it.
        """
        for _ in range(FRESH_STARTS):
            try:
                return self._solve(asked, on_update)
            except ServiceError as error:
                # The graph, job or plan has expired or was damaged; asking again replaces it.
                if error.problem is None or error.problem.status != HTTPStatus.NOT_FOUND:
                    raise
        return self._solve(asked, on_update)

    def search(
        self, asked: SetupRequest, on_update: Callable[[SetupSearch], None] | None = None
    ) -> SetupAnswer:
        """Takes a search over set-ups to its end, and fetches the best one's graph and plan."""
        turn = asked
        while not (search := self.search_setups(turn)).ended:
            if on_update:
                on_update(search)
            jobs = tuple(setup.job_id for setup in search.setups if setup.job_id)
            turn = asked.model_copy(update={"graph": asked.graph_hash, "jobs": jobs})
            solving = next(setup for setup in search.setups if setup.state == "solving")
            self.get_job(solving.job_id or "", wait_s=SEARCH_WAIT_S)
        summary = search.best.summary if search.best else None
        if summary is None or summary.plan_id is None:
            return SetupAnswer(search)
        graph, plan = self.get_graph(summary.graph_hash), self._plan_for(asked, summary.plan_id)
        if isinstance(asked.graph, Graph) and asked.graph.capture:
            graph = graph.model_copy(update={"capture": asked.graph.capture})
        return SetupAnswer(search, graph, plan)

    def search_setups(self, asked: SetupRequest) -> SetupSearch:
        """One turn of a search: starts the set-ups that are due, and says how all stand."""
        return self._service.call(SetupSearch, "POST", "/v1/setups", self._by_hash(asked))

    def trace_frontier(self, asked: FrontierRequest) -> Frontier:
        """One turn of a frontier. Until it has ended, wait for its last job and ask with `jobs`."""
        return self._service.call(Frontier, "POST", "/v1/frontier", self._by_hash(asked))

    def submit_job(self, asked: JobRequest) -> Job:
        """Starts or joins a job. The graph is uploaded only if the service lacks its hash."""
        return self._service.call(Job, "POST", "/v1/jobs", self._by_hash(asked))

    def get_job(self, job_id: str, wait_s: float = 0.0) -> Job:
        """The job, once it has ended or `wait_s` has passed."""
        return self._service.call(Job, "GET", _path("jobs", job_id), wait=wait_s)

    def cancel_job(self, job_id: str) -> Job:
        """Cancels the job for everyone who shares it. One that has ended stays as it is."""
        return self._service.call(Job, "DELETE", _path("jobs", job_id))

    def list_jobs(self, *, state: JobState | None = None) -> Iterator[Job]:
        """The project's jobs, newest first."""
        for page in self._pages(JobList, "/v1/jobs", state=state):
            yield from page.jobs

    def has_graph(self, graph_hash: str) -> bool:
        response = self._service.send("HEAD", _path("graphs", graph_hash))
        if response.status_code == HTTPStatus.NOT_FOUND:
            return False
        self._service.check(response)
        return True

    def upload_graph(self, graph: Graph) -> str:
        """Stores the graph and returns its hash."""
        return self._service.call(GraphReceipt, "POST", "/v1/graphs", graph).hash

    def get_graph(self, graph_hash: str) -> Graph:
        return self._service.call(Graph, "GET", _path("graphs", graph_hash))

    def get_plan(self, plan_id: str) -> Plan:
        return self._service.call(Plan, "GET", _path("plans", plan_id))

    def list_plans(
        self,
        graph_hash: str | None = None,
        *,
        devices: str | None = None,
        memory: str | int | None = None,
    ) -> Iterator[Summary]:
        """The stored plans, newest first: of a graph, for a preset, and with a peak in `memory`."""
        path = "/v1/plans" if graph_hash is None else _path("graphs", graph_hash) + "/plans"
        for page in self._pages(PlanList, path, devices=devices, memory=memory):
            yield from page.plans

    def _by_hash(self, asked: JobRequest) -> JobRequest:
        graph_hash = asked.graph_hash
        if isinstance(asked.graph, Graph) and not self.has_graph(graph_hash):
            graph_hash = self.upload_graph(asked.graph)
        return asked.model_copy(update={"graph": graph_hash})

    def _solve(self, asked: JobRequest, on_update: Callable[[Job], None] | None) -> Answer:
        job = self.submit_job(asked)
        while True:
            if on_update:
                on_update(job)
            if job.ended:
                break
            job = self.get_job(job.id, wait_s=WATCHED_WAIT_S if on_update else QUIET_WAIT_S)
        if job.error is not None:
            raise error_of(job.error)
        if job.summary is None:
            raise ServiceError(f"Job {job.id} was cancelled. Ask again to start a new one.")
        return Answer(job.summary, self._plan_for(asked, job.plan_id) if job.plan_id else None)

    def _plan_for(self, asked: JobRequest, plan_id: str) -> Plan:
        """The service keeps the first graph of each hash, whose capture may not be the caller's."""
        plan = self.get_plan(plan_id)
        return plan.with_capture_of(asked.graph) if isinstance(asked.graph, Graph) else plan

    def _pages(self, kind: type[Page], path: str, **query: Any) -> Iterator[Page]:
        cursor = None
        while True:
            page = self._service.call(kind, "GET", path, cursor=cursor, **query)
            yield page
            if (cursor := page.next_cursor) is None:
                return


def _path(collection: str, name: str) -> str:
    return f"/v1/{collection}/{quote(name, safe='', errors='replace')}"
