"""One method per route, and `solve` and `plan`, which string them together."""

import os
import warnings
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx

from meshplan.client.connection import Connection, ServiceError, error_of
from meshplan.schemas.capture import CaptureJob, CaptureRequest
from meshplan.schemas.devices import Devices
from meshplan.schemas.document import decode_json
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import GraphReceipt, Job, JobList, JobRequest, JobState, PlanList
from meshplan.schemas.plan import Answer, Plan
from meshplan.schemas.studies import (
    Frontier,
    FrontierRequest,
    LongestRequest,
    LongestSearch,
    SetupAnswer,
    SetupRequest,
    SetupSearch,
)
from meshplan.schemas.summary import Summary

P = TypeVar("P", JobList, PlanList)

QUIET_WAIT_S = 30.0
WATCHED_WAIT_S = 0.5
SEARCH_WAIT_S = 2.0
FRESH_STARTS = 2


class Client:
    """A connection to a planning service.

    Args:
        url: The service, as `http://HOST:PORT`.
        token: The project's token; by default MESHPLAN_TOKEN.
        timeout_s: The longest wait for one reply, beyond any that a call asks for.
        retry_s: How long a call is repeated while the service is away or busy; by default 300 s,
            or 20 s if it has never answered.
        transport: An httpx transport, in place of the default one.

    Raises:
        InputError: For a bad URL or token, and from any method for bad input.
        ServiceError: From any method, if the service cannot be reached, refuses the call, or
            does not know a hash or an id.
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
        """Closes the connections, as leaving a `with` block does."""
        self._service.close()

    def plan(
        self,
        graph: Graph | str,
        devices: str | Devices,
        memory: str | int | float | None = None,
        *,
        time_limit: str | float | None = None,
        priority: int = 0,
        **options: Any,
    ) -> Plan:
        """Gets a plan from the service, as `meshplan.plan` does with `server`.

        Args:
            graph: The step to plan, or the hash of a graph that the service holds.
            devices: As for `meshplan.plan`.
            memory: As for `meshplan.plan`.
            time_limit: The seconds for which to solve, once a worker has taken the job.
            priority: From -100 to 100. Within a project, a higher one runs first.
            **options: As for `meshplan.plan`.

        Returns:
            The verified plan.

        Raises:
            NoPlanError: If nothing fits, or nothing was found in time.
        """
        asked = JobRequest.of(graph, devices, memory, time_limit, options, priority)
        return self.solve(asked).require_plan()

    def solve(self, asked: JobRequest, on_update: Callable[[Job], None] | None = None) -> Answer:
        """Submits a job, waits for its end, and fetches its plan.

        Giving up here never cancels the job, because other ranks may share it.

        Args:
            asked: What to plan.
            on_update: Called with the job about twice a second, until it has ended.

        Returns:
            The `summary`, and the `plan` or None.

        Raises:
            ServiceError: If the job fails or is cancelled.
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
        """Takes a search over set-ups to its end.

        Args:
            asked: What to search.
            on_update: Called after each turn that does not end the search.

        Returns:
            As `meshplan.search` does.
        """
        turn = asked
        while not (search := self.search_setups(turn)).ended:
            if on_update:
                on_update(search)
            turn = asked.model_copy(update={"graph": asked.graph_hash, "jobs": search.jobs})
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
        """Takes one turn of a search: starts the set-ups that are due, and says how all stand.

        Until the reply has `ended`, ask again with its `jobs` in `asked.jobs`.
        """
        return self._service.call(SetupSearch, "POST", "/v1/setups", self._by_hash(asked))

    def seek_longest(self, asked: LongestRequest) -> LongestSearch:
        """Takes one turn of a search for the longest sequence: starts what is due at a length.

        Until the reply has `ended`, ask again with its `jobs` in `asked.jobs`.
        """
        return self._service.call(LongestSearch, "POST", "/v1/longest", asked)

    def trace_frontier(self, asked: FrontierRequest) -> Frontier:
        """Takes one turn of a frontier: starts the next solve, and gives the points so far.

        Until the reply has `ended`, wait for its last job and pass its `jobs` in `asked.jobs`.
        """
        return self._service.call(Frontier, "POST", "/v1/frontier", self._by_hash(asked))

    def submit_job(self, asked: JobRequest) -> Job:
        """Starts or joins the job for `asked`, and returns it without waiting.

        The graph is uploaded only if the service lacks its hash.
        """
        return self._service.call(Job, "POST", "/v1/jobs", self._by_hash(asked))

    def get_job(self, job_id: str, wait_s: float = 0.0) -> Job:
        """Returns the job of `job_id`, once it has ended or `wait_s` (at most 60) has passed."""
        return self._service.call(Job, "GET", _path("jobs", job_id), wait=wait_s)

    def cancel_job(self, job_id: str) -> Job:
        """Cancels the job of `job_id` for all who share it, unless it has ended, and returns it."""
        return self._service.call(Job, "DELETE", _path("jobs", job_id))

    def list_jobs(self, *, state: JobState | None = None) -> Iterator[Job]:
        """Yields the project's jobs, newest first; with `state`, only those in that state."""
        for page in self._pages(JobList, "/v1/jobs", state=state):
            yield from page.jobs

    def capture(self, config: dict[str, Any] | str | os.PathLike[str], **flags: Any) -> Graph:
        """Has the service capture a Hugging Face model, so that no PyTorch is needed here.

        Args:
            config: The model's config.json, as a path or as its content.
            **flags: The fields of `CaptureRequest`, such as `seq="8k"` or `lora=16`.

        Returns:
            The graph, which the service then holds.

        Raises:
            ServiceError: If no worker has PyTorch, or the capture fails or is cancelled.
        """
        if not isinstance(config, dict):
            try:
                config = decode_json(Path(config).read_bytes())
            except OSError as error:
                raise InputError(f"Cannot read {config}: {error.strerror}.") from None
        job = self.submit_capture(CaptureRequest.parse({"config": config} | flags))
        while not job.ended:
            job = self.get_capture(job.id, QUIET_WAIT_S)
        if job.error is not None:
            raise error_of(job.error)
        if job.graph_hash is None:
            raise ServiceError(f"Capture {job.id} was cancelled. Ask again to start a new one.")
        for warning in job.warnings:
            warnings.warn(warning, stacklevel=2)
        return self.get_graph(job.graph_hash).model_copy(update={"capture": job.capture})

    def submit_capture(self, asked: CaptureRequest) -> CaptureJob:
        """Starts or joins the capture for `asked`, and returns it without waiting."""
        return self._service.call(CaptureJob, "POST", "/v1/captures", asked)

    def get_capture(self, job_id: str, wait_s: float = 0.0) -> CaptureJob:
        """Returns the capture of `job_id`, once it has ended or `wait_s` has passed."""
        return self._service.call(CaptureJob, "GET", _path("captures", job_id), wait=wait_s)

    def cancel_capture(self, job_id: str) -> CaptureJob:
        """Cancels the capture of `job_id` for all who share it, and returns it."""
        return self._service.call(CaptureJob, "DELETE", _path("captures", job_id))

    def has_graph(self, graph_hash: str) -> bool:
        """Returns whether the service holds the graph of `graph_hash`."""
        response = self._service.send("HEAD", _path("graphs", graph_hash))
        if response.status_code == HTTPStatus.NOT_FOUND:
            return False
        self._service.check(response)
        return True

    def upload_graph(self, graph: Graph) -> str:
        """Stores `graph`, if the service lacks it, and returns its hash."""
        return self._service.call(GraphReceipt, "POST", "/v1/graphs", graph).hash

    def get_graph(self, graph_hash: str) -> Graph:
        """Returns the graph of `graph_hash`, with the title of its first upload."""
        return self._service.call(Graph, "GET", _path("graphs", graph_hash))

    def get_plan(self, plan_id: str) -> Plan:
        """Returns the plan of `plan_id`, which a job or a summary gives."""
        return self._service.call(Plan, "GET", _path("plans", plan_id))

    def list_plans(
        self,
        graph_hash: str | None = None,
        *,
        devices: str | None = None,
        memory: str | int | None = None,
    ) -> Iterator[Summary]:
        """Yields the summaries of the project's stored plans, newest first.

        Args:
            graph_hash: Only the plans of this graph.
            devices: Only those for this preset, or for devices of this name.
            memory: Only those whose peak fits in this size.
        """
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

    def _pages(self, kind: type[P], path: str, **query: Any) -> Iterator[P]:
        cursor = None
        while True:
            page = self._service.call(kind, "GET", path, cursor=cursor, **query)
            yield page
            if (cursor := page.next_cursor) is None:
                return


def _path(collection: str, name: str) -> str:
    return f"/v1/{collection}/{quote(name, safe='', errors='replace')}"
