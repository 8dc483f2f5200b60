"""The linear relaxation of a program: a bound, a fractional point, and what cannot pay off."""

import logging
import math
from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import highspy
import numpy as np

from meshplan.solver.engines.arrays import Bools, Floats, Ints, owners_of, starts_of
from meshplan.solver.engines.clock import Clock
from meshplan.solver.engines.program import IntegerProgram, Row, Sum

if TYPE_CHECKING:
    from meshplan.solver.engines.first_order import Iterate

# Rows and variables that count time or bytes are scaled down to this size for the simplex method.
WORKING_SIZE = 1e3
# Covers the rounding of the sums that give the bound.
SAFETY = 1e-11
# In units of work: loading a term, reading it for a bound, and a row's part in one pivot.
WORK_PER_TERM, WORK_PER_READ, WORK_PER_PIVOT_ROW = 3e-6, 1e-7, 2e-9
WORK_PER_STEP_ENTRY = 2.5e-9
# The first-order method ends once its value is this near the bounds of so many last restarts.
NEAR, SETTLED_RESTARTS, MOST_RESTARTS = 1.5e-3, 3, 100
OPTIONS: dict[str, bool | int | str] = {
    "output_flag": False,
    # Presolve takes longer than it saves, and would hide the duals of a solve that is cut short.
    "presolve": "off",
    "simplex_dual_edge_weight_strategy": 1,
}

log = logging.getLogger(__name__)

Ranges = dict[int, tuple[int, int]]
"""Narrower ranges for some variables."""


class Relaxed(NamedTuple):
    """A bound, with the duals that prove it: the extra rows', negative where a row binds.

    `point` is the optimum, or None if there is none or the simplex method did not reach it.
    """

    bound: float
    point: Floats | None
    reduced_costs: Floats
    duals: list[float]

    def ranges(self, upper: Sequence[int], worst: float) -> list[tuple[int, int]]:
        """The range of each variable among the solutions whose objective is at most `worst`."""
        high, reduced = np.array(upper, dtype=float), np.zeros(len(upper))
        reduced[: len(self.reduced_costs)] = self.reduced_costs
        room = max(worst - self.bound, 0.0) + 1.0
        steps = np.minimum(np.floor(room / np.maximum(np.abs(reduced), 1e-12)), high)
        low = np.where(reduced < 0, high - steps, 0.0)
        high = np.where(reduced > 0, steps, high)
        return list(zip(low.astype(int).tolist(), high.astype(int).tolist(), strict=True))


class _Matrix(NamedTuple):
    """Rows, entry by entry and then row by row."""

    row: Ints
    column: Ints
    entry: Floats
    limit: Floats
    scale: Floats
    is_equality: Bools
    is_extra: Bools


