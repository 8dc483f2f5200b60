"""The exact depth-first search: fills the valleys of a skyline from the bottom up.

If a packing exists, one exists in which no buffer can move down. So for a section in a valley,
either a buffer that lies within the valley starts there at the floor, or none does and the
section is closed. A valley that can take nothing rises to its lower neighbour.

A floor is twice its height, plus one if it is closed. Ranges of sections are half-open.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshplan.solver.engines.arrays import Ints
from meshplan.solver.engines.kernels import entry, inner
from meshplan.solver.engines.pack.lifetimes import SKY

PAUSED, PACKED, IMPOSSIBLE = 0, 1, 2
UNPLACED = NO_SECTION = -1
# Recent dead ends count for more than old ones.
BLAME_GROWTH, LEAST_BLAME = 1.005, 0.2

# A decision about `section`, in the valley `low:high`. Its current branch places `buffer`, of
# `rank`, or else raises the floor to `raised`, on `start:stop`. The branches that have failed did
# so because of `cause_low:cause_high` alone.
FRAME = np.dtype([(name, np.int64) for name in (
    "section", "low", "high", "floor", "raised", "buffer", "rank", "start", "stop",
    "cause_low", "cause_high",
)])  # fmt: skip
# The search chooses sections and buffers by the last three.
STATE = np.dtype([
    ("capacity", np.int64), ("depth", np.int64), ("placed", np.int64), ("dead_ends", np.int64),
    ("cause_low", np.int64), ("cause_high", np.int64), ("blame", np.float64),
    ("tight_first", np.float64), ("low_first", np.float64), ("flush_first", np.int64),
])  # fmt: skip


class Board(NamedTuple):
    """The buffers, in order of preference, and the skyline that they have built so far."""

    first: Ints
    end: Ints
    size: Ints
    offset: Ints
    lowest: Ints  # The highest floor under each buffer.
    by_lowest: Ints
    floor: Ints
    unplaced: Ints  # The size that each section has yet to take.
    crossing: Ints  # How many unplaced buffers are in both a section and the next.
    takers: Ints
    blame: NDArray[np.float64]


@entry
def descend(board: Board, frames: Any, states: Any, nodes: int, dead_ends: int) -> int:
    """Goes on for so many more `nodes`, or until it has met so many `dead_ends` in all."""
    state = states[0]
    changed_low, changed_high = 0, len(board.floor)
    for _ in range(nodes):
        if state.placed == len(board.size):
            return PACKED
        if state.dead_ends >= dead_ends or state.depth == len(frames):
            break
        _update_lowest(board, changed_low, changed_high)
        changed_low, changed_high = len(board.floor), 0
        has_failed = _overflows(board, state) or not _decide(board, state, frames[state.depth])
        if not has_failed:
            state.depth += 1
        while True:
            if state.depth == 0:
                return IMPOSSIBLE
            frame = frames[state.depth - 1]
            if has_failed:
                for section in range(frame.start, frame.stop):
                    board.floor[section] = frame.floor
                if frame.buffer != UNPLACED:
                    board.offset[frame.buffer] = UNPLACED
                    state.placed -= 1
                changed_low = min(changed_low, frame.start)
                changed_high = max(changed_high, frame.stop)
                if frame.stop <= state.cause_low or frame.start >= state.cause_high:
                    state.depth -= 1  # This decision had no part in the failure.
                    continue
                frame.cause_low = min(frame.cause_low, state.cause_low)
                frame.cause_high = max(frame.cause_high, state.cause_high)
            if _branch(board, state, frame):
                changed_low = min(changed_low, frame.start)
                changed_high = max(changed_high, frame.stop)
                break
            has_failed = True
            state.cause_low, state.cause_high = frame.cause_low, frame.cause_high
            state.depth -= 1
    return PAUSED


@inner
def _update_lowest(board: Board, low: int, high: int) -> None:
    lowest, order = board.lowest, board.by_lowest
    for buffer in range(len(lowest)):
        first, end = board.first[buffer], board.end[buffer]
        if board.offset[buffer] == UNPLACED and first < high and end > low:
            highest = 0
            for section in range(np.uint64(first), np.uint64(end)):  # Unsigned, to vectorise.
                highest = max(highest, board.floor[section])
            lowest[buffer] = highest
    for index in range(1, len(order)):
        buffer, place = order[index], index
        while place > 0 and lowest[order[place - 1]] < lowest[buffer]:
            order[place] = order[place - 1]
            place -= 1
        order[place] = buffer


@inner
def _overflows(board: Board, state: Any) -> bool:
    """Whether the buffers that must lie above some height are too much for some section."""
    unplaced = board.unplaced
    for section in range(len(unplaced)):
        unplaced[section] = board.crossing[section] = board.takers[section] = 0
    for index in range(len(board.size)):
        buffer = board.by_lowest[index]
        if board.offset[buffer] != UNPLACED:
            continue
        first, end, size, most = board.first[buffer], board.end[buffer], board.size[buffer], 0
        for section in range(np.uint64(first), np.uint64(end)):
            unplaced[section] += size
            most = max(most, unplaced[section])
        board.crossing[first] += 1
        board.crossing[end - 1] -= 1
        limit = 2 * (state.capacity - most)
        if board.lowest[buffer] > limit:
            full = first
            while unplaced[full] != most:
                full += 1
            # Each of those buffers reaches the nearest high floor on one side or the other.
            low, high = full, full + 1
            for earlier in range(index + 1):
                other = board.by_lowest[earlier]
                first, end = board.first[other], board.end[other]
                if board.offset[other] == UNPLACED and first <= full < end:
                    for away in range(end - first):
                        if full - away >= first and board.floor[full - away] > limit:
                            low = min(low, full - away)
                            break
                        if full + away < end and board.floor[full + away] > limit:
                            high = max(high, full + away + 1)
                            break
            _fail(board, state, full, low, high)
            return True
    for section in range(1, len(unplaced)):
        board.crossing[section] += board.crossing[section - 1]
    return False


@inner
def _fail(board: Board, state: Any, section: int, low: int, high: int) -> None:
    state.cause_low, state.cause_high = low, high
    state.dead_ends += 1
    state.blame *= BLAME_GROWTH
    board.blame[section] += state.blame
    if state.blame > 1e100:
        for index in range(len(board.blame)):
            board.blame[index] /= state.blame
        state.blame = 1.0


@inner
def _decide(board: Board, state: Any, frame: Any) -> bool:
    """Chooses the section with the fewest branches for its blame. False at a dead end."""
    floors, takers, sections = board.floor, board.takers, len(board.floor)
    best, high = np.inf, 0
    while high < sections:
        low, floor = high, floors[high]
        high += 1
        while board.crossing[high - 1] and floors[high] == floor:
            high += 1
        rim = floors[low - 1] if low and board.crossing[low - 1] else SKY
        if board.crossing[high - 1]:
            rim = min(rim, floors[high])
        if rim < floor or not board.unplaced[low]:
            continue
        smallest = SKY
        for buffer in range(len(board.size)):
            first, end = board.first[buffer], board.end[buffer]
            if board.offset[buffer] == UNPLACED and first >= low and end <= high:
                smallest = min(smallest, board.size[buffer])
                takers[first] += 1
                if end < high:
                    takers[end] -= 1
        height, is_shut = floor >> 1, (floor & 1) == 1 or smallest == SKY
        if is_shut and height + smallest <= rim >> 1:  # That buffer could move down into the gap.
            _fail(board, state, low, low - 1, high + 1)
            return False
        branches = 0
        for section in range(low, high):
            branches += takers[section]
            slack = state.capacity - height - board.unplaced[section]
            if is_shut:
                score = -1.0
            elif branches:
                blame = board.blame[section] / state.blame + LEAST_BLAME
                leaning = (state.tight_first * slack + state.low_first * height) / state.capacity
                score = (branches + (slack > 0)) * (1 + leaning) / blame
                if branches == 1 and not slack:
                    score = 0.0
            elif slack:
                continue
            else:
                _fail(board, state, section, low - 1, high + 1)
                return False
            if score < best:
                best, frame.low, frame.high, frame.floor = score, low, high, floor
                frame.section = NO_SECTION if is_shut else section
                frame.raised = rim if is_shut else floor + (slack > 0)
    frame.rank, frame.cause_low, frame.cause_high = -1, frame.low - 1, frame.high + 1
    return True


@inner
def _branch(board: Board, state: Any, frame: Any) -> bool:
    """Takes the decision's next branch, if it has one: each buffer in turn, and then none."""
    count, low, high = len(board.size), frame.low, frame.high
    chosen, chosen_rank = UNPLACED, SKY
    for buffer in range(count):
        first, end = board.first[buffer], board.end[buffer]
        if board.offset[buffer] == UNPLACED and low <= first <= frame.section < end <= high:
            top, flush = frame.floor + 2 * board.size[buffer], 0
            if first == low:
                flush += 1 + (low > 0 and board.floor[low - 1] == top)
            if end == high:
                flush += 1 + (high < len(board.floor) and board.floor[high] == top)
            rank = (4 - min(flush, state.flush_first)) * count + buffer
            if frame.rank < rank < chosen_rank:
                chosen, chosen_rank = buffer, rank
    if chosen != UNPLACED:
        frame.start, frame.stop = board.first[chosen], board.end[chosen]
        floor = frame.floor + 2 * board.size[chosen]
        board.offset[chosen] = frame.floor >> 1
        state.placed += 1
    elif frame.rank == SKY or frame.raised == frame.floor:
        return False
    elif frame.section == NO_SECTION:
        frame.start, frame.stop, floor = low, high, frame.raised
    else:
        frame.start, frame.stop, floor = frame.section, frame.section + 1, frame.raised
    frame.buffer, frame.rank = chosen, chosen_rank
    for section in range(frame.start, frame.stop):
        board.floor[section] = floor
    return True
