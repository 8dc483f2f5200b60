"""Lowers a greedy packing by exact search, to a capacity or as far as it will go."""

import math
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import numpy as np

from meshplan.solver.engines.arrays import Ints
from meshplan.solver.engines.clock import Clock
from meshplan.solver.engines.pack.greedy import pack_greedily
from meshplan.solver.engines.pack.lifetimes import Lifetimes
from meshplan.solver.engines.rounds import Rounds

# After a proof that the capacity is too small, this much work goes into finding one that will do.
REFUSAL_WORK = 4.0
# One round in so many tries for a height between the best and the goal.
PROBE_EVERY, PROBE_EVERY_WITH_CAPACITY = 2, 8
ROUNDS_PER_PROBE = 25


class Packing(NamedTuple):
    """The lowest packing found. None is lower than `bound`."""

    offsets: Ints
    height: int
    bound: int


def pack_within(
    first: Ints,
    last: Ints,
    size: Ints,
    capacity: int | None,
    *,
    seconds: float,
    workers: int = 1,
    seed: int = 0,
    work_limit: float | None = None,
    start: Ints | None = None,
    on_improve: Callable[[Packing], None] | None = None,
) -> Packing:
    """Packs buffers until they are within `capacity` or, without one, at the bound.

    Buffer i is alive from `first[i]` through `last[i]`. `start` replaces the greedy packing.
    """
    is_real = size > 0
    if not is_real.any():
        return Packing(np.zeros_like(size), 0, 0)
    # Every offset that matters is a sum of sizes.
    unit = int(np.gcd.reduce(size))
    lifetimes = Lifetimes(first[is_real], last[is_real], size[is_real] // unit)

    def report(units: Ints, bound: int) -> Packing:
        offsets = np.zeros_like(size)
        offsets[is_real] = units * unit
        packing = Packing(offsets, lifetimes.height(units) * unit, bound * unit)
        if on_improve:
            on_improve(packing)
        return packing

    greedy = pack_greedily(lifetimes) if start is None else start[is_real] // unit
    packing = report(greedy, lifetimes.peak)
    if packing.height <= max(capacity or 0, packing.bound):
        return packing
    with Rounds(Clock.start(seconds, work_limit), workers) as rounds:
        goal = None if capacity is None else capacity // unit
        return _lower(lifetimes, greedy, goal, rounds, seed, report) or packing


def _lower(
    lifetimes: Lifetimes,
    best: Ints,
    capacity: int | None,
    rounds: Rounds,
    seed: int,
    report: Callable[[Ints, int], Packing],
) -> Packing | None:
    # Importing numba takes half a second.
    from meshplan.solver.engines.pack.attempt import PackingAttempt

    rng, bound, packing = np.random.default_rng(seed), lifetimes.peak, None
    attempts: dict[bool, PackingAttempt] = {}
    step_share, probe_rounds = 0.5, 0
    clock, most_work = rounds.clock, math.inf
    for turn in count(1):
        if capacity is not None and bound > capacity:
            capacity, most_work = None, clock.work + REFUSAL_WORK
        height, goal = lifetimes.height(best), max(capacity or 0, bound)
        if height <= goal or clock.is_up or clock.work >= most_work:
            break
        is_probe = turn % (PROBE_EVERY if capacity is None else PROBE_EVERY_WITH_CAPACITY) == 0
        if is_probe not in attempts or not goal <= attempts[is_probe].capacity < height:
            target = height - 1 - int((height - goal - 1) * step_share) if is_probe else goal
            attempts[is_probe] = PackingAttempt(lifetimes, best, target, rng)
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
