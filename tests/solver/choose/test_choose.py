import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.plain_choose import plain_choose
from meshplan.solver.choose import Problem, choose, search
from meshplan.solver.contests.checks import check_sharding
from tests.solver.choose.problems import ladder, least_cost, random_problem

HUGE = 10**18 - 1


@pytest.fixture(params=["without kernels", "with kernels"])
def either_way(request, monkeypatch):
    if request.param == "with kernels":
        monkeypatch.setattr(search, "SMALL_NODES", -1)
    else:
        monkeypatch.setattr(search, "SMALL_WORK", np.inf)


def solve(record, **options):
    """Also checks all that is reported on the way."""
    heard = []
    choice = choose(Problem.from_sharding(record), seconds=600, on_improve=heard.append, **options)
    found = [step for step in [*heard, choice] if step.labels is not None]
    for step in found:
        assert check_sharding(record, step.labels.tolist()) == (step.cost, step.peak)
    assert [step.cost for step in found] == sorted((step.cost for step in found), reverse=True)
    assert [step.bound for step in heard] == sorted(step.bound for step in heard)
    return choice


@pytest.mark.parametrize("cheapest", [0, -20])
def test_small_problems_are_solved_and_proved(either_way, cheapest):
    for seed in range(60):
        record = random_problem(seed, cheapest=cheapest)
        best, choice = least_cost(record), solve(record)
        assert (choice.cost, choice.is_infeasible) == (best, best is None), seed
        assert best is None or choice.bound == best


def test_costs_whose_sums_overflow_are_exact_and_bounded(either_way):
    for seed in range(15):
        record = random_problem(seed, cheapest=HUGE // 2, dearest=HUGE)
        best, choice = least_cost(record), solve(record)
        assert choice.is_infeasible == (best is None), seed
        assert best is None or best * (1 - 1e-6) < choice.bound <= best == choice.cost, seed


def test_huge_costs_do_not_drown_small_ones(either_way):
    for seed in range(25):
        record = random_problem(seed)
        tables = [[HUGE if cost is None else cost for cost in row] for row in record.tables]
        if (best := least_cost(record)) is not None:
            choice = solve(replace(record, tables=tables))
            assert choice.cost == choice.bound == best, seed


def test_usages_whose_sums_overflow_are_kept_within_the_limit(either_way):
    problem = Problem.of([[0, 1]] * 12, usages=[[2**61, 0]] * 12, limit=2**62 + 2**60)
    choice = choose(problem, seconds=600)
    assert (choice.cost, choice.bound, choice.peak) == (10, 10, 2**62)


def test_a_problem_without_nodes_costs_nothing(either_way):
    choice = choose(Problem.of([]), seconds=600)
    assert (choice.labels.tolist(), choice.cost, choice.bound) == ([], 0, 0)


def test_the_search_agrees_with_plain_cp_sat(either_way):
    for seed in range(2):
        record = ladder(seed, nodes=12, labels=4)
        searched = solve(record, workers=2)
        assert searched.cost == searched.bound
        assert searched.cost == check_sharding(record, plain_choose(record, 600)).cost


def test_labels_that_fit_the_tightest_limit_are_found_early(either_way):
    record = ladder(2, nodes=300)
    least = check_sharding(record, [row.index(min(row)) for row in record.usages]).peak
    assert solve(replace(record, usage_limit=least + 20), work_limit=0.3).cost is not None
    assert solve(replace(record, usage_limit=least - 1)).is_infeasible


def test_a_small_problem_with_little_time_loads_no_compiler():
    script = """
import sys
from meshplan.solver.choose import Problem, choose
from tests.solver.choose.problems import ladder
choice = choose(Problem.from_sharding(ladder(0)), seconds=9, work_limit=0.2)
assert choice.cost and "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[3])


def test_the_kernels_go_on_from_what_was_found_without_them(monkeypatch):
    monkeypatch.setattr(search, "SMALL_WORK", 0.1)
    record = ladder(3, nodes=300)
    assert solve(record, work_limit=0.5).cost < solve(record, work_limit=0.1).cost


@pytest.mark.parametrize("workers", [1, 3])
def test_a_work_limit_gives_the_same_answer_twice(either_way, workers):
    record = ladder(0, nodes=300)
    first, second = (solve(record, work_limit=0.3, seed=5, workers=workers) for _ in range(2))
    assert first.bound < first.cost
    assert (first.labels.tolist(), first.bound) == (second.labels.tolist(), second.bound)


def test_the_answer_is_no_worse_than_its_start(either_way):
    record = ladder(1, nodes=300)
    good = solve(record, work_limit=0.5)
    assert solve(record, work_limit=0.05).cost > good.cost
    assert solve(record, work_limit=0.05, start=good.labels).cost <= good.cost


def test_no_time_gives_no_claim():
    choice = choose(Problem.from_sharding(ladder(0)), seconds=0)
    assert (choice.labels, choice.bound, choice.is_infeasible) == (None, 0, False)


def test_arrays_mark_what_is_forbidden_with_infinity():
    table = np.array([[np.inf, 5], [1, np.inf]])
    problem = Problem.of([np.array([0, 2]), [0, 0], [None, 1]], [(0, 1), (1, 2)], [table, table])
    assert len(problem.pair_costs) == 4
    assert choose(problem, seconds=600).labels.tolist() == [1, 0, 1]


def test_shapes_that_do_not_match_are_refused():
    with pytest.raises(ValueError, match="entry per pair"):
        Problem.of([[0, 1], [0]], [(0, 1)], [[1, 2, 3]])
    with pytest.raises(ValueError, match="one usage"):
        Problem.of([[0, 1]], usages=[[1]])
    with pytest.raises(ValueError, match="one of its own labels"):
        choose(Problem.of([[0, 1]]), seconds=1, start=[2])
