"""Shares cores and work among searches that run side by side.

A search is a generator. Between two reports it runs on any thread, and reads only its own `Lane`,
which is brought up to date while it waits. So if reports are taken in a fixed order, the outcome
does not depend on the clock. The searches do not wait for each other between rounds, because one
call of CP-SAT can take as long as a thousand rounds.
"""

from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from meshplan.solver.choose.multipliers import Dual
from meshplan.solver.engines.arrays import Ints
from meshplan.solver.engines.clock import Clock


class Report(NamedTuple):
    """Work done since the last report, and what it found: labels that fit, a bound, or a dual.

    `is_final` says that the whole problem has been searched.
    """

    work: float
    labels: Ints | None = None
    bound: float = 0.0
    dual: Dual | None = None
    is_final: bool = False


Reports = Generator[Report, None, None]


@dataclass
class Lane:
    """What one search knows. `labels` are the best so far, and `cost` is infinite without any."""

    random: np.random.Generator
    clock: Clock
    labels: Ints | None = None
    cost: float = np.inf
    bound: float = 0.0
    dual: Dual | None = None
    work: float = 0.0
    interrupt: Callable[[], None] | None = None

    def stop(self) -> None:
        """Ends the step in progress, from any thread."""
        self.clock = Clock.start(0.0)
        if self.interrupt:
            self.interrupt()


def reports(
    searches: list[tuple[Lane, Reports]],
    clock: Clock,
    workers: int,
    update: Callable[[Lane], None],
) -> Generator[Report, None, None]:
    """Advances the searches that have worked least, calling `update` before each goes on."""
    waiting, in_fixed_order = list(searches), clock.counts_work
    running: dict[Future[Report | None], tuple[Lane, Reports]] = {}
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
                    clock.charge(report.work)
                    waiting.append((lane, search))
                    yield report
        finally:
            # An interrupt is lost if it comes before CP-SAT has begun, so it is repeated.
            while wait(running, timeout=0.002).not_done:
                for lane, _ in running.values():
                    lane.stop()
