"""A plan's decisions carry over to a similar graph. The verifier is the oracle."""

import random
import subprocess
import sys

import pytest

from meshplan.schemas.errors import InvalidPlanError
from meshplan.schemas.graph import Capture, Graph
from meshplan.schemas.summary import Summary
from meshplan.simulator import verify
from meshplan.simulator.transfer import transfer
from meshplan.simulator.verifier.replay import replay
from meshplan.solver import solve
from meshplan.solver.emit.plan import draft_plan
from meshplan.solver.heuristics.nested import NestedSchedule, SegmentChain
from meshplan.solver.schedule.buckets import bucketed
from meshplan.solver.space.space import Space
from tests.solver.graphs import Builder, chain, devices, mlp, random_graph, request
from tests.solver.model.test_model import MESHES, random_schedule


def with_budget(plan, size_bytes):
    asked = plan.request.model_copy(update={"memory_budget_bytes": size_bytes})
    summary = plan.summary.model_copy(update={"request": asked, "memory_budget_bytes": size_bytes})
    return plan.model_copy(update={"summary": summary})


def transferred(plan, graph):
    """The summary of a transfer that the verifier accepts, whatever its budget."""
    result = transfer(plan, graph)
    verify(graph, with_budget(result, 2**50))
    for name, value in plan.given.items():
        if plan.tensors[name].role in ("parameter", "gradient") and name in result.given:
            assert result.values[result.given[name]].layout == plan.values[value].layout
    return result


def random_plan(graph, seed, meshes=MESHES):
    """Of random layouts, recomputes and options; some are nested, and some have buckets."""
    rng = random.Random(seed)
    is_nested = rng.random() < 0.3
    options = {
        "accumulate": rng.choice([1, 1, 3]),
        "in_flight": rng.choice([1, 1, 1, 2]),
        "overlap": rng.random() < 0.8,
        "reuse": rng.random() < 0.8,
        "deep": is_nested or rng.random() < 0.5,
    }
    space = Space(graph, request(graph, devices(*rng.choice(meshes), latency_s=1e-2), **options))
    schedule = random_schedule(space, rng)
    if is_nested := is_nested and bool(space.flow.repeatable):
        schedule = NestedSchedule(SegmentChain(space, schedule.layouts), rng.randrange(4))
    summary = Summary(
        graph_hash=graph.hash, request=space.request, status="feasible", memory_budget_bytes=2**40
    )
    return draft_plan(schedule, summary, None if is_nested else bucketed(schedule, 2**40))


def mutated(graph, rng):
    """With a few pointwise ops put before some readers, and a few results handed over."""
    content = graph.model_dump(mode="json")
    tensors, ops = {tensor["name"]: tensor for tensor in content["tensors"]}, []
    for number, op in enumerate(content["ops"]):
        if op["inputs"] and op["phase"] != "optimizer" and rng.random() < 0.2:
            name, shape = f"extra{number}", tensors[op["inputs"][0]]["shape"]
            is_view = rng.random() < 0.4
            role = "output" if rng.random() < 0.2 else "activation"
            tensors[name] = {"name": name, "shape": shape, "role": role}
            ops.append(
                {"name": name, "kind": "extra", "inputs": op["inputs"][:1], "outputs": [name],
                 "phase": op["phase"], "view": is_view, "rule": rng.choice(["a b -> a b", None]),
                 "random": not is_view and rng.random() < 0.3}
            )  # fmt: skip
            op["inputs"][0] = name
        ops.append(op)
    return Graph.parse(content | {"tensors": list(tensors.values()), "ops": ops})


def stack(layers, rows=64):
    """Residual blocks whose ops are named as capture names them."""
    content = mlp(rows=rows, blocks=len(layers), optimizer=False).model_dump(mode="json")
    for number, op in enumerate(content["ops"]):
        scope = op["scope"] and f"layers.{layers[int(op['scope'].split('.')[1])]}"
        phase = "backward/" * (op["phase"] == "backward")
        op.update(scope=scope, name=f"{scope}/{phase}{op['kind']}#{number}")
    return Graph.parse(content)


@pytest.mark.parametrize("seed", range(60))
def test_the_same_graph_gets_the_same_time_and_peak(seed):
    graph = mlp(32, 8, 12, 3, cast=seed % 8) if seed % 4 == 0 else random_graph(seed, 2 + seed % 9)
    plan = random_plan(graph, seed)
    result, old = transferred(plan, graph), replay(graph, plan)
    assert result.summary.step_time_s == pytest.approx(old.step_time_s, rel=1e-9)
    assert result.summary.peak_bytes <= old.peak_bytes
    assert result.summary.peak_bytes == old.peak_bytes or plan.request.mesh
    assert len(result.buckets) == len(plan.buckets)


