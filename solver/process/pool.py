"""Several solver processes, for a series of solves of which some may run side by side."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import ExitStack
from typing import Self

from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Answer, Plan
from meshplan.schemas.request import Request
from meshplan.solver.process.supervisor import SolverProcess

MOST_LANES = 4


class SolverPool:
    """Up to `lanes` threads may solve at once. A process starts when none is free."""

    def __init__(self, should_stop: Callable[[], bool] = lambda: False) -> None:
        self._cores = len(os.sched_getaffinity(0))
        self.lanes = min(self._cores, MOST_LANES)
        self._should_stop, self._is_closed = should_stop, False
        self._changed, self._processes, self._busy = threading.Condition(), ExitStack(), 0
        self._free = [self._processes.enter_context(SolverProcess())]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Solves under way give up first, or they would start new processes for those killed."""
        with self._processes, self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._busy)

    def solve(self, graph: Graph, request: Request, start: Plan | None = None) -> Answer:
        """A stage, which is solved beside others, takes its share of the cores."""
        with self._changed:
            self._check()
            if not self._free:
                self._free.append(self._processes.enter_context(SolverProcess()))
            process = self._free.pop()
            self._busy += 1
        try:
            return process.solve(
                graph.to_bytes(),
                request,
                workers=self._cores // self.lanes if request.options.pipelined else None,
                is_hash_known=True,
                should_stop=self._check,
            )
        finally:
            with self._changed:
                self._free.append(process)
                self._busy -= 1
                self._changed.notify_all()

    def _check(self) -> bool:
        if self._is_closed:
            raise CancelledError
        return self._should_stop()
