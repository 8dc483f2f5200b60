"""Searches for a packing within one capacity: part by part, with restarts, on every lane."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from meshplan.solver.engines.arrays import Ints
from meshplan.solver.engines.pack.descent import (
    FRAME,
    IMPOSSIBLE,
    PACKED,
    PAUSED,
    STATE,
    UNPLACED,
    Board,
    descend,
)
from meshplan.solver.engines.pack.lifetimes import Lifetimes
from meshplan.solver.engines.rounds import ROUND_WORK, Rounds

DEAD_ENDS_PER_RESTART = 150
ORDER_NOISE = 0.3
# The work of a node of the search, per buffer and per section of a buffer; and that of a restart.
BUFFER_WORK, CELL_WORK, RESTART_WORK = 1.5e-8, 3e-10, 2e-4


class _Component(NamedTuple):
    """Buffers that can be packed on their own, from the height `base` up."""

    members: Ints
    base: int


class PackingAttempt:
    """A search for one capacity, which keeps whatever part of `start` is within it."""

    def __init__(
        self, whole: Lifetimes, start: Ints, capacity: int, rng: np.random.Generator
    ) -> None:
        self.offsets, self.capacity = start.copy(), capacity
        self.is_impossible = False
        self._whole, self._rng = whole, rng
        self._parts = self._split()
        self._lanes: list[_Descent] = []

    @property
    def is_packed(self) -> bool:
        return not self._parts

    def advance(self, rounds: Rounds) -> None:
        members, base = self._parts[-1]
        if not self._lanes:
            lifetimes = self._lifetimes(members)
            generators = self._rng.spawn(rounds.workers)
            self._lanes = [_Descent(lifetimes, self.capacity - base, rng) for rng in generators]
        outcomes = rounds.run([lane.advance for lane in self._lanes])
        self.is_impossible = IMPOSSIBLE in outcomes
        if PACKED in outcomes:
            self.offsets[members] = base + self._lanes[outcomes.index(PACKED)].offsets
            self._parts.pop()
            self._lanes = []

    def _lifetimes(self, members: Ints) -> Lifetimes:
        whole = self._whole
        return Lifetimes(whole.first[members], whole.last[members], whole.size[members])

    def _split(self) -> list[_Component]:
        """Moves buffers that are always alive to the bottom, and cuts where none crosses."""
        offsets, parts, pending = self.offsets, [], [_Component(np.arange(len(self.offsets)), 0)]
        while pending:
            members, base = pending.pop()
            lifetimes = self._lifetimes(members)
            if lifetimes.height(offsets[members]) <= self.capacity:
                continue
            is_constant = lifetimes.last - lifetimes.first + 1 == lifetimes.sections
            if is_constant.any():
                stack, rest = members[is_constant], members[~is_constant]
                stack = stack[np.argsort(offsets[stack])]
                below = np.concatenate(([0], self._whole.size[stack].cumsum()))
                offsets[rest] += below[-1] - below[np.searchsorted(offsets[stack], offsets[rest])]
                offsets[stack] = base + below[:-1]
                pending.append(_Component(rest, base + int(below[-1])))
                continue
            order = np.argsort(lifetimes.first, kind="stable")
            reach = np.maximum.accumulate(lifetimes.last[order])
            cuts = np.flatnonzero(lifetimes.first[order][1:] > reach[:-1]) + 1
            if len(cuts):
                pending += [_Component(piece, base) for piece in np.split(members[order], cuts)]
            else:
                parts.append(_Component(members, base))
        return parts


class _Descent:
    """One lane's search. Each restart has new preferences, and inherits the dead ends' blame."""

    def __init__(self, lifetimes: Lifetimes, capacity: int, rng: np.random.Generator) -> None:
        self._lifetimes, self._rng = lifetimes, rng
        self._length = lifetimes.last - lifetimes.first + 1
        load = np.append(lifetimes.load, 0)
        self._fullest = np.maximum.reduceat(load, lifetimes.spans.ravel())[::2]
        self._node_work = BUFFER_WORK * len(self._length) + CELL_WORK * int(self._length.sum())
        self._frames = np.zeros(len(self._length), FRAME)
        self._blame = np.zeros(lifetimes.sections)
        self._states = np.zeros(1, STATE)
        self._states["capacity"], self._states["blame"] = capacity, 1.0
        self._patience = _luby()
        self._restart()

    @property
    def offsets(self) -> Ints:
        return self._board.offset[np.argsort(self._order)]

    def advance(self) -> int:
        work, nodes = 0.0, min(DEAD_ENDS_PER_RESTART, 1 + int(ROUND_WORK / self._node_work))
        while work < ROUND_WORK:
            outcome = descend(self._board, self._frames, self._states, nodes, self._dead_ends)
            if outcome != PAUSED:
                return outcome
            work += nodes * self._node_work + RESTART_WORK / 10
            if self._states["dead_ends"][0] >= self._dead_ends:
                work += RESTART_WORK
                self._restart()
            elif self._states["depth"][0] == len(self._frames):
                self._frames = np.concatenate((self._frames, self._frames))
        return PAUSED

    def _restart(self) -> None:
        lifetimes, rng, state = self._lifetimes, self._rng, self._states[0]
        length = self._length * rng.lognormal(0, ORDER_NOISE, len(self._length))
        orders = ((-length,), (-length * lifetimes.size,), (-length, -self._fullest))
        self._order = order = np.lexsort(orders[rng.integers(len(orders))])
        state["depth"] = state["placed"] = state["dead_ends"] = 0
        state["tight_first"] = (0, 100, 100)[rng.integers(3)]
        state["low_first"] = (0, 0, 30, 10_000)[rng.integers(4)]
        state["flush_first"] = (0, 2, 4)[rng.integers(3)]
        self._dead_ends = DEAD_ENDS_PER_RESTART * next(self._patience)
        floor, unplaced, crossing, takers = np.zeros((4, lifetimes.sections), np.int64)
        self._board = Board(
            first=lifetimes.first[order],
            end=lifetimes.last[order] + 1,
            size=lifetimes.size[order],
            offset=np.full(len(order), UNPLACED),
            lowest=np.zeros_like(order),
            by_lowest=np.arange(len(order)),
            floor=floor,
            unplaced=unplaced,
            crossing=crossing,
            takers=takers,
            blame=self._blame,
        )


def _luby() -> Iterator[int]:
    """1, 1, 2, 1, 1, 2, 4, ...: as much time in runs of each length."""
    for index in count(1):
        yield from (1 << power for power in range((index & -index).bit_length()))
