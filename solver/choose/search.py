"""The order of the engine's steps: reduce, then search for labels and a bound side by side."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from functools import cache

import numpy as np

from meshplan.solver.choose.contraction import Reduced, ReductionStep, reduce
from meshplan.solver.choose.lanes import Lane, Reports, reports
from meshplan.solver.choose.network import EXACT, Network, network_of, offset_of
from meshplan.solver.choose.plain import search_plainly
from meshplan.solver.choose.problem import Choice, Problem
from meshplan.solver.engines import OPTIMAL_GAP
from meshplan.solver.engines.arrays import Ints
from meshplan.solver.engines.clock import Clock

# Kernels that take longer than this to load are being compiled.
LOADING_S = 2.0
# Covers the rounding of sums that are too large to be exact.
ROUNDING = 1e-9


def choose(
    problem: Problem,
    *,
    seconds: float,
    workers: int = 1,
    seed: int = 0,
    work_limit: float | None = None,
    start: Sequence[int] | Ints | None = None,
    on_improve: Callable[[Choice], None] | None = None,
    kernels: bool = True,
) -> Choice:
    """Searches for the cheapest labels that fit, until they are proved or a limit is reached.

    The first search on a machine compiles its kernels, which takes several seconds on another
    thread. Until then it tries greedy labels, and CP-SAT if the problem is small.

    Args:
        problem: The labels' costs and usages, and the limit.
        seconds: The time limit. It is checked between steps of a few passes over the tables.
        workers: The number of threads.
        seed: Of the search's random choices.
        work_limit: A limit on steps, in units of about a second of one core. If it ends the
            search, and the kernels were ready within half of `seconds`, the same seed and number
            of workers give the same answer.
        start: A label per node. The answer is never worse than a start that fits.
        on_improve: Hears of each better answer or bound, on the caller's thread.
        kernels: False keeps to the search that needs none, and never imports numba.

    Returns:
        The best labels found, if any, and a bound on the cost.

    Raises:
        ValueError: `start` does not give each node one of its labels.
    """
    clock, best = Clock.start(seconds, work_limit), _BestChoice(problem, on_improve)
    if start is not None:
        best.offer(_checked(problem, start))
    search, network = _Coordinator(best, clock, workers, seed), network_of(problem)
    if search.is_over:
        return best.choice
    loading: Future[None] = load_kernels() if kernels else Future()
    patience_s = seconds / 2 if clock.counts_work else min(seconds / 4, LOADING_S)
    if not (kernels and _is_done(loading, patience_s)):
        search.without_kernels(network, loading)
    if kernels and not search.is_over and _is_done(loading, clock.left_s):
        loading.result()
        search.with_kernels(network)
    return best.choice


@cache
def load_kernels() -> Future[None]:
    """Begins to load or compile the kernels, once. Python waits for that before it exits."""
    pool = ThreadPoolExecutor(1)
    loading = pool.submit(_call_every_kernel)
    pool.shutdown(wait=False)
    return loading


def _call_every_kernel() -> None:
    from meshplan.solver.choose.dual import Ascent, core_of
    from meshplan.solver.choose.improving import anneal
    from meshplan.solver.choose.pruning import prune_and_merge

    ring, table = [(0, 1), (1, 2), (2, 0)], [5, 0, 0, 5]
    problem = Problem.of([[0, 1]] * 3, ring, [table] * 3, usages=[[1, 0]] * 3, limit=1)
    reduced = reduce(network_of(problem), Clock.start(), prune_and_merge)
    assert reduced is not None
    core, lane = core_of(reduced.network), Lane(np.random.default_rng(0), Clock.start())
    next(anneal(Ascent(core), lane, 1e-9))


def _is_done(loading: Future[None], seconds: float) -> bool:
    return bool(wait([loading], None if math.isinf(seconds) else seconds).done)


def _checked(problem: Problem, start: Sequence[int] | Ints) -> Ints:
    labels, counts = np.array(start, dtype=np.int64), np.diff(problem.first_label)
    if labels.shape != counts.shape or ((labels < 0) | (labels >= counts)).any():
        raise ValueError("The start needs one of its own labels for every node.")
    return labels


class _BestChoice:
    """The best answer and bound, in exact numbers. It takes and gives a network's costs."""

    def __init__(self, problem: Problem, on_improve: Callable[[Choice], None] | None) -> None:
        self._problem, self._on_improve = problem, on_improve
        self._offset = offset_of(problem)
        dearest = [int(costs.max(initial=0)) for costs in (problem.costs, problem.pair_costs)]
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


class _Coordinator:
    """Runs searches side by side, and passes what each finds to the others."""

    def __init__(self, best: _BestChoice, clock: Clock, workers: int, seed: int) -> None:
        self._best, self._clock, self._workers = best, clock, workers
        self._random = np.random.default_rng(seed % 2**64)
        self._last_work = math.inf

    @property
    def is_over(self) -> bool:
        return self._best.is_proved or self._clock.is_up or self._clock.work >= self._last_work

    def with_kernels(self, network: Network) -> None:
        from meshplan.solver.choose.dual import core_of
        from meshplan.solver.choose.improving import improve
        from meshplan.solver.choose.proving import prove
        from meshplan.solver.choose.pruning import prune_and_merge

        if reduced := self._reduce(network, prune_and_merge):
            core, searches = core_of(reduced.network), [improve] * self._workers + [prove]
            self._best.raise_bound(core.floor)
            lanes = [Lane(random, self._clock) for random in self._random.spawn(len(searches))]
            begun = zip(lanes, searches, strict=True)
            self._follow([(lane, search(core, lane)) for lane, search in begun], reduced)

    def without_kernels(self, network: Network, loading: Future[None]) -> None:
        """Searches until the kernels are there."""
        lane = Lane(self._random, self._clock)
        loading.add_done_callback(lambda _: lane.stop())
        if reduced := self._reduce(network, None):
            self._follow([(lane, search_plainly(reduced.network, lane))], reduced)

    def _reduce(self, network: Network, step: ReductionStep | None) -> Reduced | None:
        """The reduced network, or None if reducing has settled the problem."""
        reduced = reduce(network, self._clock, step)
        if reduced and reduced.network.node_count:
            return reduced
        if reduced:
            self._best.offer(reduced.expand(np.zeros(0, dtype=np.int64)))
        self._best.raise_bound(reduced.network.constant if reduced else np.inf)
        self._last_work = 0.0
        return None

    def _follow(self, searches: list[tuple[Lane, Reports]], reduced: Reduced) -> None:
        best, clock, known = self._best, self._clock, self._best.choice.labels
        labels, dual = None if known is None else reduced.project(known), None

        def update(lane: Lane) -> None:
            lane.labels, lane.dual = labels, dual
            lane.cost, lane.bound = best.cost, best.bound

        with closing(reports(searches, clock, self._workers, update)) as stream:
            for report in stream:
                dual = report.dual or dual
                if report.labels is not None and best.offer(reduced.expand(report.labels)):
                    labels = report.labels
                best.raise_bound(report.bound)
                if report.is_final:
                    self._last_work = 0.0
                elif best.cost - best.bound <= OPTIMAL_GAP * best.bound:
                    # Closing the rest is only worth a little work.
                    self._last_work = min(self._last_work, 3 * clock.work + 5)
                if self.is_over:
                    return
