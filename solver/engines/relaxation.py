"""The linear relaxation of a program: a bound, a fractional point, and what cannot pay off."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from ortools.linear_solver import linear_solver_pb2 as lp
from ortools.linear_solver import pywraplp

from meshplan.solver.engines.arrays import Floats
from meshplan.solver.engines.clock import Clock
from meshplan.solver.engines.program import IntegerProgram, Row, Sum

# Rows and variables that count time or bytes are scaled down to this size for the simplex method.
WORKING_SIZE = 1e3
# Covers the rounding of the sums that give the bound.
SAFETY = 1e-11
# In units of work, for building and solving. Past this many rows, it grows with them too.
WORK_PER_TERM, EASY_ROWS = 8e-6, 20_000

Ranges = dict[int, tuple[int, int]]
"""Narrower ranges for some variables."""


class Relaxed(NamedTuple):
    """A solved relaxation. `duals` are the extra rows', and negative where a row binds."""

    bound: float
    point: list[float]
    reduced_costs: Floats
    duals: list[float]

    def ranges(self, upper: Sequence[int], worst: float) -> list[tuple[int, int]]:
        """The range of each variable among the solutions whose objective is at most `worst`."""
        high = np.array(upper, dtype=float)
        room = max(worst - self.bound, 0.0) + 1.0
        steps = np.minimum(np.floor(room / np.maximum(np.abs(self.reduced_costs), 1e-12)), high)
        low = np.where(self.reduced_costs < 0, high - steps, 0.0)
        high = np.where(self.reduced_costs > 0, steps, high)
        return list(zip(low.astype(int).tolist(), high.astype(int).tolist(), strict=True))


class Relaxation:
    """A program without its integrality, scaled for the simplex method."""

    def __init__(
        self, program: IntegerProgram[Any], objective: Sum, extra_rows: Sequence[Row] = ()
    ) -> None:
        rows = [*program.rows, *extra_rows]
        terms = [row.expression.terms for row in rows]
        self._first_extra, self._offset = len(program.rows), objective.constant
        self._upper = np.array(program.upper, dtype=float)
        self._columns = np.array([v for row in terms for v in row], dtype=np.int64)
        self._entries = np.array([c for row in terms for c in row.values()], dtype=float)
        self._row_of = np.repeat(np.arange(len(rows)), [len(row) for row in terms])
        self._limits = np.array([-row.expression.constant for row in rows], dtype=float)
        self._is_equality = np.array([row.is_equality for row in rows], dtype=bool)
        self._costs = np.zeros(len(self._upper))
        self._costs[list(objective.terms)] = list(objective.terms.values())

        self._column_scale = np.maximum(1.0, self._upper / WORKING_SIZE)
        entries = self._entries * self._column_scale[self._columns]
        costs = self._costs * self._column_scale
        self._row_scale = np.ones(len(rows))
        np.maximum.at(self._row_scale, self._row_of, np.abs(entries) / WORKING_SIZE)
        self._cost_scale = max(1.0, float(np.max(np.abs(costs), initial=0)) / WORKING_SIZE**2)
        self._model = lp.MPModelProto()
        for high, cost in zip(
            self._upper / self._column_scale, costs / self._cost_scale, strict=True
        ):
            self._model.variable.add(lower_bound=0, upper_bound=high, objective_coefficient=cost)
        scaled = iter((entries / self._row_scale[self._row_of]).tolist())
        for row, limit in zip(rows, (self._limits / self._row_scale).tolist(), strict=True):
            self._model.constraint.add(
                var_index=row.expression.terms,
                coefficient=islice(scaled, len(row.expression.terms)),
                lower_bound=limit if row.is_equality else -np.inf,
                upper_bound=limit,
            )

    def solve(self, clock: Clock, ranges: Ranges | None = None) -> Relaxed | None:
        """The optimum, or None if there is none or the simplex method does not end in time."""
        if clock.counts_work:
            work = WORK_PER_TERM * len(self._entries) * max(1.0, len(self._limits) / EASY_ROWS)
            if work > clock.left:
                return None
            clock.charge(work)
        request = lp.MPModelRequest(
            model=self._model,
            solver_type=lp.MPModelRequest.CLP_LINEAR_PROGRAMMING,
            solver_time_limit_seconds=max(clock.left_s if clock.counts_work else clock.left, 0.01),
        )
        low, high = np.zeros(len(self._upper)), self._upper.copy()
        for index, ends in (ranges or {}).items():
            low[index], high[index] = ends
            variable = request.model.variable[index]
            variable.lower_bound, variable.upper_bound = np.divide(ends, self._column_scale[index])
        response = lp.MPSolutionResponse()
        pywraplp.Solver.SolveWithProto(request, response)
        if response.status != lp.MPSOLVER_OPTIMAL or len(response.dual_value) != len(self._limits):
            return None

        # Any duals of the right sign give a true bound, so the solver's tolerances do not matter.
        duals = np.array(response.dual_value) * self._cost_scale / self._row_scale
        duals = np.where(self._is_equality, duals, np.minimum(duals, 0.0))
        paid = np.bincount(self._columns, self._entries * duals[self._row_of], minlength=len(low))
        reduced = self._costs - paid
        parts = np.concatenate([duals * self._limits, reduced * np.where(reduced < 0, high, low)])
        return Relaxed(
            float(self._offset + parts.sum() - SAFETY * np.abs(parts).sum()),
            (np.array(response.variable_value) * self._column_scale).tolist(),
            reduced,
            duals[self._first_extra :].tolist(),
        )
