"""What a search has spent: seconds, or under a work limit a count that no load can change."""

import math
import time

from meshplan.schemas.graph import Graph
from meshplan.schemas.request import Request
from meshplan.schemas.summary import Summary

# Analysing a graph, pricing one recipe, and writing and verifying its plan.
FIRST_PLAN_S_PER_OP = 1.5e-4
# A plan this much late is worth more than no plan on time.
PARDONED_S = 0.5


class Clock:
    """A unit of work is about a second of one core. The time limit holds in either case."""

    def __init__(self, request: Request, spent_s: float = 0.0) -> None:
        self._began = time.monotonic() - spent_s
        self._limit_s = max(request.time_limit_s, spent_s + min(request.time_limit_s, PARDONED_S))
        self._work = 0.0
        self.counts_work = request.options.work_limit is not None
        self.limit = request.options.work_limit or self._limit_s

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._began

    @property
    def left_s(self) -> float:
        return self._limit_s - self.elapsed_s

    @property
    def now(self) -> float:
        if not self.counts_work:
            return self.elapsed_s
        return self._work if self.left_s > 0 else math.inf

    def charge(self, work: float) -> None:
        self._work += work

    def keep_back(self, seconds: float) -> None:
        """Ends the search that much earlier."""
        self._limit_s -= seconds
        self.limit -= 0.0 if self.counts_work else seconds


def first_plan_s(graph: Graph) -> float:
    return FIRST_PLAN_S_PER_OP * len(graph.ops)


def too_late(graph: Graph, request: Request, spent_s: float) -> Summary | None:
    """The answer `unknown`, if not even one recipe can be planned in the time that is left."""
    if first_plan_s(graph) <= max(request.time_limit_s - spent_s, 0.0) + PARDONED_S:
        return None
    needed_s = math.ceil(spent_s + first_plan_s(graph)) + 1
    return Summary(
        graph_hash=request.graph_hash,
        request=request,
        status="unknown",
        memory_budget_bytes=request.memory_budget_bytes,
        warnings=(f"A graph of {len(graph.ops):,} ops needs a time limit of about {needed_s} s.",),
        solve_time_s=spent_s,
    )
