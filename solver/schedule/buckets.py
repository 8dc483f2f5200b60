"""Merges background collectives into buckets, as large as latency asks and memory allows."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from meshplan.solver.schedule.events import BEFORE_STARTS, END, Events, moment_of, tick
from meshplan.solver.schedule.schedule import Schedule, Timed
from meshplan.solver.space.tables import ABSENT

# Times this close are equal but for the order of their sums.
SAME_TIME = 1e-12


class Member(NamedTuple):
    """A background reshard. `run` is a gather's cast, or a reduction's delivery."""

    born: int
    ready: int
    reshard: int
    source: int
    target: int
    run: int
    payload_bytes: int
    # What it holds for longer when it joins a bucket.
    held_bytes: int


def bucketed(schedule: Schedule, limit_bytes: int) -> Timed:
    """The schedule's events with buckets, within the limit; or the schedule itself."""
    if not schedule.events.reshards.is_background.any():
        return schedule
    merged = Timed(schedule.space, schedule.layouts, _Merger(schedule, limit_bytes).merge())
    return merged if merged.events.buckets and merged.needed_bytes <= limit_bytes else schedule


def bucketed_if_faster(schedule: Schedule, limit_bytes: int) -> Schedule:
    """The schedule with buckets, if they shorten it. Where traffic is hidden they can wait."""
    if schedule.least_time_s < schedule.time_s * (1 - SAME_TIME):
        merged = bucketed(schedule, limit_bytes)
        if merged.own_time_s < schedule.time_s:
            return schedule.with_buckets(merged)
    return schedule


class _Merger:
    def __init__(self, schedule: Schedule, limit_bytes: int) -> None:
        self._space, self._layouts = schedule.space, schedule.layouts
        self._ticks: list[int] = schedule.loads.at.tolist()
        waste_bytes = schedule.needed_bytes - schedule.peak_bytes
        self._room = limit_bytes - waste_bytes - schedule.loads.size_bytes
        runs, self._uses, lives, reshards, self._trips, _ = schedule.events
        self._runs = runs._replace(at=runs.at.copy())
        self._lives = lives._replace(born=lives.born.copy(), last=lives.last.copy())
        self._reshards = reshards._replace(ready=reshards.ready.copy())

    def merge(self) -> Events:
        like: defaultdict[tuple[bool, Hashable], list[Member]] = defaultdict(list)
        for member, kind in sorted(self._members(), key=lambda pair: pair[0]):
            like[kind].append(member)
        buckets = []
        for (is_gather, _), members in like.items():
            for bucket in self._fill(members, is_gather):
                if len(bucket) > 1:
                    (self._join_gathers if is_gather else self._join_reductions)(bucket)
                    buckets.append([member.reshard for member in bucket])
        return Events(self._runs, self._uses, self._lives, self._reshards, self._trips, buckets)

    def _members(self) -> Iterator[tuple[Member, tuple[bool, Hashable]]]:
        """Each with its kind: whether it is a gather, and all else that a bucket's must share."""
        space, layouts, (nodes, reads, buffers) = self._space, self._layouts, self._space.tables
        runs, uses, lives, reshards = self._runs, self._uses, self._lives, self._reshards
        # A gather's source must be able to exist early: a parameter, or a cast of one.
        is_bound = (buffers.writer[reads.buffer] != ABSENT) | (layouts.copy_of != ABSENT)
        must_wait = np.bincount(reads.node, is_bound, len(nodes.at))[runs.node] > 0
        delivered = np.flatnonzero(nodes.is_delivery[runs.node[uses.run]])
        delivery = dict(np.stack((uses.life[delivered], uses.run[delivered]), 1).tolist())
        hop_kinds = [
            space.prices.may_share_bucket(route.hops) and tuple(hop[:2] for hop in route.hops)
            for route in layouts.routes
        ]
        columns = (
            np.arange(len(reshards.copy)), lives.born[reshards.target], reshards.ready,
            reshards.source, reshards.target, reshards.phase, layouts.copy_route[reshards.copy],
            lives.buffer[reshards.source], lives.run[reshards.source],
        )  # fmt: skip
        sizes = lives.size_bytes.tolist()
        for row in np.stack(columns, 1)[reshards.is_background].tolist():
            reshard, born, ready, source, target, phase, route, index, run = row
            buffer, price = space.flow.buffers[index], layouts.routes[route].price
            mark = space.flow.pinned.buckets.get(buffer.tensor.name)
            held_bytes = price.scratch_bytes + sizes[target]
            if not buffer.is_weight:
                run = delivery[target]
                held_bytes += sizes[source] - sizes[target] * int(lives.last[target] == END)
            elif run != ABSENT:
                if must_wait[run]:
                    continue
                held_bytes += sum(sizes[runs.first_result[run] : runs.first_result[run + 1]])
            if mark is not False and hop_kinds[route]:
                yield (
                    Member(
                        born, ready, reshard, source, target, run, price.payload_bytes, held_bytes
                    ),
                    (buffer.is_weight, (phase, buffer.tensor.dtype, hop_kinds[route], mark)),
                )

    def _fill(self, members: list[Member], is_gather: bool) -> list[list[Member]]:
        buckets = [[members[0]]]
        payload_bytes = members[0].payload_bytes
        for member in members[1:]:
            payload_bytes += member.payload_bytes
            if payload_bytes <= self._space.prices.full_bucket_bytes and self._admit(
                buckets[-1], member, is_gather
            ):
                buckets[-1].append(member)
            else:
                buckets.append([member])
                payload_bytes = member.payload_bytes
        return buckets

    def _admit(self, bucket: list[Member], newcomer: Member, is_gather: bool) -> bool:
        """Takes the room that a further member needs, if there is that much."""
        if is_gather:  # The newcomer is gathered early, when the first member is.
            return self._reserve(newcomer.held_bytes, bucket[0].born, newcomer.born)
        waiting_bytes = sum(member.held_bytes for member in bucket)
        return self._reserve(waiting_bytes, bucket[-1].ready, int(self._runs.at[newcomer.run]))

    def _reserve(self, size_bytes: int, first: int, last: int) -> bool:
        room = self._room[bisect_left(self._ticks, first) : bisect_right(self._ticks, last)]
        if room.min(initial=size_bytes) < size_bytes:
            return False
        room -= size_bytes
        return True

    def _join_gathers(self, bucket: list[Member]) -> None:
        born, ready = bucket[0].born, min(member.ready for member in bucket)
        position, node, _ = moment_of(born)
        runs = self._runs
        for member in bucket:
            if (run := member.run) != ABSENT:
                runs.at[run] = min(runs.at[run], tick(position, node, BEFORE_STARTS))
                self._lives.born[runs.first_result[run] : runs.first_result[run + 1]] = runs.at[run]
            self._retime(member, born, ready)

    def _join_reductions(self, bucket: list[Member]) -> None:
        final = bucket[-1]
        delivered_at = self._runs.at[final.run]
        for member in bucket:
            self._runs.at[member.run] = delivered_at
            self._retime(member, final.born, final.ready)
            self._lives.last[member.target] = max(self._lives.last[member.target], delivered_at)

    def _retime(self, member: Member, born: int, ready: int) -> None:
        self._lives.last[member.source] = max(self._lives.last[member.source], ready)
        self._lives.born[member.target], self._reshards.ready[member.reshard] = born, ready
