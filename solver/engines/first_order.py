"""A nearly optimal point and duals of a linear program, where the simplex method is too slow.

This is the primal-dual hybrid gradient method, with reflection and Halpern's anchor. Its steps
take the same time however degenerate the program is. Each restart leaves out the columns that
cost too much to be used, and scales the rest anew, so that those do not shorten the steps.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshplan.solver.engines.arrays import Bools, Floats, Ints, starts_of
from meshplan.solver.engines.kernels import entry

STEPS = 100
# A column is left out once its reduced cost has been above this share of the objective so often.
DEAR_SHARE, PATIENCE = 0.003, 2
# A row of more entries is a limit on a total, whose dual has far to go, so its steps are longer.
LONG_ROW, LONG_ROW_WEIGHT = 300, 8.0
# A variable with a wide range counts time or bytes, and seldom moves by more than this share of it.
WIDE_RANGE, WIDE_SHARE = 1e4, 0.03
STEP_LENGTH = 0.99
# Of the balance between the two sides' steps, at one restart.
MOST_CHANGE = 5.0


class LinearProgram(NamedTuple):
    """The least `costs` * x, with 0 <= x <= `upper` and each row at most its limit, or equal.

    The entries are sorted by row.
    """

    row: Ints
    column: Ints
    entry: Floats
    limit: Floats
    is_equality: Bools
    costs: Floats
    upper: Floats


class Iterate:
    """A point, and duals that are negative where a row binds. The objective is near `typical`."""

    def __init__(self, typical: float) -> None:
        self.point, self.duals, self._idle = np.zeros(0), np.zeros(0), np.zeros(0)
        self._dear = self._dual_weight = DEAR_SHARE * typical

    def resize(self, column_count: int, row_count: int) -> None:
        """Makes room for the columns and rows that have been appended."""
        self.point, self._idle = (
            np.pad(each, (0, column_count - len(each))) for each in (self.point, self._idle)
        )
        self.duals = np.pad(self.duals, (0, row_count - len(self.duals)))

    def advance(self, program: LinearProgram, reduced_costs: Floats) -> int:
        """Takes `STEPS` steps, given the present reduced costs. Returns the entries it read."""
        upper = program.upper
        unit = np.maximum(np.where(upper > WIDE_RANGE, WIDE_SHARE * upper, upper), 1.0)
        is_cheap = (reduced_costs * unit < self._dear) & (reduced_costs != 0)
        self._idle = np.where(is_cheap | (self.point > 0), 0, self._idle + 1)
        is_active = self._idle <= PATIENCE
        # A row with none of its columns would never move its dual, though its limit may ask it to.
        is_bare = np.bincount(program.row, is_active[program.column], len(program.limit)) == 0
        is_unsettled = (program.limit < 0) | ((program.limit > 0) & (self.duals != 0))
        is_unsettled |= (program.limit > 0) & program.is_equality
        is_active[program.column[(is_bare & is_unsettled)[program.row]]] = True
        columns, entries = np.flatnonzero(is_active), np.flatnonzero(is_active[program.column])
        lengths = np.bincount(program.row[entries], minlength=len(program.limit))
        rows = np.flatnonzero(lengths)
        starts = starts_of(lengths[rows])
        column = (is_active.cumsum() - 1)[program.column[entries]]
        values = program.entry[entries]
        row_scale, column_scale = _scales(starts, column, values, unit[columns])
        values = values * column_scale[column] * row_scale.repeat(lengths[rows])

        anchor, dual_anchor = self.point[columns] / column_scale, -self.duals[rows] / row_scale
        point, duals = anchor.copy(), dual_anchor.copy()
        _steps(
            starts.astype(np.uint32), column.astype(np.uint32), values,
            program.limit[rows] * row_scale, np.where(program.is_equality[rows], -np.inf, 0.0),
            program.costs[columns] * column_scale, upper[columns] / column_scale,
            STEP_LENGTH / self._dual_weight, STEP_LENGTH * self._dual_weight,
            anchor, dual_anchor, point, duals, np.empty_like(point), np.empty_like(point),
        )  # fmt: skip
        moved, duals_moved = np.linalg.norm(point - anchor), np.linalg.norm(duals - dual_anchor)
        if moved and duals_moved:  # The two sides should move alike.
            change = np.sqrt(duals_moved / moved / self._dual_weight)
            self._dual_weight *= float(np.clip(change, 1 / MOST_CHANGE, MOST_CHANGE))
        self.point[columns], self.duals[rows] = point * column_scale, -duals * row_scale
        return STEPS * len(entries)


def _scales(starts: Ints, column: Ints, values: Floats, unit: Floats) -> tuple[Floats, Floats]:
    """Pock and Chambolle's, under which the matrix has a norm of at most 1."""
    lengths, sizes = np.diff(starts), np.abs(values) * unit[column]
    weights = np.where(lengths > LONG_ROW, LONG_ROW_WEIGHT, 1.0)
    weights /= np.maximum.reduceat(sizes, starts[:-1])
    sizes *= weights.repeat(lengths)
    column_sums = np.bincount(column, sizes, len(unit))
    return (
        weights / np.sqrt(np.add.reduceat(sizes, starts[:-1])),
        unit / np.sqrt(np.where(column_sums > 0, column_sums, 1.0)),
    )


@entry
def _steps(
    starts: NDArray[np.uint32], column: NDArray[np.uint32], values: Floats,
    limit: Floats, least_dual: Floats, costs: Floats, upper: Floats,
    step: float, dual_step: float,
    anchor: Floats, dual_anchor: Floats, point: Floats, duals: Floats,
    gradient: Floats, reflected: Floats,
) -> None:  # fmt: skip
    """Moves `point` and `duals` from the anchors. The last step is plain, so it ends in range."""
    for j in range(len(point)):
        gradient[j] = costs[j]
    for i in range(len(duals)):
        for at in range(starts[i], starts[i + 1]):
            gradient[column[at]] += values[at] * duals[i]
    for done in range(1, STEPS + 1):
        pull, is_last = 1 / (done + 1), done == STEPS
        for j in range(len(point)):
            plain = min(max(point[j] - step * gradient[j], 0.0), upper[j])
            reflected[j], gradient[j] = 2 * plain - point[j], costs[j]
            point[j] = plain if is_last else (1 - pull) * reflected[j] + pull * anchor[j]
        for i in range(len(duals)):
            excess = -limit[i]
            for at in range(starts[i], starts[i + 1]):
                excess += values[at] * reflected[column[at]]
            dual = max(duals[i] + dual_step * excess, least_dual[i])
            if not is_last:
                dual = (1 - pull) * (2 * dual - duals[i]) + pull * dual_anchor[i]
            duals[i] = dual
            if dual != 0:
                for at in range(starts[i], starts[i + 1]):
                    gradient[column[at]] += values[at] * dual
