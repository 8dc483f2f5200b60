"""Keeps the latest space, since a worker's next job is often the same graph at another budget."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from meshplan.schemas.graph import Graph, Op
from meshplan.schemas.request import Request
from meshplan.solver.space.space import Space


class Analysis(NamedTuple):
    """A space, and how long it took to build, which says how quick this machine is."""

    space: Space
    seconds: float


class Analyses:
    """Builds spaces, and gives the last one again where it serves."""

    def __init__(self) -> None:
        self._last: Analysis | None = None

    def of(
        self,
        graph: Graph,
        request: Request,
        order: Sequence[Op] | None = None,
        state_share: float = 0.0,
    ) -> Analysis:
        if order is not None or state_share:
            return _analyse(graph, request, order, state_share)
        # Graphs of one hash may differ in how they were captured, which a plan records.
        last = self._last
        if last and last.space.graph is graph and (space := last.space.serving(request)):
            return last._replace(space=space)
        self._last = last = None  # Two spaces at once would double a worker's memory.
        self._last = _analyse(graph, request, None, 0.0)
        return self._last


def _analyse(
    graph: Graph, request: Request, order: Sequence[Op] | None, state_share: float
) -> Analysis:
    began_s = time.monotonic()
    space = Space(graph, request, order, state_share=state_share)
    return Analysis(space, time.monotonic() - began_s)
