"""Solves a network, or a part of it, with CP-SAT. Memory rows are added as answers break them."""

import itertools
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from meshplan.solver.choose.contraction import ReductionStep, reduce
from meshplan.solver.choose.lanes import Lane, Report
from meshplan.solver.choose.multipliers import worst_rows
from meshplan.solver.choose.network import EXACT, Network
from meshplan.solver.engines.arrays import Floats, Ints, most_of
from meshplan.solver.engines.clock import Clock
from meshplan.solver.engines.cpsat import CpSatModel, Effort, Style

# In units of work, for building and loading a model.
WORK_PER_VARIABLE = 1e-5


class Exact(NamedTuple):
    """What an exact search proved of its network, and the memory rows that it has needed."""

    bound: float
    is_finished: bool
    rows: Ints


class _Solved(NamedTuple):
    """One call of CP-SAT. If `is_finished`, nothing beats `labels`, or else the cutoff."""

    labels: Ints | None
    bound: float
    is_finished: bool
    work: float


def solve_exactly(
    network: Network, rows: Ints, lane: Lane, work: float, step: ReductionStep | None
) -> Generator[Report, None, Exact]:
    """Looks for labels that are better than the lane's, reducing each model by `step` first."""
    bound = 0.0
    while work > 0:
        reduced = reduce(network.with_rows(rows), lane.clock, step)
        yield Report(1e-8 * network.size + 0.002)
        if reduced is None:
            return Exact(np.inf, True, rows)
        cutoff = lane.cost
        solved = _solve(reduced.network, cutoff, work, lane)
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


def _solve(network: Network, cutoff: float, work: float, lane: Lane) -> _Solved:
    """Searches on one thread for labels that cost less than `cutoff`."""
    if cutoff <= network.constant:
        return _Solved(None, cutoff, True, 0.0)
    model = _LabellingModel(network, cutoff)
    lane.interrupt = model.stop
    clock, seed = Clock.start(lane.clock.left_s, work), int(lane.random.integers(2**31))
    result = model.solve(Effort(clock, style=Style.WHOLE_RELAXATION, seed=seed))
    spent = clock.work + model.variable_count * WORK_PER_VARIABLE
    if result.bound is None:
        return _Solved(None, cutoff, True, spent)
    bound, labels = network.constant + max(result.bound, 0) * model.unit, None
    if result.solutions:
        chosen = np.flatnonzero(result.solutions[-1][: len(network.costs)])
        labels = chosen - network.first_label[:-1]
    return _Solved(labels, bound, result.is_finished, spent)


class _LabellingModel(CpSatModel):
    """A Boolean per label and per allowed pair. Rows and columns of pairs add up to labels."""

    def __init__(self, network: Network, cutoff: float) -> None:
        super().__init__()
        self._network, self._dearest = network, cutoff - network.constant
        is_allowed = network.costs < self._dearest
        self._costs: list[Floats] = [np.where(is_allowed, network.costs, 0.0)]
        self.add_variables((0, high) for high in is_allowed.astype(int).tolist())
        labels = [range(*ends) for ends in itertools.pairwise(network.first_label.tolist())]
        for own in labels:
            self.add_exactly_one(list(own))
        edges = zip(network.edges.tolist(), network.first_pair.tolist(), strict=True)
        for (tail, head), start in edges:
            self._add_edge(labels[tail], labels[head], start)
        for row in range(len(network.memory.room)):
            self._add_memory_row(row)

        costs = np.concatenate(self._costs)
        # Rounding down keeps the bound true.
        self.unit = 2.0 ** max(0, int(np.frexp(costs.sum() / (256 * EXACT))[1]))
        paid = np.flatnonzero(costs >= self.unit)
        weights = (costs[paid] // self.unit).astype(np.int64).tolist()
        most = int((self._dearest - 1) // self.unit) if cutoff < EXACT else None
        self.set_objective(paid.tolist(), weights, most=most)

    def _add_edge(self, tails: range, heads: range, start: int) -> None:
        table = self._network.pair_costs[start : start + len(tails) * len(heads)]
        table = table.reshape(len(tails), len(heads))
        rows, columns = np.nonzero(table < self._dearest)
        self._costs.append(table[rows, columns])
        rows, columns = rows + tails.start, columns + heads.start
        first = self.variable_count
        self.add_variables([(0, 1)] * len(rows))
        for labels, ends in ((tails, rows), (heads, columns)):
            literals = {label: [~label] for label in labels}
            for pair, label in enumerate(ends.tolist(), first):
                literals[label].append(pair)
            for group in literals.values():
                self.add_exactly_one(group)

    def _add_memory_row(self, row: int) -> None:
        network = self._network
        usages = network.memory.row(row, len(network.costs)).astype(np.int64)
        used = np.flatnonzero(usages)
        unit = max(int(np.gcd.reduce(usages)), 1)
        room = min(int(network.memory.room[row]), int(most_of(usages, network.first_label).sum()))
        weights = (usages[used] // unit).tolist()
        self.add_linear(used.tolist(), weights, min(room // unit, 0), room // unit)
