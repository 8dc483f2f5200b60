"""The sequencing problem, on plain arrays."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


class Lists(NamedTuple):
    """List i is `items[start[i] : start[i + 1]]`."""

    start: Integers
    items: Integers

    @classmethod
    def grouped(cls, keys: Integers, items: Integers, count: int) -> Self:
        order = np.argsort(keys, kind="stable")
        return cls(np.searchsorted(keys[order], np.arange(count + 1)), items[order])

    def at(self, key: int) -> Integers:
        return self.items[self.start[key] : self.start[key + 1]]

    def joined(self, keys: Integers) -> tuple[Integers, Integers]:
        """For each item of these lists in turn: its list's place in `keys`, and the item."""
        lengths = np.diff(self.start)[keys]
        place = np.repeat(np.arange(len(keys)), lengths)
        shift = self.start[keys] - (lengths.cumsum() - lengths)
        return place, self.items[np.arange(len(place)) + shift[place]]


@dataclass(frozen=True, eq=False)
class Problem:
    """Nodes make values and read them. They are numbered in an order in which they can run.

    A value is in memory from the run that makes it through the last run that reads it before it
    is made again. So a workspace is a value that nothing reads, and a value of size 0 only
    orders its maker before its readers.
    """

    cost: NDArray[np.float64]
    most_runs: Integers
    maker: Integers  # By value, as is `size`.
    size: Integers
    reader: Integers  # Node `reader[i]` reads value `read[i]`. No pair is given twice.
    read: Integers
    keeps_order: bool = False  # The nodes' first runs must come in the order of their numbers.

    @cached_property
    def makes(self) -> Lists:
        return Lists.grouped(self.maker, np.arange(len(self.maker)), len(self.cost))

    @cached_property
    def reads(self) -> Lists:
        return Lists.grouped(self.reader, self.read, len(self.cost))

    @cached_property
    def readers(self) -> Lists:
        return Lists.grouped(self.read, self.reader, len(self.maker))

    def loads(self, runs: Integers) -> Integers:
        """The memory in use at each of these runs of nodes."""
        made_at, made = self.makes.joined(runs)
        read_at, read = self.reads.joined(runs)
        # Sorted by value and then by time, each making is followed by its reads.
        at, value = np.concatenate((made_at, read_at)), np.concatenate((made, read))
        order = np.argsort(value * len(runs) + at)
        last = order[np.roll(order < len(made), -1)]
        change = np.zeros(len(runs) + 1, dtype=np.int64)
        np.add.at(change, made_at, self.size[made])
        np.add.at(change, at[last] + 1, -self.size[value[last]])
        return change.cumsum()[:-1]


class Found(NamedTuple):
    runs: Integers
    cost: float
    peak: int

    @classmethod
    def of(cls, problem: Problem, runs: Integers) -> Self:
        return cls(runs, math.fsum(problem.cost[runs]), int(problem.loads(runs).max()))
