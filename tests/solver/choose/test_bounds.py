"""Each step that discards or bounds something, against every labelling of small problems."""

import itertools

import numpy as np
import pytest
from ortools.linear_solver import pywraplp

from meshplan.solver.choose import Problem
from meshplan.solver.choose.contraction import reduce
from meshplan.solver.choose.dual import Ascent, core_of
from meshplan.solver.choose.lanes import Lane
from meshplan.solver.choose.network import network_of
from meshplan.solver.choose.proving import slacks_of
from meshplan.solver.choose.pruning import prune_and_merge
from meshplan.solver.contests.answers import labelling_problem
from meshplan.solver.engines import arrays
from meshplan.solver.engines.clock import Clock
from tests.solver.choose.problems import ladder, least_cost, random_problem


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK", 20)


def reduced_of(problem, step=prune_and_merge):
    return reduce(network_of(problem), Clock.start(), step)


def labellings(network):
    for labels in itertools.product(*map(range, network.counts)):
        yield np.array(labels, dtype=np.int64)


def fits(network, labels):
    return network.memory.excess(labels).max(initial=0) <= 0


def finish(search):
    while True:
        try:
            next(search)
        except StopIteration as stop:
            return stop.value


def test_the_rows_that_are_kept_decide_what_fits():
    for seed in range(40):
        problem = labelling_problem(random_problem(seed, nodes=5))
        network = network_of(problem)
        for labels in labellings(network):
            is_within = problem.limit is None or problem.peak_of(labels) <= problem.limit
            assert fits(network, labels) == is_within, seed


@pytest.mark.parametrize("step", [None, prune_and_merge])
def test_reducing_keeps_the_optimum_and_the_cost_of_what_is_left(step):
    before = after = 0
    for seed in range(150):
        record = random_problem(seed)
        problem = labelling_problem(record)
        reduced, costs = reduced_of(problem, step), []
        for labels in labellings(reduced.network) if reduced else ():
            cost = reduced.network.cost_of(labels)
            if cost < np.inf and fits(reduced.network, labels):
                assert problem.cost_of(reduced.expand(labels)) == cost, seed
                costs.append(cost)
        assert min(costs, default=None) == least_cost(record), seed
        if reduced:
            before, after = before + len(problem.costs), after + len(reduced.network.costs)
    assert 0 < after < before * (0.5 if step else 0.9)


def test_nodes_that_decide_each_other_are_merged():
    swap = [None, 0, 0, None]
    ring = [(0, 1), (1, 2), (2, 3), (3, 0)]
    reduced = reduced_of(Problem.of([[0, 2], [1, 0], [4, 0], [0, 0]], ring, [swap] * 4))
    assert (reduced.network.node_count, reduced.network.constant) == (0, 3)
    assert reduced.expand(np.zeros(0, dtype=np.int64)).tolist() == [1, 0, 1, 0]


def test_no_labelling_that_fits_is_below_the_bound_and_its_slacks():
    for seed in range(6):
        network = reduced_of(labelling_problem(ladder(seed, 6, 3))).network
        core, lane = core_of(network), Lane(np.random.default_rng(seed), Clock.start())
        ascent = Ascent(core)
        finish(ascent.cool(lane, 0.1, 0.001, 100))
        slacks = slacks_of(ascent, finish(ascent.settle(4)))
        by_slack = network._replace(costs=slacks.labels, pair_costs=slacks.pairs)
        costs = []
        for labels in filter(lambda labels: fits(network, labels), labellings(network)):
            own = slacks.labels[network.first_label[:-1] + labels]
            costs.append(network.cost_of(labels))
            assert slacks.bound + max([*own, *by_slack.edge_costs(labels)]) <= costs[-1], seed
        assert slacks.pairs.max() > 10


def relaxed_optimum(record):
    """Of the linear program in which each edge's pairs add up to its nodes' labels."""
    program = pywraplp.Solver.CreateSolver("GLOP")

    def shares(costs):
        row = [program.NumVar(0, 1, "") for _ in costs]
        for share, cost in zip(row, costs, strict=True):
            program.Objective().SetCoefficient(share, cost)
        program.Add(sum(row) == 1)
        return np.array(row)

    nodes = [shares(costs) for costs in record.node_costs]
    for (tail, head), table in zip(record.edges, record.tables, strict=True):
        pairs = shares(table).reshape(len(nodes[tail]), -1)
        for line, share in zip([*pairs, *pairs.T], [*nodes[tail], *nodes[head]], strict=True):
            program.Add(sum(line) == share)
    for moment, _ in record.intervals:
        alive = [v for v, (start, end) in enumerate(record.intervals) if start <= moment < end]
        program.Add(sum(nodes[v] @ record.usages[v] for v in alive) <= record.usage_limit)
    assert program.Solve() == program.OPTIMAL
    return program.Objective().Value()


def test_the_bound_comes_close_to_the_linear_relaxation():
    for seed in range(3):
        record = ladder(seed, 30, 4)
        network = reduced_of(labelling_problem(record), None).network
        core, lane = core_of(network), Lane(np.random.default_rng(0), Clock.start())
        ascent = Ascent(core)
        finish(ascent.cool(lane, 0.1, 0.001, 300))
        finish(ascent.settle(30))
        assert ascent.bound == pytest.approx(relaxed_optimum(record), rel=0.005), seed
