"""Where a command's requests are solved: in a child process here, or on a service."""

import gc
import time
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Any

from meshplan.cli.terminal import live_status, noting_interrupts, say
from meshplan.report import progress_line
from meshplan.schemas.devices import Devices
from meshplan.schemas.errors import MissingExtraError
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import Job, JobRequest
from meshplan.schemas.plan import Answer, Plan
from meshplan.schemas.request import Request
from meshplan.searching import graph_to_plan
from meshplan.simulator.resolve import resolve_job_request
from meshplan.solver.collector import patient_collector
from meshplan.solver.process.child import WarmStart
from meshplan.solver.process.supervisor import SolverProcess
from meshplan.solver.search.time_limit import too_late

if TYPE_CHECKING:
    from meshplan.client import Client


def graph_for(
    model: Graph | str, capture: dict[str, Any], devices: str | Devices, options: dict[str, Any]
) -> Graph:
    """The graph to plan. A source is captured, or found in the cache."""
    with live_status(f"Capturing {model}") if isinstance(model, str) else nullcontext():
        return graph_to_plan(model, capture, devices, options)


class Planner(ExitStack):
    """Solves a command's requests. The first one's time limit runs from `began`, if given."""

    def __init__(self, server: str | None, began: float | None) -> None:
        super().__init__()
        self.enter_context(patient_collector())
        self.callback(gc.freeze)  # The command is ending, so a last collection would only delay it.
        self._server = server
        self._began: float | None = began
        self._process: SolverProcess | None = None
        self._graph_json: bytes | None = None
        self._preloaded: Graph | None = None
        self.was_interrupted = False

    def preload(self, graph_json: bytes) -> None:
        """Lets the solver start, and read the graph, while the command reads it too."""
        if self._server is None:
            self._graph_json = graph_json
            self._solver().preload(graph_json)

    def start_afresh(self) -> None:
        """For a graph that is not the one preloaded: its time limit runs from its solve's start."""
        self._graph_json = self._began = None

    def solve(self, graph: Graph, asked: JobRequest, start: Plan | None = None) -> Answer:
        """Solves one request. Locally, Ctrl-C ends the search and keeps its best plan."""
        if self._server is not None:
            from meshplan.client import Client

            with Client(self._server) as client:
                return solve_on(client, asked)
        began, self._began = self._began or time.monotonic(), None
        request = resolve_job_request(asked)
        self._preloaded = self._preloaded or graph
        if late := too_late(graph, request, time.monotonic() - began):
            return Answer(late, None)
        is_same_graph = start and start.request.graph_hash == request.graph_hash
        with noting_interrupts() as stop, live_status("Solving") as show:
            answer = self._solver().solve(
                (graph is self._preloaded and self._graph_json) or graph.to_bytes(),
                request,
                start=WarmStart(choices=start.choices) if start and is_same_graph else None,
                began=began,
                is_hash_known=request.graph_hash == graph.hash,
                on_progress=lambda progress: show(f"Solving: {progress_line(progress)}"),
                should_stop=stop.is_set,
            )
        self.was_interrupted = stop.is_set()
        return answer

    def solve_trial(self, graph: Graph, request: Request, start: Plan | None) -> Answer:
        return self.solve(graph, JobRequest.for_request(graph, request), start)

    def _solver(self) -> SolverProcess:
        try:
            self._process = self._process or self.enter_context(SolverProcess())
        except MissingExtraError as error:
            raise MissingExtraError(f"{error}\nOr solve on a service, with --server URL.") from None
        return self._process


def solve_on(client: "Client", asked: JobRequest) -> Answer:
    """Solves on a service, and shows the job's progress."""
    updates: list[Job] = []
    with live_status("Asking the service") as show:

        def on_update(job: Job) -> None:
            updates.append(job)
            show(f"Solving: {progress_line(job.progress)}" if job.progress else f"Job {job.state}")

        answer = client.solve(asked, on_update)
    if updates[0].ended:
        say("From the service's cache.", "dim", stderr=True)
    return answer
