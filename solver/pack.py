"""Gives buffers offsets so that those alive together do not overlap. Plain arrays only."""

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

# Another order is not tried once the waste is below this.
GOOD_WASTE = 0.002


def pack(first: Integers, last: Integers, size: Integers) -> Integers:
    """Buffer i is alive from `first[i]` through `last[i]`. Tries a few greedy orders."""
    if not len(size):
        return size
    change = np.zeros(int(last.max()) + 2, dtype=np.int64)
    np.add.at(change, first, size)
    np.add.at(change, last + 1, -size)
    load = change.cumsum()
    fullest = int(load.argmax())
    length = last - first + 1
    is_away = (first > fullest) | (last < fullest)
    orders = (
        # What is alive at the peak lies without a gap, stacked so that the top goes first.
        (first, np.where(is_away, -size, -last), is_away),
        (-length, -size),
        (-size, -length),
        (first, np.where(is_away, -length, first), is_away),
        (first, -size.astype(float) * length),
    )
    best = None
    for keys in orders:
        offsets = _place(first, last, size, np.lexsort(keys))
        if best is None or (offsets + size).max() < (best + size).max():
            best = offsets
        if (best + size).max() <= load[fullest] * (1 + GOOD_WASTE):
            break
    assert best is not None
    return best


def _place(first: Integers, last: Integers, size: Integers, order: Integers) -> Integers:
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
