"""Anneals in cycles of growing length, until the bound is met or the search has long stalled."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from meshplan.solver.engines.arrays import Ints
from meshplan.solver.engines.clock import Clock
from meshplan.solver.engines.rounds import Rounds
from meshplan.solver.engines.sequence.bounds import CutBounds
from meshplan.solver.engines.sequence.greedy import greedy_answers
from meshplan.solver.engines.sequence.problem import Found, SequencingProblem

FIRST_CYCLE_WORK_PER_NODE, CYCLE_GROWTH = 2e-4, 3.0
# A cycle takes at most this share of what is left, so that it can cool down in time.
LAST_CYCLE_SHARE = 0.85
# A search has stalled at this many times the work that its best took, plus an allowance.
STALL_RATIO, STALL_WORK_PER_NODE = 4, 0.04
# Below the least peak, this much work goes into finding a budget that will do, in such steps.
REFUSAL_WORK, PEAK_STEP = 4.0, 0.05
ROUNDING = 1e-12


class Sequenced(NamedTuple):
    """The cheapest runs found within the budget; or, if `peak` is above it, the leanest.

    Nothing within the budget costs less than `cost_bound`, and no peak is below `peak_bound`.
    """

    runs: Ints
    cost: float
    peak: int
    cost_bound: float
    peak_bound: int


def sequence(
    problem: SequencingProblem,
    budget: int,
    *,
    seconds: float,
    workers: int = 1,
    seed: int = 0,
    work_limit: float | None = None,
    on_improve: Callable[[Sequenced], None] | None = None,
) -> Sequenced:
    """Searches for the cheapest runs within a budget. A budget of 0 asks for the least peak."""
    with Rounds(Clock.start(seconds, work_limit), workers) as rounds:
        search = _Sequencer(problem, budget, on_improve)
        if not search.is_proved and problem.most_runs.max() > 1:
            search.repeat_greedily()
        if not search.is_proved and not rounds.clock.is_up:
            search.anneal(rounds, np.random.default_rng(seed))
        return search.result


class _Sequencer:
    def __init__(
        self,
        problem: SequencingProblem,
        budget: int,
        on_improve: Callable[[Sequenced], None] | None,
    ) -> None:
        self._problem, self._budget, self._on_improve = problem, budget, on_improve
        plain, bounds = Found.of(problem, np.arange(len(problem.cost))), CutBounds(problem)
        self._peak_bound, self._is_refused = bounds.peak, budget < bounds.peak
        self._cost_bound = math.inf if self._is_refused else bounds.cost(budget)
        self._keep(plain)

    @property
    def is_proved(self) -> bool:
        best = self._best
        if self._is_refused:
            return best.peak <= self._peak_bound
        return best.peak <= self._budget and best.cost <= self._cost_bound * (1 + ROUNDING)

    @property
    def result(self) -> Sequenced:
        is_cheapest = self.is_proved and not self._is_refused
        cost_bound = self._best.cost if is_cheapest else self._cost_bound
        return Sequenced(*self._best, cost_bound, self._peak_bound)

    def repeat_greedily(self) -> None:
        self._offer(greedy_answers(self._problem, max(self._budget, self._peak_bound)))

    def anneal(self, rounds: Rounds, rng: np.random.Generator) -> None:
        # Importing numba takes half a second.
        from meshplan.solver.engines.sequence.chain import AnnealingChain

        count = len(self._problem.cost)
        chains = [AnnealingChain(self._problem, own) for own in rng.spawn(rounds.workers)]
        clock, last_work = rounds.clock, REFUSAL_WORK if self._is_refused else math.inf
        if clock.counts_work:
            clock = clock.lasting(min(clock.left, last_work))
        sharers = len(chains) if clock.counts_work else 1
        cycles, improved_at = 0, 0.0
        while not (clock.is_up or clock.work >= last_work or self.is_proved):
            best, target = self._best, self._budget
            if self._is_refused:
                target = max(self._peak_bound, int(best.peak * (1 - PEAK_STEP)))
            has_stalled = clock.work > STALL_RATIO * improved_at + STALL_WORK_PER_NODE * count
            if has_stalled and (self._is_refused or best.peak <= target):
                return
            for chain in chains:
                if chain.is_cold:
                    growth = CYCLE_GROWTH ** min(cycles / max(len(chains), 2), 20)
                    work = FIRST_CYCLE_WORK_PER_NODE * count * growth
                    most_work = LAST_CYCLE_SHARE * clock.left / sharers
                    start = best.runs if cycles >= len(chains) else np.arange(count)
                    chain.reheat(start, cycles, most_work if 2 * work > most_work else work)
                    cycles += 1
            cost_to_beat = best.cost if best.peak <= target else math.inf
            found = rounds.run([partial(chain.advance, target, cost_to_beat) for chain in chains])
            if self._offer(found):
                improved_at = clock.work

    def _offer(self, found: Iterable[Found]) -> bool:
        """Whether one of them is the new best."""
        before = self._best
        best = min(before, *found, key=lambda one: (max(one.peak, self._budget), one.cost))
        if best is not before:
            self._keep(best)
        return best is not before

    def _keep(self, best: Found) -> None:
        self._best = best
        if self._on_improve:
            self._on_improve(self.result)
