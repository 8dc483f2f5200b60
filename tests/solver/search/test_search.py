"""What a solve promises, on graphs whose right answer is known."""

from itertools import pairwise

import pytest

from meshplan.schemas.errors import InputError
from meshplan.schemas.layout import Shard, parse_layout
from meshplan.schemas.plan import Run, Start
from meshplan.simulator import verify
from meshplan.solver import solve
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.space.space import Decisions, Space
from tests.solver.graphs import Builder, chain, devices, mlp, random_graph, request
from tests.solver.search.test_exhaustive import subsets

FAST_LINKS = {"flops_per_s": 1e8, "link": 1e8, "latency_s": 1e-7, "memory_bandwidth": 1e9}


def planned(graph, *arguments, **options):
    summary, plan = solve(graph, request(graph, *arguments, **options), workers=2)
    assert plan is not None, summary
    verify(graph, plan)
    return plan


def least_memory(graph, on=None, **options):
    return planned(graph, on, objective="memory", **options).summary.peak_bytes


def steps(plan, kind):
    return [step for phase in plan.phases for step in phase.steps if isinstance(step, kind)]


def collectives(plan):
    return {c.kind for step in steps(plan, Start) for c in step.collectives}


def resting(plan):
    parameters = [name for name, info in plan.tensors.items() if info.role == "parameter"]
    return [plan.values[plan.given[name]].layout for name in parameters]


@pytest.mark.thorough
def test_time_never_falls_with_the_budget_and_no_recipe_is_faster():
    graph, on = mlp(rows=256, blocks=1), devices(2, **FAST_LINKS)
    plain, least = planned(graph, on).summary.peak_bytes, least_memory(graph, on, deep=False)
    assert least < 0.9 * plain
    times, compared = [], 0
    for third in range(4):
        budget = plain - (plain - least) * third // 3
        summary = planned(graph, on, budget).summary
        assert summary.status == "optimal"
        assert summary.peak_bytes <= budget
        times.append(summary.step_time_s)
        for baseline in summary.baselines:
            assert baseline.fits == (baseline.peak_bytes <= budget)
            compared += baseline.fits
            assert not baseline.fits or summary.step_time_s <= baseline.step_time_s * (1 + 1e-9)
    assert compared
    assert all(later >= earlier * (1 - 1e-4) for earlier, later in pairwise(times))
    assert times[-1] > times[0]


def test_the_plain_peak_needs_no_recompute():
    graph = mlp(rows=512)
    plain = planned(graph, recipe="ddp/none").summary
    plan = planned(graph, None, plain.peak_bytes)
    assert plan.choices.recomputed == ()
    assert plan.summary.step_time_s == pytest.approx(plain.step_time_s)
    assert planned(graph, None, plain.peak_bytes - 1).choices.recomputed


def test_a_budget_under_the_minimum_is_refused_with_the_minimum():
    graph = mlp(rows=512)
    least = least_memory(graph)
    summary, plan = solve(graph, request(graph, memory=int(0.99 * least)))
    assert (summary.status, plan, summary.plan_id) == ("infeasible", None, None)
    assert (summary.min_memory_bytes, summary.min_memory_proved) == (least, True)
    assert summary.peak.at in {op.name for op in graph.ops}
    assert summary.peak.largest[0].size_bytes == 512 * 128 * 4
    assert planned(graph, None, least).summary.peak_bytes == least


def test_a_refusal_itemises_the_memory():
    graph = mlp(rows=8, width=256, hidden=256)
    parameter_bytes = 5 * 256 * 256 * 4
    summary, _ = solve(graph, request(graph, memory=parameter_bytes))
    items = summary.peak.bytes_by_kind
    assert summary.status == "infeasible"
    assert items["parameters"] == items["gradients"] == parameter_bytes
    assert items["optimizer_state"] == 2 * parameter_bytes
    assert items["activations"] > 0
    assert sum(items.values()) == summary.min_memory_bytes


@pytest.mark.parametrize(("role", "reuses"), [("activation", 1), ("output", 0)])
def test_an_output_is_not_overwritten(role, reuses):
    build = Builder()
    middle = build.pointwise("exp", [build.input(8, 8)], overwrites=[0])
    last = build.pointwise("relu", [middle], overwrites=[0])
    build.tensors[middle]["role"], build.tensors[last]["role"] = role, "output"
    assert len(planned(build.graph(mode="infer")).reuses) == reuses


