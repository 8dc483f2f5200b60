"""What a study is, and the driver that runs one in this process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Generic, NamedTuple, TypeVar

from meshplan.schemas.errors import InputError, MeshplanError
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Answer, Plan
from meshplan.schemas.request import Request
from meshplan.schemas.summary import Summary
from meshplan.solver.process.supervisor import SolverError
from meshplan.solver.studies.rewriting import Ends, Rewriter

R = TypeVar("R")

SolveFunction = Callable[[Graph, Request, Plan | None], Answer]
"""Solves a request on a graph, from a warm start if there is one."""


class Trial(NamedTuple):
    """A solve that a study asks for."""

    request: Request
    batch: int | None = None
    """The driver rewrites the graph for this batch, and puts that graph's hash in the request."""
    warm_start: str | None = None
    """The id of an earlier plan to start from. A service finds its own."""
    units: tuple[int, int] | None = None
    """The driver cuts out the stage with these units, and pins what it shares with others."""
    key: Hashable = None
    """By this the study knows the trial again."""

    def request_for(self, graph_hash: str, ends: Ends | None) -> Request:
        """The request for the rewritten graph."""
        request = with_options(self.request, pins=ends.pins(self.request)) if ends else self.request
        return request.model_copy(update={"graph_hash": graph_hash})


class StudyAttempt(NamedTuple):
    """A trial that has been started. It is open until it has a summary or an error."""

    trial: Trial
    summary: Summary | None = None
    error: MeshplanError | None = None
    job_id: str | None = None

    @property
    def is_open(self) -> bool:
        return self.summary is None and self.error is None


class JobCancelledError(MeshplanError):
    """The error of an attempt whose job was cancelled."""


class Study(ABC, Generic[R]):
    """A series of solves on one graph, in which each follows from the answers so far.

    A study holds no graph and never changes, so any process of a service can take its next turn.
    """

    remembers_unknown = False
    """Whether an earlier job that found no plan in its time answers for an equal trial."""

    @abstractmethod
    def due(self, attempts: Sequence[StudyAttempt]) -> list[Trial]:
        """The trials that may start now, the most wanted first."""

    @abstractmethod
    def result(self, attempts: Sequence[StudyAttempt]) -> R:
        """What the attempts have shown. The study has ended if none of them is open."""

    def plans_to_keep(self, attempts: Sequence[StudyAttempt]) -> Collection[str | None]:
        """The ids of the plans that a warm start or the caller may still need."""
        return ()


class GraphAndPlan(NamedTuple):
    """A plan, with the graph that it is for."""

    graph: Graph
    plan: Plan


class StudyRun(NamedTuple):
    """The attempts of a study, and by their ids the plans that it kept."""

    attempts: list[StudyAttempt]
    plans: dict[str | None, GraphAndPlan]


def run_study(
    study: Study[R],
    graph: Graph | Rewriter,
    solve: SolveFunction,
    should_stop: Callable[[], bool] = lambda: False,
    lanes: int = 1,
) -> StudyRun:
    """Solves the trials, up to `lanes` at a time, until none is due or `should_stop` says so."""
    rewriter = graph if isinstance(graph, Rewriter) else Rewriter(graph)
    attempts: list[StudyAttempt] = []
    plans: dict[str | None, GraphAndPlan] = {}

    def attempt(trial: Trial, start: Plan | None) -> tuple[StudyAttempt, GraphAndPlan | None]:
        try:
            changed, ends = rewriter.rewritten(trial.batch, trial.units)
            answer = solve(changed, trial.request_for(changed.hash, ends), start)
        except (InputError, SolverError) as error:  # A pin or a recipe may suit only some trials.
            return StudyAttempt(trial, error=error), None
        found = GraphAndPlan(changed, answer.plan) if answer.plan else None
        return StudyAttempt(trial, answer.summary), found

    def end(at: int, ended: StudyAttempt, found: GraphAndPlan | None) -> None:
        attempts[at] = ended
        if found:
            plans[found.plan.summary.plan_id] = found
        for plan_id in plans.keys() - study.plans_to_keep(attempts):
            del plans[plan_id]

    running: dict[Future[tuple[StudyAttempt, GraphAndPlan | None]], int] = {}
    threads = ThreadPoolExecutor(lanes)
    try:
        while (due := [] if should_stop() else study.due(attempts)) or running:
            for trial in due[: lanes - len(running)]:
                start = plans[trial.warm_start].plan if trial.warm_start else None
                attempts.append(StudyAttempt(trial))
                if lanes == 1:  # A solve on this thread may take signals.
                    end(-1, *attempt(trial, start))
                else:
                    running[threads.submit(attempt, trial, start)] = len(attempts) - 1
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                end(running.pop(future), *future.result())
    finally:
        threads.shutdown(wait=False)
    return StudyRun(attempts, plans)


def with_options(request: Request, **changes: object) -> Request:
    return request.model_copy(update={"options": request.options.model_copy(update=changes)})
