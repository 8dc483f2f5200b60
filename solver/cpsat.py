"""Runs CP-SAT on a program. All that is particular to that library is here."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from ortools.sat.python import cp_model

from meshplan.solver.model.program import Program, Row, Sum

LOWEST = -(2**62)
CONFLICT_SOLVERS = ["default_lp", "quick_restart_no_lp", "max_lp", "no_lp"]


class Result(NamedTuple):
    """`bound` is None if the program is proved to have no solution."""

    solutions: list[list[int]]
    bound: float | None
    is_finished: bool


class Style(Enum):
    """Knapsack-like models yield to the first; tight budgets on few ops yield to the second."""

    RELAXATION = "a strong linear relaxation, beside neighbourhood search"
    CONFLICTS = "clause learning"


class Effort(NamedTuple):
    seconds: float
    workers: int
    relative_gap: float
    style: Style = Style.RELAXATION


class _Collector(cp_model.CpSolverSolutionCallback):
    def __init__(self) -> None:
        super().__init__()
        self.solutions: list[list[int]] = []

    def on_solution_callback(self) -> None:
        self.solutions.append(list(self.response_proto.solution))


def minimise(
    program: Program,
    objective: Sum,
    extra_rows: Sequence[Row],
    effort: Effort,
    hint: Sequence[int] | None = None,
    limits: Sequence[tuple[int, int]] | None = None,
) -> Result:
    """Returns the solutions found, best last. `limits` narrows each variable's range."""
    limits = limits or [(0, upper) for upper in program.upper]
    model = cp_model.CpModel()
    proto = model.proto
    for domain in limits:
        proto.variables.add().domain.extend(domain)
    for expression, is_equality in (*program.rows, *extra_rows):
        terms = {v: c for v, c in expression.terms.items() if limits[v][1]}
        limit = -expression.constant
        if is_equality or sum([c * limits[v][c > 0] for v, c in terms.items()]) > limit:
            linear = proto.constraints.add().linear
            linear.vars.extend(list(terms))
            linear.coeffs.extend(list(terms.values()))
            linear.domain.extend((limit if is_equality else LOWEST, limit))
    proto.objective.vars.extend(list(objective.terms))
    proto.objective.coeffs.extend(list(objective.terms.values()))
    proto.objective.offset = objective.constant
    if hint:
        proto.solution_hint.vars.extend(list(range(len(hint))))
        proto.solution_hint.values.extend(
            [
                min(max(int(value), low), high)
                for value, (low, high) in zip(hint, limits, strict=True)
            ]
        )

    # Two searches that share one core beat either search alone on it.
    workers = max(effort.workers, 2)
    solver = cp_model.CpSolver()
    parameters = solver.parameters
    parameters.max_time_in_seconds = max(effort.seconds, 0.01)
    parameters.num_workers = workers
    parameters.relative_gap_limit = effort.relative_gap
    parameters.catch_sigint_signal = False
    # Presolve gains little here, and with large coefficients it has proved false optima.
    parameters.cp_model_presolve = False
    parameters.symmetry_level = 0
    if effort.style is Style.RELAXATION:
        parameters.cp_model_probing_level = 0
        parameters.linearization_level = 2
        parameters.subsolvers.append("max_lp")
    else:
        parameters.cp_model_probing_level = 1
        parameters.linearization_level = 1
        parameters.subsolvers.extend(CONFLICT_SOLVERS[: max(2, workers // 2)])
        parameters.num_full_subsolvers = min(workers, len(parameters.subsolvers))
    collector = _Collector()
    status = solver.solve(model, collector)
    if status == cp_model.MODEL_INVALID:
        raise RuntimeError(f"CP-SAT refused the model: {model.validate()}")
    if status == cp_model.INFEASIBLE:
        return Result([], None, is_finished=True)
    return Result(collector.solutions, solver.best_objective_bound, status == cp_model.OPTIMAL)
