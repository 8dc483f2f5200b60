"""Seeded small problems, and their answers by trying everything."""

import itertools
import random
from dataclasses import replace

from meshplan.schemas.errors import InvalidPlanError
from meshplan.solver.contests.checks import check_sharding
from meshplan.solver.contests.problems import ShardingProblem


def random_problem(seed, nodes=6, cheapest=0, dearest=30):
    """With self-edges, repeated edges, empty intervals, and tables that tie labels together."""
    rng = random.Random(seed)
    forbidden = rng.choice([0, 0.05, 0.2])

    def cost():
        return None if rng.random() < forbidden else rng.randint(cheapest, dearest)

    def table(rows, columns):
        if rng.random() > 0.2:
            return [cost() for _ in range(rows * columns)]
        image = [rng.randrange(columns) for _ in range(rows)]
        return [cost() if image[i] == j else None for i in range(rows) for j in range(columns)]

    counts = [rng.choice([1, 2, 3, 3, 4]) for _ in range(nodes)]
    edges = [(rng.randrange(nodes), rng.randrange(nodes)) for _ in range(rng.randint(0, 2 * nodes))]
    starts = [rng.randint(0, 4) for _ in counts]
    return ShardingProblem(
        node_costs=[[cost() for _ in range(count)] for count in counts],
        usages=[[rng.choice([0, 2, rng.randint(0, 9)]) for _ in range(count)] for count in counts],
        intervals=[(start, start + rng.randint(-1, 6)) for start in starts],
        edges=edges,
        edge_tables=list(range(len(edges))),
        tables=[table(counts[tail], counts[head]) for tail, head in edges],
        usage_limit=rng.choice([None, *range(nodes // 2, 2 * nodes)]),
    )


def least_cost(record):
    """None if nothing fits."""
    costs = []
    for labels in itertools.product(*(range(len(row)) for row in record.node_costs)):
        try:
            costs.append(check_sharding(record, labels).cost)
        except InvalidPlanError:
            continue
    return min(costs, default=None)


def ladder(seed, nodes=60, labels=5):
    """Too large to try everything. Cheap labels need more memory, and the limit binds."""
    rng = random.Random(seed)
    edges = [(v - step, v) for v in range(nodes) for step in (1, 2, 7) if v >= step]
    usages = [[rng.randint(0, 50) for _ in range(labels)] for _ in range(nodes)]
    record = ShardingProblem(
        node_costs=[[100 - 2 * size + rng.randint(0, 30) for size in row] for row in usages],
        usages=usages,
        intervals=[(v, v + rng.randint(1, nodes)) for v in range(nodes)],
        edges=edges,
        edge_tables=list(range(len(edges))),
        tables=[[rng.randint(0, 40) for _ in range(labels**2)] for _ in edges],
    )
    frugal = [row.index(sorted(row)[1]) for row in usages]
    return replace(record, usage_limit=check_sharding(record, frugal).peak)
