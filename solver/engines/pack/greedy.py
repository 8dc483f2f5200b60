"""Fast packings without search, in plain Python and numpy."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from meshplan.solver.engines.arrays import Ints
from meshplan.solver.engines.pack.lifetimes import SKY, Lifetimes

# First fit takes quadratic time, so it is kept for this much waste among this few buffers.
GOOD_WASTE = 0.002
MOST_BUFFERS_TO_FIT = 10_000
# In a hurry, its orders are tried only while they place this many buffers in all.
HURRIED_PLACEMENTS = 12_000


def pack_greedily(lifetimes: Lifetimes, is_hurried: bool = False) -> Ints:
    """The lowest of a few packings. Sizes are positive, and there is at least one buffer."""
    good_height = lifetimes.peak * (1 + GOOD_WASTE)
    best = _lowest(lifetimes, _sweeps(lifetimes), good_height if is_hurried else lifetimes.peak)
    if lifetimes.height(best) <= good_height or len(best) > MOST_BUFFERS_TO_FIT:
        return best
    fits = islice(_first_fits(lifetimes), HURRIED_PLACEMENTS // len(best) if is_hurried else None)
    return _lowest(lifetimes, chain([best], fits), good_height)


def _lowest(lifetimes: Lifetimes, packings: Iterator[Ints], good_height: float) -> Ints:
    best = next(packings)
    while lifetimes.height(best) > good_height and (offsets := next(packings, None)) is not None:
        best = min(best, offsets, key=lifetimes.height)
    return best


def _sweeps(lifetimes: Lifetimes) -> Iterator[Ints]:
    """Stacks what is alive at the peak, so that the top goes first, and works outwards."""
    first, last, size = lifetimes.first, lifetimes.last, lifetimes.size
    fullest = int(lifetimes.load.argmax())
    at_peak = np.flatnonzero((first <= fullest) & (last >= fullest))
    for hugs in (True, False):
        for keys in ((first, -last), (-last, first), (first - last,)):
            stack = at_peak[np.lexsort([key[at_peak] for key in keys])]
            offsets = np.zeros_like(size)
            offsets[stack] = size[stack].cumsum() - size[stack]
            _sweep(first - fullest, last - fullest, size, offsets, lifetimes.peak, hugs)
            _sweep(fullest - last, fullest - first, size, offsets, lifetimes.peak, hugs)
            yield offsets


def _first_fits(lifetimes: Lifetimes) -> Iterator[Ints]:
    first, last, size = lifetimes.first, lifetimes.last, lifetimes.size
    fullest, length = lifetimes.load.argmax(), last - first + 1
    is_away = (first > fullest) | (last < fullest)
    for keys in (
        (first, np.where(is_away, -size, -last), is_away),
        (-length, -size),
        (-size, -length),
        (first, np.where(is_away, -length, first), is_away),
        (first, -size.astype(float) * length),
    ):
        yield _first_fit(first, last, size, np.lexsort(keys))


def _sweep(first: Ints, last: Ints, size: Ints, offsets: Ints, peak: int, hugs: bool) -> None:
    """Walks on from time 0, which is full, giving each newborn the smallest gap that it fits.

    If it `hugs`, a buffer takes that end of its gap whose neighbour lives longer.
    """
    born, dying = np.flatnonzero(first > 0), np.flatnonzero(last >= 0)
    moments = np.concatenate((2 * first[born], 2 * last[dying] + 1))
    order = np.lexsort((np.concatenate((-last[born], dying)), moments))
    events = np.concatenate((born, ~dying))[order].tolist()
    lows, sizes, lasts = offsets.tolist(), size.tolist(), last.tolist()

    gaps = [(SKY - peak, peak)]
    gap_top, gap_bottom = {peak: SKY}, {SKY: peak}
    stack = np.flatnonzero((first <= 0) & (last >= 0)).tolist()
    death_below = {0: SKY} | {lows[index] + sizes[index]: lasts[index] for index in stack}
    death_above = {SKY: -1} | {lows[index]: lasts[index] for index in stack}
    for event in events:
        if event >= 0:
            need = sizes[event]
            _, low = gaps.pop(bisect_left(gaps, (need,)))
            top = gap_top.pop(low)
            del gap_bottom[top]
            if hugs and death_above[top] > death_below[low]:
                offset = top = top - need
            else:
                offset, low = low, low + need
            lows[event] = offset
            death_above[offset] = death_below[offset + need] = lasts[event]
        else:
            low = lows[~event]
            top = low + sizes[~event]
            if low in gap_bottom:
                end, low = low, gap_bottom.pop(low)
                del gaps[bisect_left(gaps, (end - low, low))]
            if top in gap_top:
                start, top = top, gap_top.pop(top)
                del gaps[bisect_left(gaps, (top - start, start))]
        if low < top:
            gap_top[low], gap_bottom[top] = top, low
            insort(gaps, (top - low, low))
    offsets[:] = lows


def _first_fit(first: Ints, last: Ints, size: Ints, order: Ints) -> Ints:
    """Puts each buffer in turn into the lowest gap that it fits."""
    first, last, size = first[order], last[order], size[order]
    low = np.zeros(len(size), dtype=np.int64)
    for index in range(1, len(size)):
        rivals = np.flatnonzero((first[:index] <= last[index]) & (last[:index] >= first[index]))
        if len(rivals):
            # Sorted apart, the k-th end and the next start still bound every free gap.
            starts, ends = np.sort(low[rivals]), np.sort(low[rivals] + size[rivals])
            floors = np.concatenate(([0], ends))
            fits = np.flatnonzero(starts - floors[:-1] >= size[index])
            low[index] = floors[fits[0] if len(fits) else -1]
    offsets = np.empty_like(low)
    offsets[order] = low
    return offsets
