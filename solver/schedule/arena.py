"""Lays a schedule's buffers out in one arena."""

import math
from typing import NamedTuple

import numpy as np

from meshplan.schemas.plan import BUCKET_ALIGNMENT
from meshplan.schemas.request import Request
from meshplan.solver.engines import LEAST_SECONDS_TO_COMPILE
from meshplan.solver.engines.arrays import Ints
from meshplan.solver.engines.pack import pack, pack_within
from meshplan.solver.engines.pack.lifetimes import Lifetimes
from meshplan.solver.schedule.events import END, Events, Holds
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.space.tables import ABSENT

# Where only the greedy packing's waste breaks the budget, the exact search gets this much work.
# Among more blocks it would not get to place each once.
SEARCH_WORK, MOST_BLOCKS_TO_SEARCH = 0.5, 3000


class Offsets(NamedTuple):
    """Offsets by life, of scratch by reshard, of workspace by run, and of a slice by use."""

    size_bytes: int
    lives: Ints
    scratch: Ints
    workspaces: Ints
    slices: Ints


def place(request: Request, layouts: Layouts, events: Events, holds: Holds) -> Offsets:
    """Gives all that a pass holds an offset. The budget guides the packing only under `arena`."""
    alignment = request.options.alignment
    if events.buckets:
        alignment = math.lcm(alignment, BUCKET_ALIGNMENT)
    padded = -(-holds.size_bytes // alignment) * alignment
    block, within = _blocks(layouts, events, padded)
    firsts, lasts, sizes = np.full_like(block, END), np.zeros_like(block), np.zeros_like(block)
    np.minimum.at(firsts, block, holds.first)
    np.maximum.at(lasts, block, holds.last)
    np.maximum.at(sizes, block, within + padded)

    used = np.flatnonzero(sizes)
    _, ranks = np.unique(np.concatenate((firsts[used], lasts[used])), return_inverse=True)
    starts = np.zeros_like(block)
    starts[used] = _pack(request, layouts, ranks[: len(used)], ranks[len(used) :], sizes[used])
    counts = [len(events.lives.born), len(events.reshards.copy), len(events.runs.node)]
    offsets = np.split(starts[block] + within, np.cumsum(counts))
    return Offsets(int((starts + sizes).max(initial=0)), *offsets)


def _pack(request: Request, layouts: Layouts, firsts: Ints, lasts: Ints, sizes: Ints) -> Ints:
    offsets = pack(firsts, lasts, sizes, is_hurried=not request.options.arena)
    outside_bytes = layouts.standing_bytes + layouts.second_sum_bytes
    room_bytes = (request.memory_budget_bytes - outside_bytes) // request.options.in_flight
    if (
        request.options.arena
        and request.time_limit_s >= LEAST_SECONDS_TO_COMPILE
        and len(sizes) <= MOST_BLOCKS_TO_SEARCH
        and Lifetimes(firsts, lasts, sizes).peak <= room_bytes
    ):
        return pack_within(
            firsts, lasts, sizes, room_bytes, seconds=request.time_limit_s,
            seed=request.options.seed, work_limit=SEARCH_WORK, start=offsets,
        ).offsets  # fmt: skip
    return offsets


def _blocks(layouts: Layouts, events: Events, padded: Ints) -> tuple[Ints, Ints]:
    """For each hold: the first hold of the block that it lies in, and its offset there.

    A block is the slices of a bucket, or a chain of results that overwrite one another.
    """
    runs, uses, lives, reshards, _, buckets = events
    block, within = np.arange(len(padded)), np.zeros_like(padded)
    for bucket in map(np.array, buckets):
        hops = layouts.routes[layouts.copy_route[reshards.copy[bucket[0]]]].hops
        is_in_place = [hop.kind for hop in hops] == ["all_reduce"]
        slices = reshards.target[bucket] if is_in_place else len(lives.born) + bucket
        block[slices], within[slices] = slices[0], padded[slices].cumsum() - padded[slices]
    reusing = np.flatnonzero(runs.donor != ABSENT)
    donors, receivers = uses.life[runs.donor[reusing]], runs.first_result[reusing]
    for donor, receiver in zip(donors.tolist(), receivers.tolist(), strict=True):
        block[receiver], within[receiver] = block[donor], within[donor]
    return block, within
