import pytest

from benchmarks.accuracy import GIB, ROOT, TITAN_RUNS, rate_of
from benchmarks.support.eager_runs import EAGER_RUNS
from benchmarks.support.fitting import Constants, Work, fit
from benchmarks.support.published_runs import planned
from meshplan import Devices, Graph
from meshplan.solver import solve
from meshplan.solver.studies.rebatch import rebatch
from tests.solver.graphs import mlp


def test_a_published_run_of_llama_is_predicted_within_15_percent():
    run = TITAN_RUNS[1]
    graph = rebatch(Graph.load(ROOT / "service/demo/llama-3-8b.json.gz"), 2 * run.gpus)
    devices = Devices.load(ROOT / f"examples/torchtitan-{run.gpus}.json")
    summary = planned(graph, devices, recipe="fsdp/selective", fused=run.is_compiled).summary
    assert rate_of(summary) == pytest.approx(run.tokens_per_s_per_gpu, rel=0.15)
    assert summary.peak_bytes / GIB == pytest.approx(run.reserved_gib, rel=0.15)


def test_the_fit_finds_the_constants_that_made_the_times():
    truth = Constants(hopper_matmul=0.7, unhidden_share=0.3)
    works, times_s = [], []
    for width in (512, 1024, 8192):
        content = mlp(rows=2**16, width=width, hidden=width, blocks=1).model_dump()
        tensors = [tensor | {"dtype": "bfloat16"} for tensor in content["tensors"]]
        graph = Graph.parse(content | {"tensors": tensors})
        plan = planned(graph, "h100", recipe="ddp", runtime="llm-foundry")
        works.append(Work(graph, plan))
        times_s.append(solve(graph, truth.applied(plan.request)).summary.step_time_s)
    assert fit(works, times_s) == pytest.approx(truth, rel=1e-3)


@pytest.mark.parametrize("run", EAGER_RUNS[2:4], ids=lambda run: run.case)
def test_a_measured_eager_step_is_predicted_within_20_percent(run, tmp_path):
    summary = run.plan(run.graph(tmp_path)).summary
    assert summary.step_time_s == pytest.approx(run.step_time_s, rel=0.2)
