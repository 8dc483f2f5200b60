"""Lowers a greedy packing by exact search, to a capacity or as far as it will go."""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import numpy as np

from meshplan.solver.engines.pack.greedy import pack_greedily
from meshplan.solver.engines.pack.timeline import Integers, Timeline
from meshplan.solver.engines.rounds import Rounds

# After a proof that the capacity is too small, this much work goes into finding one that will do.
REFUSAL_WORK = 4.0
# One round in so many tries for a height between the best and the goal.
PROBE_EVERY, PROBE_EVERY_WITH_CAPACITY = 2, 8
ROUNDS_PER_PROBE = 25


class Packing(NamedTuple):
    """The lowest packing found. None is lower than `bound`."""

    offsets: Integers
    height: int
    bound: int


def pack_within(
    first: Integers,
    last: Integers,
    size: Integers,
    capacity: int | None,
    *,
    seconds: float,
    workers: int = 1,
    seed: int = 0,
    work_limit: float | None = None,
    start: Integers | None = None,
    on_improve: Callable[[Packing], None] | None = None,
) -> Packing:
    """Stops at the first packing within `capacity`; without one, at the bound.

    Buffer i is alive from `first[i]` through `last[i]`. `start` replaces the greedy packing.
    """
    is_real = size > 0
    if not is_real.any():
        return Packing(np.zeros_like(size), 0, 0)
    # Every offset that matters is a sum of sizes.
    unit = int(np.gcd.reduce(size))
    timeline = Timeline(first[is_real], last[is_real], size[is_real] // unit)

    def report(units: Integers, bound: int) -> Packing:
        offsets = np.zeros_like(size)
        offsets[is_real] = units * unit
        packing = Packing(offsets, timeline.height(units) * unit, bound * unit)
        if on_improve:
            on_improve(packing)
        return packing

    greedy = pack_greedily(timeline) if start is None else start[is_real] // unit
    packing = report(greedy, timeline.peak)
    if packing.height <= max(capacity or 0, packing.bound):
        return packing
    with Rounds(seconds, workers, work_limit) as rounds:
        goal = None if capacity is None else capacity // unit
        return _lower(timeline, greedy, goal, rounds, seed, report) or packing


def _lower(
    timeline: Timeline,
    best: Integers,
    capacity: int | None,
    rounds: Rounds,
    seed: int,
    report: Callable[[Integers, int], Packing],
) -> Packing | None:
    from meshplan.solver.engines.pack.attempt import Attempt  # Importing numba takes half a second.

    rng, bound, packing = np.random.default_rng(seed), timeline.peak, None
    attempts: dict[bool, Attempt] = {}
    step_share, probe_rounds = 0.5, 0
    for turn in count(1):
        if capacity is not None and bound > capacity:
            capacity, rounds.work_limit = None, min(rounds.work_limit, rounds.work + REFUSAL_WORK)
        height, goal = timeline.height(best), max(capacity or 0, bound)
        if height <= goal or not rounds.are_left:
            break
        is_probe = turn % (PROBE_EVERY if capacity is None else PROBE_EVERY_WITH_CAPACITY) == 0
        if is_probe not in attempts or not goal <= attempts[is_probe].capacity < height:
            target = height - 1 - int((height - goal - 1) * step_share) if is_probe else goal
            attempts[is_probe] = Attempt(timeline, best, target, rng)
        attempt = attempts[is_probe]
        if not attempt.is_packed:
            attempt.advance(rounds)
        probe_rounds += is_probe
        if attempt.is_packed:
            best, probe_rounds = attempt.offsets, 0
        elif attempt.is_impossible:
            bound = attempt.capacity + 1
        else:
            if probe_rounds >= ROUNDS_PER_PROBE:
                step_share, probe_rounds = 0.5 ** rng.uniform(1, 6), 0
                del attempts[True]
            continue
        packing = report(best, bound)
    return packing
