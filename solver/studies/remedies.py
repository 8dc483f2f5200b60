"""What would fit: the smallest changes that give a refused step a plan, each checked by a solve.

There is a search for each kind of change. It is a generator that yields changes and is told whether
each gave a plan; every change that it yields after a success is smaller. The searches take turns,
so that each has an answer early.
"""

import contextlib
import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from meshplan.schemas.devices import Devices
from meshplan.schemas.graph import Graph
from meshplan.schemas.request import Request
from meshplan.schemas.summary import Remedy, RemedyKind
from meshplan.simulator.cost.presets import MAX_DEVICES, preset_devices, presets
from meshplan.solver.search.time_limit import first_plan_s
from meshplan.solver.studies.rebatch import RebatchError, batch_of
from meshplan.solver.studies.study import Study, StudyAttempt, Trial, with_options

MOST_GROWTH = 16
# A check need only find a plan, not the best one.
LEAST_CHECK_S, FIRST_PLANS_PER_CHECK = 1.0, 4


class Remedies(NamedTuple):
    """The smallest change of each kind that fits, and what became of the other searches."""

    found: tuple[Remedy, ...]
    unfinished: tuple[RemedyKind, ...]
    """The searches that have more to check."""
    fruitless: tuple[RemedyKind, ...]
    """The searches that ended with no plan."""


class _Change(NamedTuple):
    """A trial, and what it changes in words."""

    words: str
    trial: Trial


_Changes = Generator[_Change, bool, None]


class RemedyStudy(Study[Remedies]):
    """Up to `most_checks` short solves, one at a time, of `check_s` seconds each."""

    def __init__(self, graph: Graph, refused: Request, most_checks: float = math.inf) -> None:
        self.check_s: float = math.ceil(LEAST_CHECK_S + FIRST_PLANS_PER_CHECK * first_plan_s(graph))
        self._request = refused.model_copy(update={"time_limit_s": self.check_s})
        self._most_checks = most_checks
        self._batch = 1
        with contextlib.suppress(RebatchError):
            self._batch = batch_of(graph)

    def due(self, attempts: Sequence[StudyAttempt]) -> list[Trial]:
        if len(attempts) >= self._most_checks or any(attempt.is_open for attempt in attempts):
            return []
        return self._replay(attempts)[1][:1]

    def result(self, attempts: Sequence[StudyAttempt]) -> Remedies:
        return self._replay([attempt for attempt in attempts if not attempt.is_open])[0]

    def _replay(self, attempts: Sequence[StudyAttempt]) -> tuple[Remedies, list[Trial]]:
        """Tells the searches each answer so far. Gives what they found, and their next trials."""
        # Deep plans come from a heuristic, so at the very edge a new solve might miss one.
        shallow = with_options(self._request, deep=False)
        searches: dict[RemedyKind, _Changes] = {
            "recipe": _no_recipe(self._request),
            "pins": _fewer_pins(self._request),
            "devices": _more_devices(shallow),
            "batch": _smaller_batch(shallow, self._batch),
        }
        firsts = ((kind, next(search, None)) for kind, search in searches.items())
        waiting = deque((kind, change) for kind, change in firsts if change)
        found: dict[RemedyKind, Remedy | None] = {kind: None for kind, _ in waiting}
        fruitless = []
        for attempt in attempts:
            kind, change = waiting.popleft()
            if isinstance(attempt.error, RebatchError):
                continue  # No solve ran, so nothing is known of smaller batches.
            remedy = _remedy(kind, change, attempt)
            found[kind] = remedy or found[kind]
            try:
                waiting.append((kind, searches[kind].send(remedy is not None)))
            except StopIteration:
                fruitless += [] if found[kind] else [kind]
        remedies = Remedies(
            found=tuple(filter(None, found.values())),
            unfinished=tuple(kind for kind, _ in waiting),
            fruitless=tuple(kind for kind in found if kind in fruitless),
        )
        return remedies, [change.trial for _, change in waiting]


def _remedy(kind: RemedyKind, change: _Change, attempt: StudyAttempt) -> Remedy | None:
    if attempt.summary is None or attempt.summary.step_time_s is None:
        return None
    figures = attempt.summary.model_dump(include={"step_time_s", "peak_bytes", "plan_id"})
    return Remedy(kind=kind, change=change.words, **figures)


def _nearest(count: int, leaps: Sequence[int], change_at: Callable[[int], _Change]) -> _Changes:
    """Of `count` ever larger changes, tries the `leaps` until one fits, and then bisects."""
    low, high = -1, count
    for place in leaps:
        if (yield change_at(place)):
            high = place
            break
        low = place
    while high < count and high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if (yield change_at(middle)) else (middle, high)


