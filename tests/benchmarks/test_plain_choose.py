from benchmarks.baselines.plain_choose import plain_choose
from meshplan.solver.contests.checks import check_sharding
from tests.solver.choose.problems import least_cost, random_problem


def test_the_baseline_solves_the_same_problem():
    for seed in range(15):
        record = random_problem(seed)
        answer = plain_choose(record, 600)
        assert (answer and check_sharding(record, answer).cost) == least_cost(record), seed
