"""Each stage of the search can be switched off, and reports what it gave."""

import math
from itertools import pairwise

import pytest

from meshplan.simulator import verify
from meshplan.solver import solve
from meshplan.solver.search.parameters import Parameters
from meshplan.solver.search.stages import STAGE_NAMES
from tests.solver.graphs import devices, mlp, request

GRAPH, DEVICES = mlp(rows=256, blocks=1), devices()


def searched(memory, *off):
    reports, asked = [], request(GRAPH, DEVICES, memory, work_limit=5)
    outcome = solve(GRAPH, asked, parameters=Parameters(frozenset(off)), on_stage=reports.append)
    return outcome, reports


@pytest.fixture(scope="module")
def tight():
    """A budget that no recipe meets, with its best step time."""
    budget = int(1.01 * searched(1)[0].summary.min_memory_bytes)
    summary = searched(budget)[0].summary
    assert summary.status == "optimal"
    assert not any(recipe.fits for recipe in summary.baselines)
    return budget, summary.step_time_s


def test_the_reports_account_for_the_plan_and_the_bound(tight):
    (summary, _), reports = searched(tight[0])
    assert all(earlier.after == later.before for earlier, later in pairwise(reports))
    assert reports[0].before.step_time_s == math.inf
    assert reports[1].candidates == len(summary.baselines)
    assert reports[-1].after.step_time_s == pytest.approx(summary.step_time_s)
    assert reports[-1].after.bound_s == pytest.approx(summary.lower_bound_s)
    gains = [report for report in reports if report.after.step_time_s < report.before.step_time_s]
    assert all(report.candidates and report.spent > 0 for report in gains)


def test_the_reports_of_a_refusal_account_for_its_proof():
    (summary, _), reports = searched(1)
    assert (summary.status, reports[-1].goal) == ("infeasible", "memory")
    assert 0 < reports[0].after.bound_bytes < reports[-1].after.bound_bytes
    assert reports[-1].after.least_bytes == summary.min_memory_bytes


@pytest.mark.parametrize("name", STAGE_NAMES)
def test_an_answer_stays_true_without_any_one_stage(tight, name):
    budget, best_s = tight
    (summary, plan), reports = searched(budget, name)
    assert name not in [report.stage for report in reports]
    if plan is None:
        assert summary.status == "unknown"
    else:
        assert verify(GRAPH, plan).peak_bytes <= budget
        assert summary.lower_bound_s <= best_s * (1 + 1e-9)


def test_the_recipes_alone_give_the_fastest_recipe():
    (summary, _), _ = searched(2**40, *set(STAGE_NAMES) - {"recipes"})
    assert summary.step_time_s <= min(recipe.step_time_s for recipe in summary.baselines) * 1.000001
    assert (summary.status, summary.lower_bound_s) == ("feasible", 0)


def test_a_search_needs_known_stages_and_a_first_schedule():
    with pytest.raises(ValueError, match="no stage 'recipe'"):
        searched(2**40, "recipe")
    with pytest.raises(ValueError, match="first schedule"):
        searched(2**40, "recipes", "any_layouts")
