"""When a step does not fit: the smallest changes that would, each checked by an ordinary solve.

A search is a generator that yields trials and is told whether each gave a plan. Every trial that
it yields after a success is a smaller change. The searches take turns, so each has an answer early.
"""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from meshplan.schemas.devices import Devices
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.request import Request
from meshplan.schemas.summary import Remedy, RemedyKind, Summary
from meshplan.simulator.cost.presets import preset_devices, presets
from meshplan.solver.engines.clock import first_plan_s
from meshplan.solver.studies.rebatch import batch_of, rebatch

MOST_GROWTH = 16
# A check need only find a plan, not the best one.
LEAST_CHECK_S, FIRST_PLANS_PER_CHECK = 1.0, 4


class Trial(NamedTuple):
    change: str
    graph: Graph
    request: Request


class Remedies(NamedTuple):
    found: tuple[Remedy, ...]
    unfinished: tuple[RemedyKind, ...]
    """The searches that time cut short."""
    fruitless: tuple[RemedyKind, ...]


Search = Generator[Trial, bool, None]


def check_s(graph: Graph) -> float:
    return math.ceil(LEAST_CHECK_S + FIRST_PLANS_PER_CHECK * first_plan_s(graph))


def find_remedies(
    graph: Graph,
    refused: Request,
    solve: Callable[[Graph, Request], Summary],
    deadline: float,
    should_stop: Callable[[], bool] = lambda: False,
) -> Remedies:
    """Starts no check that could end after `deadline`, on the monotonic clock."""
    request = refused.model_copy(update={"time_limit_s": check_s(graph)})
    # Deep plans come from a heuristic, so at the very edge another solve might not find one again.
    shallow = _with_options(request, deep=False)
    searches: dict[RemedyKind, Search] = {
        "recipe": _no_recipe(graph, request),
        "pins": _fewer_pins(graph, request),
        "devices": _more_devices(graph, shallow),
        "batch": _smaller_batch(graph, shallow),
    }
    found: dict[RemedyKind, Remedy] = {}
    waiting: deque[tuple[RemedyKind, Trial]] = deque()
    if time.monotonic() + request.time_limit_s > deadline:
        pinned: tuple[RemedyKind, ...] = ("pins",) if request.options.pins else ()
        return Remedies((), (*pinned, "devices", "batch"), ())
    for kind, search in searches.items():
        with contextlib.suppress(StopIteration, InputError):
            waiting.append((kind, next(search)))
    begun = [kind for kind, _ in waiting]
    while waiting and time.monotonic() + request.time_limit_s <= deadline and not should_stop():
        kind, trial = waiting.popleft()
        remedy = _check(kind, trial, solve)
        if remedy:
            found[kind] = remedy
        with contextlib.suppress(StopIteration, InputError):
            waiting.append((kind, searches[kind].send(remedy is not None)))
    unfinished = tuple(kind for kind, _ in waiting)
    fruitless = tuple(kind for kind in begun if kind not in found and kind not in unfinished)
    return Remedies(tuple(found[kind] for kind in begun if kind in found), unfinished, fruitless)


def _check(
    kind: RemedyKind, trial: Trial, solve: Callable[[Graph, Request], Summary]
) -> Remedy | None:
    try:
        summary = solve(trial.graph, trial.request)
    except InputError:  # A pin or the recipe does not go with the change.
        return None
    if summary.step_time_s is None or summary.peak_bytes is None:
        return None
    figures = summary.model_dump(include={"step_time_s", "peak_bytes", "plan_id"})
    return Remedy.model_validate({"kind": kind, "change": trial.change, **figures})


def _nearest(count: int, leaps: Sequence[int], trial_at: Callable[[int], Trial]) -> Search:
    """Of `count` ever larger changes, tries the `leaps` until one fits, and then bisects."""
    low, high = -1, count
    for place in leaps:
        if (yield trial_at(place)):
            high = place
            break
        low = place
    while high < count and high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if (yield trial_at(middle)) else (middle, high)


def _no_recipe(graph: Graph, request: Request) -> Search:
    if recipe := request.options.recipe:
        yield Trial(f"without the recipe {recipe}", graph, _with_options(request, recipe=None))


