"""The sequence engine, against an exact search; and both engines on captured graphs."""

import heapq
import math
import random
import subprocess
import sys

import numpy as np
import pytest

from meshplan.solver import solve
from meshplan.solver.contests.checks import check_runs
from meshplan.solver.contests.problems import RematGraph, RematNode
from meshplan.solver.engines.sequence import SequencingProblem, sequence
from meshplan.solver.heuristics.reorder import leaner_order
from tests.solver.engines.test_pack import tiling
from tests.solver.graphs import Builder, request
from tests.solver.search.test_search import planned


def problem_of(graph, most_runs=8, keeps_order=False):
    nodes = graph.nodes
    pairs = [(index, source) for index, node in enumerate(nodes) for source in node.inputs]
    return SequencingProblem(
        np.array([node.cost for node in nodes], float), np.full(len(nodes), most_runs),
        np.arange(len(nodes)), np.array([node.size for node in nodes]),
        *np.array(pairs).T.copy(), keeps_order,
    )  # fmt: skip


def random_dag(seed, count):
    rng, nodes = random.Random(seed), []
    for index in range(count):
        inputs = {index - 1, rng.randrange(index)} if index and seed % 2 else set()
        inputs = inputs or set(rng.sample(range(index), min(index, rng.randint(1, 2))))
        nodes.append(RematNode(index, rng.randint(1, 9), rng.randint(1, 9), tuple(inputs)))
    return RematGraph(tuple(nodes))


def least_cost(graph, budget):
    """Dijkstra over (what has run, what is held)."""
    nodes, seen = graph.nodes, set()
    queue = [(0, 0, 0)]
    while queue:
        cost, done, held = heapq.heappop(queue)
        if done == 2 ** len(nodes) - 1:
            return cost
        if (done, held) not in seen:
            seen.add((done, held))
            load = sum(node.size for index, node in enumerate(nodes) if held >> index & 1)
            for index, node in enumerate(nodes):
                if held >> index & 1:
                    heapq.heappush(queue, (cost, done, held ^ 1 << index))
                elif all(held >> i & 1 for i in node.inputs) and load + node.size <= budget:
                    heapq.heappush(queue, (cost + node.cost, done | 1 << index, held | 1 << index))
    return math.inf


def test_the_cheaper_of_two_results_is_made_again():
    # 0 and 1 wait for 4, across 2 -> 3, which leaves room for only one of them.
    graph = RematGraph((
        RematNode(0, 7, 4, ()), RematNode(1, 2, 4, ()), RematNode(2, 1, 2, (0, 1)),
        RematNode(3, 1, 7, (2,)), RematNode(4, 1, 1, (3,)), RematNode(5, 1, 1, (0, 1, 4)),
    ))  # fmt: skip
    found = sequence(problem_of(graph), 13, seconds=600)
    assert check_runs(graph, found.runs.tolist()) == (15, 13)
    assert (found.runs.tolist().count(1), found.cost_bound) == (2, 15)
    refusal = sequence(problem_of(graph), 9, seconds=600)
    assert check_runs(graph, refusal.runs.tolist()).peak == refusal.peak_bound == 10


def test_costs_and_bounds_agree_with_an_exact_search():
    repeats = 0
    for seed in range(24):
        graph = random_dag(seed, 8)
        plain = check_runs(graph, range(8))
        for budget in (plain.peak - 1, plain.peak - 4):
            least = least_cost(graph, budget)
            found = sequence(problem_of(graph), budget, seconds=600, work_limit=0.12)
            assert check_runs(graph, found.runs.tolist()) == (found.cost, found.peak)
            assert (found.cost if found.peak <= budget else math.inf) == least
            assert found.cost_bound <= least
            assert least_cost(graph, found.peak_bound - 1) == math.inf
            repeats += plain.cost < least < math.inf
    assert repeats >= 8


def test_with_no_time_to_compile_greedy_repeats_fit_most_budgets():
    fits = 0
    for seed in range(20):
        graph = random_dag(seed, 40)
        budget = int(0.9 * check_runs(graph, range(40)).peak)
        found = sequence(problem_of(graph, 2, True), budget, seconds=0)
        runs = found.runs.tolist()
        assert check_runs(graph, runs) == (found.cost, found.peak)
        assert list(dict.fromkeys(runs)) == list(range(40))
        assert max(map(runs.count, runs)) <= 2
        fits += found.peak <= budget
    assert fits >= 15


@pytest.mark.parametrize("seed", range(3))
def test_a_kept_order_holds_and_a_seed_gives_one_answer(seed):
    graph = random_dag(2 * seed, 60)
    budget = int(0.8 * check_runs(graph, range(60)).peak)
    limits = {"seconds": 600, "workers": 2, "seed": seed, "work_limit": 0.2}
    one, two = (sequence(problem_of(graph, 2, True), budget, **limits) for _ in range(2))
    runs = one.runs.tolist()
    assert runs == two.runs.tolist()
    assert list(dict.fromkeys(runs)) == list(range(60))
    assert max(map(runs.count, runs)) == 2
    assert check_runs(graph, runs).peak <= budget
    assert sequence(problem_of(graph), budget, **limits).cost < one.cost


def two_branches(**effects):
    """Greedy runs the first branch first, and holds its wide result across the second."""
    build = Builder()
    x = build.input(64, 64)
    held = build.pointwise("first", [x], **effects)
    wide = build.op("second", [x], [256, 64], None, **effects)
    flat = build.op("view", [wide], [256 * 64], None, view=True)
    small = build.op("sum", [flat], [], None, workspace_bytes=1024)
    build.tensors[build.op("scale", [held, small], [64, 64], None)]["role"] = "output"
    return build.graph(mode="infer")


def test_a_captured_graph_gets_an_order_that_greedy_misses():
    graph, size = two_branches(), 64 * 64 * 4
    assert leaner_order(graph, 1, 0.2) is None
    assert [op.kind for op in leaner_order(graph, math.inf, 0.2)] == [
        "second",
        "view",
        "sum",
        "first",
        "scale",
    ]
    assert planned(graph, None, 5 * size + 1028).summary.peak_bytes == 5 * size + 1028
    assert leaner_order(two_branches(random=True), math.inf, 0.2) is None


def test_an_arena_that_greedy_overfills_is_packed_exactly():
    build, tiles, names = Builder(), tiling(0, 30, side=32), {}
    for moment in range(33):
        for index, (_, upper, _) in enumerate(tiles):
            if upper == moment:
                build.op("read", [names[index]], [0], None, impure=True)
        for index, (lower, _, size) in enumerate(tiles):
            if lower == moment:
                names[index] = build.op("make", [], [size, 16], None, impure=True)
    graph = build.graph(mode="infer")
    assert planned(graph).summary.arena_peak_bytes > 32 * 64
    assert solve(graph, request(graph, None, 32 * 64, arena=True)).plan.arena.size_bytes == 32 * 64


def test_an_ordinary_solve_does_not_import_numba():
    script = (
        "import sys; from meshplan.solver import solve;"
        "from tests.solver.graphs import mlp, request;"
        "graph = mlp(); assert solve(graph, request(graph)).plan; assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
