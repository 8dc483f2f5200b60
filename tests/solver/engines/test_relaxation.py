"""The relaxation, its branching and the min-marginals, against brute force."""

import math
import random
from itertools import product

import numpy as np
import pytest

from meshplan.solver.engines.branching import Tree, dive
from meshplan.solver.engines.clock import Clock
from meshplan.solver.engines.min_marginals import min_marginals
from meshplan.solver.engines.program import IntegerProgram, Row, weighted
from meshplan.solver.engines.relaxation import Relaxation

STAKES = dict.fromkeys(range(6), 1.0)


def covering(seed):
    """Six counts that must cover three demands at least cost, and the best cost for each prefix."""
    rng, program = random.Random(seed), IntegerProgram()
    counts = [program.variable("count", rng.randint(1, 3), None) for _ in STAKES]

    def random_sum():
        return weighted((rng.randint(1, 10**6), count) for count in counts)

    cost, supplies = random_sum(), [random_sum() for _ in range(3)]
    rows = [Row(program.highest(each) // 2 - each, False) for each in supplies]
    points = list(product(*(range(upper + 1) for upper in program.upper)))

    def least(known):
        return min(cost.at(p) for p in points if all(r.expression.at(p) <= 0 for r in known))

    return Relaxation(program, cost), cost, rows, least


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_ends_at_the_optimum_though_rows_arrive_meanwhile(seed):
    (relaxation, _, rows, least), clock = covering(seed), Clock.start(60)
    tree = Tree(relaxation, STAKES, trials=2)
    for known in (rows[:1], rows):
        relaxation.load(clock, known)
        while not tree.grow(clock, math.inf)[1]:
            assert tree.bound <= least(known)
        assert tree.bound == pytest.approx(least(known))


@pytest.mark.parametrize("seed", range(20))
def test_a_dive_ends_at_a_whole_point_that_keeps_the_rows(seed):
    (relaxation, cost, rows, least), clock = covering(seed), Clock.start(60)
    relaxation.load(clock, rows)
    *_, last = dive(relaxation, STAKES, clock, clock, lambda: math.inf)
    assert last == pytest.approx(last.round())
    assert all(row.expression.at(last.round()) <= 0 for row in rows)
    assert cost.at(last.round()) >= least(rows)


@pytest.mark.parametrize("seed", range(20))
def test_the_first_order_bound_is_just_below_the_simplex_methods_as_rows_arrive(seed):
    (relaxation, cost, rows, _), clock = covering(seed), Clock.start(60)
    for known in (rows[:1], rows):
        relaxation.load(clock, known)
        optimum = relaxation.solve(clock).bound
        relaxed = relaxation.approximate(clock, 1.1 * optimum)
        assert 0.995 * optimum < relaxed.bound <= optimum * (1 + 1e-9)
        assert cost.at(relaxed.point) == pytest.approx(optimum, rel=0.005)


def test_tightened_rows_raise_the_bound_until_they_are_loosened():
    (relaxation, _, rows, _), clock = covering(0), Clock.start(60)
    relaxation.load(clock, rows)
    optimum = relaxation.solve(clock).bound
    relaxation.tighten(10**5)
    tight = relaxation.solve(clock)
    assert tight.bound > optimum
    assert max(row.expression.at(tight.point) for row in rows) == pytest.approx(-(10**5))
    relaxation.tighten(-(10**5))
    assert relaxation.solve(clock).bound == pytest.approx(optimum)


def test_ranges_with_no_point_have_an_infinite_bound_and_are_forgotten():
    (relaxation, _, rows, least), clock = covering(0), Clock.start(60)
    relaxation.load(clock, rows)
    empty = relaxation.solve(clock, dict.fromkeys(STAKES, (0, 0)))
    assert (empty.bound, empty.point) == (math.inf, None)
    assert 0 < relaxation.solve(clock).bound <= least(rows)


def test_a_solve_with_no_work_left_still_has_a_true_bound():
    relaxation, _, rows, least = covering(0)
    relaxation.load(clock := Clock.start(60, work_limit=0), rows)
    relaxed = relaxation.solve(clock)
    assert relaxed.point is None
    assert relaxed.bound <= least(rows)


@pytest.mark.parametrize("seed", range(40))
def test_min_marginals_never_overstate_and_are_exact_on_a_tree(seed):
    rng, is_tree = np.random.default_rng(seed), seed % 2

    def random_costs(*shape):
        return np.where(rng.random(shape) < 0.15, np.inf, rng.random(shape))

    costs = [random_costs(3) for _ in range(5)]
    edges = {
        (int(rng.integers(node)), node) for node in range(1, 5) for _ in range(3 - 2 * is_tree)
    }
    tables = {edge: random_costs(3, 3) for edge in sorted(edges)}
    true = np.full((5, 3), np.inf)
    for labels in product(range(3), repeat=5):
        cost = sum(row[label] for row, label in zip(costs, labels, strict=True))
        cost += sum(table[labels[a], labels[b]] for (a, b), table in tables.items())
        np.minimum.at(true, (range(5), labels), cost)
    found = np.array(min_marginals(costs, tables, forests=3))
    assert found == pytest.approx(true) if is_tree else (found <= true + 1e-9).all()