@pytest.mark.parametrize("seed", range(20))
def test_fewer_rows_never_take_more_memory(seed):
    graph = mlp(64, 8, 12, 3, cast=seed % 2)
    plan = random_plan(graph, seed)
    for rows in (63, 24, 1):
        result = transferred(plan, mlp(rows, 8, 12, 3, cast=seed % 2))
        assert result.summary.peak_bytes <= replay(graph, plan).peak_bytes


@pytest.mark.parametrize("seed", range(50))
def test_a_graph_with_ops_more_or_fewer_gets_a_legal_plan_at_any_budget(seed):
    rng = random.Random(seed)
    graph = random_graph(seed, layers=rng.randint(2, 8))
    before, after = mutated(graph, rng), mutated(graph, rng)
    plan = random_plan(before, seed)
    roomy, tight = transferred(plan, after), transferred(with_budget(plan, 0), after)
    assert tight.summary.peak_bytes <= roomy.summary.peak_bytes


@pytest.mark.parametrize("seed", range(10))
def test_on_one_device_even_an_unrelated_graph_gets_a_legal_plan(seed):
    transferred(random_plan(random_graph(seed, 6), seed, [()]), random_graph(seed + 1, 9))


def test_a_new_layer_recomputes_as_the_others_do_and_a_dropped_one_costs_nothing():
    graph = stack([0, 2, 3])
    pins = [{"op": "*/act#*", "recompute": "always"}, {"op": "*/mm#*", "recompute": "never"}]
    pinned = solve(graph, request(graph, pins=pins)).plan
    summary = pinned.summary.model_copy(update={"request": request(graph)})
    plan = pinned.model_copy(update={"summary": summary})
    more, fewer = transferred(plan, stack([0, 1, 2, 3, 4])), transferred(plan, stack([0, 3]))
    for result, layers in ((more, "01234"), (fewer, "03")):
        kinds = sorted(name.split("#")[0] for name in result.choices.recomputed)
        assert kinds == [f"layers.{layer}/act" for layer in layers]
    assert fewer.summary.peak_bytes < plan.summary.peak_bytes


def test_a_plan_over_its_budget_is_repaired():
    graph = chain(16)
    plan = solve(graph, request(graph)).plan
    assert not plan.choices.recomputed
    budget_bytes = plan.summary.peak_bytes * 3 // 4
    verify(graph, transfer(with_budget(plan, budget_bytes), graph))


def test_a_long_chain_is_recomputed_without_recursion():
    plan = with_budget(solve(chain(3), request(chain(3))).plan, 0)
    transferred(plan, chain(1200))


def test_readers_stay_on_their_side_of_an_update():
    def graph(updates):
        build = Builder()
        count = build.tensor([8, 8], "buffer", name="count")
        x = build.activation(build.add(build.linear(build.input(8, 8), 8), count))
        if updates:
            build.ops.append({"name": "bump", "kind": "bump", "inputs": [count], "updates": [0]})
        return build.finish(build.activation(x))

    pins = [{"kind": kind, "recompute": "always"} for kind in ("add", "act")]
    plan = solve(graph(False), request(graph(False), pins=pins)).plan
    assert "add1" in plan.choices.recomputed
    assert "add1" not in transferred(plan, graph(True)).choices.recomputed


def test_pins_hold_unless_they_name_nothing_in_the_new_graph():
    graph = stack([0, 1])
    pins = [{"scope": f"layers.{layer}", "kind": "act", "recompute": "always"} for layer in (0, 1)]
    plan = solve(graph, request(graph, pins=pins, arena=True)).plan
    assert transferred(plan, stack([1])).request.options.pins == plan.request.options.pins[1:]


def test_rows_too_few_to_deal_out_and_other_parameters_are_refused():
    graph = mlp(rows=8)
    plan = solve(graph, request(graph, devices(2), recipe="ddp", inputs="local")).plan
    with pytest.raises(InvalidPlanError, match="too few to give each of the 2 ranks"):
        transfer(plan, mlp(rows=1))
    with pytest.raises(InvalidPlanError, match="Make a plan for this model"):
        transfer(plan, mlp(rows=8, hidden=64))


def test_the_capture_record_is_the_new_graphs_or_else_the_plans():
    graph = chain(2).model_copy(update={"capture": Capture(precision="bf16")})
    plan, other = solve(graph, request(graph)).plan, Capture(optimizer="sgd")
    assert transfer(plan, chain(3)).capture == graph.capture
    assert transfer(plan, chain(3).model_copy(update={"capture": other})).capture == other


def test_it_needs_no_solver():
    code = "import sys, meshplan.simulator.transfer; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"meshplan.solver", "numpy", "ortools", "torch"} & set(loaded)
