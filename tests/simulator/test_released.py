"""The files in `released/` were written by the first release, and must keep their meaning."""

from pathlib import Path

import pytest

import meshplan
from tests.schemas.examples import ROOT

FOLDER = Path(__file__).parent / "released"


@pytest.mark.parametrize(
    ("graph_file", "plan_file"),
    [
        (ROOT / "examples/small_mlp.json", "mlp.plan.json.gz"),
        (FOLDER / "attention.graph.json.gz", "attention.plan.json.gz"),
    ],
)
def test_a_released_plan_keeps_its_id_its_graph_and_its_figures(graph_file, plan_file):
    graph, plan = meshplan.Graph.load(graph_file), meshplan.Plan.load(FOLDER / plan_file)
    assert (plan.summary.planner_version, plan.id) == ("1", plan.summary.plan_id)
    assert meshplan.verify(graph, plan).step_time_s == pytest.approx(plan.summary.step_time_s)
