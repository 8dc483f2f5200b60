"""A bound is held against real plans before it is believed, and says where it came from."""

import pytest

from meshplan.schemas.graph import Capture
from meshplan.simulator import verify
from meshplan.solver import solve
from meshplan.solver.engines import UnsoundBoundWarning
from meshplan.solver.model import joint
from meshplan.solver.search.parameters import Parameters
from meshplan.solver.space.analyses import Analyses
from tests.solver.graphs import Builder, devices, mlp, request
from tests.solver.search.test_search import FAST_LINKS

GRAPH, DEVICES = mlp(rows=512, blocks=1), devices(2, **FAST_LINKS)


@pytest.fixture
def overcharging_model(monkeypatch):
    """A fault in the solver: its model takes every step for twice as long as it is."""
    step_time = joint.step_time
    monkeypatch.setattr(joint, "step_time", lambda *arguments: step_time(*arguments) * 2)


def test_a_bound_above_a_plan_is_an_error_in_tests(overcharging_model):
    with pytest.raises(UnsoundBoundWarning):
        solve(GRAPH, request(GRAPH, DEVICES))


def test_a_bound_above_a_plan_is_reported_and_discarded(overcharging_model):
    shown = []
    with pytest.warns(UnsoundBoundWarning):
        summary, plan = solve(GRAPH, request(GRAPH, DEVICES), on_progress=shown.append)
    assert (summary.status, summary.proved_by) == ("feasible", "compute_bound")
    assert summary.lower_bound_s < verify(GRAPH, plan).step_time_s * 0.999
    assert ["discarded" in warning for warning in summary.warnings] == [True]
    assert all(progress.gap != 0 for progress in shown)


def test_a_recipe_is_optimal_only_once_its_open_layouts_are_proved_fastest():
    graph, on = mlp(rows=256, blocks=4, cast=True), devices(2, 2, **FAST_LINKS)

    def answer(memory, **options):
        return solve(graph, request(graph, on, memory, recipe="fsdp+tp/none", **options)).summary

    proved = answer(2**40)
    assert (proved.status, proved.gap) == ("optimal", pytest.approx(0, abs=1e-9))
    assert answer(proved.peak_bytes - 1).status == "infeasible"

    hurried = Parameters(least_recipe_s=0)
    asked = request(graph, on, recipe="fsdp+tp/none", work_limit=1e-9)
    summary = solve(graph, asked, parameters=hurried).summary
    assert summary.status == "feasible"
    assert summary.lower_bound_s <= proved.step_time_s <= summary.step_time_s


def test_a_summary_names_the_stages_of_its_plan_and_its_bound():
    budget = int(0.9 * solve(GRAPH, request(GRAPH, DEVICES)).summary.peak_bytes)
    reports = []
    summary, _ = solve(GRAPH, request(GRAPH, DEVICES, budget), on_stage=reports.append)
    gains = [r.stage for r in reports if r.after.step_time_s < r.before.step_time_s]
    proofs = [r.stage for r in reports if r.after.bound_s > r.before.bound_s]
    assert (summary.found_by, summary.proved_by) == (gains[-1], proofs[-1])
    assert summary.found_by != "recipes"


def test_progress_tells_at_once_that_the_parameters_alone_do_not_fit():
    events = []
    summary, _ = solve(
        GRAPH, request(GRAPH, DEVICES, 1024), on_progress=events.append, on_stage=events.append
    )
    assert events[0].does_not_fit
    assert (summary.status, summary.min_memory_proved) == ("infeasible", True)
    least = [each.min_memory_bytes for each in events if hasattr(each, "does_not_fit")]
    assert least[-1] == summary.min_memory_bytes


def test_progress_never_refuses_what_fits_in_the_end():
    least = solve(GRAPH, request(GRAPH, DEVICES, 1024)).summary.min_memory_bytes
    shown = []
    assert solve(GRAPH, request(GRAPH, DEVICES, least), on_progress=shown.append).plan
    assert not any(progress.does_not_fit for progress in shown)


@pytest.mark.thorough
def test_a_kept_analysis_gives_the_plans_of_a_new_one():
    kept, graph = Analyses(), mlp(rows=256, blocks=24)
    loose = solve(graph, request(graph, DEVICES, recipe="ddp/none"), analyses=kept).summary
    flow = kept.of(graph, loose.request).space.flow
    for share, options in ((0.7, {}), (0.5, {}), (0.7, {"reuse": False})):
        asked = request(graph, DEVICES, int(share * loose.peak_bytes), work_limit=0.3, **options)
        assert solve(graph, asked, analyses=kept).plan.id == solve(graph, asked).plan.id
        assert (kept.of(graph, asked).space.flow is flow) == (not options)


def test_a_kept_analysis_lends_no_other_graph_its_capture_record():
    kept = Analyses()
    for optimizer in ("sgd", "none"):
        graph = GRAPH.model_copy(update={"capture": Capture(optimizer=optimizer)})
        assert solve(graph, request(graph), analyses=kept).plan.capture == graph.capture


def test_a_graph_that_reads_nothing_is_refused_with_its_least_memory():
    build = Builder()
    build.op("zeros", [], [4, 4096], "-> a b")
    graph = build.graph(mode="infer")
    summary, _ = solve(graph, request(graph, memory=100))
    assert (summary.status, summary.min_memory_bytes) == ("infeasible", 4 * 4096 * 4)


def test_progress_does_not_refuse_in_another_order_what_fits_in_the_first():
    build = Builder()
    x = build.input(1, 16)
    kept = [build.op("noise", [x], [1, 1024], None, time_s=1.0) for _ in range(8)]
    outputs = [
        build.op("big", [x], [1, 512], None, "backward", workspace_bytes=40_000),
        build.op("small", [x], [1, 256], None, "backward"),
        *(build.op("use", [each], [1, 512], None, "backward") for each in kept),
    ]
    for name in outputs:
        build.tensors[name]["role"] = "output"
    graph, shown = build.graph(), []
    assert solve(
        graph, request(graph, None, 45_000, objective="memory"), on_progress=shown.append
    ).plan
    assert not any(progress.does_not_fit for progress in shown)