def _fewer_pins(graph: Graph, request: Request) -> Search:
    """Drops all the pins, and then puts back each one with which a plan still exists."""
    pins = request.options.pins

    def without(dropped: set[int]) -> Trial:
        kept = tuple(pin for place, pin in enumerate(pins) if place not in dropped)
        names = ", ".join(str(pins[place]) for place in sorted(dropped))
        change = f"without the pin{'s' * (len(dropped) > 1)} {names}"
        return Trial(change, graph, _with_options(request, pins=kept))

    dropped = set(range(len(pins)))
    if pins and (yield without(dropped)):
        for place in range(len(pins)):
            if len(dropped) > 1 and (yield without(dropped - {place})):
                dropped.remove(place)


def _smaller_batch(graph: Graph, request: Request) -> Search:
    batch, devices = batch_of(graph), request.devices.count
    multiples = (devices * times for times in _round_numbers(-(-batch // devices)))
    sizes = [*_round_numbers(min(batch, devices)), *multiples][::-1]
    halves = (max(batch >> times, 1) for times in range(1, batch.bit_length()))
    leaps = {next(place for place, rows in enumerate(sizes) if rows <= half) for half in halves}

    def trial_at(place: int) -> Trial:
        smaller = rebatch(graph, sizes[place])
        asked = request.model_copy(update={"graph_hash": smaller.hash})
        return Trial(f"a batch of {sizes[place]:,}, from {batch:,}", smaller, asked)

    yield from _nearest(len(sizes), sorted(leaps), trial_at)


def _round_numbers(end: int) -> list[int]:
    """From 1 up to before `end`: all of them up to 32, and then at most 6% apart."""
    numbers = {digits << shift for digits in range(1, 32) for shift in range(end.bit_length())}
    return sorted(number for number in numbers if number < end)


def _more_devices(graph: Graph, request: Request) -> Search:
    """The outermost axis grows. A mesh that was chosen, or that pins rely on, keeps its others."""
    devices, options = request.devices, request.options
    is_default = request.mesh == tuple(level.size for level in devices.levels if level.size > 1)
    keeps_axes = not is_default or any(pin.layout for pin in options.pins)
    inner = math.prod(request.mesh[1:]) if keeps_axes else 1
    larger = [grown for grown in _grown(devices) if grown.count % inner == 0]
    counts = [grown.count for grown in larger]
    doubled = (devices.count << times for times in range(1, MOST_GROWTH.bit_length()))

    def trial_at(place: int) -> Trial:
        grown = larger[place]
        mesh = tuple(level.size for level in grown.levels if level.size > 1)
        change = grown.name
        if keeps_axes:
            mesh = (grown.count // inner, *request.mesh[1:])
            change += f", mesh {'x'.join(map(str, mesh))}"
        asked = _with_options(request, mesh=mesh).model_copy(update={"devices": grown})
        return Trial(change, graph, asked)

    leaps = {next((i for i, n in enumerate(counts) if n >= d), len(counts) - 1) for d in doubled}
    yield from _nearest(len(larger), sorted(leaps - {-1}), trial_at)


def _grown(devices: Devices) -> list[Devices]:
    """More devices of a preset fill a host, and then come in whole hosts."""
    name, count = devices.name.partition(":")[0], devices.count
    if name in presets():
        host = presets()[name].devices_per_host or MOST_GROWTH * count
        if count <= host and preset_devices(f"{name}:{count}") == devices:
            sizes = range(count + 1, MOST_GROWTH * count + 1)
            return [preset_devices(f"{name}:{n}") for n in sizes if n <= host or n % host == 0]
    if not devices.levels:
        return []
    outer, *inner = devices.levels
    found = []
    for size in (n for n in _round_numbers(MOST_GROWTH * outer.size + 1) if n > outer.size):
        levels = (outer.model_copy(update={"size": size}), *inner)
        label = f"{name or 'devices'}:{'x'.join(str(level.size) for level in levels)}"
        found.append(devices.model_copy(update={"name": label, "levels": levels}))
    return found


def _with_options(request: Request, **changes: object) -> Request:
    return request.model_copy(update={"options": request.options.model_copy(update=changes)})
