"""Solves a network, or a part of it, exactly. Memory rows are added as answers break them."""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from meshplan.solver.choose.bound.prices import worst_rows
from meshplan.solver.choose.lanes import Lane, Report
from meshplan.solver.choose.network import Network
from meshplan.solver.choose.reduce.reduction import reduce
from meshplan.solver.engines.arrays import Ints


class Exact(NamedTuple):
    """`bound` holds for that network only. `rows` are those that it has needed so far."""

    bound: float
    is_finished: bool
    rows: Ints


def solve_exactly(
    network: Network, rows: Ints, lane: Lane, work: float, *, compiles: bool
) -> Generator[Report, None, Exact]:
    """Looks for labels that are better than the lane's."""
    from meshplan.solver.choose import cpsat

    bound = 0.0
    while work > 0:
        reduced = reduce(network.with_rows(rows), lane.deadline, compiles=compiles)
        yield Report(1e-8 * network.size + 0.002)
        if reduced is None:
            return Exact(np.inf, True, rows)
        cutoff = lane.cost
        solved = cpsat.solve(reduced.network, cutoff, work, lane)
        work -= solved.work
        bound = max(bound, solved.bound)
        if solved.labels is None:
            yield Report(solved.work)
            return Exact(bound, solved.is_finished, rows)
        labels = reduced.expand(solved.labels)
        broken = worst_rows(network.memory.excess(labels), rows, 0.0)
        yield Report(solved.work, None if len(broken) else labels)
        # Huge costs make CP-SAT's units coarse, until a cutoff rules those costs out.
        is_coarse = solved.is_finished and solved.bound < lane.cost < cutoff / 2
        if not len(broken) and not is_coarse:
            return Exact(bound, solved.is_finished, rows)
        rows = np.union1d(rows, broken)
    return Exact(bound, False, rows)
