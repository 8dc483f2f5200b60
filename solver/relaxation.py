"""The linear relaxation of a program: a bound, a fractional point, and what cannot pay off."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from ortools.linear_solver import linear_solver_pb2 as lp
from ortools.linear_solver import pywraplp

from meshplan.solver.model.program import Program, Row, Sum

Vector = NDArray[np.float64]

# Rows and variables that count time or bytes are scaled down to this size for the simplex method.
WORKING_SIZE = 1e3
# Covers the rounding of the sums that give the bound.
SAFETY = 1e-11


class Relaxed(NamedTuple):
    bound: float
    point: Vector
    reduced_costs: Vector

    def limits(self, upper: Sequence[int], worst: float) -> list[tuple[int, int]]:
        """The range of each variable among the solutions whose objective is at most `worst`."""
        high = np.array(upper, dtype=float)
        room = max(worst - self.bound, 0.0) + 1.0
        steps = np.minimum(np.floor(room / np.maximum(np.abs(self.reduced_costs), 1e-12)), high)
        low = np.where(self.reduced_costs < 0, high - steps, 0.0)
        high = np.where(self.reduced_costs > 0, steps, high)
        return list(zip(low.astype(int).tolist(), high.astype(int).tolist(), strict=True))


def relax(
    program: Program, objective: Sum, extra_rows: Sequence[Row], seconds: float
) -> Relaxed | None:
    """None if the simplex method does not end in time, or finds no solution."""
    rows = [row for row in (*program.rows, *extra_rows) if row.expression.terms]
    upper = np.array(program.upper, dtype=float)
    columns = np.array([v for row in rows for v in row.expression.terms], dtype=np.int64)
    entries = np.array([c for row in rows for c in row.expression.terms.values()], dtype=float)
    lengths = np.array([len(row.expression.terms) for row in rows], dtype=np.int64)
    limits = np.array([-row.expression.constant for row in rows], dtype=float)
    is_equality = np.array([row.is_equality for row in rows], dtype=bool)
    row_of = np.repeat(np.arange(len(rows)), lengths)
    costs = np.zeros(len(upper))
    costs[list(objective.terms)] = list(objective.terms.values())

    column_scale = np.maximum(1.0, upper / WORKING_SIZE)
    row_scale = np.ones(len(rows))
    np.maximum.at(row_scale, row_of, np.abs(entries) * column_scale[columns] / WORKING_SIZE)
    cost_scale = max(1.0, float(np.max(np.abs(costs * column_scale), initial=0)) / WORKING_SIZE**2)
    request = lp.MPModelRequest(
        solver_type=lp.MPModelRequest.CLP_LINEAR_PROGRAMMING, solver_time_limit_seconds=seconds
    )
    for high, cost in zip(upper / column_scale, costs * column_scale / cost_scale, strict=True):
        request.model.variable.add(lower_bound=0, upper_bound=high, objective_coefficient=cost)
    scaled = (entries * column_scale[columns] / row_scale[row_of]).tolist()
    ends = np.cumsum(lengths).tolist()
    for row, limit, end in zip(rows, (limits / row_scale).tolist(), ends, strict=True):
        request.model.constraint.add(
            var_index=row.expression.terms,
            coefficient=scaled[end - len(row.expression.terms) : end],
            lower_bound=limit if row.is_equality else -np.inf,
            upper_bound=limit,
        )
    response = lp.MPSolutionResponse()
    pywraplp.Solver.SolveWithProto(request, response)
    if response.status != lp.MPSOLVER_OPTIMAL or len(response.dual_value) != len(rows):
        return None

    # Any prices of the right sign give a true bound, so the solver's tolerances do not matter.
    prices = np.array(response.dual_value) * cost_scale / row_scale
    prices = np.where(is_equality, prices, np.minimum(prices, 0.0))
    reduced = costs - np.bincount(columns, entries * prices[row_of], minlength=len(upper))
    parts = np.concatenate([prices * limits, np.minimum(reduced, 0.0) * upper])
    bound = objective.constant + parts.sum() - SAFETY * np.abs(parts).sum()
    return Relaxed(float(bound), np.array(response.variable_value) * column_scale, reduced)
