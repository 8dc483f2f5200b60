"""Nested checkpoints: an op may run many times, for budgets that one recompute cannot meet.

The forward pass is cut into segments, of whose results only a few are held at once. A dynamic
program places them for the fewest segment runs, which is optimal on a chain of equal layers.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise

import numpy as np

from meshplan.solver.engines.arrays import Bools, Ints
from meshplan.solver.engines.clock import Clock
from meshplan.solver.heuristics.checkpoints import Segments
from meshplan.solver.schedule.events import LATE
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.schedule.timeline import Issue
from meshplan.solver.space.flow import Buffer, Node, Read
from meshplan.solver.space.space import Decisions, Space

MOST_SEGMENTS = 256
# A schedule with more recomputes than this many forward passes is of no use to anyone.
MOST_PASSES = 64
MOST_RUNS = 20_000


def nest(space: Space, layouts: Layouts, goal_bytes: int, clock: Clock) -> Schedule | None:
    """The schedule with the most checkpoints that meet the goal, or else the leanest."""
    if not space.request.options.deep or space.flow.has_recompute_pins:
        return None
    chain = SegmentChain(space, layouts)
    if not chain.has_repeats:
        return None
    # Each pass in flight holds the checkpoints of its forward pass; those made later, only one.
    ways = (True, False) if space.flow.in_flight > 1 else (True,)
    return min(
        (_most_slots(chain, goal_bytes, keeps_first, clock) for keeps_first in ways),
        key=lambda schedule: (max(schedule.needed_bytes, goal_bytes), schedule.time_s),
    )


def _most_slots(
    chain: "SegmentChain", goal_bytes: int, keeps_first: bool, clock: Clock
) -> Schedule:
    low, high = chain.fewest_slots(), len(chain.starts)
    best = NestedSchedule(chain, low, keeps_first)
    if best.needed_bytes > goal_bytes:
        # With so few slots, what one segment holds can outweigh a checkpoint.
        other = NestedSchedule(chain, low + 1, keeps_first)
        return min(best, other, key=lambda s: (s.needed_bytes, s.time_s))
    while high - low > 1 and not clock.is_up:
        middle = min((low + high) // 2, 2 * low + 4)
        schedule = NestedSchedule(chain, middle, keeps_first)
        if schedule.needed_bytes <= goal_bytes:
            low, best = middle, min(best, schedule, key=lambda s: s.time_s)
        else:
            high = middle
    return best


class SegmentChain:
    """Cuts of the forward pass, and where the dynamic program puts the next checkpoint."""

    def __init__(self, space: Space, layouts: Layouts) -> None:
        self.space, self.layouts = space, layouts
        forward = space.flow.nodes[: space.flow.backward_start]
        self.has_repeats = any(node.can_repeat for node in forward)
        self.starts = _segment_starts(space, layouts) if self.has_repeats else [0]
        count = len(self.starts)
        self.crossing: list[list[Buffer]] = [[] for _ in range(count)]
        self.saved: list[list[Buffer]] = [[] for _ in range(count)]
        for node in forward:
            for buffer in node.writes if node.can_repeat else ():
                segment = self.of(node)
                readers = [self.of(read.node) for read in buffer.reads if not read.is_late]
                if len(readers) < len(buffer.reads):
                    self.saved[segment].append(buffer)
                for later in range(segment, max(readers, default=0)) if not node.is_weight else ():
                    self.crossing[later].append(buffer)
        # If backward reads more of a segment than its result, holding that saves no run of it.
        covered = sum(set(s) <= set(c) for s, c in zip(self.saved, self.crossing, strict=True))
        self._runs, self._advance = _checkpoint_tables(count, 2 * covered >= count)

    def of(self, node: Node) -> int:
        return bisect_right(self.starts, node.index) - 1

    def fewest_slots(self) -> int:
        count = len(self.starts)
        passes = min(MOST_PASSES, max(2.0, MOST_RUNS / self.space.flow.backward_start))
        return int(np.argmax(self._runs[:, count] <= passes * count))

    def checkpoints(self, first: int, target: int, slots: int) -> Iterator[int]:
        """The segments to hold on the way from `first` to `target`."""
        for left in range(min(slots, len(self._advance) - 1), 0, -1):
            first += int(self._advance[left, target - first + 1])
            if first > target:
                return
            yield first - 1


class NestedSchedule(Schedule):
    """A schedule that holds so many checkpoints at once, and rebuilds the rest from them.

    Without `keeps_first`, forward keeps no checkpoint: backward begins by running it again.
    """

    def __init__(self, chain: SegmentChain, slots: int, keeps_first: bool = True) -> None:
        self._chain, self._slots, self._keeps_first = chain, slots, keeps_first
        self._rebuilds: list[int] = []
        layouts = chain.layouts
        decisions = Decisions(layouts.labels, repeated=frozenset(layouts.made_early))
        super().__init__(chain.space, decisions, layouts)

    def _late_copies(self, read: Ints, position: Ints, is_repeat: Bools) -> Issue:
        """Each rebuild gathers anew, and too late to do so in the background."""
        _, reads, buffers = self.space.tables
        usual = super()._late_copies(read, position, is_repeat)
        is_once = buffers.is_resharded_once[reads.buffer[read]]
        is_usual = (is_once | buffers.is_from_backward[reads.buffer[read]]) & ~reads.leads[read]
        rebuilds = np.searchsorted(self._rebuilds, position, "right")
        return Issue(
            np.where(is_usual | is_once, LATE, LATE + rebuilds),
            np.where(is_usual, usual.position, position),
            is_usual & usual.is_background,
        )

    def _repeats(self, recomputed: frozenset[Node]) -> Ints:
        rows = [(node.index, position) for node, position in self._rebuilt()]
        return np.array(rows, dtype=np.int64).reshape(-1, 2)

    def _rebuilt(self) -> Iterable[tuple[Node, int]]:
        chain, flow = self._chain, self.space.flow
        held: list[int] = []
        available: set[Buffer] = set()

        def goals_towards(target: int) -> list[Buffer]:
            while held and held[-1] >= target:
                held.pop()
            first = held[-1] + 1 if held else 0
            added = list(chain.checkpoints(first, target, self._slots - len(held)))
            held.extend(added)
            return chain.saved[target] + [b for segment in added for b in chain.crossing[segment]]

        def is_read_from(buffer: Buffer, position: int) -> bool:
            return any(read.is_late and read.node.at >= position for read in buffer.reads)

        if self._keeps_first:
            last = max(segment for segment, saved in enumerate(chain.saved) if saved)
            available.update(goals_towards(last))
        for node in flow.nodes[flow.backward_start :]:
            for read in node.reads:
                writer = read.buffer.writer
                if writer and self._is_missing(read, available):
                    target = chain.of(writer)
                    spent = {b for b in chain.saved[target] if not is_read_from(b, node.at)}
                    goals = [b for b in goals_towards(target) if b not in spent]
                    if node.at not in self._rebuilds[-1:]:
                        self._rebuilds.append(node.at)
                        rebuilt: set[Node] = set()
                    needed = self._needed_for(goals, available) - rebuilt
                    yield from ((each, node.at) for each in needed)
                    rebuilt |= needed
                    available.update(goals)

    def _is_missing(self, read: Read, available: set[Buffer]) -> bool:
        writer = read.buffer.writer
        is_served = self._is_served[read.index]
        return bool(writer and writer.can_repeat) and not is_served and read.buffer not in available

    def _needed_for(self, goals: list[Buffer], available: set[Buffer]) -> set[Node]:
        stack = [buffer.writer for buffer in goals if buffer.writer and buffer not in available]
        needed = set(stack)
        while stack:
            for read in stack.pop().reads:
                writer = read.buffer.writer
                if writer and writer not in needed and self._is_missing(read, available):
                    needed.add(writer)
                    stack.append(writer)
        return needed


def _segment_starts(space: Space, layouts: Layouts) -> list[int]:
    """Cuts where little crosses: where a cut is no wider than any near it."""
    sizes = Segments(space, layouts)
    forward = space.flow.nodes[: space.flow.backward_start]
    blocks = [space.blocks.block_of.get(node) for node in forward]
    starts = [0, *(at for at in range(1, len(forward)) if blocks[at] != blocks[at - 1])]
    if len(starts) < 4:
        crossing = sizes.crossing
        starts = [0] + [
            at + 1
            for at in range(len(forward) - 1)
            if 0 < crossing[at] <= min(filter(None, crossing[max(at - 1, 0) : at + 2]))
        ]
    saved = [0, *accumulate(sizes.saved)]
    starts = [0, *(b for a, b in pairwise(starts) if saved[b] > saved[a])]
    return starts[:: -(-len(starts) // MOST_SEGMENTS)]


def _checkpoint_tables(count: int, result_suffices: bool) -> tuple[np.ndarray, np.ndarray]:
    """By free slots and segments to serve in reverse: the segment runs, and the first advance."""
    lengths = np.arange(count + 1)
    runs = np.zeros((count + 1, count + 1), dtype=np.int64)
    advance = np.tile(lengths, (count + 1, 1))
    runs[0] = lengths * (lengths + 1) // 2
    for slots in range(1, count + 1):
        runs[slots, 1] = 1
        for length in range(2, count + 1):
            steps = lengths[1:length]
            options = steps + runs[slots - 1, length - steps] + runs[slots, steps - result_suffices]
            best = int(options.argmin())
            runs[slots, length], advance[slots, length] = options[best], steps[best]
    return runs, advance
