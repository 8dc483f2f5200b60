import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.baselines.plain_choose import plain_choose
from meshplan.solver.choose import Problem, choose
from meshplan.solver.choose.search import load_kernels
from meshplan.solver.contests.answers import labelling_problem
from meshplan.solver.contests.checks import check_sharding
from tests.solver.choose.problems import ladder, least_cost, random_problem

HUGE = 10**18 - 1


either_way = pytest.mark.parametrize("kernels", [False, True])


@pytest.fixture(scope="module", autouse=True)
def loaded_kernels():
    load_kernels().result()


def solve(record, **options):
    """Also checks all that is reported on the way."""
    heard = []
    choice = choose(labelling_problem(record), seconds=600, on_improve=heard.append, **options)
    found = [step for step in [*heard, choice] if step.labels is not None]
    for step in found:
        assert check_sharding(record, step.labels.tolist()) == (step.cost, step.peak)
    assert [step.cost for step in found] == sorted((step.cost for step in found), reverse=True)
    assert [step.bound for step in heard] == sorted(step.bound for step in heard)
    return choice


@pytest.mark.parametrize("cheapest", [0, -20])
@either_way
def test_small_problems_are_solved_and_proved(kernels, cheapest):
    for seed in range(60):
        record = random_problem(seed, cheapest=cheapest)
        best, choice = least_cost(record), solve(record, kernels=kernels)
        assert (choice.cost, choice.is_infeasible) == (best, best is None), seed
        assert best is None or choice.bound == best


@either_way
def test_costs_whose_sums_overflow_are_exact_and_bounded(kernels):
    for seed in range(15):
        record = random_problem(seed, cheapest=HUGE // 2, dearest=HUGE)
        best, choice = least_cost(record), solve(record, kernels=kernels)
        assert choice.is_infeasible == (best is None), seed
        assert best is None or best * (1 - 1e-6) < choice.bound <= best == choice.cost, seed


@either_way
def test_huge_costs_do_not_drown_small_ones(kernels):
    for seed in range(25):
        record = random_problem(seed)
        tables = [[HUGE if cost is None else cost for cost in row] for row in record.tables]
        if (best := least_cost(record)) is not None:
            choice = solve(replace(record, tables=tables), kernels=kernels)
            assert choice.cost == choice.bound == best, seed


@either_way
def test_usages_whose_sums_overflow_are_kept_within_the_limit(kernels):
    problem = Problem.of([[0, 1]] * 12, usages=[[2**61, 0]] * 12, limit=2**62 + 2**60)
    choice = choose(problem, seconds=600, kernels=kernels)
    assert (choice.cost, choice.bound, choice.peak) == (10, 10, 2**62)


@either_way
def test_a_problem_without_nodes_costs_nothing(kernels):
    choice = choose(Problem.of([]), seconds=600, kernels=kernels)
    assert (choice.labels.tolist(), choice.cost, choice.bound) == ([], 0, 0)


@either_way
def test_the_search_agrees_with_plain_cp_sat(kernels):
    for seed in range(2):
        record = ladder(seed, nodes=12, labels=4)
        searched = solve(record, workers=2, kernels=kernels)
        assert searched.cost == searched.bound
        assert searched.cost == check_sharding(record, plain_choose(record, 600)).cost


def test_labels_that_fit_the_tightest_limit_are_found_early():
    record = ladder(2, nodes=300)
    least = check_sharding(record, [row.index(min(row)) for row in record.usages]).peak
    assert solve(replace(record, usage_limit=least + 20), work_limit=0.3).cost is not None
    assert solve(replace(record, usage_limit=least - 1)).is_infeasible


def test_an_answer_comes_on_time_while_the_kernels_are_being_compiled(tmp_path):
    script = """
import os, time
from meshplan.solver.choose import choose
from meshplan.solver.choose.search import load_kernels
from meshplan.solver.contests.answers import labelling_problem
from tests.solver.choose.problems import ladder
problem, began = labelling_problem(ladder(0)), time.monotonic()
assert choose(problem, seconds=2).cost
print(load_kernels().done(), time.monotonic() - began, flush=True)
os._exit(0)
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[3], text=True,
        env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)},
    )  # fmt: skip
    is_compiled, seconds = printed.split()
    assert is_compiled == "False" or float(seconds) < 2.5


@pytest.mark.parametrize("workers", [1, 3])
def test_a_work_limit_gives_the_same_answer_twice(workers):
    record = ladder(0, nodes=300)
    first, second = (solve(record, work_limit=0.3, seed=5, workers=workers) for _ in range(2))
    assert first.bound < first.cost
    assert (first.labels.tolist(), first.bound) == (second.labels.tolist(), second.bound)


def test_the_answer_is_no_worse_than_its_start():
    record = ladder(1, nodes=300)
    good = solve(record, work_limit=0.5)
    assert solve(record, work_limit=0.05).cost > good.cost
    assert solve(record, work_limit=0.05, start=good.labels).cost <= good.cost


def test_no_time_gives_no_claim():
    choice = choose(labelling_problem(ladder(0)), seconds=0)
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
