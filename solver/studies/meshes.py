"""The search over meshes whose axes have no roles, and over the rows per pass.

Each set-up has a bound on its time before any solve. They are solved in order of promise, and one
whose bound cannot beat the best plan so far is skipped.
"""

import math
import operator
from collections.abc import Sequence
from itertools import accumulate

from meshplan.schemas.degrees import Degrees
from meshplan.schemas.devices import Devices
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.request import MOST_PASSES, Request
from meshplan.schemas.studies import Setup, SetupRequest, SetupSearch
from meshplan.simulator.cost.layouts import Mesh
from meshplan.solver.studies.bounds import bounds
from meshplan.solver.studies.pipelines.candidates import BATCH_SPACING, divisors
from meshplan.solver.studies.rebatch import rebatch
from meshplan.solver.studies.study import (
    Study,
    StudyAttempt,
    Trial,
    with_options,
)
from meshplan.solver.studies.verdicts import concluded, time_s


class MeshStudy(Study[SetupSearch]):
    """At most `asked.max_solves` solves, of which any number may run at once."""

    def __init__(self, graph: Graph, request: Request, asked: SetupRequest) -> None:
        self._request = request
        self._global_batch, self._max_solves = asked.step_rows, asked.max_solves
        meshes = meshes_of(self._request.devices)
        if asked.options.mesh is not None:
            meshes = [self._request.mesh]
        self.setups = _in_order(_by_batch(graph, self._request, meshes, asked.step_rows))

    def due(self, attempts: Sequence[StudyAttempt]) -> list[Trial]:
        if len(attempts) >= self._max_solves:
            return []
        setups = self._standing(attempts)
        best_s = min(map(time_s, setups))
        return [self.trial(s) for s in setups if s.state == "waiting" and s.bound_s < best_s]

    def result(self, attempts: Sequence[StudyAttempt]) -> SetupSearch:
        return concluded(self._global_batch, self._standing(attempts), attempts)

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


def meshes_of(devices: Devices) -> list[Mesh]:
    """An axis per level, one axis, and each pair whose inner axis lines up with the levels."""
    sizes = tuple(level.size for level in devices.levels if level.size > 1)
    count, nearest = devices.count, sizes[-1] if sizes else 1
    inner = {
        math.prod(sizes[level + 1 :]) * part
        for level, size in enumerate(sizes)
        for part in divisors(size)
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
        found.append([on_mesh(setup, mesh) for mesh in likeliest])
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
    possible = [rows for rows in divisors(total) if rows >= max(least, total / MOST_PASSES)]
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


def on_mesh(setup: Setup, mesh: Mesh) -> Setup:
    """Its axes have no roles, so the degrees only say how many ranks can have rows of their own."""
    data = max(n for n in accumulate(mesh, operator.mul, initial=1) if setup.batch % n == 0)
    tp = math.prod(mesh) // data
    degrees = Degrees(tp=tp, pp=1, vpp=1, cp=1, ep=1, etp=tp)
    changes = {"mesh": mesh, "degrees": degrees, "micro_batch": setup.batch // data}
    return setup.model_copy(update=changes)
