"""Scores answers to the public problems, plainly, and sharing no code with the search."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from meshplan.schemas.errors import InvalidPlanError
from meshplan.solver.contests.problems import BufferList, RematGraph, ShardingProblem


class Score(NamedTuple):
    """An answer's cost and peak memory, in the problem's own units."""

    cost: int | float
    peak: int


def check_sharding(problem: ShardingProblem, labels: Sequence[int]) -> Score:
    """Scores one strategy index per node, or raises an `InvalidPlanError`."""
    if len(labels) != len(problem.node_costs):
        raise InvalidPlanError(
            f"The answer has {len(labels)} strategies for {len(problem.node_costs)} nodes."
        )
    return Score(_node_cost(problem, labels) + _edge_cost(problem, labels), _peak(problem, labels))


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


def check_runs(graph: RematGraph, runs: Sequence[int]) -> Score:
    """Scores a sequence of places in `graph.nodes`, or raises an `InvalidPlanError`."""
    if set(runs) != set(range(len(graph.nodes))):
        raise InvalidPlanError("The answer does not run exactly the graph's nodes.")
    # Backwards in time, a result is needed from its last read until the run that makes it.
    needed: set[int] = set()
    held = peak = 0
    for index in reversed(runs):
        node = graph.nodes[index]
        for result in {index, *node.inputs} - needed:
            needed.add(result)
            held += graph.nodes[result].size
        peak = max(peak, held)
        needed.remove(index)
        held -= node.size
    if needed:
        raise InvalidPlanError(f"Node {graph.nodes[min(needed)].id!r} is read before it has run.")
    costs = [graph.nodes[index].cost for index in runs]
    is_whole = all(isinstance(cost, int) for cost in costs)
    return Score(sum(costs) if is_whole else math.fsum(costs), peak)


def check_offsets(problem: BufferList, offsets: Sequence[int]) -> int:
    """Returns the height, or raises an `InvalidPlanError`."""
    if len(offsets) != len(problem.buffers) or min(offsets, default=0) < 0:
        raise InvalidPlanError("The answer does not give each buffer an offset of 0 or more.")
    events, height = [], 0
    for buffer, offset in zip(problem.buffers, offsets, strict=True):
        span = (offset, offset + buffer.size, buffer.id)
        height = max(height, offset + buffer.size)
        if buffer.size:
            events += [(buffer.lower, True, span), (buffer.upper, False, span)]
    alive: list[tuple[int, int, str]] = []
    for moment, is_birth, span in sorted(events):
        place = bisect_left(alive, span)
        if not is_birth:
            del alive[place]
            continue
        for low, top, name in alive[max(place - 1, 0) : place + 1]:
            if low < span[1] and span[0] < top:
                raise InvalidPlanError(f"Buffers {name!r} and {span[2]!r} overlap at {moment}.")
        alive.insert(place, span)
    return height
