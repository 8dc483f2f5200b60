"""Symmetry classes: the like nodes and buffers of repeated blocks, which share variables."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from meshplan.solver.engines.arrays import Floats, Ints, owners_of, ranges, starts_of
from meshplan.solver.model.subspace import Subspace
from meshplan.solver.schedule.events import COMPUTE, END, Moment, start_substep, tick, wait_substep
from meshplan.solver.space.blocks import Blocks
from meshplan.solver.space.flow import Buffer, Node, Read
from meshplan.solver.space.space import Space
from meshplan.solver.space.tables import ABSENT, integers, number_kinds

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
        self._node_class = _by_node(self._class_of, len(space.flow.nodes))
        self._read_rows = self._distinct_reads()
        self.buffer_classes = self._buffer_classes(space, subspace.partition is not None)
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
        (nodes, reads, buffers), start = self._tables, self._flow.backward_start
        due = _by_node(self.earliest, len(nodes.at))
        again = np.where(due == ABSENT, math.inf, due)
        is_later = np.append(nodes.at >= start, False)
        first = np.where(is_later, np.append(nodes.at, 0), again)[buffers.writer]
        asked = np.where(is_later[reads.node], reads.issue_at, again[reads.node])
        np.minimum.at(first, reads.buffer, asked)
        return dict(zip(self._flow.buffers, first.tolist(), strict=True))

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
        member = integers([buffer.index for like in classes for buffer in like.buffers])
        first_read, distinct = self._read_rows
        counts = np.diff(first_read)[member]
        read, lengths = distinct[ranges(first_read[member], counts)], 1 + counts
        writer, first = buffers.writer[member], starts_of(lengths)
        is_read = np.ones(first[-1], dtype=np.bool_)
        is_read[first[:-1]] = False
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
            self._last_positions()[member],
            first.tolist(),
            node,
            *ticks,
        )

    def _last_positions(self) -> Floats:
        """For each buffer, the position after which it and its copies are gone in any schedule."""
        nodes, reads, buffers = self._tables
        last_run = nodes.at.tolist()
        for node in filter(self._class_of.__contains__, reversed(self._flow.repeatable)):
            for buffer in node.writes:
                for read in buffer.reads:
                    end = math.inf if read.holds else last_run[read.node.index]
                    last_run[node.index] = max(last_run[node.index], end)
                if buffer.is_held:
                    last_run[node.index] = math.inf
        last: Floats = np.where(buffers.is_held, math.inf, np.append(nodes.at, 0)[buffers.writer])
        ends = np.where(reads.holds, math.inf, np.array(last_run)[reads.node])
        np.maximum.at(last, reads.buffer, ends)
        return last

    def _distinct_reads(self) -> tuple[Ints, Ints]:
        """Where the reads of each buffer start, and those reads, with one for each class and slot.

        Other reads that differ in nothing but their time must stay apart: time is in the rows.
        """
        _, reads, buffers = self._tables
        read, owner = buffers.reads, owners_of(buffers.first_read)
        number = self._node_class[reads.node[read]]
        is_kept = number == ABSENT
        keys = tick(owner, number, reads.slot[read])[~is_kept]
        is_kept[np.flatnonzero(~is_kept)[np.unique(keys, return_index=True)[1]]] = True
        return starts_of(np.bincount(owner[is_kept], minlength=len(buffers.writer))), read[is_kept]

    def _buffer_classes(self, space: Space, is_aggregated: bool) -> list[BufferClass]:
        starts, distinct = self._read_rows
        first, reads = starts.tolist(), list(map(self._flow.reads.__getitem__, distinct.tolist()))
        like: defaultdict[Hashable, list[Buffer]] = defaultdict(list)
        likenesses = self._likenesses(space) if is_aggregated else None
        # A given tensor that nothing reads in this form has no copies, and takes no memory here.
        for buffer in [buffer for buffer in space.buffers if buffer.reads or buffer.writer]:
            like[likenesses[buffer.index] if likenesses and buffer.reads else buffer].append(buffer)
        classes = []
        for buffers in like.values():
            rows = [first[buffer.index] for buffer in buffers]
            count = first[buffers[0].index + 1] - rows[0]
            classes.append(
                BufferClass(buffers, [[reads[r + k] for r in rows] for k in range(count)])
            )
        return classes

    def _likenesses(self, space: Space) -> list[tuple[bytes, bytes]]:
        """For each buffer that is read, all that the members of its class must share."""
        (nodes, reads, buffers), (starts, read) = self._tables, self._read_rows
        _, ways = number_kinds(kind[:3] for kind in space.edge_kinds)
        reader = reads.node[read]
        number = self._node_class[reader]
        slot = np.where(number == ABSENT, ABSENT, reads.slot[read])
        of_reads = (
            ways[space.edge_kind_of[read]],
            nodes.phase[reader],
            reads.holds[read],
            number,
            slot,
        )
        first_reader = np.append(reader, ABSENT)[starts[:-1]]
        of_buffers = (
            self._node_class[buffers.writer],
            np.append(space.cost_kind_of, ABSENT)[buffers.writer],
            _by_node(self._partition, len(nodes.at))[first_reader],
            buffers.output, buffers.is_held, buffers.is_weight, buffers.is_resharded_once,
            buffers.may_be_kept, buffers.may_be_split_point,
            buffers.reshards_early_in_background, buffers.reshards_late_in_background,
        )  # fmt: skip
        own, by_read = _rows(of_buffers, np.arange(len(starts))), _rows(of_reads, starts)
        return list(zip(own, by_read, strict=True))


def _by_node(numbers: Mapping[Node, int], count: int) -> Ints:
    """The numbers as an array, with `ABSENT` for other nodes and at the end, for no node."""
    array = np.full(count + 1, ABSENT)
    array[integers(map(attrgetter("index"), numbers))] = integers(numbers.values())
    return array


def _rows(columns: Sequence[NDArray[Any]], starts: Ints) -> list[bytes]:
    """Each run of a table's rows, in a form that can be hashed."""
    table = np.stack(columns, 1).astype(np.int32)
    data = table.tobytes()
    return [data[a:b] for a, b in pairwise((starts * 4 * len(columns)).tolist())]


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
