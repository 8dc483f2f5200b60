"""Lays a schedule's buffers out in one arena."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from meshplan.schemas.plan import BUCKET_ALIGNMENT
from meshplan.solver.events import END, Moment
from meshplan.solver.pack import pack, pack_within
from meshplan.solver.pack.timeline import Timeline
from meshplan.solver.rounds import LEAST_SECONDS_TO_COMPILE

if TYPE_CHECKING:
    from meshplan.solver.schedule import Schedule

# Where only the greedy packing's waste breaks the budget, the exact search gets this much work.
# Among more blocks it would not get to place each once.
SEARCH_WORK, MOST_BLOCKS_TO_SEARCH = 0.5, 3000


class Placed(NamedTuple):
    """Offsets by `Life`; by `Move` or `Execution` for scratch; by (run, slot) for a slice."""

    size_bytes: int
    offsets: dict[Hashable, int]


@dataclass(eq=False)
class _Block:
    """What must lie together: a chain of in-place results, or the slices of a bucket."""

    first: Moment
    last: Moment
    size_bytes: int = 0


def place(schedule: Schedule) -> Placed:
    alignment = schedule.space.request.options.alignment
    if schedule.buckets:
        alignment = math.lcm(alignment, BUCKET_ALIGNMENT)
    homes: dict[Hashable, tuple[_Block, int]] = {}

    def add(
        key: Hashable, size_bytes: int, first: Moment, last: Moment, block: _Block | None = None
    ) -> None:
        if key not in homes:
            block = block or _Block(first, last)
            homes[key] = (block, block.size_bytes)
            block.size_bytes += -(-size_bytes // alignment) * alignment
        block = homes[key][0]
        block.last = max(block.last, last)

    for moves in schedule.buckets:
        backing = _Block(moves[0].target.born, moves[0].ready)
        for move in moves:
            life = move.target
            if [hop.kind for hop in move.route.hops] == ["all_reduce"]:
                add(life, life.size_bytes, life.born, life.last, backing)
            else:
                add(move, move.route.price.scratch_bytes, life.born, move.ready, backing)
    for move in schedule.moves.values():
        add(move.target, move.target.size_bytes, move.target.born, move.target.last)
        if move.route.price.scratch_bytes:
            add(move, move.route.price.scratch_bytes, move.target.born, move.ready)
    for run in schedule.executions:
        if run.donor is not None:
            homes[run.outputs[0]] = homes[run.inputs[run.donor]]
        for life in run.outputs:
            add(life, life.size_bytes, life.born, life.last)
        if run.cost.workspace_bytes:
            add(run, run.cost.workspace_bytes, run.moment, run.moment)
        for slot, size_bytes in run.cost.slices:
            last = END if run.node.reads[slot].holds else run.moment
            add((run, slot), size_bytes, run.moment, last)

    blocks = list(dict.fromkeys(block for block, _ in homes.values()))
    moments = sorted({moment for block in blocks for moment in (block.first, block.last)})
    rank = {moment: index for index, moment in enumerate(moments)}
    columns = [(rank[block.first], rank[block.last], block.size_bytes) for block in blocks]
    firsts, lasts, sizes = np.array(columns, dtype=np.int64).reshape(-1, 3).T
    offsets = pack(firsts, lasts, sizes)
    request = schedule.space.request
    if request.options.arena and request.time_limit_s >= LEAST_SECONDS_TO_COMPILE:
        room_bytes = request.memory_budget_bytes - schedule.layouts.standing_bytes
        if (
            len(blocks) <= MOST_BLOCKS_TO_SEARCH
            and Timeline(firsts, lasts, sizes).peak <= room_bytes
        ):
            offsets = pack_within(
                firsts, lasts, sizes, room_bytes, seconds=request.time_limit_s,
                seed=request.options.seed, work_limit=SEARCH_WORK, start=offsets,
            ).offsets  # fmt: skip
    start_of = dict(zip(blocks, offsets.tolist(), strict=True))
    return Placed(
        int((offsets + sizes).max(initial=0)),
        {key: start_of[block] + within for key, (block, within) in homes.items()},
    )
