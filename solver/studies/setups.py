"""The search over set-ups: which mesh, and how many passes of how many rows, for a global batch.

Each set-up has a bound on its time before any solve. They are solved in order of promise, and one
whose bound cannot beat the best plan so far is skipped.
"""

import math
from collections.abc import Callable, Sequence

from meshplan.schemas.devices import Devices
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.request import MOST_PASSES, Request
from meshplan.schemas.studies import Setup, SetupAnswer, SetupRequest, SetupSearch
from meshplan.simulator.cost.layouts import Mesh
from meshplan.simulator.resolve import resolve_job_request
from meshplan.solver.studies.bounds import bounds
from meshplan.solver.studies.rebatch import rebatch
from meshplan.solver.studies.study import (
    SolveFunction,
    Study,
    StudyAttempt,
    Trial,
    run_study,
    with_options,
)

# A batch is tried only if it is at most this share of the one before it.
BATCH_SPACING = 0.8


class SetupStudy(Study[SetupSearch]):
    """At most `asked.max_solves` solves, of which any number may run at once."""

    def __init__(self, graph: Graph, asked: SetupRequest) -> None:
        self._request = resolve_job_request(asked)
        self._global_batch, self._max_solves = asked.global_batch, asked.max_solves
        meshes = meshes_of(self._request.devices)
        if asked.options.mesh is not None:
            meshes = [self._request.mesh]
        self.setups = _in_order(_by_batch(graph, self._request, meshes, asked.global_batch))

    def due(self, attempts: Sequence[StudyAttempt]) -> list[Trial]:
        if len(attempts) >= self._max_solves:
            return []
        setups = self._standing(attempts)
        best_s = min(map(_time_s, setups))
        return [self.trial(s) for s in setups if s.state == "waiting" and s.bound_s < best_s]

    def result(self, attempts: Sequence[StudyAttempt]) -> SetupSearch:
        setups = self._standing(attempts)
        best_s, ended = min(map(_time_s, setups)), not any(a.is_open for a in attempts)

        def settled(setup: Setup) -> Setup:
            if setup.state == "waiting" and (ended or setup.bound_s >= best_s):
                state = "slower" if setup.bound_s >= best_s else "untried"
                return setup.model_copy(update={"state": state})
            return setup

        ranked = sorted(map(settled, setups), key=lambda setup: (_time_s(setup), setup.bound_s))
        return SetupSearch(global_batch=self._global_batch, ended=ended, setups=tuple(ranked))

    def plans_to_keep(self, attempts: Sequence[StudyAttempt]) -> list[str | None]:
        best = self.result(attempts).best
        return [best.summary.plan_id] if best and best.summary else []

    def trial(self, setup: Setup) -> Trial:
        request = with_options(self._request, mesh=setup.mesh, accumulate=setup.accumulate)
        return Trial(request, setup.batch)

    def _standing(self, attempts: Sequence[StudyAttempt]) -> list[Setup]:
        """Every set-up, in the state in which its attempt, if any, has left it."""
        changes = {
            (attempt.trial.batch, attempt.trial.request.mesh): {
                "state": "solved" if attempt.summary else "failed" if attempt.error else "solving",
                "job_id": attempt.job_id,
                "summary": attempt.summary,
                "error": attempt.error and str(attempt.error),
            }
            for attempt in attempts
        }
        return [s.model_copy(update=changes.get((s.batch, s.mesh))) for s in self.setups]


def search_setups(
    graph: Graph,
    asked: SetupRequest,
    solve: SolveFunction,
    should_stop: Callable[[], bool] = lambda: False,
) -> SetupAnswer:
    """Runs the search in this process, and gives it with the best set-up's graph and plan."""
    study = SetupStudy(graph, asked)
    attempts, plans = run_study(study, graph, solve, should_stop)
    return SetupAnswer(study.result(attempts), *next(iter(plans.values()), ()))


def meshes_of(devices: Devices) -> list[Mesh]:
    """An axis per level, one axis, and each pair whose inner axis lines up with the levels."""
    sizes = tuple(level.size for level in devices.levels if level.size > 1)
    count, nearest = devices.count, sizes[-1] if sizes else 1
    inner = {
        math.prod(sizes[level + 1 :]) * part
        for level, size in enumerate(sizes)
        for part in _divisors(size)
    }
    # Tensor parallelism wants the fastest links, so the inner axes that stay on them come first.
    pairs = sorted(inner - {1, count}, key=lambda size: (size > nearest, size))
    flat = (count,) if sizes else ()
    return list(dict.fromkeys([sizes, flat, *((count // size, size) for size in pairs)]))


def _by_batch(
    graph: Graph, request: Request, meshes: list[Mesh], global_batch: int
) -> list[list[Setup]]:
    """For each batch worth a try, its set-ups with the likeliest mesh first."""
    passes, found = graph.passes * request.options.in_flight, []
    for rows in _rows_per_pass(passes, request, global_batch):
        accumulate = global_batch // (rows * passes)
        least = bounds(rebatch(graph, rows), with_options(request, accumulate=accumulate))
        setup = Setup(
            mesh=(),
            batch=rows,
            accumulate=accumulate,
            bound_s=least.step_time_s,
            state="too_large" if least.peak_bytes > request.memory_budget_bytes else "waiting",
        )
        # A mesh whose outer axis cannot share out the rows evenly is seldom the best.
        likeliest = sorted(meshes, key=lambda mesh: bool(mesh and rows % mesh[0]))
        found.append([setup.model_copy(update={"mesh": mesh}) for mesh in likeliest])
    return found


def _in_order(setups_by_batch: list[list[Setup]]) -> list[Setup]:
    """Spreads the first solves over both the most promising batches and the likeliest meshes."""
    promising = sorted(setups_by_batch, key=lambda s: (s[0].state == "too_large", s[0].bound_s))
    places = sorted(
        (batch + mesh, mesh, batch)
        for batch, setups in enumerate(promising)
        for mesh in range(len(setups))
    )
    return [promising[batch][mesh] for _, mesh, batch in places]


def _rows_per_pass(passes: int, request: Request, global_batch: int) -> list[int]:
    """Divisors that give each device equal rows, or each row equal devices; failing that, any."""
    total, rest = divmod(global_batch, passes)
    if rest:
        raise InputError(
            f"A step has a multiple of {passes} passes. Give a global batch that they divide."
        )
    count = request.devices.count
    least = count if request.options.inputs == "local" else 1
    possible = [rows for rows in _divisors(total) if rows >= max(least, total / MOST_PASSES)]
    if not possible:
        raise InputError(
            f"A global batch of {global_batch} leaves one of {count} ranks with no row of its "
            "own. Use a larger batch, or give every rank the whole batch."
        )
    if total % count == 0:
        possible = [r for r in possible if r % count == 0 or count % r == 0] or possible
    chosen: list[int] = []
    for rows in reversed(possible):
        if not chosen or rows <= BATCH_SPACING * chosen[-1]:
            chosen.append(rows)
    return chosen


def _divisors(number: int) -> list[int]:
    small = [part for part in range(1, math.isqrt(number) + 1) if number % part == 0]
    return sorted({*small, *(number // part for part in small)})


def _time_s(setup: Setup) -> float:
    return math.inf if setup.step_time_s is None else setup.step_time_s
