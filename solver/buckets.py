"""Merges background collectives into buckets, as large as latency asks and memory allows."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from meshplan.solver.events import END, Execution, Life, Moment, Move
from meshplan.solver.schedule import Schedule

# The stage at which the casts for a bucket of gathers run: before any copy's start.
BEFORE_STARTS = -1


def bucketed(schedule: Schedule, limit_bytes: int) -> Schedule:
    """A twin of the schedule with buckets, within the limit; or the schedule itself."""
    if not any(move.is_background for move in schedule.moves.values()):
        return schedule
    twin = schedule.twin()
    _Merger(twin, schedule, limit_bytes).merge()
    return twin if twin.buckets and twin.needed_bytes <= limit_bytes else schedule


class _Merger:
    def __init__(self, twin: Schedule, original: Schedule, limit_bytes: int) -> None:
        self._schedule, self._space = twin, twin.space
        self._moments = [load.moment for load in original.loads]
        waste_bytes = original.needed_bytes - original.peak_bytes
        sizes = np.array([load.size_bytes for load in original.loads], dtype=np.int64)
        self._room = limit_bytes - waste_bytes - sizes
        self._writer = {life: run for run in twin.executions for life in run.outputs}
        self._delivery = {run.inputs[0]: run for run in twin.executions if run.node.op is None}

    def merge(self) -> None:
        like: defaultdict[Hashable, list[Move]] = defaultdict(list)
        for move in sorted(self._schedule.moves.values(), key=lambda m: (m.target.born, m.ready)):
            buffer = move.source.buffer
            mark = self._space.flow.pinned.buckets.get(buffer.tensor.name)
            if mark is not False and self._may_merge(move):
                hops = tuple((hop.kind, hop.axis) for hop in move.route.hops)
                like[move.phase, buffer.is_weight, buffer.tensor.dtype, hops, mark].append(move)
        for moves in like.values():
            for bucket in self._fill(moves):
                if len(bucket) > 1:
                    is_gather = bucket[0].source.buffer.is_weight
                    (self._join_gathers if is_gather else self._join_reductions)(bucket)
                    self._schedule.buckets.append(bucket)

    def _may_merge(self, move: Move) -> bool:
        """A gather's source must be able to exist early: a parameter, or a cast of one."""
        if not (move.is_background and self._space.prices.may_share_bucket(move.route.hops)):
            return False
        writer = self._writer.get(move.source)
        if writer is None or not move.source.buffer.is_weight:
            return True
        copied = self._schedule.layouts.copied
        return all(read.buffer.is_resident and read not in copied for read in writer.node.reads)

    def _fill(self, moves: list[Move]) -> list[list[Move]]:
        buckets = [[moves[0]]]
        payload_bytes = moves[0].route.price.payload_bytes
        for move in moves[1:]:
            payload_bytes += move.route.price.payload_bytes
            if payload_bytes <= self._space.prices.full_bucket_bytes and self._admit(
                buckets[-1], move
            ):
                buckets[-1].append(move)
            else:
                buckets.append([move])
                payload_bytes = move.route.price.payload_bytes
        return buckets

    def _admit(self, bucket: list[Move], move: Move) -> bool:
        """Takes the room that a further member needs, if there is that much."""
        if move.source.buffer.is_weight:
            # The newcomer is gathered early, when the first member is.
            early = self._writer.get(move.source)
            made = [move.target, *(early.outputs if early else ())]
            extra_bytes = move.route.price.scratch_bytes + sum(life.size_bytes for life in made)
            return self._reserve(extra_bytes, bucket[0].target.born, move.target.born)
        # The members so far wait for the newcomer.
        extra_bytes = sum(
            member.source.size_bytes
            + member.route.price.scratch_bytes
            + member.target.size_bytes * (member.target.last != END)
            for member in bucket
        )
        return self._reserve(extra_bytes, bucket[-1].ready, self._delivery[move.target].moment)

    def _reserve(self, size_bytes: int, first: Moment, last: Moment) -> bool:
        room = self._room[bisect_left(self._moments, first) : bisect_right(self._moments, last)]
        if room.min(initial=size_bytes) < size_bytes:
            return False
        room -= size_bytes
        return True

    def _join_gathers(self, bucket: list[Move]) -> None:
        born, ready = bucket[0].target.born, min(move.ready for move in bucket)
        for move in bucket:
            if writer := self._writer.get(move.source):
                _move_run(writer, min(writer.moment, (born[0], born[1], BEFORE_STARTS)))
            _retime(move, born, ready)

    def _join_reductions(self, bucket: list[Move]) -> None:
        last = bucket[-1]
        born, ready, moment = last.target.born, last.ready, self._delivery[last.target].moment
        for move in bucket:
            _move_run(self._delivery[move.target], moment)
            _retime(move, born, ready)
            _extend(move.target, moment)


def _retime(move: Move, born: Moment, ready: Moment) -> None:
    _extend(move.source, ready)
    move.target.born, move.ready = born, ready


def _move_run(run: Execution, moment: Moment) -> None:
    run.moment = moment
    for life in run.outputs:
        life.born = moment


def _extend(life: Life, moment: Moment) -> None:
    life.last = max(life.last, moment)
