"""Which set-ups to solve next, given what is known; and the search on one machine."""

import math
from collections.abc import Callable, Sequence

from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.plan import Answer
from meshplan.schemas.studies import Setup, SetupAnswer, SetupRequest, SetupSearch, SetupState
from meshplan.solver.process.supervisor import SolverError
from meshplan.solver.studies.candidates import batches, in_order, job_of
from meshplan.solver.studies.rebatch import rebatch

_STARTED: tuple[SetupState, ...] = ("solving", "solved", "failed")


def due(setups: Sequence[Setup], max_solves: int, at_once: int) -> list[int]:
    """The places of those to start now, so that at most `at_once` are being solved."""
    states = [setup.state for setup in setups]
    room = min(at_once - states.count("solving"), max_solves - sum(s in _STARTED for s in states))
    best_s = _best_s(setups)
    hopeful = [at for at, s in enumerate(setups) if s.state == "waiting" and s.bound_s < best_s]
    return hopeful[: max(room, 0)]


def standing(setups: Sequence[Setup], global_batch: int) -> SetupSearch:
    """The search once all that is due has started: it has ended if nothing is being solved."""
    best_s, ended = _best_s(setups), all(setup.state != "solving" for setup in setups)

    def settled(setup: Setup) -> Setup:
        if setup.state == "waiting" and (ended or setup.bound_s >= best_s):
            state = "slower" if setup.bound_s >= best_s else "untried"
            return setup.model_copy(update={"state": state})
        return setup

    ranked = sorted(map(settled, setups), key=lambda s: (_best_s([s]), s.bound_s))
    return SetupSearch(global_batch=global_batch, ended=ended, setups=tuple(ranked))


def search_here(
    graph: Graph,
    asked: SetupRequest,
    solve: Callable[[Graph, JobRequest], Answer],
    should_stop: Callable[[], bool] = lambda: False,
) -> SetupAnswer:
    """Solves one set-up after another. Only the best one's graph and plan are kept."""
    setups = in_order(batch.setups for batch in batches(graph, asked))
    best_graph = best_plan = None
    while not should_stop() and (places := due(setups, asked.max_solves, at_once=1)):
        setup, best_s = setups[places[0]], _best_s(setups)
        rewritten = rebatch(graph, setup.batch)
        try:
            answer = solve(rewritten, job_of(setup, rewritten, asked))
        except (InputError, SolverError) as error:  # A pin or a recipe may suit only some meshes.
            setups[places[0]] = setup.model_copy(update={"state": "failed", "error": str(error)})
            continue
        setups[places[0]] = setup.model_copy(update={"state": "solved", "summary": answer.summary})
        if _best_s(setups) < best_s:
            best_graph, best_plan = rewritten, answer.plan
    return SetupAnswer(standing(setups, asked.global_batch), best_graph, best_plan)


def _best_s(setups: Sequence[Setup]) -> float:
    return min((s.step_time_s for s in setups if s.step_time_s is not None), default=math.inf)
