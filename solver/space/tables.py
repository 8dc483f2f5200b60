"""The flow as arrays, indexed by node, read or buffer, so that a schedule is a few array steps."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from meshplan.solver.engines.arrays import Bools, Ints, owners_of, starts_of
from meshplan.solver.space.flow import BACKWARD, Flow

Kind = TypeVar("Kind", bound=Hashable)

ABSENT = -1
"""In an array of indices: there is none."""


def integers(items: Iterable[int]) -> Ints:
    return np.fromiter(items, dtype=np.int64)


def flags(items: Iterable[object]) -> Bools:
    return np.fromiter(items, dtype=np.bool_)


def number_kinds(items: Iterable[Kind]) -> tuple[list[Kind], Ints]:
    """The distinct items, and the place of each item among them."""
    numbers: defaultdict[Kind, int] = defaultdict(count().__next__)
    places = integers(map(numbers.__getitem__, items))
    return list(numbers), places


class NodeTable(NamedTuple):
    at: Ints
    ahead: Ints
    phase: Ints
    first_read: Ints
    first_result: Ints
    results: Ints
    is_delivery: Bools
    can_repeat: Bools


class ReadTable(NamedTuple):
    node: Ints
    slot: Ints
    buffer: Ints
    issue_at: Ints
    is_late: Bools
    holds: Bools
    leads: Bools


class BufferTable(NamedTuple):
    writer: Ints
    is_held: Bools
    is_resharded_once: Bools
    is_from_backward: Bools
    reshards_early_in_background: Bools
    reshards_late_in_background: Bools
    is_weight: Bools
    may_be_kept: Bools
    may_be_split_point: Bools
    output: Ints
    first_read: Ints
    reads: Ints


class Tables(NamedTuple):
    """The fields of a flow's nodes, reads and buffers, as arrays under the same names."""

    nodes: NodeTable
    reads: ReadTable
    buffers: BufferTable


def tabulate(flow: Flow) -> Tables:
    nodes, reads, buffers = flow.nodes, flow.reads, flow.buffers
    by_node = NodeTable(
        at=integers(_column(nodes, "at")),
        ahead=integers(flow.ahead),
        phase=integers(_column(nodes, "phase")),
        first_read=starts_of(integers(map(len, _column(nodes, "reads")))),
        first_result=starts_of(integers(map(len, _column(nodes, "writes")))),
        results=integers([buffer.index for node in nodes for buffer in node.writes]),
        is_delivery=flags([node.op is None for node in nodes]),
        can_repeat=flags(_column(nodes, "can_repeat")),
    )
    reader, first_read = owners_of(by_node.first_read), by_node.first_read
    by_read = ReadTable(
        node=reader,
        slot=np.arange(len(reads)) - first_read[reader],
        buffer=integers(_column(reads, "buffer.index")),
        issue_at=integers(_column(reads, "issue_at")),
        is_late=by_node.phase[reader] == BACKWARD,
        holds=flags(_column(reads, "holds")),
        leads=flags(_column(reads, "leads")),
    )
    writer = np.full(len(buffers), ABSENT)
    writer[by_node.results] = owners_of(by_node.first_result)
    by_buffer = BufferTable(
        writer=writer,
        is_held=flags(_column(buffers, "is_held")),
        is_resharded_once=flags(_column(buffers, "is_resharded_once")),
        is_from_backward=np.append(by_node.phase == BACKWARD, False)[writer],
        reshards_early_in_background=flags(_column(buffers, "reshards_early_in_background")),
        reshards_late_in_background=flags(_column(buffers, "reshards_late_in_background")),
        is_weight=flags(_column(buffers, "is_weight")),
        may_be_kept=flags(_column(buffers, "may_be_kept")),
        may_be_split_point=flags(_column(buffers, "may_be_split_point")),
        output=integers(_column(buffers, "output")),
        first_read=starts_of(np.bincount(by_read.buffer, minlength=len(buffers))),
        reads=integers([read.index for buffer in buffers for read in buffer.reads]),
    )
    return Tables(by_node, by_read, by_buffer)


def _column(items: Sequence[object], name: str) -> Iterable[Any]:
    return map(attrgetter(name), items)
