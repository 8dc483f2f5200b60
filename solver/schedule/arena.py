"""Lays a schedule's buffers out in one arena."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from meshplan.schemas.plan import BUCKET_ALIGNMENT
from meshplan.solver.engines.pack import pack, pack_within
from meshplan.solver.engines.pack.timeline import Timeline
from meshplan.solver.engines.rounds import LEAST_SECONDS_TO_COMPILE
from meshplan.solver.schedule.events import END
from meshplan.solver.space.tables import ABSENT, Integers

if TYPE_CHECKING:
    from meshplan.solver.schedule.schedule import Timed

# Where only the greedy packing's waste breaks the budget, the exact search gets this much work.
# Among more blocks it would not get to place each once.
SEARCH_WORK, MOST_BLOCKS_TO_SEARCH = 0.5, 3000


class Placed(NamedTuple):
    """Offsets by life, of scratch by move, of workspace by run, and of a slice by use."""

    size_bytes: int
    lives: Integers
    scratch: Integers
    workspaces: Integers
    slices: Integers


def place(timed: Timed) -> Placed:
    events, holds = timed.events, timed.holds
    alignment = timed.space.request.options.alignment
    if events.buckets:
        alignment = math.lcm(alignment, BUCKET_ALIGNMENT)
    padded = -(-holds.size_bytes // alignment) * alignment
    block, within = _blocks(timed, padded)
    firsts, lasts, sizes = np.full_like(block, END), np.zeros_like(block), np.zeros_like(block)
    np.minimum.at(firsts, block, holds.first)
    np.maximum.at(lasts, block, holds.last)
    np.maximum.at(sizes, block, within + padded)

    used = np.flatnonzero(sizes)
    _, ranks = np.unique(np.concatenate((firsts[used], lasts[used])), return_inverse=True)
    starts = np.zeros_like(block)
    starts[used] = _pack(timed, ranks[: len(used)], ranks[len(used) :], sizes[used])
    counts = [len(events.lives.born), len(events.moves.copy), len(events.runs.node)]
    offsets = np.split(starts[block] + within, np.cumsum(counts))
    return Placed(int((starts + sizes).max(initial=0)), *offsets)


def _pack(timed: Timed, firsts: Integers, lasts: Integers, sizes: Integers) -> Integers:
    offsets, request = pack(firsts, lasts, sizes), timed.space.request
    outside_bytes = timed.layouts.standing_bytes + timed.layouts.second_sum_bytes
    room_bytes = (request.memory_budget_bytes - outside_bytes) // request.options.in_flight
    if (
        request.options.arena
        and request.time_limit_s >= LEAST_SECONDS_TO_COMPILE
        and len(sizes) <= MOST_BLOCKS_TO_SEARCH
        and Timeline(firsts, lasts, sizes).peak <= room_bytes
    ):
        return pack_within(
            firsts, lasts, sizes, room_bytes, seconds=request.time_limit_s,
            seed=request.options.seed, work_limit=SEARCH_WORK, start=offsets,
        ).offsets  # fmt: skip
    return offsets


def _blocks(timed: Timed, padded: Integers) -> tuple[Integers, Integers]:
    """For each hold: the first hold of the block that it lies in, and its offset there.

    A block is the slices of a bucket, or a chain of results that overwrite one another.
    """
    layouts, (runs, uses, lives, moves, buckets) = timed.layouts, timed.events
    block, within = np.arange(len(padded)), np.zeros_like(padded)
    for bucket in map(np.array, buckets):
        hops = layouts.routes[layouts.copy_route[moves.copy[bucket[0]]]].hops
        is_in_place = [hop.kind for hop in hops] == ["all_reduce"]
        slices = moves.target[bucket] if is_in_place else len(lives.born) + bucket
        block[slices], within[slices] = slices[0], padded[slices].cumsum() - padded[slices]
    reusing = np.flatnonzero(runs.donor != ABSENT)
    donors, receivers = uses.life[runs.donor[reusing]], runs.first_result[reusing]
    for donor, receiver in zip(donors.tolist(), receivers.tolist(), strict=True):
        block[receiver], within[receiver] = block[donor], within[donor]
    return block, within
