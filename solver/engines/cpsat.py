"""The solver's one wrapper of CP-SAT. All that is particular to that library is here."""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple

from meshplan.solver.engines.clock import Clock
from meshplan.solver.engines.program import IntegerProgram, Row, Sum

# The library is loaded on first use, as a short solve never needs it. Its usual `cp_model` module
# imports pandas, which takes longer than most solves.
if TYPE_CHECKING:
    from ortools.sat.python.cp_model_helper import SatParameters, SolutionCallback

LOWEST = -(2**62)
CONFLICT_SOLVERS = ["default_lp", "quick_restart_no_lp", "max_lp", "no_lp"]
# In units of work: CP-SAT's own unit, and writing and loading a term.
WORK_PER_DETERMINISTIC_SECOND = 2.0
WORK_PER_TERM = 4e-6


class Style(Enum):
    """How CP-SAT searches. Knapsacks yield to the first, and tight budgets to the second."""

    RELAXATION = "a strong linear relaxation, beside neighbourhood search"
    CONFLICTS = "clause learning"
    WHOLE_RELAXATION = "a strong linear relaxation that has all its rows from the start"
    DEFAULT = "CP-SAT's own settings, as a baseline"


class Effort(NamedTuple):
    """The limits and settings of one call. Its work is charged to the clock."""

    clock: Clock
    workers: int = 1
    relative_gap: float = 0.0
    style: Style = Style.RELAXATION
    seed: int = 0


class CpSatResult(NamedTuple):
    """The solutions found, best last, and a bound, which is None if no solution exists."""

    solutions: list[list[int]]
    bound: float | None
    is_finished: bool


def _collector(solutions: list[list[int]]) -> "SolutionCallback":
    from ortools.sat.python.cp_model_helper import SolutionCallback

    class Collector(SolutionCallback):
        def OnSolutionCallback(self) -> None:
            solutions.append(list(self.Response().solution))  # type: ignore[no-untyped-call]

    return Collector()


class CpSatModel:
    """A model in CP-SAT's own form. Variables are numbered in the order of their adding."""

    def __init__(self) -> None:
        from ortools.sat.python import cp_model_helper as sat

        self._proto, self._solver = sat.CpModelProto(), sat.SolveWrapper()
        self.stop: Callable[[], None] = self._solver.stop_search

    @property
    def variable_count(self) -> int:
        return len(self._proto.variables)

    def add_variables(self, ranges: Iterable[tuple[int, int]]) -> None:
        for ends in ranges:
            self._proto.variables.add().domain.extend(ends)

    def add_exactly_one(self, literals: list[int]) -> None:
        """The literal `~v` is the negation of the variable `v`."""
        self._proto.constraints.add().exactly_one.literals.extend(literals)

    def add_linear(self, variables: list[int], weights: list[int], low: int, high: int) -> None:
        linear = self._proto.constraints.add().linear
        linear.vars.extend(variables)
        linear.coeffs.extend(weights)
        linear.domain.extend((low, high))

    def set_objective(
        self, variables: list[int], weights: list[int], offset: int = 0, most: int | None = None
    ) -> None:
        """Minimises a sum. With `most`, the sum must lie between 0 and that."""
        objective = self._proto.objective
        objective.vars.extend(variables)
        objective.coeffs.extend(weights)
        objective.offset = offset
        if most is not None:
            objective.domain.extend((0, most))

    def set_hint(self, values: list[int]) -> None:
        self._proto.solution_hint.vars.extend(list(range(len(values))))
        self._proto.solution_hint.values.extend(values)

    def solve(self, effort: Effort, keeps_all: bool = False) -> CpSatResult:
        """Searches once. Another thread may end the search with `stop`, once it has begun."""
        from ortools.sat.python import cp_model_helper as sat

        solutions: list[list[int]] = []
        solver, collector = self._solver, _collector(solutions)
        solver.set_parameters(_parameters(effort))
        if keeps_all:
            solver.add_solution_callback(collector)
        response = solver.solve(self._proto)  # type: ignore[no-untyped-call]
        if keeps_all:
            solver.clear_solution_callback(collector)
        effort.clock.charge(response.deterministic_time * WORK_PER_DETERMINISTIC_SECOND)
        if response.status == sat.MODEL_INVALID:
            raise RuntimeError(f"CP-SAT refused the model: {response.solution_info}")
        if response.status == sat.INFEASIBLE:
            return CpSatResult([], None, is_finished=True)
        if not keeps_all and response.status != sat.UNKNOWN:
            solutions = [list(response.solution)]
        return CpSatResult(solutions, response.best_objective_bound, response.status == sat.OPTIMAL)


def minimise(
    program: IntegerProgram[Any],
    objective: Sum,
    extra_rows: Sequence[Row],
    effort: Effort,
    hint: Sequence[int] | None = None,
    ranges: Sequence[tuple[int, int]] | None = None,
) -> CpSatResult:
    """Solves a program with each variable in its range, less the rows that then cannot break."""
    amount, model, term_count = effort.clock.left, CpSatModel(), 0
    ranges = ranges or [(0, upper) for upper in program.upper]
    model.add_variables(ranges)
    for expression, is_equality in (*program.rows, *extra_rows):
        terms = {v: c for v, c in expression.terms.items() if ranges[v][1]}
        high = -expression.constant
        if is_equality or sum([c * ranges[v][c > 0] for v, c in terms.items()]) > high:
            model.add_linear([*terms], [*terms.values()], high if is_equality else LOWEST, high)
            term_count += len(terms)
    model.set_objective([*objective.terms], [*objective.terms.values()], objective.constant)
    if hint:
        pairs = zip(hint, ranges, strict=True)
        model.set_hint([min(max(int(value), low), high) for value, (low, high) in pairs])
    effort.clock.charge(WORK_PER_TERM * term_count)
    # However long the writing took, the search gets all of its slice.
    return model.solve(effort._replace(clock=effort.clock.lasting(amount)), keeps_all=True)


def _parameters(effort: Effort) -> "SatParameters":
    from ortools.sat.python import cp_model_helper as sat

    clock, style, parameters = effort.clock, effort.style, sat.SatParameters()
    parameters.max_time_in_seconds = max(clock.left_s if clock.counts_work else clock.left, 0.01)
    parameters.num_workers = effort.workers
    if style is Style.DEFAULT:
        return parameters
    parameters.random_seed = effort.seed
    parameters.relative_gap_limit = effort.relative_gap
    parameters.catch_sigint_signal = False
    # Presolve gains little here, and with large coefficients it has proved false optima.
    parameters.cp_model_presolve = False
    parameters.symmetry_level = 0
    relaxes = style is not Style.CONFLICTS
    parameters.cp_model_probing_level = 0 if relaxes else 1
    parameters.linearization_level = 2 if relaxes else 1
    if style is Style.WHOLE_RELAXATION:
        parameters.add_lp_constraints_lazily = False
        parameters.absolute_gap_limit = 0
    if clock.counts_work:
        # One search alone takes the same path on every machine.
        parameters.num_workers = 1
        parameters.max_deterministic_time = max(clock.left, 0.01) / WORK_PER_DETERMINISTIC_SECOND
        return parameters
    # Two searches that share one core beat either search alone on it.
    parameters.num_workers = workers = max(effort.workers, 2)
    parameters.subsolvers.extend(
        ["max_lp"] if relaxes else CONFLICT_SOLVERS[: max(2, workers // 2)]
    )
    if not relaxes:
        parameters.num_full_subsolvers = min(workers, len(parameters.subsolvers))
    return parameters
