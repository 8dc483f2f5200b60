"""The flow as arrays, indexed by node, read or buffer, so that a schedule is a few array steps."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple, TypeVar

import numpy as np

from meshplan.solver.engines.arrays import Bools, Ints, starts_of
from meshplan.solver.space.flow import BACKWARD, Flow

Kind = TypeVar("Kind", bound=Hashable)

ABSENT = -1
"""In an array of indices: there is none."""


def integers(items: Iterable[int]) -> Ints:
    return np.fromiter(items, dtype=np.int64)


def flags(items: Iterable[object]) -> Bools:
    return np.fromiter(map(bool, items), dtype=np.bool_)


def number_kinds(items: Iterable[Kind]) -> tuple[list[Kind], Ints]:
    """The distinct items, and the place of each item among them."""
    numbers: dict[Kind, int] = {}
    places = integers(numbers.setdefault(item, len(numbers)) for item in items)
    return list(numbers), places


class NodeTable(NamedTuple):
    at: Ints
    ahead: Ints
    phase: Ints
    first_read: Ints
    first_result: Ints
    results: Ints
    is_delivery: Bools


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


class Tables(NamedTuple):
    """The fields of a flow's nodes, reads and buffers, as arrays under the same names."""

    nodes: NodeTable
    reads: ReadTable
    buffers: BufferTable


def tabulate(flow: Flow) -> Tables:
    nodes, reads, buffers = flow.nodes, flow.reads, flow.buffers
    by_node = NodeTable(
        at=integers(node.at for node in nodes),
        ahead=integers(flow.ahead),
        phase=integers(node.phase for node in nodes),
        first_read=starts_of(integers(len(node.reads) for node in nodes)),
        first_result=starts_of(integers(len(node.writes) for node in nodes)),
        results=integers(buffer.index for node in nodes for buffer in node.writes),
        is_delivery=flags(node.op is None for node in nodes),
    )
    reader = integers(read.node.index for read in reads)
    by_read = ReadTable(
        node=reader,
        slot=np.arange(len(reads)) - by_node.first_read[reader],
        buffer=integers(read.buffer.index for read in reads),
        issue_at=integers(read.issue_at for read in reads),
        is_late=by_node.phase[reader] == BACKWARD,
        holds=flags(read.holds for read in reads),
        leads=flags(read.leads for read in reads),
    )
    by_buffer = BufferTable(
        writer=integers(b.writer.index if b.writer else ABSENT for b in buffers),
        is_held=flags(b.is_held for b in buffers),
        is_resharded_once=flags(b.is_resharded_once for b in buffers),
        is_from_backward=flags(b.writer and b.writer.phase == BACKWARD for b in buffers),
        reshards_early_in_background=flags(b.reshards_early_in_background for b in buffers),
        reshards_late_in_background=flags(b.reshards_late_in_background for b in buffers),
    )
    return Tables(by_node, by_read, by_buffer)
