"""An interpreter that shares no code with us gets the unplanned numbers from our plans."""

import ast
import json
import random
import runpy
import subprocess
import sys
from collections import Counter
from functools import cache
from typing import get_args

import numpy as np
import pytest

from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import CollectiveKind
from meshplan.schemas.summary import Summary
from meshplan.simulator.verifier.replay import replay
from meshplan.solver.emit.plan import draft_plan
from meshplan.solver.heuristics.nested import NestedSchedule, SegmentChain
from meshplan.solver.schedule.buckets import bucketed
from meshplan.solver.space.space import Space
from tests.schemas.examples import ROOT
from tests.solver.graphs import devices, host, request
from tests.solver.model.test_model import random_schedule
from tests.solver.search.test_search import collectives, planned

SCRIPT, GRAPH_FILE = ROOT / "examples/run_plan.py", ROOT / "examples/small_mlp.json"
INTERPRETER = runpy.run_path(str(SCRIPT))
Mesh, example_data, run_unplanned = map(INTERPRETER.get, ("Mesh", "example_data", "run_unplanned"))

TRAINING = json.loads(GRAPH_FILE.read_text())
FORWARD_OPS = [op for op in TRAINING["ops"] if "phase" not in op]
INFERENCE = TRAINING | {
    "mode": "infer",
    "ops": FORWARD_OPS,
    "tensors": [
        tensor | {"role": "output"} if tensor["name"] == "a6" else tensor
        for tensor in TRAINING["tensors"]
        if any(tensor["name"] in op["inputs"] + op["outputs"] for op in FORWARD_OPS)
    ],
}
SLOW_START = devices(2, 2, latency_s=1e-2, host=host())
SEEDS = range(12)


@cache
def random_plan(seed):
    """Any point of the search space, which reaches corners that no good plan visits."""
    rng = random.Random(seed)
    content = INFERENCE if seed % 6 == 5 else TRAINING
    graph = Graph.parse(content)
    options = {
        "accumulate": rng.choice([1, 1, 2]) if content is TRAINING else 1,
        "alignment": rng.choice([8, 64, 96]),
        "inputs": rng.choice(["whole", "local"]),
    }
    space = Space(graph, request(graph, SLOW_START, **options))
    schedule = random_schedule(space, rng)
    if seed % 6 == 4:
        schedule = NestedSchedule(SegmentChain(space, schedule.layouts), rng.randrange(3))
    summary = Summary(
        graph_hash=graph.hash, request=space.request, status="unknown", memory_budget_bytes=0
    )
    plan = draft_plan(schedule, summary, bucketed(schedule, 2**30))
    replay(graph, plan)
    return content, json.loads(plan.to_bytes())


@cache
def recipe_plan(recipe):
    return json.loads(planned(Graph.parse(TRAINING), SLOW_START, recipe=recipe).to_bytes())


def is_right(graph, plan, order_seed=None):
    data = example_data(graph, plan["phases"][0].get("repeat", 1))
    expected, found = run_unplanned(graph, *data), Mesh(graph, plan).run(*data, order_seed)
    assert found.keys() == expected.keys()
    return all(np.allclose(found[name], expected[name], rtol=1e-9, atol=1e-9) for name in found)


def steps_of(plan, *kinds):
    return [step for phase in plan["phases"] for step in phase["steps"] if step["do"] in kinds]


