"""The best answer and the best bound so far, both in the problem's exact numbers."""

import math
from collections.abc import Callable

from meshplan.solver.choose.arrays import Ints
from meshplan.solver.choose.network import EXACT, offset_of
from meshplan.solver.choose.problem import Choice, Problem

# Covers the rounding of sums that are too large to be exact.
ROUNDING = 1e-9


class Incumbent:
    """Takes and gives costs as a network counts them."""

    def __init__(self, problem: Problem, on_improve: Callable[[Choice], None] | None) -> None:
        self._problem, self._on_improve = problem, on_improve
        self._offset = offset_of(problem)
        self.choice = Choice(None, None, self._offset, None)

    @property
    def cost(self) -> float:
        return math.inf if self.choice.cost is None else float(self.choice.cost - self._offset)

    @property
    def bound(self) -> float:
        return float(self.choice.bound - self._offset)

    @property
    def is_proved(self) -> bool:
        return self.choice.is_infeasible or self.choice.cost == self.choice.bound

    def offer(self, labels: Ints) -> None:
        cost = self._problem.cost_of(labels)
        if cost is None or (self.choice.cost is not None and cost >= self.choice.cost):
            return
        peak = self._problem.peak_of(labels)
        if self._problem.limit is None or peak <= self._problem.limit:
            self._publish(self.choice._replace(labels=labels.copy(), cost=cost, peak=peak))

    def raise_bound(self, bound: float) -> None:
        """Takes a bound on the labellings that fit and are better than the best so far."""
        bound = min(bound, self.cost)
        if bound == math.inf:
            self._publish(self.choice._replace(is_infeasible=True))
            return
        whole = math.ceil(bound if bound < EXACT else bound * (1 - ROUNDING)) + self._offset
        if whole > self.choice.bound:
            self._publish(self.choice._replace(bound=whole))

    def _publish(self, choice: Choice) -> None:
        self.choice = choice
        if self._on_improve and not choice.is_infeasible:
            self._on_improve(choice)
