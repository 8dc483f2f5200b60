"""Which nodes and buffers a model counts together. Models of any layouts share this."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

from meshplan.solver.model.scope import Scope
from meshplan.solver.schedule.events import COMPUTE, Moment, start_stage, wait_stage
from meshplan.solver.space.flow import Buffer, Node, Read
from meshplan.solver.space.space import Space


class Kin(NamedTuple):
    """Like buffers. `reads[k][i]` is the k-th distinct read of the i-th buffer."""

    buffers: list[Buffer]
    reads: list[list[Read]]


class Status(NamedTuple):
    """Where the first run of a read stands."""

    is_issued: bool
    is_waited: bool
    is_pending: bool


class Kinship:
    def __init__(self, space: Space, scope: Scope) -> None:
        self._flow, self._bands = space.flow, scope.bands or {}
        like: defaultdict[Hashable, list[Node]] = defaultdict(list)
        for node in filter(scope.repeatable.__contains__, space.flow.repeatable):
            band = self._bands.get(node)
            key = node if band is None else (band, space.blocks.part_of[node], space.costs[node])
            like[key].append(node)
        self.cells = list(like.values())
        self._cell_of = {node: cell for cell, nodes in enumerate(self.cells) for node in nodes}
        self.families = self._families(space, is_counted=scope.bands is not None)
        self.family_of = {b: at for at, kin in enumerate(self.families) for b in kin.buffers}
        self._states: dict[Moment, list[list[list[int]]]] = {}

    @cached_property
    def earliest(self) -> dict[Node, int]:
        """The first position at which each node's recompute can fall due."""
        earliest: dict[Node, int] = {}
        for node in filter(self._cell_of.__contains__, reversed(self._flow.repeatable)):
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
        """For each family, the members that may exist at the moment, in sets of one state."""
        if moment not in self._states:
            self._states[moment] = [self._alike(kin, moment) for kin in self.families]
        return self._states[moment]

    def _alike(self, kin: Kin, moment: Moment) -> list[list[int]]:
        sets: defaultdict[Hashable, list[int]] = defaultdict(list)
        position, index, _ = moment
        for member, buffer in enumerate(kin.buffers):
            writer = buffer.writer
            if writer and (writer.at, writer.index, COMPUTE) > moment:
                continue
            if self._last_position[buffer] < position:
                continue
            if len(kin.buffers) == 1:
                return [[0]]
            reads = [like[member] for like in kin.reads]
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
            if writer in self._cell_of and writer:
                last_run[writer] = max(last_run.get(writer, 0), last[buffer])
        return last

    def _families(self, space: Space, is_counted: bool) -> list[Kin]:
        like: dict[Hashable, Kin] = {}
        for buffer in space.buffers:
            reads: dict[Hashable, Read] = {}
            for read in buffer.reads:
                cell = self._cell_of.get(read.node)
                slot = None if cell is None else read.slot
                kind = (space.wants[read], read.node.phase, read.holds, cell, slot)
                # Reads that differ in nothing but their time must stay apart: time is in the rows.
                is_shared = cell is not None and len(self.cells[cell]) > 1
                reads.setdefault(kind if is_shared else (kind, len(reads)), read)
            key = (*reads, self._likeness(space, buffer)) if is_counted and reads else buffer
            if key not in like:
                like[key] = Kin([], [[] for _ in reads])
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
            writer and (self._cell_of.get(writer), space.costs[writer], buffer.output),
            (buffer.is_held, buffer.is_weight, buffer.is_moved_once),
            (buffer.may_be_kept, buffer.may_be_split_point),
            (buffer.moves_early_in_background, buffer.moves_late_in_background),
            self._bands.get(buffer.reads[0].node),
        )


_KNOWN: WeakKeyDictionary[Space, dict[Hashable, Kinship]] = WeakKeyDictionary()


def kinship_of(space: Space, scope: Scope) -> Kinship:
    known = _KNOWN.setdefault(space, {})
    key = (scope.repeatable, None if scope.bands is None else tuple(scope.bands.values()))
    if key not in known:
        known[key] = Kinship(space, scope)
    return known[key]


def reads_of(node: Node) -> Iterator[Read]:
    return (read for buffer in node.writes for read in buffer.reads)


def status_of(read: Read, moment: Moment) -> Status:
    node = read.node
    return Status(
        (read.issue_at, node.index, start_stage(read.slot)) <= moment,
        (node.at, node.index, wait_stage(read.slot)) < moment,
        read.holds or (node.at, node.index, COMPUTE) >= moment,
    )


def _compare(first: int, second: int) -> int:
    return (first > second) - (first < second)
