"""Scores an answer to a recomputation problem, plainly, and sharing no code with the search."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from meshplan.schemas.errors import InvalidPlanError
from meshplan.schemas.public import RematGraph


class RematScore(NamedTuple):
    cost: int | float
    peak: int


def check_runs(graph: RematGraph, runs: Sequence[int]) -> RematScore:
    """Scores a sequence of places in `graph.nodes`, or raises an `InvalidPlanError`."""
    if set(runs) != set(range(len(graph.nodes))):
        raise InvalidPlanError("The answer does not run exactly the graph's nodes.")
    # Backwards in time, a result is needed from its last read until the run that makes it.
    needed: set[int] = set()
    held = peak = 0
    for index in reversed(runs):
        node = graph.nodes[index]
        for result in {index, *node.inputs} - needed:
            needed.add(result)
            held += graph.nodes[result].size
        peak = max(peak, held)
        needed.remove(index)
        held -= node.size
    if needed:
        raise InvalidPlanError(f"Node {graph.nodes[min(needed)].id!r} is read before it has run.")
    costs = [graph.nodes[index].cost for index in runs]
    is_whole = all(isinstance(cost, int) for cost in costs)
    return RematScore(sum(costs) if is_whole else math.fsum(costs), peak)
