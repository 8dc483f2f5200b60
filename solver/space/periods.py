"""Finds repeated blocks that no scope names, as runs of like ops in the forward pass."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from meshplan.solver.engines.arrays import Ints
from meshplan.solver.space.flow import BACKWARD, Buffer, Flow, Node
from meshplan.solver.space.tables import integers, number_kinds

PERIODS_TRIED = 24
# A block may hold this many dense ops of one shape.
MOST_TWINS = 8
LEAST_DENSE_PER_BLOCK = 2


class Block(NamedTuple):
    """One of a family of repeated blocks."""

    family: str
    number: int


class Repeat(NamedTuple):
    """A run of like ops that comes several times in a row."""

    start: int
    period: int
    times: int


def periodic_blocks(flow: Flow) -> dict[Node, Block]:
    forward = flow.nodes[: flow.backward_start]
    _, kinds = number_kinds(
        (
            node.op and (node.op.kind, flow.shardings[node.op.name]),
            tuple([buffer.tensor.dtype for buffer in node.writes]),
        )
        for node in forward
    )
    is_dense, crossing = integers(node.is_dense for node in forward), _crossing(forward)
    block_of: dict[Node, Block] = {}
    stretches = [(0, len(forward))]
    while stretches:
        first, end = stretches.pop()
        if found := _longest(kinds[first:end], is_dense[first:end], crossing[first:end]):
            start, stop = first + found.start, first + found.start + found.period * found.times
            for offset, node in enumerate(forward[start:stop]):
                block_of[node] = Block(str(start), offset // found.period)
            stretches += [(first, start), (stop, end)]
    users = {
        buffer: {block_of.get(read.node) for read in buffer.reads if not read.is_late}
        for buffer in flow.buffers
    }
    for node in flow.nodes[flow.backward_start :]:
        if node.phase == BACKWARD and node.op and (block := _inherited(node, block_of, users)):
            block_of[node] = block
    return block_of


def _crossing(forward: list[Node]) -> Ints:
    """The bytes that the forward pass carries past a cut before each node."""
    change = np.zeros(len(forward) + 1, dtype=np.int64)
    for node in forward:
        for buffer in node.writes:
            readers = [read.node.index for read in buffer.reads if not read.is_late]
            change[node.index + 1] += buffer.tensor.size_bytes
            change[max(readers, default=node.index) + 1] -= buffer.tensor.size_bytes
    return change.cumsum()


def _longest(kinds: Ints, is_dense: Ints, crossing: Ints) -> Repeat | None:
    """The run that covers most nodes. If it overshoots, its blocks start at the narrowest cut."""
    repeats = []
    for period in _likely_periods(kinds, is_dense):
        breaks = np.flatnonzero(np.concatenate(([True], kinds[:-period] != kinds[period:], [True])))
        run = int(np.diff(breaks).argmax())
        start = int(breaks[run])
        times, spare = divmod(int(breaks[run + 1]) - 1 - start + period, period)
        start += int(crossing[start : start + spare + 1].argmin())
        if times > 1 and is_dense[start : start + period].sum() >= LEAST_DENSE_PER_BLOCK:
            repeats.append(Repeat(start, period, times))
    return max(repeats, key=lambda found: (found.period * found.times, found.times), default=None)


def _likely_periods(kinds: Ints, is_dense: Ints) -> Iterator[int]:
    """The commonest distances between like dense ops."""
    places: defaultdict[int, list[int]] = defaultdict(list)
    distances: Counter[int] = Counter()
    for place in np.flatnonzero(is_dense).tolist():
        twins = places[int(kinds[place])]
        distances.update(place - twin for twin in twins[-MOST_TWINS:])
        twins.append(place)
    return (period for period, _ in distances.most_common(PERIODS_TRIED))


def _inherited(
    node: Node, block_of: dict[Node, Block], users: dict[Buffer, set[Block | None]]
) -> Block | None:
    """The block of what a backward op reads from the forward pass, or else of its last operand."""
    earlier = []
    for read in node.reads:
        writer = read.buffer.writer
        if writer and writer.phase == BACKWARD:
            earlier.append(writer)
            continue
        if len(blocks := users[read.buffer]) == 1:
            return next(iter(blocks))
        if not blocks and writer:
            return block_of.get(writer)
    return block_of.get(max(earlier, key=lambda writer: writer.index)) if earlier else None
