"""The order of the engine's steps."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from meshplan.solver.choose.arrays import Ints
from meshplan.solver.choose.incumbent import Incumbent
from meshplan.solver.choose.network import network_of
from meshplan.solver.choose.problem import Choice, Problem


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
    from meshplan.solver.choose import cpsat

    deadline = time.monotonic() + seconds
    incumbent = Incumbent(problem, on_improve)
    if start is not None:
        incumbent.offer(np.array(start, dtype=np.int64))
    network = network_of(problem)
    rows: list[int] = []
    work = np.inf if work_limit is None else work_limit
    while (left := deadline - time.monotonic()) > 0 and work > 0:
        solved = cpsat.solve(
            network, rows, incumbent.choice.labels, seconds=left, work=work, seed=seed
        )
        work -= solved.work
        if solved.labels is not None:
            incumbent.offer(solved.labels)
        incumbent.raise_bound(solved.bound)
        if solved.labels is None:
            break
        excess = network.memory.excess(solved.labels)
        if excess.max(initial=0) <= 0:
            break
        rows.append(int(excess.argmax()))
    return incumbent.choice
