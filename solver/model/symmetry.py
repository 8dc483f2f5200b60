"""Symmetry classes: the like nodes and buffers of repeated blocks, which share variables."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from meshplan.solver.engines.arrays import Floats, Ints, starts_of
from meshplan.solver.model.subspace import Subspace
from meshplan.solver.schedule.events import COMPUTE, END, Moment, start_substep, tick, wait_substep
from meshplan.solver.space.blocks import Blocks
from meshplan.solver.space.flow import Buffer, Node, Read
from meshplan.solver.space.space import Space
from meshplan.solver.space.tables import ABSENT, integers

MOST_KNOWN, MOST_MOMENTS = 8, 256


class BufferClass(NamedTuple):
    """Buffers that are read alike. `reads[k][i]` is the k-th distinct read of the i-th."""

    buffers: list[Buffer]
    reads: list[list[Read]]


class MemberSet(NamedTuple):
    """Some members of the buffer class with this number."""

    number: int
    members: list[int]


class _Members(NamedTuple):
    """The members of all buffer classes; then the entries of each: its writer, and its reads."""

    places: list[tuple[int, int]]
    written: Ints
    last_position: Floats
    first_entry: list[int]
    node: Ints
    issued: Ints
    waited: Ints
    computed: Ints


class ReadStatus(NamedTuple):
    """Where the first run of a read stands."""

    is_issued: bool
    is_waited: bool
    is_pending: bool


class Symmetry:
    """The classes of a subspace, whatever its labels. In an exact one, each has one member."""

    def __init__(self, space: Space, subspace: Subspace) -> None:
        self._flow, self._tables = space.flow, space.tables
        self._partition = subspace.partition or {}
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
        self.alike_at = lru_cache(MOST_MOMENTS)(self._alike_at)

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

    @cached_property
    def first_touch(self) -> dict[Buffer, float]:
        """The first position after forward at which a buffer may be written, read or resharded."""
        earliest, start = self.earliest, self._flow.backward_start

        def first(buffer: Buffer) -> float:
            positions = [earliest.get(read.node, math.inf) for read in buffer.reads]
            positions += [read.issue_at for read in buffer.reads if read.node.at >= start]
            if writer := buffer.writer:
                positions.append(
                    writer.at if writer.at >= start else earliest.get(writer, math.inf)
                )
            return min(positions, default=math.inf)

        return {buffer: first(buffer) for buffer in self.buffer_class_of}

    def _alike_at(self, moment: Moment) -> list[MemberSet]:
        """The buffers that may exist at the moment, in sets of one class and one state."""
        now, (position, index, _), members = tick(*moment), moment, self._members
        present = np.flatnonzero((members.written <= now) & (members.last_position >= position))
        # Each read, and the writer, is at one of a few points, which a byte tells apart.
        codes = (
            (members.issued <= now) + (members.waited < now) * 2 + (members.computed < now) * 4
        ) + 8 * (1 + np.sign(members.node - index))
        states, first = codes.astype(np.uint8).tobytes(), members.first_entry
        sets: defaultdict[tuple[int, bytes], list[int]] = defaultdict(list)
        for at in present.tolist():
            number, member = members.places[at]
            sets[number, states[first[at] : first[at + 1]]].append(member)
        return [MemberSet(number, alike) for (number, _), alike in sets.items()]

    @cached_property
    def _members(self) -> _Members:
        (nodes, reads, buffers), classes = self._tables, self.buffer_classes
        places = [(at, i) for at, like in enumerate(classes) for i in range(len(like.buffers))]
        read = integers(
            index
            for like in classes
            for member in range(len(like.buffers))
            for index in (ABSENT, *[column[member].index for column in like.reads])
        )
        lengths = integers(1 + len(like.reads) for like in classes for _ in like.buffers)
        members = [buffer for like in classes for buffer in like.buffers]
        writer = buffers.writer[integers(buffer.index for buffer in members)]
        first, is_read = starts_of(lengths), read != ABSENT
        read = read[is_read]
        reader, slot = reads.node[read], reads.slot[read]
        node, ticks = writer.repeat(lengths), np.zeros((3, len(is_read)), dtype=np.int64)
        node[is_read] = reader
        ticks[:, is_read] = (
            tick(reads.issue_at[read], reader, start_substep(slot)),
            tick(nodes.at[reader], reader, wait_substep(slot)),
            np.where(reads.holds[read], END, tick(nodes.at[reader], reader, COMPUTE)),
        )
        return _Members(
            places,
            np.where(writer == ABSENT, 0, tick(nodes.at[writer], writer, COMPUTE)),
            np.array([self._last_position[buffer] for buffer in members]),
            first.tolist(),
            node,
            *ticks,
        )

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


# By the blocks, which the spaces that serve several requests share.
_KNOWN: WeakKeyDictionary[Blocks, dict[Hashable, Symmetry]] = WeakKeyDictionary()


def symmetry_of(space: Space, subspace: Subspace) -> Symmetry:
    known = _KNOWN.setdefault(space.blocks, {})
    key = (
        subspace.repeatable,
        None if subspace.partition is None else tuple(subspace.partition.values()),
    )
    known[key] = known.pop(key) if key in known else Symmetry(space, subspace)
    if len(known) > MOST_KNOWN:
        del known[next(iter(known))]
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
