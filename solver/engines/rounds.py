"""Runs a search's lanes side by side, in short rounds.

A lane does a counted amount of work in a round, and lanes meet only between rounds. So under a
work limit, the time limit can cut a search short but cannot change what it does.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

from meshplan.solver.engines.clock import Clock

ROUND_WORK = 0.02
"""What a lane does in one round, in units of about one second of one core."""

T = TypeVar("T")


class Rounds:
    """A thread for each of `workers` lanes. Their work is charged to the clock."""

    def __init__(self, clock: Clock, workers: int) -> None:
        self.clock, self.workers = clock, workers
        self._pool = ThreadPoolExecutor(max(workers - 1, 1))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown()

    def run(self, lanes: Sequence[Callable[[], T]]) -> list[T]:
        others = [self._pool.submit(lane) for lane in lanes[1:]]
        self.clock.charge(ROUND_WORK * len(lanes))
        return [lanes[0](), *(other.result() for other in others)]
