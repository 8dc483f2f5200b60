import pytest

from meshplan.simulator.sharding_checks import check_sharding
from meshplan.solver.choose import Problem, choose
from tests.solver.choose.problems import least_cost, random_problem


@pytest.mark.parametrize("cheapest", [0, -20])
def test_small_problems_are_solved_and_proved(cheapest):
    for seed in range(80):
        record = random_problem(seed, cheapest=cheapest)
        best = least_cost(record)
        choice = choose(Problem.from_sharding(record), seconds=60)
        assert (choice.cost, choice.is_infeasible) == (best, best is None), seed
        if best is not None:
            assert check_sharding(record, choice.labels.tolist()) == (choice.bound, choice.peak)
