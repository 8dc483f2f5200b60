"""A first answer in plain numpy, which is there before the annealing kernel has been compiled."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from meshplan.solver.engines.arrays import Ints
from meshplan.solver.engines.sequence.problem import Found, SequencingProblem

CANDIDATES = 12
# A trial costs as much as its runs and reads, plus a constant. A pass takes at most about 0.1 s.
MOST_WORK, TRIAL_WORK = 1_000_000, 1_000
# Each pass weighs a repeat's gain against this power of its cost.
THRIFTS = (1.0, 0.5, 0.0)


def greedy_answers(problem: SequencingProblem, budget: int) -> Iterator[Found]:
    """A few answers that keep the nodes' order. They may be over the budget."""
    for thrift in THRIFTS:
        yield Found.of(problem, _pruned(problem, _repeated(problem, budget, thrift), budget))


def _repeated(problem: SequencingProblem, budget: int, thrift: float) -> Ints:
    """Adds one repeat after another, each time the one that takes most overflow away."""
    runs = np.arange(len(problem.cost))
    trials_left = MOST_WORK // (TRIAL_WORK + len(runs) + len(problem.read))
    while trials_left > 0 and (before := _overflow(problem, runs, budget)):
        places, makers = _candidates(problem, runs)
        trials = [np.insert(runs, *pair) for pair in zip(places, makers, strict=True)]
        gains = np.array([before - _overflow(problem, trial, budget) for trial in trials])
        if not (gains > 0).any():
            break
        runs = trials[int(np.argmax(gains / _prices(problem, makers) ** thrift))]
        trials_left -= CANDIDATES
    return runs


def _pruned(problem: SequencingProblem, runs: Ints, budget: int) -> Ints:
    """The runs without the repeats that later ones have made needless, dearest first."""
    repeats = np.setdiff1d(np.arange(len(runs)), np.unique(runs, return_index=True)[1])
    is_kept = np.ones(len(runs), bool)
    for place in repeats[np.argsort(-problem.cost[runs[repeats]], kind="stable")]:
        is_kept[place] = False
        is_kept[place] = _overflow(problem, runs[is_kept], budget) > 0
    return runs[is_kept]


def _overflow(problem: SequencingProblem, runs: Ints, budget: int) -> float:
    return float(np.maximum(problem.loads(runs) - budget, 0).sum(dtype=float))


def _candidates(problem: SequencingProblem, runs: Ints) -> tuple[Ints, Ints]:
    """For values that wait in memory at the peak: where they are read next, and their makers."""
    peak_at = int(problem.loads(runs).argmax())
    next_read, next_made = np.full((2, len(problem.size)), len(runs))
    for moments, lists in ((next_read, problem.reads), (next_made, problem.makes)):
        at, values = lists.joined(runs[peak_at:])
        np.minimum.at(moments, values, peak_at + at)
    may_repeat = (np.bincount(runs) < problem.most_runs)[problem.maker]
    waiting = np.flatnonzero((peak_at < next_read) & (next_read < next_made) & may_repeat)
    worth = problem.size[waiting] / _prices(problem, problem.maker[waiting])
    best = waiting[np.argsort(-worth * (next_read[waiting] - peak_at), kind="stable")[:CANDIDATES]]
    return next_read[best], problem.maker[best]


def _prices(problem: SequencingProblem, nodes: Ints) -> NDArray[np.float64]:
    """Costs, kept above zero."""
    return problem.cost[nodes] + 1e-9 * (float(problem.cost.max()) or 1.0)
