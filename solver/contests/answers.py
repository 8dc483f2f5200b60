"""Takes a problem in a public format to its engine, and the engine's answer to its checker."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from meshplan.solver.choose import Choice, Problem, choose
from meshplan.solver.choose.search import load_kernels
from meshplan.solver.contests.checks import check_offsets, check_runs, check_sharding
from meshplan.solver.contests.problems import (
    BufferList,
    ProblemKind,
    ProblemSummary,
    PublicProblem,
    RematGraph,
    ShardingProblem,
)
from meshplan.solver.engines import MOST_TOTAL_BYTES, OPTIMAL_GAP, PROVED_MEMORY_GAP
from meshplan.solver.engines.clock import Clock

KINDS: dict[type, ProblemKind] = {
    ShardingProblem: "sharding",
    RematGraph: "recomputation",
    BufferList: "offsets",
}
MOST_RUNS_PER_NODE = 32


class ContestTask(NamedTuple):
    """A problem with its limits. Unless `deep`, nodes keep their order and run at most twice."""

    problem: PublicProblem
    budget: int | None
    clock: Clock
    seed: int = 0
    work_limit: float | None = None
    deep: bool = True


class EngineResult(NamedTuple):
    """An engine's best so far, not yet checked. Its answer may be over the budget.

    An answer is a strategy per node, the nodes to run, or an offset per buffer.
    """

    answer: list[int] | None = None
    cost: float | None = None
    peak: int | None = None
    cost_bound: int | float | None = None
    peak_bound: int = 0
    is_infeasible: bool = False


def search(task: ContestTask, on_finding: Callable[[EngineResult], None]) -> None:
    """Runs the problem's engine, and reports each improvement. The last is the result."""
    problem = task.problem
    if isinstance(problem, ShardingProblem):
        _choose(dataclasses.replace(problem, usage_limit=task.budget), task, on_finding)
    elif isinstance(problem, RematGraph):
        _sequence(problem, task, on_finding)
    else:
        _pack(problem, task, on_finding)


def summarise(task: ContestTask, finding: EngineResult) -> ProblemSummary:
    """An engine's result with the checker's cost and peak. It has a cost only if it fits."""
    budget = task.budget
    is_refused = finding.is_infeasible or (budget is not None and finding.peak_bound > budget)
    summary = ProblemSummary(
        problem=KINDS[type(task.problem)],
        status="infeasible" if is_refused else "unknown",
        lower_bound_s=None if is_refused else finding.cost_bound,
        memory_budget_bytes=budget,
    )
    if finding.answer is None:
        return summary
    cost, peak = _score(task.problem, finding.answer)
    if budget is not None and peak > budget:
        is_proved = finding.peak_bound > (1 - PROVED_MEMORY_GAP) * peak
        return summary.model_copy(update={"min_memory_bytes": peak, "min_memory_proved": is_proved})
    bound = min(cost, finding.cost_bound or 0)
    gap = (cost - bound) / max(abs(cost), abs(bound)) if bound < cost else 0.0
    figures = {"step_time_s": cost, "lower_bound_s": bound, "gap": gap, "peak_bytes": peak}
    is_optimal = bound == cost or (summary.problem == "sharding" and gap <= OPTIMAL_GAP)
    status = "optimal" if is_optimal else "feasible"
    return summary.model_copy(update={"status": status, **figures})


def labelling_problem(record: ShardingProblem) -> Problem:
    """A sharding problem as the choose engine takes it."""
    tables = [record.tables[index] for index in record.edge_tables]
    return Problem.of(
        record.node_costs, record.edges, tables,
        usages=record.usages, intervals=record.intervals, limit=record.usage_limit,
    )  # fmt: skip


def _score(problem: PublicProblem, answer: list[int]) -> tuple[int | float, int]:
    if isinstance(problem, ShardingProblem):
        return check_sharding(dataclasses.replace(problem, usage_limit=None), answer)
    if isinstance(problem, RematGraph):
        return check_runs(problem, answer)
    height = check_offsets(problem, answer)
    return height, height


def _limits(task: ContestTask) -> dict[str, Any]:
    return {
        "seconds": max(task.clock.left_s, 0.0),
        "workers": len(os.sched_getaffinity(0)),
        "seed": task.seed,
        "work_limit": task.work_limit,
    }


def _choose(
    record: ShardingProblem, task: ContestTask, on_finding: Callable[[EngineResult], None]
) -> None:
    def report(found: Choice) -> None:
        labels = None if found.labels is None else found.labels.tolist()
        on_finding(
            EngineResult(labels, found.cost, found.peak, found.bound, 0, found.is_infeasible)
        )

    report(choose(labelling_problem(record), **_limits(task), on_improve=report))
    load_kernels().result()  # The time that is left may fill the cache for the next search.


def _sequence(
    graph: RematGraph, task: ContestTask, on_finding: Callable[[EngineResult], None]
) -> None:
    from meshplan.solver.engines.sequence import Sequenced, SequencingProblem, sequence

    nodes = graph.nodes
    is_whole = all(isinstance(node.cost, int) for node in nodes)

    def report(found: Sequenced) -> None:
        bound = found.cost_bound
        bound = int(bound) if is_whole and math.isfinite(bound) else bound
        on_finding(
            EngineResult(found.runs.tolist(), found.cost, found.peak, bound, found.peak_bound)
        )

    problem = SequencingProblem(
        cost=np.array([node.cost for node in nodes], np.float64),
        most_runs=np.full(len(nodes), MOST_RUNS_PER_NODE if task.deep else 2),
        maker=np.arange(len(nodes)),
        size=np.array([node.size for node in nodes], np.int64),
        reader=np.repeat(np.arange(len(nodes)), [len(node.inputs) for node in nodes]),
        read=np.array([source for node in nodes for source in node.inputs], np.int64),
        keeps_order=not task.deep,
    )
    budget = MOST_TOTAL_BYTES if task.budget is None else task.budget
    sequence(problem, budget, **_limits(task), on_improve=report)


def _pack(
    problem: BufferList, task: ContestTask, on_finding: Callable[[EngineResult], None]
) -> None:
    from meshplan.solver.engines.pack import Packing, pack_within

    def report(found: Packing) -> None:
        offsets = found.offsets.tolist()
        on_finding(EngineResult(offsets, found.height, found.height, found.bound, found.bound))

    columns = [(buffer.lower, buffer.upper - 1, buffer.size) for buffer in problem.buffers]
    first, last, size = np.array(columns, np.int64).reshape(-1, 3).T
    report(pack_within(first, last, size, task.budget, **_limits(task), on_improve=report))
