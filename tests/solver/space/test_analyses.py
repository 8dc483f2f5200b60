"""What one solve leaves for the next never changes an answer."""

import pytest

from meshplan.solver import solve
from meshplan.solver.heuristics import recipes
from meshplan.solver.search.parameters import Parameters
from meshplan.solver.search.stages import STAGE_NAMES
from meshplan.solver.space.analyses import Analyses
from tests.solver.graphs import devices, mlp, request

RECIPES_ALONE = Parameters(off=frozenset(STAGE_NAMES) - {"recipes", "compute_bound"})


def answer(graph, budget_bytes, analyses=None, **options):
    asked = request(graph, devices(2), budget_bytes, **options)
    summary = solve(graph, asked, parameters=RECIPES_ALONE, analyses=analyses).summary
    return summary.model_copy(update={"solve_time_s": 0.0})


@pytest.mark.parametrize("options", [{}, {"arena": True}, {"work_limit": 1.0}])
def test_recipes_are_priced_once_for_all_budgets_unless_that_could_show(options, monkeypatch):
    graph, analyses = mlp(blocks=3), Analyses()
    roomy = answer(graph, 2**40, analyses, **options)
    tight_bytes = min(baseline.peak_bytes for baseline in roomy.baselines)
    fresh = answer(graph, tight_bytes, **options)
    assert not all(baseline.fits for baseline in fresh.baselines)

    searches, search = [], recipes.fastest_layouts
    monkeypatch.setattr(recipes, "fastest_layouts", lambda *a: searches.append(a) or search(*a))
    assert answer(graph, tight_bytes, analyses, **options) == fresh
    assert bool(searches) == bool(options)
