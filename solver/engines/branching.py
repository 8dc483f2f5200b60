"""Branching on a relaxation, one node at a time, so that the caller can add cuts between."""

import heapq
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from meshplan.solver.engines.arrays import Floats
from meshplan.solver.engines.clock import Clock
from meshplan.solver.engines.relaxation import Ranges, Relaxation

# A value this near to a whole number counts as whole.
INTEGRALITY = 1e-4
# In the product of two gains, one of nothing counts as this share of the other.
LEAST_GAIN_SHARE = 0.02
MOST_DIVES = 4


@dataclass(frozen=True, order=True)
class _Branch:
    """Some ranges, and their optimum when the relaxation had so many `rows`."""

    bound: float
    ranges: Ranges = field(compare=False)
    point: Floats | None = field(compare=False)
    rows: int = field(compare=False)


def dive(
    relaxation: Relaxation,
    stakes: Mapping[int, float],
    clock: Clock,
    patience: Clock,
    cutoff: Callable[[], float],
) -> Iterator[Floats]:
    """The whole points of a few dives, each from the lowest branch that the others have left.

    Each step splits the variable in `stakes` whose fraction has the most at stake, and follows the
    better half. No dive begins once `patience` is up. If `clock` runs out on the way down, the
    point that was reached is given.
    """
    variables, weights = np.fromiter(stakes, np.int64), np.fromiter(stakes.values(), float)

    def solved(ranges: Ranges) -> _Branch:
        bound, point, _, _ = relaxation.solve(clock, ranges)
        return _Branch(math.inf if point is None else bound, ranges, point, relaxation.row_count)

    left, dives = [solved({})], 0
    while left and dives < MOST_DIVES:
        branch = heapq.heappop(left)
        if branch.rows != relaxation.row_count:
            branch = solved(branch.ranges)
        while (point := branch.point) is not None and branch.bound < cutoff():
            doubts = _doubts(point[variables])
            if clock.is_up or not doubts.any():
                yield point
                dives += 1
                if branch.rows != relaxation.row_count:  # A new cut may allow something near it.
                    heapq.heappush(left, branch)
                break
            variable = int(variables[(doubts * (weights + 1)).argmax()])
            branch, other = sorted(map(solved, _halves(relaxation, branch.ranges, variable, point)))
            heapq.heappush(left, other)
        if patience.is_up:
            return


def _doubts(values: Floats) -> Floats:
    """How far each value is from a whole number, or 0 if it counts as whole."""
    distances = np.abs(values - values.round())
    return np.where(distances > INTEGRALITY, distances, 0.0)


def _halves(relaxation: Relaxation, ranges: Ranges, variable: int, point: Floats) -> list[Ranges]:
    low, high = ranges.get(variable, relaxation.range_of(variable))
    below = math.floor(point[variable])
    return [ranges | {variable: (low, below)}, ranges | {variable: (below + 1, high)}]


class Tree:
    """The open branches of a search that raises the bound: it always splits the lowest.

    It branches on the variables in `stakes`. Of those that it has not tried before, each node tries
    `trials` with the most at stake; the others are judged by what they gained last time.
    """

    def __init__(self, relaxation: Relaxation, stakes: Mapping[int, float], trials: int) -> None:
        self._relaxation, self._trials = relaxation, trials
        self._variables = np.fromiter(stakes, dtype=np.int64)
        self._stakes = np.fromiter(stakes.values(), dtype=float)
        # For each variable, the gain of the bound per unit by which it was moved down, and up.
        self._rates = np.full((2, len(stakes)), np.nan)
        self._open = [_Branch(-math.inf, {}, None, rows=-1)]

    @property
    def bound(self) -> float:
        return self._open[0].bound

    def grow(self, clock: Clock, cutoff: float) -> tuple[Floats | None, bool]:
        """Takes up the lowest branch. Returns its point, and whether only a cut can raise it."""
        branch = heapq.heappop(self._open)
        if branch.rows != self._relaxation.row_count:
            heapq.heappush(self._open, self._solved(branch, branch.ranges, clock))
            return None, False
        children = (
            [] if branch.point is None else self._children(branch, branch.point, clock, cutoff)
        )
        for each in children or [branch]:
            heapq.heappush(self._open, each)
        return branch.point, not children

    def _children(
        self, branch: _Branch, point: Floats, clock: Clock, cutoff: float
    ) -> list[_Branch]:
        """The two halves that raise the bound most, or none if the point is whole."""
        values = point[self._variables]
        moves = np.stack((values - np.floor(values), np.ceil(values) - values))
        doubts = _doubts(values)
        fractional = np.flatnonzero(doubts)
        is_new = np.isnan(self._rates[0, fractional])
        new, known = fractional[is_new], fractional[~is_new]
        tried = new[np.argsort(-(doubts * self._stakes)[new], kind="stable")][
            : self._trials
        ].tolist()
        if len(known):
            tried.insert(0, known[_score(self._rates[:, known] * moves[:, known]).argmax()])

        best: list[_Branch] = []
        best_score = -1.0
        for at in tried:
            halves = _halves(self._relaxation, branch.ranges, int(self._variables[at]), point)
            children = [self._solved(branch, half, clock) for half in halves]
            gains = np.array([min(child.bound, cutoff) - branch.bound for child in children])
            self._rates[:, at] = gains / moves[:, at]
            if (score := float(_score(gains))) > best_score:
                best, best_score = children, score
            if clock.is_up:
                break
        return best

    def _solved(self, parent: _Branch, ranges: Ranges, clock: Clock) -> _Branch:
        relaxed = self._relaxation.solve(clock, ranges)
        bound = max(parent.bound, relaxed.bound)
        return _Branch(bound, ranges, relaxed.point, self._relaxation.row_count)


def _score(gains: Floats) -> Floats:
    """How good a split is, from the gains of its two halves."""
    less, more = gains.min(axis=0), gains.max(axis=0)
    score: Floats = np.maximum(less, LEAST_GAIN_SHARE * more) * more
    return score
