"""The order of the engine's steps."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from meshplan.solver.choose.arrays import Ints
from meshplan.solver.choose.exact import solve_exactly
from meshplan.solver.choose.incumbent import Incumbent
from meshplan.solver.choose.lanes import Lane, Report, Search, reports
from meshplan.solver.choose.network import Network, network_of
from meshplan.solver.choose.problem import Choice, Problem

# A problem with no more labels and pairs than this goes to CP-SAT first, for so much work.
SMALL = 2000
SMALL_WORK = 0.2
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
    incumbent = Incumbent(problem, on_improve)
    run = _Run(incumbent, time.monotonic() + seconds, work_limit, seed)
    if start is not None:
        incumbent.offer(_checked(problem, start))
    network = network_of(problem)
    if network.size <= SMALL:
        run.drive([lambda lane: _at_once(network, lane)], 1, np.asarray, None)
    if not run.is_over:
        _search(network, run, workers)
    return incumbent.choice


def _checked(problem: Problem, start: Sequence[int] | Ints) -> Ints:
    labels, counts = np.array(start, dtype=np.int64), np.diff(problem.first_label)
    if labels.shape != counts.shape or ((labels < 0) | (labels >= counts)).any():
        raise ValueError("The start needs one of its own labels for every node.")
    return labels


def _at_once(network: Network, lane: Lane) -> Search:
    rows = np.argsort(network.memory.room, kind="stable")[:1]
    exact = yield from solve_exactly(network, rows, lane, SMALL_WORK, reduces=False)
    yield Report(0.0, bound=exact.bound, is_final=exact.is_finished)


def _search(network: Network, run: "_Run", workers: int) -> None:
    # These load the compiled loops, which takes longer than solving a small problem.
    from meshplan.solver.choose.core import core_of
    from meshplan.solver.choose.improving import improve
    from meshplan.solver.choose.proving import prove
    from meshplan.solver.choose.reduction import reduce

    incumbent = run.incumbent
    reduced = reduce(network, run.deadline)
    if reduced is None:
        incumbent.raise_bound(np.inf)
    elif not reduced.network.node_count:
        incumbent.offer(reduced.expand(np.zeros(0, dtype=np.int64)))
        incumbent.raise_bound(reduced.network.constant)
    else:
        core, known = core_of(reduced.network), incumbent.choice.labels
        incumbent.raise_bound(core.floor)
        searches = [partial(improve, core)] * workers + [partial(prove, core)]
        run.drive(
            searches, workers, reduced.expand, None if known is None else reduced.project(known)
        )


class _Run:
    """Takes the searches' reports until the answer is proved or a limit is reached."""

    def __init__(
        self, incumbent: Incumbent, deadline: float, work_limit: float | None, seed: int
    ) -> None:
        self.incumbent, self.deadline = incumbent, deadline
        self._is_repeatable = work_limit is not None
        self._work, self._work_limit = 0.0, np.inf if work_limit is None else work_limit
        self._random = np.random.default_rng(seed % 2**64)

    @property
    def is_over(self) -> bool:
        is_spent = self._work >= self._work_limit or time.monotonic() >= self.deadline
        return is_spent or self.incumbent.is_proved

    def drive(
        self,
        searches: Sequence[Callable[[Lane], Search]],
        workers: int,
        expand: Callable[[Ints], Ints],
        labels: Ints | None,
    ) -> None:
        incumbent, dual = self.incumbent, None

        def update(lane: Lane) -> None:
            lane.labels, lane.dual = labels, dual
            lane.cost, lane.bound = incumbent.cost, incumbent.bound

        if self.is_over:
            return
        lanes = [Lane(random, self.deadline) for random in self._random.spawn(len(searches))]
        begun = [(lane, search(lane)) for lane, search in zip(lanes, searches, strict=True)]
        with closing(reports(begun, workers, self._is_repeatable, update)) as stream:
            for report in stream:
                self._work += report.work
                dual = report.dual or dual
                if report.labels is not None and incumbent.offer(expand(report.labels)):
                    labels = report.labels
                incumbent.raise_bound(report.bound)
                if report.is_final:
                    self._work_limit = 0.0
                elif incumbent.cost - incumbent.bound <= CLOSE * incumbent.bound:
                    self._work_limit = min(self._work_limit, 3 * self._work + 5)
                if self.is_over:
                    return