def test_heads_are_never_cut_inside():
    build = Builder()
    x = build.input(6, 16)

    def heads(count):
        w = build.tensor([16, count * 16], "parameter")
        flat = build.op("mm", [x, w], [6, count * 16], "s k, k n -> s n", flops=1e6 * count)
        return build.op("view", [flat], [6, count, 16], "s (h d) -> s h d", view=True)

    rule = "s! (kv g) d!, t! kv d, t kv d -> s (kv g) d"
    out = build.op("attention", [heads(8), heads(2), heads(2)], [6, 8, 16], rule, flops=1e9)
    build.tensors[out]["role"] = "output"
    plan = planned(build.graph(mode="infer"), devices(4, **FAST_LINKS))
    (attention,) = [step for step in steps(plan, Run) if step.op.startswith("attention")]
    query, key, _ = (plan.values[value] for value in attention.inputs)
    assert parse_layout(query.layout, (6, 8, 16)) == (Shard(dim=1, outer=2, size=4),)
    assert key.layout == ("R",)


def test_an_op_without_a_rule_runs_replicated_with_a_warning():
    build = Builder()
    h = build.linear(build.input(256, 64), 64)
    odd = build.op("mystery", [h], [256, 64], None)
    build.tensors[build.linear(odd, 64)]["role"] = "output"
    plan = planned(build.graph(mode="infer"), devices(4, **FAST_LINKS))
    layouts = {s.op: plan.values[s.outputs[0]].layout for s in steps(plan, Run)}
    assert layouts["mystery1"] == ("R",)
    assert ("R",) not in (layouts["mm0"], layouts["mm2"])
    assert ["'mystery1'" in warning for warning in plan.summary.warnings] == [True]


def test_terabytes_beside_bytes_and_seconds_beside_nanoseconds():
    build = Builder()
    huge, tiny = build.input(2**20, 2**19), build.input(1, 1)
    for _ in range(3):
        tiny = build.activation(tiny, time_s=1e-9)
        huge = build.activation(huge, time_s=3.0)
        huge = build.activation(huge, time_s=2e-9)
    small_loss = build.op("sum", [tiny], [], "a b ->")
    build.tensors[small_loss]["role"] = "output"
    build.pointwise("dact", [tiny, "t2"], "backward")
    graph = build.finish(huge)
    space = Space(graph, request(graph))
    repeatable = [node for node in space.flow.nodes if node.can_repeat]
    points = [Schedule(space, Decisions((0,), frozenset(nodes))) for nodes in subsets(repeatable)]
    for budget in sorted({p.peak_bytes - less for p in points for less in (0, 1)})[1:]:
        summary = planned(graph, None, budget, deep=False).summary
        optimum = min(p.time_s for p in points if p.peak_bytes <= budget)
        assert summary.peak_bytes <= budget
        assert summary.lower_bound_s <= optimum * (1 + 1e-12)
        assert summary.status == "feasible" or summary.step_time_s <= optimum * (1 + 1e-4)


def test_the_joint_plan_beats_sharding_first_and_recomputing_second():
    graph, on = mlp(rows=512, width=64, hidden=256, blocks=1), devices(2, **FAST_LINKS)
    first = planned(graph, on)
    space = Space(graph, first.request)
    layouts = Layouts(space, first.choices.labels)
    repeatable = [node for node in space.flow.nodes if node.can_repeat]
    second = [
        Schedule(space, Decisions(layouts.labels, frozenset(nodes), repeated), layouts)
        for nodes in subsets(repeatable)
        for repeated in (frozenset(), frozenset(layouts.made_early))
    ]
    budget = min(schedule.peak_bytes for schedule in second)
    sequential_s = min(schedule.time_s for schedule in second if schedule.peak_bytes <= budget)
    assert planned(graph, on, budget).summary.step_time_s < 0.97 * sequential_s


def test_only_reuse_makes_the_budget():
    build = Builder()
    x = build.input(32, 32)
    for _ in range(3):
        x = build.pointwise("relu", [x], overwrites=[0])
    build.tensors[x]["role"] = "output"
    graph, size = build.graph(mode="infer"), 32 * 32 * 4
    assert len(planned(graph, None, 2 * size).reuses) == 2
    summary, _ = solve(graph, request(graph, memory=2 * size, reuse=False))
    assert (summary.status, summary.min_memory_bytes) == ("infeasible", 3 * size)


