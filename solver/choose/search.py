"""The order of the engine's stages."""

from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np

from meshplan.solver.choose.bound.proving import prove
from meshplan.solver.choose.core import core_of
from meshplan.solver.choose.improve.improving import improve
from meshplan.solver.choose.incumbent import Incumbent
from meshplan.solver.choose.lanes import Lane, Search, reports
from meshplan.solver.choose.network import Network, network_of
from meshplan.solver.choose.problem import Choice, Problem
from meshplan.solver.choose.reduce.reduction import Reduced, reduce
from meshplan.solver.engines.arrays import Ints
from meshplan.solver.engines.rounds import LEAST_SECONDS_TO_COMPILE, Rounds

# A problem that is within both sizes is searched without kernels first: for so much work, or to
# the end if there may be no time to compile them.
SMALL_NODES, SMALL_SIZE = 4000, 4_000_000
SMALL_WORK = 1.0
# Within this gap an answer counts as optimal, and closing the rest is only worth a little work.
CLOSE = 1e-4


def choose(
    problem: Problem,
    *,
    seconds: float,
    workers: int = 1,
    seed: int = 0,
    work_limit: float | None = None,
    start: Sequence[int] | Ints | None = None,
    on_improve: Callable[[Choice], None] | None = None,
) -> Choice:
    """Searches until the best labels are proved, or a limit is reached.

    `work_limit` counts steps, in units of about a second of one core. If it ends the search, the
    same seed and number of workers give the same answer. The answer is never worse than a `start`
    that fits. `on_improve` hears of each better answer or bound, on the caller's thread.
    """
    with Rounds(seconds, workers, work_limit) as rounds:
        incumbent = Incumbent(problem, on_improve)
        if start is not None:
            incumbent.offer(_checked(problem, start))
        run, network = _Run(incumbent, rounds, seed), network_of(problem)
        if network.node_count <= SMALL_NODES and network.size <= SMALL_SIZE:
            is_brief = seconds < LEAST_SECONDS_TO_COMPILE
            run.search(network, np.inf if is_brief else SMALL_WORK, compiles=False)
        run.search(network, np.inf, compiles=True)
    return incumbent.choice


def _checked(problem: Problem, start: Sequence[int] | Ints) -> Ints:
    labels, counts = np.array(start, dtype=np.int64), np.diff(problem.first_label)
    if labels.shape != counts.shape or ((labels < 0) | (labels >= counts)).any():
        raise ValueError("The start needs one of its own labels for every node.")
    return labels


class _Run:
    def __init__(self, incumbent: Incumbent, rounds: Rounds, seed: int) -> None:
        self._incumbent, self._rounds = incumbent, rounds
        self._random = np.random.default_rng(seed % 2**64)

    @property
    def _is_over(self) -> bool:
        return self._incumbent.is_proved or not self._rounds.are_left

    def search(self, network: Network, work: float, *, compiles: bool) -> None:
        """Reduces the network, then looks for labels and for a bound side by side."""
        if self._is_over:
            return
        incumbent, rounds = self._incumbent, self._rounds
        reduced = reduce(network, rounds.deadline, compiles=compiles)
        if reduced is None:
            incumbent.raise_bound(np.inf)
            return
        if not reduced.network.node_count:
            incumbent.offer(reduced.expand(np.zeros(0, dtype=np.int64)))
            incumbent.raise_bound(reduced.network.constant)
            rounds.work_limit = 0.0
            return
        core = core_of(reduced.network, compiles=compiles)
        incumbent.raise_bound(core.floor)
        searches = [improve] * (rounds.workers if compiles else 1) + [prove]
        lanes = [Lane(random, rounds.deadline) for random in self._random.spawn(len(searches))]
        begun = [(lane, search(core, lane)) for lane, search in zip(lanes, searches, strict=True)]
        self._follow(begun, reduced, rounds.work + work)

    def _follow(self, searches: list[tuple[Lane, Search]], reduced: Reduced, end: float) -> None:
        """Passes what each search finds to the incumbent and to the others."""
        incumbent, rounds, known = self._incumbent, self._rounds, self._incumbent.choice.labels
        labels, dual = None if known is None else reduced.project(known), None

        def update(lane: Lane) -> None:
            lane.labels, lane.dual = labels, dual
            lane.cost, lane.bound = incumbent.cost, incumbent.bound

        with closing(reports(searches, rounds, update)) as stream:
            for report in stream:
                dual = report.dual or dual
                if report.labels is not None and incumbent.offer(reduced.expand(report.labels)):
                    labels = report.labels
                incumbent.raise_bound(report.bound)
                if report.is_final:
                    rounds.work_limit = 0.0
                elif incumbent.cost - incumbent.bound <= CLOSE * incumbent.bound:
                    rounds.work_limit = min(rounds.work_limit, 3 * rounds.work + 5)
                if self._is_over or rounds.work >= end:
                    return
