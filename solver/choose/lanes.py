"""Shares cores and work among searches that run side by side.

A search is a generator. Between two reports it runs on any thread, and reads only its own `Lane`,
which is brought up to date while it waits. So if reports are taken in a fixed order, the outcome
does not depend on the clock. The searches do not wait for each other between rounds, because one
call of CP-SAT can take as long as a thousand rounds.
"""

import time
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from meshplan.solver.engines.arrays import Ints
from meshplan.solver.engines.rounds import Rounds

if TYPE_CHECKING:
    from meshplan.solver.choose.bound.dual import Dual


class Report(NamedTuple):
    """Work done since the last report, and what it found: labels that fit, a bound, or a dual.

    `is_final` says that the whole problem has been searched.
    """

    work: float
    labels: Ints | None = None
    bound: float = 0.0
    dual: "Dual | None" = None
    is_final: bool = False


Search = Generator[Report, None, None]


@dataclass
class Lane:
    """What one search knows. `labels` are the best so far, and `cost` is infinite without any."""

    random: np.random.Generator
    deadline: float
    labels: Ints | None = None
    cost: float = np.inf
    bound: float = 0.0
    dual: "Dual | None" = None
    work: float = 0.0
    interrupt: Callable[[], None] | None = None


def reports(
    searches: list[tuple[Lane, Search]],
    rounds: Rounds,
    update: Callable[[Lane], None],
) -> Generator[Report, None, None]:
    """Advances the searches that have worked least, calling `update` before each goes on."""
    waiting, workers, in_fixed_order = list(searches), rounds.workers, rounds.is_counted
    running: dict[Future[Report | None], tuple[Lane, Search]] = {}
    with ThreadPoolExecutor(workers) as pool:
        try:
            while waiting or running:
                waiting.sort(key=lambda entry: entry[0].work)
                while waiting and len(running) < workers:
                    entry = waiting.pop(0)
                    update(entry[0])
                    running[pool.submit(next, entry[1], None)] = entry
                if not in_fixed_order:
                    wait(running, return_when=FIRST_COMPLETED)
                future = next(f for f in running if in_fixed_order or f.done())
                report = future.result()
                lane, search = running.pop(future)
                if report is not None:
                    lane.work += report.work
                    rounds.work += report.work
                    waiting.append((lane, search))
                    yield report
        finally:
            # An interrupt is lost if it comes before CP-SAT has begun, so it is repeated.
            while wait(running, timeout=0.002).not_done:
                for lane, _ in running.values():
                    lane.deadline = time.monotonic()
                    if lane.interrupt:
                        lane.interrupt()
