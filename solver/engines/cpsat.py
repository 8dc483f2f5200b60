"""Runs CP-SAT on a program. All that is particular to that library is here."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

# The usual `cp_model` module imports pandas, which takes longer than most solves.
from ortools.sat.python import cp_model_helper as sat

from meshplan.solver.engines.clock import Clock
from meshplan.solver.engines.program import Program, Row, Sum

LOWEST = -(2**62)
CONFLICT_SOLVERS = ["default_lp", "quick_restart_no_lp", "max_lp", "no_lp"]
# In units of work: CP-SAT's own unit, and writing and loading a term.
WORK_PER_DETERMINISTIC_SECOND = 2.0
WORK_PER_TERM = 4e-6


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
    """`seconds` are those of the clock, if one is given."""

    seconds: float
    workers: int
    relative_gap: float
    style: Style = Style.RELAXATION
    seed: int = 0
    clock: Clock | None = None


class _Collector(sat.SolutionCallback):
    def __init__(self) -> None:
        super().__init__()
        self.solutions: list[list[int]] = []

    def OnSolutionCallback(self) -> None:
        self.solutions.append(list(self.Response().solution))  # type: ignore[no-untyped-call]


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
    proto = sat.CpModelProto()
    for domain in limits:
        proto.variables.add().domain.extend(domain)
    term_count = 0
    for expression, is_equality in (*program.rows, *extra_rows):
        terms = {v: c for v, c in expression.terms.items() if limits[v][1]}
        limit = -expression.constant
        if is_equality or sum([c * limits[v][c > 0] for v, c in terms.items()]) > limit:
            linear = proto.constraints.add().linear
            linear.vars.extend(list(terms))
            linear.coeffs.extend(list(terms.values()))
            linear.domain.extend((limit if is_equality else LOWEST, limit))
            term_count += len(terms)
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

    solver, collector = sat.SolveWrapper(), _Collector()
    solver.set_parameters(_parameters(effort))
    solver.add_solution_callback(collector)
    response = solver.solve(proto)  # type: ignore[no-untyped-call]
    solver.clear_solution_callback(collector)
    if effort.clock:
        searched = response.deterministic_time * WORK_PER_DETERMINISTIC_SECOND
        effort.clock.charge(searched + WORK_PER_TERM * term_count)
    if response.status == sat.MODEL_INVALID:
        raise RuntimeError(f"CP-SAT refused the model: {sat.CpSatHelper.validate_model(proto)}")
    if response.status == sat.INFEASIBLE:
        return Result([], None, is_finished=True)
    return Result(
        collector.solutions, response.best_objective_bound, response.status == sat.OPTIMAL
    )


def _parameters(effort: Effort) -> sat.SatParameters:
    parameters = sat.SatParameters()
    parameters.random_seed = effort.seed
    parameters.relative_gap_limit = effort.relative_gap
    parameters.catch_sigint_signal = False
    # Presolve gains little here, and with large coefficients it has proved false optima.
    parameters.cp_model_presolve = False
    parameters.symmetry_level = 0
    relaxes = effort.style is Style.RELAXATION
    parameters.cp_model_probing_level = 0 if relaxes else 1
    parameters.linearization_level = 2 if relaxes else 1
    seconds = max(effort.seconds, 0.01)
    if effort.clock and effort.clock.counts_work:
        # One search alone takes the same path on every machine.
        parameters.num_workers = 1
        parameters.max_deterministic_time = seconds / WORK_PER_DETERMINISTIC_SECOND
        parameters.max_time_in_seconds = max(effort.clock.left_s, 0.01)
        return parameters
    # Two searches that share one core beat either search alone on it.
    parameters.num_workers = workers = max(effort.workers, 2)
    parameters.max_time_in_seconds = seconds
    parameters.subsolvers.extend(
        ["max_lp"] if relaxes else CONFLICT_SOLVERS[: max(2, workers // 2)]
    )
    if not relaxes:
        parameters.num_full_subsolvers = min(workers, len(parameters.subsolvers))
    return parameters
