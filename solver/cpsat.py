"""Runs CP-SAT on a program. All that is particular to that library is here."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ortools.sat.python import cp_model

from meshplan.solver.model.program import Program, Row, Sum

LOWEST = -(2**62)


class Result(NamedTuple):
    """`bound` is None if the program is proved to have no solution."""

    solutions: list[list[int]]
    bound: float | None
    is_finished: bool


class Effort(NamedTuple):
    seconds: float
    workers: int
    relative_gap: float


class _Collector(cp_model.CpSolverSolutionCallback):
    def __init__(self, is_enough: Callable[[float], bool]) -> None:
        super().__init__()
        self.solutions: list[list[int]] = []
        self._is_enough = is_enough

    def on_solution_callback(self) -> None:
        self.solutions.append(list(self.response_proto.solution))
        if self._is_enough(self.objective_value):
            self.stop_search()


def minimise(
    program: Program,
    objective: Sum,
    extra_rows: Sequence[Row],
    effort: Effort,
    hint: Sequence[int] | None = None,
    limits: Sequence[tuple[int, int]] | None = None,
    is_enough: Callable[[float], bool] = lambda _: False,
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

    solver = cp_model.CpSolver()
    parameters = solver.parameters
    parameters.max_time_in_seconds = max(effort.seconds, 0.01)
    parameters.num_workers = effort.workers
    parameters.relative_gap_limit = effort.relative_gap
    parameters.catch_sigint_signal = False
    # Presolve costs more than it saves here, and has called feasible models infeasible.
    parameters.cp_model_presolve = False
    parameters.cp_model_probing_level = 0
    parameters.symmetry_level = 0
    parameters.linearization_level = 2
    parameters.subsolvers.append("max_lp")
    import os

    if os.environ.get("SAT"):
        parameters.merge_text_format(os.environ["SAT"])
    collector = _Collector(is_enough)
    status = solver.solve(model, collector)
    if status == cp_model.MODEL_INVALID:
        raise RuntimeError(f"CP-SAT refused the model: {model.validate()}")
    if status == cp_model.INFEASIBLE:
        return Result([], None, is_finished=True)
    return Result(collector.solutions, solver.best_objective_bound, status == cp_model.OPTIMAL)