def test_a_chain_of_100_fits_in_20_activations_with_less_than_one_more_forward_pass():
    loss_bytes = 4
    plan = planned(chain(100), None, 20 * 4096 + loss_bytes, time_limit_s=4)
    assert 0 < len(plan.choices.recomputed) <= 100
    assert plan.split_points


def test_known_ways_to_train_come_out_of_the_one_model():
    on = devices(4, **FAST_LINKS)
    many_rows = mlp(rows=4096, width=64, hidden=128, blocks=1, cast=True, optimizer=False)
    data_parallel = planned(many_rows, devices(4, **{**FAST_LINKS, "latency_s": 0, "link": 1e6}))
    assert not any(edge.reader.startswith(("act", "add")) for edge in data_parallel.edges)
    assert collectives(data_parallel) & {"all_reduce", "reduce_scatter"}

    heavy_weights = mlp(rows=64, width=256, hidden=256, blocks=1)
    sharded = planned(
        heavy_weights, on, planned(heavy_weights, on, recipe="fsdp/none").summary.peak_bytes, 5
    )
    assert ("R",) not in resting(sharded)

    few_rows = planned(mlp(rows=2, width=256, hidden=1024, blocks=1), on)
    assert resting(few_rows)[1:] == [("S1",), ("S0",)]
    assert not any(few_rows.tensors[edge.tensor].role == "parameter" for edge in few_rows.edges)


def test_a_recipe_is_planned_exactly():
    graph, on = mlp(rows=256, cast=True), devices(2, 2, **FAST_LINKS)
    plans = {
        name: planned(graph, on, recipe=name)
        for name in ("ddp/none", "zero2/none", "fsdp/none", "hsdp/block")
    }
    for name, plan in plans.items():
        (baseline,) = [b for b in plan.summary.baselines if b.name == name]
        assert baseline.peak_bytes == plan.summary.peak_bytes
        assert baseline.step_time_s == pytest.approx(plan.summary.step_time_s)
    assert set(resting(plans["ddp/none"])) == {("R", "R")}
    assert not any("R" in layout for layout in resting(plans["fsdp/none"]))
    assert all(outer == "R" != inner for outer, inner in resting(plans["hsdp/block"]))
    assert plans["fsdp/none"].choices.repeated
    assert not plans["zero2/none"].choices.repeated
    assert any(name.startswith("mm") for name in plans["hsdp/block"].choices.recomputed)


def test_a_recipe_that_cannot_split_the_batch_is_an_error():
    graph = mlp(rows=2)
    with pytest.raises(InputError, match="larger batch"):
        solve(graph, request(graph, devices(4), recipe="fsdp/block"))


def test_repeated_blocks_are_solved_by_counts_with_a_true_bound():
    graph, on = mlp(rows=256, blocks=24, cast=True), devices(2, **FAST_LINKS)
    loose = planned(graph, on, time_limit_s=20).summary
    tight = planned(graph, on, int(0.8 * loose.peak_bytes), time_limit_s=6).summary
    assert "repeated blocks share" in tight.search_space
    assert loose.lower_bound_s <= tight.lower_bound_s <= tight.step_time_s


def test_an_earlier_plan_is_a_start():
    graph, on = random_graph(3, layers=6), devices(2)
    best = planned(graph, on)
    outcome = solve(graph, request(graph, on, work_limit=1e-9), start=best)
    assert outcome.summary.step_time_s == best.summary.step_time_s
    assert verify(graph, outcome.plan).step_time_s == best.summary.step_time_s
    assert outcome.summary.plan_id == outcome.plan.id


def test_local_inputs_rest_on_their_own_rows():
    graph = mlp(rows=10)
    plan = planned(graph, devices(4), inputs="local")
    assert plan.values[plan.given["t0"]].layout == ("S0",)
    with pytest.raises(InputError, match="10 rows"):
        solve(graph, request(graph, devices(8), inputs="local"))


def test_an_op_that_chunks_the_batch_does_not_stop_others_from_splitting_it():
    build = Builder()
    h = build.linear(build.input(8, 64), 64)
    build.op("view", [h], [2, 4, 64], "(2 a) b -> 2 a b", view=True)
    graph = build.finish(build.linear(h, 64))
    plan = planned(graph, devices(8, **FAST_LINKS), recipe="ddp/none")
    assert {plan.values[s.outputs[0]].layout for s in steps(plan, Run) if s.op == "mm0"} == {
        ("S0",)
    }
