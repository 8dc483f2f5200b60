"""What a study is, and the driver that runs one a solve at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Generic, NamedTuple, TypeVar

from meshplan.schemas.errors import InputError, MeshplanError
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Answer, Plan
from meshplan.schemas.request import Request
from meshplan.schemas.summary import Summary
from meshplan.solver.process.supervisor import SolverError
from meshplan.solver.studies.rebatch import rebatch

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
    graph: Graph,
    solve: SolveFunction,
    should_stop: Callable[[], bool] = lambda: False,
) -> StudyRun:
    """Solves one trial after another, until none is due or `should_stop` says so."""
    attempts: list[StudyAttempt] = []
    plans: dict[str | None, GraphAndPlan] = {}
    while not should_stop() and (due := study.due(attempts)):
        trial = due[0]
        start = plans[trial.warm_start].plan if trial.warm_start else None
        try:
            changed = graph if trial.batch is None else rebatch(graph, trial.batch)
            request = trial.request.model_copy(update={"graph_hash": changed.hash})
            answer = solve(changed, request, start)
        except (InputError, SolverError) as error:  # A pin or a recipe may suit only some trials.
            attempts.append(StudyAttempt(trial, error=error))
            continue
        attempts.append(StudyAttempt(trial, answer.summary))
        if answer.plan:
            plans[answer.summary.plan_id] = GraphAndPlan(changed, answer.plan)
        for plan_id in plans.keys() - study.plans_to_keep(attempts):
            del plans[plan_id]
    return StudyRun(attempts, plans)


def with_options(request: Request, **changes: object) -> Request:
    return request.model_copy(update={"options": request.options.model_copy(update=changes)})
