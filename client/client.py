"""One method per route, and `solve` and `plan`, which string them together."""

import gzip
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx
from pydantic import ValidationError

from meshplan.schemas.answer import Answer
from meshplan.schemas.devices import Devices
from meshplan.schemas.document import Document
from meshplan.schemas.errors import InputError, MeshplanError
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import GraphReceipt, Job, JobRequest, PlanList, Problem
from meshplan.schemas.plan import Plan
from meshplan.schemas.summary import Summary

D = TypeVar("D", bound=Document)

QUIET_WAIT_S = 30.0
WATCHED_WAIT_S = 0.5
BAD_INPUT_STATUSES = (HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)


class ServiceError(MeshplanError):
    """The service could not be reached, refused a call, or ended a job without an answer."""

    def __init__(self, message: str, problem: Problem | None = None) -> None:
        super().__init__(message)
        self.problem = problem


class Client:
    """A connection to a service. Bad input raises `InputError`, as it does in a local solve."""

    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        timeout_s: float = 120.0,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        try:
            base = httpx.URL(url)
        except httpx.InvalidURL:
            base = httpx.URL()
        if base.scheme not in ("http", "https") or not base.host:
            raise InputError(f"{url!r} is no URL of a service. Write it as http://HOST:PORT.")
        self._name = str(base.copy_with(userinfo=b""))
        self._timeout_s = timeout_s
        self._http = httpx.Client(
            base_url=base,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            transport=transport,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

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
        job = self.submit_job(asked)
        while True:
            if on_update:
                on_update(job)
            if job.ended:
                break
            job = self.get_job(job.id, wait_s=WATCHED_WAIT_S if on_update else QUIET_WAIT_S)
        if job.error is not None:
            raise _error(job.error)
        if job.summary is None:
            raise ServiceError(f"Job {job.id} was cancelled. Ask again to start a new one.")
        return Answer(job.summary, self.get_plan(job.plan_id) if job.plan_id else None)

    def submit_job(self, asked: JobRequest) -> Job:
        """Starts or joins a job. The graph is uploaded only if the service lacks its hash."""
        graph_hash = asked.graph_hash
        if isinstance(asked.graph, Graph) and not self.has_graph(graph_hash):
            graph_hash = self.upload_graph(asked.graph)
        body = asked.model_copy(update={"graph": graph_hash}).to_bytes()
        return self._read(Job, self._send("POST", "/v1/jobs", body=body))

    def get_job(self, job_id: str, wait_s: float = 0.0) -> Job:
        """The job, once it has ended or `wait_s` has passed."""
        return self._read(Job, self._send("GET", _path("jobs", job_id), wait=wait_s))

    def cancel_job(self, job_id: str) -> Job:
        """Cancels the job for everyone who shares it. One that has ended stays as it is."""
        return self._read(Job, self._send("DELETE", _path("jobs", job_id)))

    def has_graph(self, graph_hash: str) -> bool:
        response = self._send("HEAD", _path("graphs", graph_hash))
        if response.status_code == HTTPStatus.NOT_FOUND:
            return False
        self._check(response)
        return True

    def upload_graph(self, graph: Graph) -> str:
        """Stores the graph and returns its hash."""
        response = self._send("POST", "/v1/graphs", body=graph.to_bytes())
        return self._read(GraphReceipt, response).hash

    def get_graph(self, graph_hash: str) -> Graph:
        return self._read(Graph, self._send("GET", _path("graphs", graph_hash)))

    def get_plan(self, plan_id: str) -> Plan:
        return self._read(Plan, self._send("GET", _path("plans", plan_id)))

    def list_plans(
        self, graph_hash: str, *, devices: str | None = None, memory: str | int | None = None
    ) -> Iterator[Summary]:
        """The stored plans of a graph, newest first: for a preset, and with a peak in `memory`."""
        path = _path("graphs", graph_hash) + "/plans"
        cursor = None
        while True:
            response = self._send("GET", path, devices=devices, memory=memory, cursor=cursor)
            page = self._read(PlanList, response)
            yield from page.plans
            if (cursor := page.next_cursor) is None:
                return

    def _send(
        self, method: str, path: str, *, body: bytes | None = None, **query: Any
    ) -> httpx.Response:
        headers = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
        try:
            return self._http.request(
                method,
                path,
                params={name: value for name, value in query.items() if value is not None},
                content=gzip.compress(body, compresslevel=6) if body else None,
                headers=headers if body else None,
                timeout=self._timeout_s + query.get("wait", 0.0),
            )
        except httpx.RequestError as error:
            raise ServiceError(
                f"No answer from {self._name} ({error or type(error).__name__}). "
                "Check the URL, and that `meshplan serve` runs there."
            ) from None

    def _check(self, response: httpx.Response) -> None:
        if response.is_success:
            return
        try:
            problem = Problem.model_validate_json(response.content, extra="ignore")
        except ValidationError:
            raise ServiceError(
                f"{self._name} answered {response.status_code} {response.reason_phrase}. "
                "Check that the URL is that of a meshplan service."
            ) from None
        raise _error(problem)

    def _read(self, document: type[D], response: httpx.Response) -> D:
        self._check(response)
        try:
            return document.model_validate_json(response.content, extra="ignore")
        except ValidationError as error:
            raise ServiceError(
                f"{self._name} sent no {document.__name__} that this version can read "
                f"({error.errors()[0]['msg']}). Check the URL, or upgrade meshplan."
            ) from None


def _path(collection: str, name: str) -> str:
    return f"/v1/{collection}/{quote(name, safe='')}"


def _error(problem: Problem) -> MeshplanError:
    if problem.status in BAD_INPUT_STATUSES:
        return InputError(problem.detail)
    return ServiceError(problem.detail, problem)
