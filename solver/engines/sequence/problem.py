"""The sequencing problem, on plain arrays."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from meshplan.solver.engines.arrays import Ints


class Lists(NamedTuple):
    """Lists that lie end to end: list i is `items[start[i] : start[i + 1]]`."""

    start: Ints
    items: Ints

    @classmethod
    def grouped(cls, keys: Ints, items: Ints, count: int) -> Self:
        order = np.argsort(keys, kind="stable")
        return cls(np.searchsorted(keys[order], np.arange(count + 1)), items[order])

    def at(self, key: int) -> Ints:
        return self.items[self.start[key] : self.start[key + 1]]

    def joined(self, keys: Ints) -> tuple[Ints, Ints]:
        """For each item of these lists in turn: its list's place in `keys`, and the item."""
        lengths = np.diff(self.start)[keys]
        place = np.repeat(np.arange(len(keys)), lengths)
        shift = self.start[keys] - (lengths.cumsum() - lengths)
        return place, self.items[np.arange(len(place)) + shift[place]]


@dataclass(frozen=True, eq=False)
class SequencingProblem:
    """Nodes that make values and read them, numbered in an order in which they can run.

    A value is in memory from the run that makes it through the last run that reads it before it is
    made again. So a workspace is a value that nothing reads, and a value of size 0 only orders its
    maker before its readers.
    """

    cost: NDArray[np.float64]
    most_runs: Ints
    maker: Ints  # By value, as is `size`.
    size: Ints
    reader: Ints  # Node `reader[i]` reads value `read[i]`. No pair is given twice.
    read: Ints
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

    @cached_property
    def made_size(self) -> Ints:
        """The total size of each node's values."""
        sizes = np.zeros(len(self.cost), np.int64)
        np.add.at(sizes, self.maker, self.size)
        return sizes

    def loads(self, runs: Ints) -> Ints:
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
    """A sequence of runs, with its cost and its peak."""

    runs: Ints
    cost: float
    peak: int

    @classmethod
    def of(cls, problem: SequencingProblem, runs: Ints) -> Self:
        return cls(runs, math.fsum(problem.cost[runs]), int(problem.loads(runs).max()))
