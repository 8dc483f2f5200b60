"""The meshes and batches worth a try, and the order in which to try them."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from meshplan.schemas.devices import Devices
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.request import MOST_PASSES, Request
from meshplan.schemas.studies import Setup, SetupRequest
from meshplan.simulator.cost.layouts import Mesh
from meshplan.simulator.resolve import resolve_job_request
from meshplan.solver.studies.bounds import bounds
from meshplan.solver.studies.rebatch import rebatch

# A batch is tried only if it is at most this share of the one before it.
BATCH_SPACING = 0.8


class Batch(NamedTuple):
    """The graph at one batch, and its set-ups with the likeliest mesh first."""

    graph: Graph
    setups: list[Setup]


def batches(graph: Graph, asked: SetupRequest) -> Iterator[Batch]:
    request = resolve_job_request(asked)
    meshes = meshes_of(request.devices) if asked.options.mesh is None else [request.mesh]
    passes = graph.passes * request.options.in_flight
    for rows in _rows_per_pass(passes, request, asked.global_batch):
        rewritten, accumulate = rebatch(graph, rows), asked.global_batch // (rows * passes)
        options = request.options.model_copy(update={"accumulate": accumulate})
        least = bounds(rewritten, request.model_copy(update={"options": options}))
        setup = Setup(
            mesh=(),
            batch=rows,
            accumulate=accumulate,
            bound_s=least.step_time_s,
            state="too_large" if least.peak_bytes > request.memory_budget_bytes else "waiting",
        )
        # A mesh whose outer axis cannot share out the rows evenly is seldom the best.
        likeliest = sorted(meshes, key=lambda mesh: bool(mesh and rows % mesh[0]))
        yield Batch(rewritten, [setup.model_copy(update={"mesh": mesh}) for mesh in likeliest])


def in_order(setups_by_batch: Iterable[list[Setup]]) -> list[Setup]:
    """Spreads the first solves over both the most promising batches and the likeliest meshes."""
    promising = sorted(setups_by_batch, key=lambda s: (s[0].state == "too_large", s[0].bound_s))
    places = sorted(
        (batch + mesh, mesh, batch)
        for batch, setups in enumerate(promising)
        for mesh in range(len(setups))
    )
    return [promising[batch][mesh] for _, mesh, batch in places]


def job_of(setup: Setup, graph: Graph | str, asked: JobRequest) -> JobRequest:
    """The ordinary request for a set-up, given the graph at its batch or that graph's hash."""
    options = dict(asked.options) | {"mesh": setup.mesh, "accumulate": setup.accumulate}
    return JobRequest.of(
        graph, asked.devices, asked.memory, asked.time_limit_s, options, asked.priority
    )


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