class Relaxation:
    """A program without its integrality. Each solve goes on from the basis of the last."""

    def __init__(self, program: IntegerProgram[Any], objective: Sum) -> None:
        self._program, self._objective = program, objective
        self._highs = highspy.Highs()  # type: ignore[no-untyped-call]
        for name, value in OPTIONS.items():
            self._highs.setOptionValue(name, value)
        self._upper = self._costs = self._column_scale = np.zeros(0)
        self._narrowed: list[int] = []
        self._iterate: Iterate | None = None
        self._matrix = _Matrix(*(np.zeros(0, kind) for kind in "llddd??"))
        largest = (
            abs(cost) * max(1.0, program.upper[variable] / WORKING_SIZE)
            for variable, cost in objective.terms.items()
        )
        self._cost_scale = max(1.0, max(largest, default=0.0) / WORKING_SIZE**2)

    @property
    def row_count(self) -> int:
        return len(self._matrix.limit)

    def range_of(self, variable: int) -> tuple[int, int]:
        return 0, self._program.upper[variable]

    def load(self, clock: Clock, extra_rows: Sequence[Row] = ()) -> None:
        """Takes in the variables and rows that have been appended since the last time."""
        self._add_columns(np.array(self._program.upper[len(self._upper) :], dtype=float))
        extra_count, term_count = int(self._matrix.is_extra.sum()), len(self._matrix.entry)
        self._add_rows(self._program.rows[self.row_count - extra_count :], is_extra=False)
        self._add_rows(extra_rows[extra_count:], is_extra=True)
        clock.charge(WORK_PER_TERM * (len(self._matrix.entry) - term_count))

    def tighten(self, amount: float) -> None:
        """Lowers the limits of the extra rows that have been loaded."""
        matrix, rows = self._matrix, np.flatnonzero(self._matrix.is_extra)
        matrix.limit[rows] -= amount
        for row, limit in zip(rows, matrix.limit[rows] / matrix.scale[rows], strict=True):
            self._highs.changeRowBounds(int(row), -np.inf, limit)

    def solve(self, clock: Clock, ranges: Ranges | None = None) -> Relaxed:
        """Runs the dual simplex method, whose bound holds wherever it stops."""
        highs, matrix = self._highs, self._matrix
        low, high = self._narrow(ranges or {})
        pivot_work = WORK_PER_PIVOT_ROW * max(self.row_count, 5000)
        seconds = clock.left_s if clock.counts_work else clock.left
        highs.setOptionValue("time_limit", highs.getRunTime() + max(seconds, 0.01))
        if clock.counts_work:
            pivots = min(max(clock.left, 0.0) / pivot_work, 2**30)
            highs.setOptionValue("simplex_iteration_limit", int(pivots))
        if highs.run() == highspy.HighsStatus.kError:
            log.info("HiGHS failed on a relaxation, whose bound will be weak.")
            highs.clearSolver()  # An ill-conditioned basis would spoil the next solve too.
        pivots = max(highs.getInfo().simplex_iteration_count, 1)
        clock.charge(pivot_work * pivots + WORK_PER_READ * len(matrix.entry))

        status, solution = highs.getModelStatus(), highs.getSolution()
        duals = np.array(solution.row_dual) if solution.dual_valid else np.zeros_like(matrix.limit)
        relaxed = self._bound(self._costs, duals * self._cost_scale, low, high)
        relaxed = relaxed._replace(bound=relaxed.bound + self._objective.constant)
        if status == highspy.HighsModelStatus.kOptimal:
            return relaxed._replace(point=solution.col_value * self._column_scale)
        if status == highspy.HighsModelStatus.kInfeasible:
            # A ray that bounds the objective 0 above 0 proves that there is no point.
            _, has_ray, ray = highs.getDualRay()  # type: ignore[attr-defined]
            if has_ray and self._bound(np.zeros_like(low), ray, low, high).bound > 0:
                return relaxed._replace(bound=math.inf)
        return relaxed

    def approximate(self, clock: Clock, cutoff: float) -> Relaxed:
        """Runs a first-order method until its bound stalls or passes `cutoff`. The bound is true.

        Its point may break rows a little. Each run goes on from where the last one ended.
        """
        from meshplan.solver.engines.first_order import Iterate, LinearProgram  # Numba is slow.

        row, column, entry, limit, scale, is_equality, _ = self._matrix
        program = LinearProgram(row, column, entry, limit, is_equality, self._costs, self._upper)
        iterate = self._iterate = self._iterate or Iterate(cutoff)
        iterate.resize(len(self._upper), self.row_count)
        low, constant = np.zeros_like(self._upper), self._objective.constant
        best = latest = self._bound(self._costs, iterate.duals * scale, low, self._upper)
        bounds = [best.bound]
        while not clock.is_up and best.bound + constant < cutoff and len(bounds) < MOST_RESTARTS:
            clock.charge(WORK_PER_STEP_ENTRY * iterate.advance(program, latest.reduced_costs))
            clock.charge(WORK_PER_READ * len(entry))
            latest = self._bound(self._costs, iterate.duals * scale, low, self._upper)
            best = max(best, latest, key=lambda each: each.bound)
            bounds.append(best.bound)
            value = self._costs @ iterate.point
            if max(abs(value - bound) for bound in bounds[-SETTLED_RESTARTS:]) < NEAR * cutoff:
                break
        return best._replace(bound=best.bound + constant, point=iterate.point.copy())

    def last_point(self) -> Floats:
        """Where the simplex method stopped, within the variables' ranges. It may break rows."""
        values = np.nan_to_num(self._highs.getSolution().col_value)
        if len(values) != len(self._upper):
            return np.zeros_like(self._upper)
        return np.asarray(np.clip(values * self._column_scale, 0.0, self._upper))

    def _bound(self, costs: Floats, scaled_duals: Floats, low: Floats, high: Floats) -> Relaxed:
        """Any duals of the right sign give a true bound, so no tolerance can spoil it."""
        row, column, entry, limit, scale, is_equality, is_extra = self._matrix
        duals = np.nan_to_num(scaled_duals / scale, posinf=0.0, neginf=0.0)
        duals = np.where(is_equality, duals, np.minimum(duals, 0.0))
        reduced = costs - np.bincount(column, entry * duals[row], minlength=len(low))
        parts = np.concatenate([duals * limit, reduced * np.where(reduced < 0, high, low)])
        bound = float(parts.sum() - SAFETY * np.abs(parts).sum())
        return Relaxed(bound, None, reduced, duals[is_extra].tolist())

    def _narrow(self, ranges: Ranges) -> tuple[Floats, Floats]:
        low, high = np.zeros_like(self._upper), self._upper.copy()
        for variable, ends in ranges.items():
            low[variable], high[variable] = ends
        changed = np.array(sorted({*self._narrowed, *ranges}), dtype=np.int32)
        scale, self._narrowed = self._column_scale[changed], list(ranges)
        self._highs.changeColsBounds(
            len(changed), changed, low[changed] / scale, high[changed] / scale
        )
        return low, high

    def _add_columns(self, upper: Floats) -> None:
        costs, scale = np.zeros_like(upper), np.maximum(1.0, upper / WORKING_SIZE)
        if not len(self._upper):
            costs[list(self._objective.terms)] = list(self._objective.terms.values())
        none = np.zeros(0, dtype=np.int32)
        self._highs.addCols(
            len(upper), costs * scale / self._cost_scale, np.zeros_like(upper), upper / scale,
            0, none, none, np.zeros(0),
        )  # fmt: skip
        self._upper, self._costs = np.append(self._upper, upper), np.append(self._costs, costs)
        self._column_scale = np.append(self._column_scale, scale)

    def _add_rows(self, rows: Sequence[Row], is_extra: bool) -> None:
        terms = [row.expression.terms for row in rows]
        starts = starts_of(np.fromiter(map(len, terms), dtype=np.int64))
        row, column = owners_of(starts), np.fromiter(chain.from_iterable(terms), dtype=np.int64)
        entry = np.fromiter(chain.from_iterable(map(dict.values, terms)), dtype=float)
        limit = np.array([-each.expression.constant for each in rows], dtype=float)
        is_equality = np.array([each.is_equality for each in rows], dtype=bool)
        scaled, scale = entry * self._column_scale[column], np.ones(len(rows))
        np.maximum.at(scale, row, np.abs(scaled) / WORKING_SIZE)
        self._highs.addRows(
            len(rows), np.where(is_equality, limit / scale, -np.inf), limit / scale,
            len(entry), starts[:-1].astype(np.int32), column.astype(np.int32), scaled / scale[row],
        )  # fmt: skip
        new = _Matrix(
            row + self.row_count, column, entry, limit, scale, is_equality,
            np.full(len(rows), is_extra),
        )  # fmt: skip
        self._matrix = _Matrix._make(map(np.append, self._matrix, new))
