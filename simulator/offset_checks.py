"""Checks offsets for a list of buffers, plainly, and sharing no code with the search."""

from bisect import bisect_left
from collections.abc import Sequence

from meshplan.schemas.errors import InvalidPlanError
from meshplan.schemas.public import BufferList


def check_offsets(problem: BufferList, offsets: Sequence[int]) -> int:
    """Returns the height, or raises an `InvalidPlanError`."""
    if len(offsets) != len(problem.buffers) or min(offsets, default=0) < 0:
        raise InvalidPlanError("The answer does not give each buffer an offset of 0 or more.")
    events, height = [], 0
    for buffer, offset in zip(problem.buffers, offsets, strict=True):
        span = (offset, offset + buffer.size, buffer.id)
        height = max(height, offset + buffer.size)
        if buffer.size:
            events += [(buffer.lower, True, span), (buffer.upper, False, span)]
    alive: list[tuple[int, int, str]] = []
    for moment, is_birth, span in sorted(events):
        place = bisect_left(alive, span)
        if not is_birth:
            del alive[place]
            continue
        for low, top, name in alive[max(place - 1, 0) : place + 1]:
            if low < span[1] and span[0] < top:
                raise InvalidPlanError(f"Buffers {name!r} and {span[2]!r} overlap at {moment}.")
        alive.insert(place, span)
    return height
