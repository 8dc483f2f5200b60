"""Runs a search's lanes side by side in short rounds, until its time or its work is spent.

A lane does a counted amount of work in a round, and lanes meet only between rounds. So under a
work limit, the clock can cut a search short but cannot change what it does.
"""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

ROUND_WORK = 0.02
"""What a lane does in one round, in units of about one second of one core."""

LEAST_SECONDS_TO_COMPILE = 10.0
"""A solve with less time calls no kernel, in case it is the first and has to be compiled."""

T = TypeVar("T")


class Rounds:
    def __init__(self, seconds: float, workers: int, work_limit: float | None) -> None:
        self.work = 0.0
        self.work_limit = math.inf if work_limit is None else work_limit
        self.workers, self.is_counted = workers, work_limit is not None
        self.deadline = time.monotonic() + seconds
        self._pool = ThreadPoolExecutor(max(workers - 1, 1))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown()

    @property
    def are_left(self) -> bool:
        return self.work < self.work_limit and time.monotonic() < self.deadline

    @property
    def work_left_per_lane(self) -> float:
        if self.is_counted:
            return (self.work_limit - self.work) / self.workers
        return self.deadline - time.monotonic()

    def run(self, lanes: Sequence[Callable[[], T]]) -> list[T]:
        others = [self._pool.submit(lane) for lane in lanes[1:]]
        self.work += ROUND_WORK * len(lanes)
        return [lanes[0](), *(other.result() for other in others)]
