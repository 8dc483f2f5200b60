"""Cutting a graph into stages, and verifying a pipelined plan."""

import json
from collections import Counter
from functools import cache
from itertools import pairwise

import pytest
import torch
from torch import nn

import meshplan
from meshplan import InvalidPlanError, Plan, verify
from meshplan.simulator.pipeline.chain import Chain
from meshplan.simulator.pipeline.stages import own_plan, stage_graph
from tests.simulator.pipeline.plans import pipelined
from tests.solver.graphs import devices, mlp

GRAPH = mlp(rows=8, width=8, hidden=16, blocks=4)


class Tied(nn.Module):
    """A tied head, a table that all blocks read, and a result that skips a block."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(16, 8)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, ids):
        table, x = torch.arange(8.0).cos(), self.embed(ids)
        first = x = self.layers[0](x)
        for layer in self.layers[1:]:
            x = layer(x * table).tanh()
        return ((x + first) @ self.embed.weight.T).square().mean()


@cache
def tied_graph():
    return meshplan.capture(Tied(), (torch.zeros(4, 6, dtype=torch.long),))


@cache
def two_by_two():
    return pipelined(GRAPH, devices(4), "pp=2,vpp=2", "interleaved-1f1b", 4, work_limit=0.1)


def test_the_stages_do_all_the_work_once_and_receive_just_what_their_neighbours_send():
    graph = tied_graph()
    chain = Chain(graph)
    assert (chain.scopes[1:4], chain.cuts) == (["layers.0", "layers.1", "layers.2"], (1, 2, 3, 4))
    stages = [stage_graph(chain, unit, unit + 1) for unit in range(len(chain))]
    runs = Counter(op.name for stage in stages for op in stage.ops)
    assert all(runs[op.name] for op in graph.ops if not op.view)
    assert {runs[op.name] for op in graph.ops if "mm" in op.name and not op.view} == {1}
    assert runs["/cos"] > 1

    def named(stage, kind, phase):
        return [o.name.partition("/")[2] for o in stage.ops if (o.kind, o.phase) == (kind, phase)]

    for low, high in pairwise(stages):
        assert named(low, "send", "forward") == named(high, "receive", "forward")
        assert named(high, "send", "backward") == named(low, "receive", "backward")
    assert [len(named(stage, "send", "forward")) for stage in stages] == [1, 2, 2, 2, 0]


def test_a_tied_parameter_has_a_gradient_on_both_ends_which_never_travels_but_is_summed_once():
    graph = tied_graph()
    plan = pipelined(graph, devices(4), "pp=2", "1f1b", 2, work_limit=0.1)
    for stage in plan.pipeline.plans:
        assert stage.tensors["embed.weight.grad"].role == "gradient"
        assert all(
            t.shape != (16, 8) for name, t in stage.tensors.items() if name.endswith("/sent")
        )
    summary = plan.summary
    busiest = max(summary.pipeline.ranks, key=lambda rank: rank.busy_s)
    summing_s = summary.step_time_s - busiest.busy_s - busiest.idle_s - summary.time.optimizer_s
    assert summing_s == pytest.approx(2 * (1e-5 + 16 * 8 * 4 / 2 / 2 / 1e5))


def test_a_pipelined_plan_is_saved_loaded_and_verified_like_any(tmp_path):
    two_by_two().save(tmp_path / "plan.json")
    plan = Plan.load(tmp_path / "plan.json")
    found = verify(GRAPH, plan)
    assert plan.id == plan.summary.plan_id
    assert sum(found.time.model_dump().values()) == pytest.approx(plan.summary.step_time_s)
    assert sum(found.peak.bytes_by_kind.values()) == plan.summary.peak_bytes


def test_a_plan_serves_a_like_stage_in_that_stages_own_names():
    content = json.loads(two_by_two().to_bytes())
    content["pipeline"]["stages"][2] |= {"plan": 1, "written_for": 2}
    graph, plan = own_plan(Chain(GRAPH), Plan.parse(content).pipeline, 2)
    assert {tensor.scope for tensor in plan.tensors.values()} == {"", "layers.2"}
    assert verify(graph, plan).stage == two_by_two().pipeline.plans[1].summary.stage


@pytest.mark.parametrize(
    ("path", "value", "code"),
    [
        ("summary.step_time_s", 1e-3, "false_time"),
        ("summary.request.memory_budget_bytes", 10, "over_budget"),
        ("summary.pipeline.schedule", "1f1b", "illegal_schedule"),
        ("summary.pipeline.schedule", "looped-bfs", "false_peak"),
        ("summary.pipeline.micro_batches", 8, "other_stage"),
        ("summary.pipeline.degrees.vpp", 3, "mesh_mismatch"),
        ("summary.pipeline.ranks.1.in_flight", 1, "false_ranks"),
        ("pipeline.stages.1.end", 4, "illegal_cut"),
        ("pipeline.stages.0.written_for", 2, "other_stage"),
        ("pipeline.stages.1.plan", 0, "other_graph"),
        ("pipeline.plans.1.summary.stage.kept_bytes", 1, "false_ranks"),
    ],
)
def test_a_pipeline_that_misstates_something_is_refused(path, value, code):
    content = inner = json.loads(two_by_two().to_bytes())
    *keys, last = path.split(".")
    for key in keys:
        inner = inner[int(key) if key.isdigit() else key]
    inner[last] = value
    with pytest.raises(InvalidPlanError) as caught:
        verify(GRAPH, Plan.parse(content))
    assert caught.value.code == code


def test_stages_that_disagree_on_a_layout_are_refused(monkeypatch):
    layouts = iter([("S0",)] * 2 + [("R",)] * 2)
    target = "meshplan.solver.studies.rewriting.Ends._travelling"
    monkeypatch.setattr(target, lambda *_: next(layouts))
    with pytest.raises(InvalidPlanError, match="sent in one layout"):
        pipelined(GRAPH, devices(4), "pp=2", "gpipe", 2, work_limit=0.1)
