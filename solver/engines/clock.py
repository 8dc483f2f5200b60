"""The solver's one clock. It counts seconds or, under a work limit, work that no load changes."""

import math
import time
from dataclasses import dataclass, field, replace
from typing import Self


@dataclass
class _Meter:
    work: float = 0.0


@dataclass(frozen=True)
class Clock:
    """A deadline, which never moves: a part of a search gets a shorter clock of its own.

    `now`, `limit` and `left` are in seconds, or in units of work if `counts_work`. A unit is about
    a second of one core. Clocks that derive from one another share their count of work, and the
    time limit holds in either case.
    """

    began: float
    limit_s: float
    limit: float
    counts_work: bool
    _meter: _Meter = field(default_factory=_Meter)

    @classmethod
    def start(
        cls, seconds: float = math.inf, work_limit: float | None = None, spent_s: float = 0.0
    ) -> Self:
        """A clock of `seconds`, of which `spent_s` have already gone."""
        limit = seconds if work_limit is None else work_limit
        return cls(time.monotonic() - spent_s, seconds, limit, work_limit is not None)

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.began

    @property
    def left_s(self) -> float:
        """Seconds until the time limit of the whole search."""
        return self.limit_s - self.elapsed_s

    @property
    def work(self) -> float:
        return self._meter.work

    @property
    def now(self) -> float:
        return self.work if self.counts_work else self.elapsed_s

    @property
    def left(self) -> float:
        return 0.0 if self.counts_work and self.left_s <= 0 else self.limit - self.now

    @property
    def is_up(self) -> bool:
        return self.left <= 0

    def charge(self, work: float) -> None:
        self._meter.work += work

    def lasting(self, amount: float) -> Self:
        """A clock that is up after `amount` from now."""
        return replace(self, limit=self.now + amount)

    def share(self, fraction: float) -> Self:
        """A clock for a fraction of what is left."""
        return self.lasting(fraction * self.left)

    def keeping_back(self, seconds: float) -> Self:
        """A clock whose time limit comes that much earlier."""
        limit = self.limit if self.counts_work else self.limit - seconds
        return replace(self, limit_s=self.limit_s - seconds, limit=limit)
