"""What a solve promises when time or work is short."""

import json
import os
import subprocess
import sys

import pytest

from meshplan.schemas.errors import InputError
from meshplan.simulator import verify
from meshplan.solver import solve
from meshplan.solver.engines.clock import Clock
from meshplan.solver.search.outcome import within_reach
from meshplan.solver.search.parameters import Parameters
from tests.solver.graphs import Builder, chain, devices, mlp, request
from tests.solver.search.test_search import FAST_LINKS

SOLVE_AND_PRINT = """
import json
from meshplan.solver import solve
from tests.solver.graphs import devices, mlp, request
from tests.solver.search.test_search import FAST_LINKS

graph, on = mlp(rows=512, blocks=40), devices(2, **FAST_LINKS)
plain = solve(graph, request(graph, on, recipe="ddp/none")).summary.peak_bytes
summary = solve(graph, request(graph, on, plain // 2, 600, seed=7, work_limit=0.5)).summary
recipe_s = min(recipe.step_time_s for recipe in summary.baselines if recipe.fits)
print(json.dumps([summary.plan_id, summary.lower_bound_s, summary.step_time_s < recipe_s]))
"""


def test_a_graph_too_large_for_its_second_is_not_even_analysed():
    graph, reports = chain(6000), []
    summary, plan = solve(
        graph, request(graph, time_limit_s=1), spent_s=0.9, on_stage=reports.append
    )
    assert (summary.status, plan, reports) == ("unknown", None, [])
    assert "needs a time limit of about" in summary.warnings[0]


def test_a_second_spent_on_reading_leaves_the_best_recipe_that_fits(monkeypatch):
    graph, on = mlp(rows=512, blocks=40), devices(2, **FAST_LINKS)
    budget = solve(graph, request(graph, on, recipe="fsdp/half")).summary.peak_bytes
    monkeypatch.setattr(Clock, "elapsed_s", 2.0)
    reports, asked = [], request(graph, on, budget, time_limit_s=1)
    punctual = Parameters(most_overrun_s=0)
    summary, plan = solve(graph, asked, spent_s=1, parameters=punctual, on_stage=reports.append)
    assert [report.stage for report in reports if report.candidates] == ["recipes"]
    assert verify(graph, plan).peak_bytes <= budget
    assert summary.status == "feasible"
    fitting_s = [recipe.step_time_s for recipe in summary.baselines if recipe.fits]
    assert summary.step_time_s == pytest.approx(min(fitting_s))


def test_a_seed_and_a_work_limit_give_one_plan_in_any_process():
    runs = [
        subprocess.Popen(
            [sys.executable, "-c", SOLVE_AND_PRINT],
            env=os.environ | {"PYTHONHASHSEED": hashing},
            stdout=subprocess.PIPE,
        )
        for hashing in ("1", "2")
    ]
    first, second = (json.loads(run.communicate()[0]) for run in runs)
    assert first == second
    assert first[-1], "the search must have gone past the recipes"


@pytest.mark.parametrize("bound", [0, 900_000, 990_000, 990_001, 995_000, 999_800, 10**6])
def test_a_stated_minimum_has_slack_but_keeps_its_proof(bound):
    found = 10**6
    stated = within_reach(found, bound)
    assert found <= stated <= 1.011 * found
    assert (stated == found) == (bound in (found, 990_001))
    assert (bound > 0.99 * stated) == (bound > 0.99 * found)


def test_a_graph_whose_sizes_could_overflow_is_refused():
    build = Builder()
    x = build.input(2**27, 2**27)
    for _ in range(40):
        x = build.activation(x)
    graph = build.finish(x)
    with pytest.raises(InputError, match="in all"):
        solve(graph, request(graph))