def _no_recipe(request: Request) -> _Changes:
    if recipe := request.options.recipe:
        yield _Change(f"without the recipe {recipe}", Trial(with_options(request, recipe=None)))


def _fewer_pins(request: Request) -> _Changes:
    """Drops all the pins, and then puts back each one with which a plan still exists."""
    pins = request.options.pins

    def without(dropped: set[int]) -> _Change:
        kept = tuple(pin for place, pin in enumerate(pins) if place not in dropped)
        names = ", ".join(str(pins[place]) for place in sorted(dropped))
        words = f"without the pin{'s' * (len(dropped) > 1)} {names}"
        return _Change(words, Trial(with_options(request, pins=kept)))

    dropped = set(range(len(pins)))
    if pins and (yield without(dropped)):
        for place in range(len(pins)):
            if len(dropped) > 1 and (yield without(dropped - {place})):
                dropped.remove(place)


def _smaller_batch(request: Request, batch: int) -> _Changes:
    devices = request.devices.count
    multiples = (devices * times for times in _round_numbers(-(-batch // devices)))
    sizes = [*_round_numbers(min(batch, devices)), *multiples][::-1]
    halves = (max(batch >> times, 1) for times in range(1, batch.bit_length()))
    leaps = {next(place for place, rows in enumerate(sizes) if rows <= half) for half in halves}

    def change_at(place: int) -> _Change:
        return _Change(f"a batch of {sizes[place]:,}, from {batch:,}", Trial(request, sizes[place]))

    yield from _nearest(len(sizes), sorted(leaps), change_at)


def _round_numbers(end: int) -> list[int]:
    """From 1 up to before `end`: all of them up to 32, and then at most 6% apart."""
    numbers = {digits << shift for digits in range(1, 32) for shift in range(end.bit_length())}
    return sorted(number for number in numbers if number < end)


def _more_devices(request: Request) -> _Changes:
    """Grows the outermost axis. A mesh that was chosen, or that pins rely on, keeps its others."""
    devices, options = request.devices, request.options
    is_default = request.mesh == tuple(level.size for level in devices.levels if level.size > 1)
    keeps_axes = not is_default or any(pin.layout for pin in options.pins)
    inner = math.prod(request.mesh[1:]) if keeps_axes else 1
    if degrees := options.degrees:
        tp, cp, ep, etp = (n or 1 for n in (degrees.tp, degrees.cp, degrees.ep, degrees.etp))
        inner = math.lcm(tp * cp, etp * ep)
    counts = _larger_counts(devices, inner)
    doubled = (devices.count << times for times in range(1, MOST_GROWTH.bit_length()))

    def change_at(place: int) -> _Change:
        grown = _grown(devices, counts[place])
        mesh = tuple(level.size for level in grown.levels if level.size > 1)
        words = grown.name
        if degrees:
            mesh = degrees.mesh(grown.count)
        elif keeps_axes:
            mesh = (grown.count // inner, *request.mesh[1:])
            words += f", mesh {'x'.join(map(str, mesh))}"
        asked = with_options(request, mesh=mesh).model_copy(update={"devices": grown})
        return _Change(words, Trial(asked))

    leaps = {min(bisect_left(counts, count), len(counts) - 1) for count in doubled}
    yield from _nearest(len(counts), sorted(leaps - {-1}), change_at)


def _larger_counts(devices: Devices, multiple: int) -> Sequence[int]:
    """The counts of devices to try. A preset's fill a host, and then come in whole hosts."""
    count = devices.count
    if host := _host_of_preset(devices):
        sizes = range(count + multiple, min(MOST_GROWTH * count, MAX_DEVICES) + 1, multiple)
        return sizes if host == MAX_DEVICES else [n for n in sizes if n <= host or n % host == 0]
    if not devices.levels:
        return []
    outer = devices.levels[0].size
    counts = (count // outer * n for n in _round_numbers(MOST_GROWTH * outer + 1) if n > outer)
    return [larger for larger in counts if larger % multiple == 0]


def _grown(devices: Devices, count: int) -> Devices:
    name = devices.name.partition(":")[0]
    if _host_of_preset(devices):
        return preset_devices(f"{name}:{count}")
    outer, *inner = devices.levels
    levels = (outer.model_copy(update={"size": outer.size * count // devices.count}), *inner)
    label = f"{name or 'devices'}:{'x'.join(str(level.size) for level in levels)}"
    return devices.model_copy(update={"name": label, "levels": levels})


def _host_of_preset(devices: Devices) -> int | None:
    """The most devices that their host can hold, if they are a preset's and share one."""
    name, count = devices.name.partition(":")[0], devices.count
    if name not in presets():
        return None
    host = presets()[name].devices_per_host or MAX_DEVICES
    return host if count <= host and preset_devices(f"{name}:{count}") == devices else None
