"""Symmetry classes: the like nodes and buffers of repeated blocks, which share variables."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

from meshplan.solver.model.subspace import Subspace
from meshplan.solver.schedule.events import COMPUTE, Moment, start_substep, wait_substep
from meshplan.solver.space.flow import Buffer, Node, Read
from meshplan.solver.space.space import Space


class BufferClass(NamedTuple):
    """Buffers that are read alike. `reads[k][i]` is the k-th distinct read of the i-th."""

    buffers: list[Buffer]
    reads: list[list[Read]]


class ReadStatus(NamedTuple):
    """Where the first run of a read stands."""

    is_issued: bool
    is_waited: bool
    is_pending: bool


class Symmetry:
    """The classes of a subspace, whatever its labels. In an exact one, each has one member."""

    def __init__(self, space: Space, subspace: Subspace) -> None:
        self._flow, self._partition = space.flow, subspace.partition or {}
        like: defaultdict[Hashable, list[Node]] = defaultdict(list)
        for node in filter(subspace.repeatable.__contains__, space.flow.repeatable):
            part = self._partition.get(node)
            key = node if part is None else (part, space.blocks.part_of[node], space.costs[node])
            like[key].append(node)
        self.node_classes = list(like.values())
        self._class_of = {
            node: number for number, nodes in enumerate(self.node_classes) for node in nodes
        }
        self.buffer_classes = self._buffer_classes(
            space, is_aggregated=subspace.partition is not None
        )
        self.buffer_class_of = {
            b: at for at, like in enumerate(self.buffer_classes) for b in like.buffers
        }
        self._states: dict[Moment, list[list[list[int]]]] = {}

    @cached_property
    def earliest(self) -> dict[Node, int]:
        """The first position at which each node's recompute can fall due."""
        earliest: dict[Node, int] = {}
        for node in filter(self._class_of.__contains__, reversed(self._flow.repeatable)):
            earliest[node] = min(
                (
                    self._flow.ahead[position] if read.leads else position
                    for read in reads_of(node)
                    if (position := read.node.at if read.is_late else earliest.get(read.node))
                ),
                default=len(self._flow.nodes) - 1,
            )
        return earliest

    def alike_at(self, moment: Moment) -> list[list[list[int]]]:
        """For each buffer class, the members that may exist at the moment, in sets of one state."""
        if moment not in self._states:
            self._states[moment] = [self._alike(like, moment) for like in self.buffer_classes]
        return self._states[moment]

    def _alike(self, like: BufferClass, moment: Moment) -> list[list[int]]:
        sets: defaultdict[Hashable, list[int]] = defaultdict(list)
        position, index, _ = moment
        for member, buffer in enumerate(like.buffers):
            writer = buffer.writer
            if writer and (writer.at, writer.index, COMPUTE) > moment:
                continue
            if self._last_position[buffer] < position:
                continue
            if len(like.buffers) == 1:
                return [[0]]
            reads = [column[member] for column in like.reads]
            state = (
                tuple([status_of(read, moment) for read in reads]),
                tuple([_compare(read.node.index, index) for read in reads]),
                writer and _compare(writer.index, index),
            )
            sets[state].append(member)
        return list(sets.values())

    @cached_property
    def _last_position(self) -> dict[Buffer, float]:
        """The position after which a buffer and its copies are gone, whatever is chosen."""
        last: dict[Buffer, float] = {}
        last_run: dict[Node, float] = {}
        for buffer in reversed(self._flow.buffers):
            ends = [math.inf if r.holds else last_run.get(r.node, r.node.at) for r in buffer.reads]
            writer = buffer.writer
            last[buffer] = math.inf if buffer.is_held else max([*ends, writer.at if writer else 0])
            if writer in self._class_of and writer:
                last_run[writer] = max(last_run.get(writer, 0), last[buffer])
        return last

    def _buffer_classes(self, space: Space, is_aggregated: bool) -> list[BufferClass]:
        like: dict[Hashable, BufferClass] = {}
        for buffer in space.buffers:
            reads: dict[Hashable, Read] = {}
            for read in buffer.reads:
                number = self._class_of.get(read.node)
                slot = None if number is None else read.slot
                kind = (space.wants[read], read.node.phase, read.holds, number, slot)
                # Reads that differ in nothing but their time must stay apart: time is in the rows.
                is_shared = number is not None and len(self.node_classes[number]) > 1
                reads.setdefault(kind if is_shared else (kind, len(reads)), read)
            key = (*reads, self._likeness(space, buffer)) if is_aggregated and reads else buffer
            if key not in like:
                like[key] = BufferClass([], [[] for _ in reads])
            buffers, columns = like[key]
            buffers.append(buffer)
            for column, read in zip(columns, reads.values(), strict=True):
                column.append(read)
        return list(like.values())

    def _likeness(self, space: Space, buffer: Buffer) -> Hashable:
        writer = buffer.writer
        return (
            space.rests[buffer],
            space.routers[buffer],
            writer and (self._class_of.get(writer), space.costs[writer], buffer.output),
            (buffer.is_held, buffer.is_weight, buffer.is_resharded_once),
            (buffer.may_be_kept, buffer.may_be_split_point),
            (buffer.reshards_early_in_background, buffer.reshards_late_in_background),
            self._partition.get(buffer.reads[0].node),
        )


_KNOWN: WeakKeyDictionary[Space, dict[Hashable, Symmetry]] = WeakKeyDictionary()


def symmetry_of(space: Space, subspace: Subspace) -> Symmetry:
    known = _KNOWN.setdefault(space, {})
    key = (
        subspace.repeatable,
        None if subspace.partition is None else tuple(subspace.partition.values()),
    )
    if key not in known:
        known[key] = Symmetry(space, subspace)
    return known[key]


def reads_of(node: Node) -> Iterator[Read]:
    return (read for buffer in node.writes for read in buffer.reads)


def status_of(read: Read, moment: Moment) -> ReadStatus:
    node = read.node
    return ReadStatus(
        (read.issue_at, node.index, start_substep(read.slot)) <= moment,
        (node.at, node.index, wait_substep(read.slot)) < moment,
        read.holds or (node.at, node.index, COMPUTE) >= moment,
    )


def _compare(first: int, second: int) -> int:
    return (first > second) - (first < second)
