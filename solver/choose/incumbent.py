"""The best answer and the best bound so far, both in the problem's exact numbers."""

import math
from collections.abc import Callable

from meshplan.solver.choose.network import EXACT, offset_of
from meshplan.solver.choose.problem import Choice, Problem
from meshplan.solver.engines.arrays import Ints

# Covers the rounding of sums that are too large to be exact.
ROUNDING = 1e-9


class Incumbent:
    """Takes and gives costs as a network counts them."""

    def __init__(self, problem: Problem, on_improve: Callable[[Choice], None] | None) -> None:
        self._problem, self._on_improve = problem, on_improve
        self._offset = offset_of(problem)
        dearest = [
            max(int(costs.max(initial=0)), 0) for costs in (problem.costs, problem.pair_costs)
        ]
        self._ceiling = dearest[0] * len(problem.intervals) + dearest[1] * len(problem.edges)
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

    def offer(self, labels: Ints) -> bool:
        """Keeps labels that fit and are better, and says whether it did."""
        cost = self._problem.cost_of(labels)
        if cost is None or (self.choice.cost is not None and cost >= self.choice.cost):
            return False
        peak = self._problem.peak_of(labels)
        if self._problem.limit is not None and peak > self._problem.limit:
            return False
        self._publish(self.choice._replace(labels=labels.copy(), cost=cost, peak=peak))
        return True

    def raise_bound(self, bound: float) -> None:
        """Takes a bound on the labellings that fit and are better than the best so far."""
        bound = min(bound, self.cost)
        if bound * (1 - ROUNDING) > self._ceiling - self._offset:
            self._publish(self.choice._replace(is_infeasible=True))
            return
        whole = math.ceil(bound if bound < EXACT else bound * (1 - ROUNDING)) + self._offset
        if whole > self.choice.bound:
            self._publish(self.choice._replace(bound=whole))

    def _publish(self, choice: Choice) -> None:
        self.choice = choice
        if self._on_improve and not choice.is_infeasible:
            self._on_improve(choice)
