"""Array types, and operations on runs of different lengths that lie end to end."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]

CHUNK = 2**16


def starts_of(lengths: NDArray[Any]) -> Ints:
    """Where each run starts, and then where the last one ends."""
    starts = np.zeros(len(lengths) + 1, dtype=np.int64)
    np.cumsum(lengths, out=starts[1:])
    return starts


def owners_of(starts: Ints) -> Ints:
    """The run that each entry belongs to."""
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def ranges(begins: Ints, lengths: Ints) -> Ints:
    """The ranges from each beginning, end to end."""
    starts = starts_of(lengths)
    return np.repeat(begins - starts[:-1], lengths) + np.arange(starts[-1])


def chunks(lengths: Ints) -> list[Ints]:
    """The runs' numbers, in groups that are small enough to spell out entry by entry."""
    groups = np.cumsum(lengths) // CHUNK
    return np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(groups)) + 1)


def least_of(values: NDArray[Any], starts: Ints) -> NDArray[Any]:
    """The least entry of each run. No run may be empty."""
    return np.minimum.reduceat(values, starts[:-1])


def most_of(values: NDArray[Any], starts: Ints) -> NDArray[Any]:
    return np.maximum.reduceat(values, starts[:-1])


def best_of(values: NDArray[Any], starts: Ints) -> Ints:
    """The place within each run of its first greatest entry."""
    is_best = values == np.repeat(most_of(values, starts), np.diff(starts))
    places = np.flatnonzero(is_best)
    return places[np.searchsorted(places, starts[:-1])] - starts[:-1]


def profile(spans: Ints, sizes: NDArray[Any], length: int) -> NDArray[Any]:
    """The total size at each of `length` moments, of half-open spans."""
    change = np.zeros(length + 1, dtype=sizes.dtype)
    np.add.at(change, spans[:, 0], sizes)
    np.subtract.at(change, spans[:, 1], sizes)
    return np.cumsum(change[:-1])
