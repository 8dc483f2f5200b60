"""The baseline for sharding: one plain CP-SAT model of the whole problem, with no reductions.

python -m benchmarks.baselines.plain_choose PROBLEM SECONDS ANSWER
"""

import json
import os
import sys
import time
from pathlib import Path

from ortools.sat.python import cp_model

from meshplan.cli.inputs import read_input
from meshplan.solver.contests.problems import ShardingProblem, Table

# CP-SAT refuses an objective whose terms could add up to more.
LARGEST_SUM = 2**61

Options = dict[int, cp_model.IntVar]
Terms = list[tuple[cp_model.IntVar, int]]


def plain_choose(problem: ShardingProblem, seconds: float) -> list[int] | None:
    """A strategy per node, or None if it finds none. The time includes building the model."""
    deadline = time.monotonic() + seconds
    model, terms = cp_model.CpModel(), []
    nodes = [_options(model, costs, terms) for costs in problem.node_costs]
    for options in nodes:
        model.add_exactly_one(options.values())
    for (tail, head), table in zip(problem.edges, problem.edge_tables, strict=True):
        if time.monotonic() > deadline:
            return None
        pairs = _options(model, problem.tables[table], terms)
        _tie(model, pairs, nodes[tail], nodes[head], len(problem.node_costs[head]))
    if problem.usage_limit is not None:
        _limit_usage(model, problem, nodes)
    unit = sum(abs(cost) for _, cost in terms) // LARGEST_SUM + 1
    model.minimize(
        cp_model.LinearExpr.weighted_sum([v for v, _ in terms], [c // unit for _, c in terms])
    )

    solver = cp_model.CpSolver()
    solver.parameters.max_time_in_seconds = max(deadline - time.monotonic(), 0.0)
    solver.parameters.num_workers = len(os.sched_getaffinity(0))
    if solver.solve(model) not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        return None
    return [next(s for s, chosen in options.items() if solver.value(chosen)) for options in nodes]


def _options(model: cp_model.CpModel, costs: Table, terms: Terms) -> Options:
    """A Boolean for each entry that is allowed, whose cost joins `terms`."""
    options = {i: model.new_bool_var("") for i, cost in enumerate(costs) if cost is not None}
    terms += [(chosen, costs[i]) for i, chosen in options.items() if costs[i]]
    return options


def _tie(model: cp_model.CpModel, pairs: Options, tail: Options, head: Options, width: int) -> None:
    """The rows and the columns of an edge's pairs add up to its nodes' strategies."""
    for side, options in enumerate((tail, head)):
        groups = {strategy: [~chosen] for strategy, chosen in options.items()}
        for entry, pair in pairs.items():
            if (group := groups.get(divmod(entry, width)[side])) is None:
                model.add(pair == 0)
            else:
                group.append(pair)
        for group in groups.values():
            model.add_exactly_one(group)


def _limit_usage(model: cp_model.CpModel, problem: ShardingProblem, nodes: list[Options]) -> None:
    intervals, demands = [], []
    for (start, end), usages, options in zip(problem.intervals, problem.usages, nodes, strict=True):
        if start < end and any(usages):
            intervals.append(model.new_fixed_size_interval_var(start, end - start, ""))
            demands.append(model.new_int_var(min(usages), max(usages), ""))
            model.add(demands[-1] == sum(usages[s] * chosen for s, chosen in options.items()))
    model.add_cumulative(intervals, demands, problem.usage_limit)


def main() -> None:
    path, seconds, answer_path = sys.argv[1:]
    started = time.monotonic()
    problem = read_input(Path(path))
    answer = plain_choose(problem, float(seconds) - (time.monotonic() - started))
    if answer is not None:
        Path(answer_path).write_text(json.dumps(answer), encoding="utf-8")


if __name__ == "__main__":
    main()
