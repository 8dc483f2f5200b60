"""Scores an answer to a sharding problem, plainly, and sharing no code with the search."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from meshplan.schemas.errors import InvalidPlanError
from meshplan.schemas.sharding_problem import ShardingProblem


class ShardingScore(NamedTuple):
    """Both are in the problem's own units."""

    cost: int
    peak: int


def check_sharding(problem: ShardingProblem, labels: Sequence[int]) -> ShardingScore:
    """Scores one strategy index per node, or raises an `InvalidPlanError`."""
    if len(labels) != len(problem.node_costs):
        raise InvalidPlanError(
            f"The answer has {len(labels)} strategies for {len(problem.node_costs)} nodes."
        )
    return ShardingScore(
        _node_cost(problem, labels) + _edge_cost(problem, labels), _peak(problem, labels)
    )


def _node_cost(problem: ShardingProblem, labels: Sequence[int]) -> int:
    total = 0
    for node, (costs, label) in enumerate(zip(problem.node_costs, labels, strict=True)):
        if not 0 <= label < len(costs):
            raise InvalidPlanError(
                f"Node {node} has no strategy {label}, only {len(costs)} from 0."
            )
        cost = costs[label]
        if cost is None:
            raise InvalidPlanError(f"Strategy {label} of node {node} is forbidden.")
        total += cost
    return total


def _edge_cost(problem: ShardingProblem, labels: Sequence[int]) -> int:
    total = 0
    for (tail, head), table in zip(problem.edges, problem.edge_tables, strict=True):
        cost = problem.tables[table][labels[tail] * len(problem.node_costs[head]) + labels[head]]
        if cost is None:
            raise InvalidPlanError(
                f"Strategy {labels[tail]} of node {tail} is forbidden "
                f"with strategy {labels[head]} of node {head}."
            )
        total += cost
    return total


def _peak(problem: ShardingProblem, labels: Sequence[int]) -> int:
    change: Counter[int] = Counter()
    for (start, end), usages, label in zip(problem.intervals, problem.usages, labels, strict=True):
        if start < end:
            change[start] += usages[label]
            change[end] -= usages[label]
    usage = peak = 0
    for moment in sorted(change):
        usage += change[moment]
        peak = max(peak, usage)
        if problem.usage_limit is not None and usage > problem.usage_limit:
            raise InvalidPlanError(
                f"Usage is {usage} at time {moment}, over the limit of {problem.usage_limit}."
            )
    return peak
