"""Which forward results may wait on the host, and when each would leave and return.

Each pass is cut into stretches: a block each, or else a few dense ops. A result leaves during the
stretch after its last read in forward, and returns during the stretch before backward can need it.
A stretch carries only what the link moves while its ops compute, so nothing ever waits for a copy.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import median
from typing import NamedTuple

from meshplan.simulator.cost.host import HostPrices
from meshplan.solver.space.blocks import Blocks
from meshplan.solver.space.flow import OVERLAP_DENSE_OPS, Buffer, Flow, Node

# A result is not worth a copy if it is smaller than this share of the largest that leaves with it.
LEAST_SIZE_SHARE = 1 / 32
# Repeated blocks offload alike, so one with less than this share of the usual room takes no part.
LEAST_ROOM_SHARE = 0.75


class Stretch(NamedTuple):
    """The positions from `first` through `last`, and the bytes that the link carries meanwhile."""

    first: int
    last: int
    room_bytes: int


class Trip(NamedTuple):
    """When a result would leave and return. It stays if one of its `blockers` is recomputed.

    Those are its writer, and the nodes whose recompute could ask for it before it is back.
    """

    leaves: Stretch
    returns: Stretch
    blockers: frozenset[Node]


class Window(NamedTuple):
    """So many results of each part would travel in a stretch with this much room."""

    parts: tuple[tuple[int, int], ...]
    room_bytes: int


class _Need(NamedTuple):
    """The first position at which backward may ask for something, unless blockers are redone."""

    position: float
    blockers: frozenset[Node]


class Offloads:
    """The trips that a space allows. The results of one part play one role in repeated blocks.

    Once any result of a part is offloaded, the part has its room in the stretches of all.
    """

    def __init__(
        self,
        flow: Flow,
        blocks: Blocks,
        host: HostPrices | None,
        least_time_s: Callable[[Node], float],
        least_bytes: Callable[[Buffer], int],
    ) -> None:
        self.parts: list[list[Buffer]] = []
        self.trips: dict[Buffer, Trip] = {}
        if host and flow.backward_start < flow.optimizer_start:
            passes = (
                flow.nodes[: flow.backward_start],
                flow.nodes[flow.backward_start : flow.optimizer_start],
            )
            forward, backward = (
                [
                    Stretch(run[0].index, run[-1].index, _room_bytes(run, host, least_time_s))
                    for run in _runs(nodes, blocks)
                ]
                for nodes in passes
            )
            trips = _trips(flow, forward, backward)
            self.parts = _parts(_worthwhile(trips, least_bytes, host), blocks)
            self.trips = {buffer: trips[buffer] for part in self.parts for buffer in part}
        self.part_of = {buffer: at for at, part in enumerate(self.parts) for buffer in part}
        self.windows = self._windows()
        self._windows_of: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for index, window in enumerate(self.windows):
            for part, count in window.parts:
                self._windows_of[part].append((index, count))

    def carried(self, wanted: Iterable[Buffer], size_bytes: Sequence[int]) -> list[Buffer]:
        """Those for whose parts the link has room, the parts that most blocks ask for first."""
        members: defaultdict[int, list[Buffer]] = defaultdict(list)
        for buffer in sorted(wanted, key=lambda buffer: buffer.index):
            members[self.part_of[buffer]].append(buffer)
        room, carried = [window.room_bytes for window in self.windows], []
        for part, buffers in sorted(members.items(), key=lambda entry: -len(entry[1])):
            each_bytes, windows = size_bytes[buffers[0].index], self._windows_of[part]
            if all(count * each_bytes <= room[index] for index, count in windows):
                carried += buffers
                for index, count in windows:
                    room[index] -= count * each_bytes
        return carried

    def _windows(self) -> list[Window]:
        travelling: defaultdict[Stretch, Counter[int]] = defaultdict(Counter)
        for buffer, trip in self.trips.items():
            for stretch in (trip.leaves, trip.returns):
                travelling[stretch][self.part_of[buffer]] += 1
        least: dict[tuple[tuple[int, int], ...], int] = {}
        for stretch, counts in travelling.items():
            parts = tuple(sorted(counts.items()))
            least[parts] = min(stretch.room_bytes, least.get(parts, stretch.room_bytes))
        return [Window(*entry) for entry in least.items()]


def _runs(nodes: Sequence[Node], blocks: Blocks) -> list[list[Node]]:
    runs: list[list[Node]] = [[]]
    current, dense = None, 0
    for node in nodes:
        block = None if node.is_weight else blocks.block_of.get(node)
        is_dense = node.is_dense and not node.is_weight
        if block:
            is_first = dense > 0 and block != current
        else:
            is_first = is_dense and dense >= (1 if current else OVERLAP_DENSE_OPS)
        if is_first:
            runs.append([])
            current, dense = None, 0
        runs[-1].append(node)
        current, dense = block or current, dense + is_dense
    return runs if nodes else []


def _room_bytes(run: list[Node], host: HostPrices, least_time_s: Callable[[Node], float]) -> int:
    """Casts of weights do not count, as they may run elsewhere."""
    return int(host.bytes_per_s * sum(least_time_s(node) for node in run if not node.is_weight))


def _trips(flow: Flow, forward: list[Stretch], backward: list[Stretch]) -> dict[Buffer, Trip]:
    number_at = [
        number
        for stretches in (forward, backward)
        for number, stretch in enumerate(stretches)
        for _ in range(stretch.first, stretch.last + 1)
    ]
    needs: dict[Node, _Need] = {}

    def need_of(buffers: Sequence[Buffer]) -> _Need:
        position, blockers = math.inf, frozenset[Node]()
        for buffer in buffers:
            for read in buffer.reads:
                if read.is_late:
                    position = min(position, read.issue_at)
                elif later := needs.get(read.node):
                    position, blockers = min(position, later.position), blockers | later.blockers
        return _Need(position, blockers)

    trips = {}
    for node in reversed(flow.nodes[: flow.backward_start]):
        if node.is_weight:
            continue
        is_read_beyond = False
        for buffer in node.writes:
            readers = [read.node for read in buffer.reads if not read.is_late]
            home = number_at[max([node.index, *(reader.index for reader in readers)])]
            is_read_beyond |= any(
                reader.can_repeat and number_at[reader.index] > number_at[node.index]
                for reader in readers
            )
            position, blockers = need_of([buffer])
            must_stay = buffer.is_held or any(read.holds for read in buffer.reads)
            if must_stay or not buffer.may_be_kept or position == math.inf:
                continue
            needed_in = number_at[int(position)]
            if home + 1 < len(forward) and needed_in > 0:
                leaves, returns = forward[home + 1], backward[needed_in - 1]
                if leaves.last + 1 < returns.first:
                    trips[buffer] = Trip(leaves, returns, blockers | {node})
        if node.can_repeat:
            blocks_here = _Need(math.inf, frozenset([node]))
            needs[node] = blocks_here if is_read_beyond else need_of(node.writes)
    return dict(reversed(trips.items()))


def _room_of(trip: Trip) -> int:
    return min(trip.leaves.room_bytes, trip.returns.room_bytes)


def _worthwhile(
    trips: dict[Buffer, Trip], least_bytes: Callable[[Buffer], int], host: HostPrices
) -> dict[Buffer, Trip]:
    """Those that fit their stretches, are not dwarfed there, and take longer than a launch."""
    sizes = {buffer: least_bytes(buffer) for buffer in trips}
    fitting = {buffer: trip for buffer, trip in trips.items() if sizes[buffer] <= _room_of(trip)}
    largest: Counter[Stretch] = Counter()
    for buffer, trip in fitting.items():
        largest[trip.leaves] = max(largest[trip.leaves], sizes[buffer])
    return {
        buffer: trip
        for buffer, trip in fitting.items()
        if sizes[buffer] >= LEAST_SIZE_SHARE * largest[trip.leaves]
        and host.link_s(sizes[buffer]) > host.local_s(0)
    }


def _parts(trips: dict[Buffer, Trip], blocks: Blocks) -> list[list[Buffer]]:
    like: defaultdict[Hashable, list[Buffer]] = defaultdict(list)
    for buffer in trips:
        assert buffer.writer is not None
        like[blocks.part_of.get(buffer.writer, buffer.writer), buffer.output].append(buffer)
    parts = []
    for buffers in like.values():
        usual_bytes = median(_room_of(trips[buffer]) for buffer in buffers)
        parts.append([b for b in buffers if _room_of(trips[b]) >= LEAST_ROOM_SHARE * usual_bytes])
    return parts