def test_the_unplanned_gradients_are_the_slopes_of_the_loss():
    state, batches = example_data(TRAINING, 1)
    found, rng = run_unplanned(TRAINING, state, batches), np.random.default_rng(1)
    for name, array in state.items():
        nudge = 1e-6 * rng.normal(size=array.shape)
        up, down = (
            run_unplanned(TRAINING, state | {name: array + way * nudge}, batches)["loss"]
            for way in (1, -1)
        )
        assert (found[f"d{name}"] * nudge).sum() == pytest.approx((up - down) / 2, rel=1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_plan_gives_the_unplanned_results_in_any_legal_order(seed):
    for order_seed in (None, *range(3)):
        assert is_right(*random_plan(seed), order_seed), order_seed


def test_those_plans_use_every_feature():
    plans = [random_plan(seed)[1] for seed in SEEDS]
    hops = {hop["kind"] for p in plans for s in steps_of(p, "start") for hop in s["collectives"]}
    assert hops == set(get_args(CollectiveKind))
    repeats = [Counter(step["op"] for step in steps_of(plan, "recompute")) for plan in plans]
    random_repeats = {counts["drop1"] for counts in repeats}
    assert 1 in random_repeats and max(random_repeats) > 1
    for kind in ("compute", "recompute"):
        assert any("overwrites" in step for plan in plans for step in steps_of(plan, kind))
    assert any("buckets" in plan for plan in plans)
    assert any(steps_of(plan, "reload") for plan in plans)
    assert any(plan["phases"][0].get("repeat") == 2 for plan in plans)
    assert any(len(plan["phases"]) == 1 for plan in plans)


@pytest.mark.parametrize(
    ("recipe", "merged"),
    [
        ("fsdp/block", {"all_gather", "reduce_scatter"}),
        ("hsdp/half", {"all_gather", "reduce_scatter", "all_reduce"}),
    ],
)
def test_a_bucket_is_one_collective(recipe, merged):
    plan = recipe_plan(recipe)
    hops = {
        step["target"]: [hop["kind"] for hop in step["collectives"] if hop["kind"] != "slice"]
        for step in steps_of(plan, "start")
    }
    followers = [target for bucket in plan["buckets"] for target in bucket["targets"][1:]]
    assert {kind for target in followers for kind in hops[target]} == merged
    mesh = Mesh(TRAINING, plan)
    mesh.run(*example_data(TRAINING, 1))
    assert mesh.network_calls == sum(len(hops[t]) for t in hops if t not in followers)
    assert all(is_right(TRAINING, plan, order_seed) for order_seed in (None, *range(8)))


def test_an_all_reduce_bucket_works_where_its_members_lie():
    graph = Graph.parse(TRAINING)
    plan = planned(graph, devices(4, latency_s=1e-2), recipe="ddp/none", alignment=8)
    assert plan.buckets and collectives(plan) <= {"slice", "mask", "all_reduce"}
    assert all(is_right(TRAINING, json.loads(plan.to_bytes()), seed) for seed in range(8))


@pytest.mark.parametrize("content", [TRAINING, INFERENCE], ids=["training", "inference"])
def test_the_plan_of_least_memory_runs_in_its_arena(content):
    plan = planned(Graph.parse(content), devices(2), time_limit_s=1, objective="memory", arena=True)
    assert all(is_right(content, json.loads(plan.to_bytes()), seed) for seed in range(8))


def test_shards_are_uneven_and_lie_in_the_arena():
    plan = recipe_plan("fsdp/block")
    mesh = Mesh(TRAINING, plan)
    mesh.run(*example_data(TRAINING, 1))
    shards = mesh.shards[steps_of(plan, "recompute")[0]["outputs"][0]]
    assert [len(shard) for shard in shards.values()] == [8, 8, 8, 7]
    assert all(np.shares_memory(shard, mesh.arenas[rank]) for rank, shard in shards.items())


def test_without_its_ordering_edges_a_plan_goes_wrong():
    plan = recipe_plan("fsdp/block") | {"ordering": []}
    assert is_right(TRAINING, plan)
    assert not any(is_right(TRAINING, plan, order_seed) for order_seed in range(4))


def test_the_script_imports_nothing_of_ours_and_reports_a_wrong_offset(tmp_path):
    nodes = list(ast.walk(ast.parse(SCRIPT.read_text())))
    imported = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"numpy"}

    plan = recipe_plan("fsdp/block")
    piled = plan["arena"] | {"offsets": [0] * len(plan["values"])}
    for status, document in enumerate((plan, plan | {"arena": piled})):
        (tmp_path / "plan.json").write_text(json.dumps(document))
        command = [sys.executable, SCRIPT, GRAPH_FILE, tmp_path / "plan.json", "--seed", "1"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, "largest error" in done.stdout) == (status, True)
