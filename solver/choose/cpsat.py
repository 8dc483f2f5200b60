"""Solves a network with CP-SAT. All that is particular to that library is here."""

import time
from typing import NamedTuple

import numpy as np
from ortools.sat.python import cp_model_helper as sat

from meshplan.solver.choose.lanes import Lane
from meshplan.solver.choose.network import EXACT, Network
from meshplan.solver.engines.arrays import Floats, Ints, most_of

# Work per unit of CP-SAT's own deterministic time, and per variable to build and load a model.
SLOWNESS = 2.0
SETUP = 1e-5


class Solved(NamedTuple):
    """`is_finished` says that nothing better than `labels`, or than the cutoff, exists."""

    labels: Ints | None
    bound: float
    is_finished: bool
    work: float


def solve(
    network: Network,
    cutoff: float,
    work: float,
    lane: Lane,
) -> Solved:
    """Searches on one thread for labels that cost less than `cutoff`."""
    if cutoff <= network.constant:
        return Solved(None, cutoff, True, 0.0)
    model = _Model(network, cutoff)
    for row in range(len(network.memory.room)):
        model.add_memory_row(row)

    parameters = sat.SatParameters()
    parameters.max_time_in_seconds = max(lane.deadline - time.monotonic(), 0.0)
    parameters.max_deterministic_time = work / SLOWNESS
    parameters.random_seed = int(lane.random.integers(2**31))
    parameters.num_workers = 1
    parameters.catch_sigint_signal = False
    parameters.absolute_gap_limit = 0
    # With large coefficients, presolve has proved false optima.
    parameters.cp_model_presolve = False
    parameters.symmetry_level = 0
    parameters.cp_model_probing_level = 0
    parameters.linearization_level = 2
    parameters.add_lp_constraints_lazily = False
    solver = sat.SolveWrapper()
    solver.set_parameters(parameters)
    lane.interrupt = solver.stop_search
    response = solver.solve(model.proto)  # type: ignore[no-untyped-call]

    status, spent = (
        response.status,
        response.deterministic_time * SLOWNESS + len(model.proto.variables) * SETUP,
    )
    if status == sat.CpSolverStatus.MODEL_INVALID:
        raise RuntimeError(f"CP-SAT refused the model: {response.solution_info}")
    if status == sat.CpSolverStatus.INFEASIBLE:
        return Solved(None, cutoff, True, spent)
    bound = network.constant + max(response.inner_objective_lower_bound, 0) * model.unit
    if status == sat.CpSolverStatus.UNKNOWN:
        return Solved(None, bound, False, spent)
    chosen = np.flatnonzero(np.array(list(response.solution))[: len(network.costs)])
    labels = chosen - network.first_label[:-1]
    return Solved(labels, bound, status == sat.CpSolverStatus.OPTIMAL, spent)


class _Model:
    """A Boolean per label and per allowed pair. Rows and columns of pairs add up to labels."""

    def __init__(self, network: Network, cutoff: float) -> None:
        self.proto = sat.CpModelProto()
        self._network, self._dearest = network, cutoff - network.constant
        self._is_allowed = network.costs < self._dearest
        self._costs: list[Floats] = [np.where(self._is_allowed, network.costs, 0.0)]
        for is_allowed in self._is_allowed.tolist():
            self.proto.variables.add().domain.extend((0, int(is_allowed)))
        first = network.first_label.tolist()
        for node in range(network.node_count):
            self.proto.constraints.add().exactly_one.literals.extend(
                list(range(first[node], first[node + 1]))
            )
        for (tail, head), start in zip(
            network.edges.tolist(), network.first_pair.tolist(), strict=True
        ):
            self._add_edge(
                range(first[tail], first[tail + 1]), range(first[head], first[head + 1]), start
            )

        costs = np.concatenate(self._costs)
        # Rounding down keeps the bound true.
        self.unit = 2.0 ** max(0, int(np.frexp(costs.sum() / (256 * EXACT))[1]))
        paid = np.flatnonzero(costs >= self.unit)
        self.proto.objective.vars.extend(paid.tolist())
        self.proto.objective.coeffs.extend((costs[paid] // self.unit).astype(np.int64).tolist())
        if cutoff < EXACT:
            self.proto.objective.domain.extend(
                (0, int((cutoff - network.constant - 1) // self.unit))
            )

    def _add_edge(self, tails: range, heads: range, start: int) -> None:
        table = self._network.pair_costs[start : start + len(tails) * len(heads)]
        table = table.reshape(len(tails), len(heads))
        rows, columns = np.nonzero(table < self._dearest)
        self._costs.append(table[rows, columns])
        rows, columns = rows + tails.start, columns + heads.start
        first = len(self.proto.variables)
        for _ in range(len(rows)):
            self.proto.variables.add().domain.extend((0, 1))
        for labels, ends in ((tails, rows), (heads, columns)):
            literals = {label: [~label] for label in labels}
            for pair, label in enumerate(ends.tolist(), first):
                literals[label].append(pair)
            for group in literals.values():
                self.proto.constraints.add().exactly_one.literals.extend(group)

    def add_memory_row(self, row: int) -> None:
        network = self._network
        usages = network.memory.row(row, len(network.costs)).astype(np.int64)
        used = np.flatnonzero(usages)
        unit = max(int(np.gcd.reduce(usages)), 1)
        room = min(int(network.memory.room[row]), int(most_of(usages, network.first_label).sum()))
        linear = self.proto.constraints.add().linear
        linear.vars.extend(used.tolist())
        linear.coeffs.extend((usages[used] // unit).tolist())
        linear.domain.extend((min(room // unit, 0), room // unit))
