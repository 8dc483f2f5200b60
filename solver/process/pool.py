"""Several solver processes, for a series of solves of which some may run side by side."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack

from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Answer, Plan
from meshplan.schemas.request import Request
from meshplan.solver.process.supervisor import SolverProcess

MOST_LANES = 4


class SolverPool(ExitStack):
    """Up to `lanes` threads may solve at once. A process starts when none is free."""

    def __init__(self, should_stop: Callable[[], bool] = lambda: False) -> None:
        super().__init__()
        self._cores = len(os.sched_getaffinity(0))
        self.lanes = min(self._cores, MOST_LANES)
        self._should_stop, self._lock = should_stop, threading.Lock()
        self._free = [self.enter_context(SolverProcess())]

    def solve(self, graph: Graph, request: Request, start: Plan | None = None) -> Answer:
        """A stage, which is solved beside others, takes its share of the cores."""
        with self._lock:
            process = self._free.pop() if self._free else self.enter_context(SolverProcess())
        try:
            return process.solve(
                graph.to_bytes(),
                request,
                workers=self._cores // self.lanes if request.options.pipelined else None,
                is_hash_known=True,
                should_stop=self._should_stop,
            )
        finally:
            self._free.append(process)
