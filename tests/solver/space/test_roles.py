"""What degrees of parallelism and ZeRO-1 put on offer, and what the verifier makes of it."""

import functools
import random

import pytest
import torch
import transformers as hf

import meshplan
from meshplan.schemas.errors import InputError, InvalidPlanError
from meshplan.schemas.layout import REPLICATED
from meshplan.schemas.request import Options
from meshplan.simulator.cost.parallel.experts import COMBINE, DISPATCH
from meshplan.simulator.resolve import resolve_request
from meshplan.simulator.transfer import transfer
from meshplan.solver import solve
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.space.space import Decisions, Space
from tests.solver.graphs import devices, mlp, request
from tests.solver.model.test_model import assert_exact, random_schedule, replayed

ROWS, LENGTH, WIDTH, SLOTS = 4, 256, 128, 2
FOUR_AXES = "tp=2,cp=2,ep=8,etp=1"


@functools.cache
def mixture(length=LENGTH, exact=False, slots=SLOTS, attention="sdpa"):
    config = hf.Qwen3MoeConfig(
        vocab_size=512, hidden_size=WIDTH, num_hidden_layers=1, num_attention_heads=8,
        num_key_value_heads=4, num_experts=8, num_experts_per_tok=slots, moe_intermediate_size=64,
        use_cache=False, attn_implementation=attention,
    )  # fmt: skip
    with torch.device("meta"):
        model, ids = hf.Qwen3MoeForCausalLM(config), torch.zeros(ROWS, length, dtype=torch.long)
    return meshplan.capture(model.bfloat16(), (), {"input_ids": ids, "labels": ids}, exact=exact)


def asking(graph, degrees, on="h100:2x8", **options):
    return resolve_request(graph.hash, on, options=Options(degrees=degrees, **options))


def space_of(degrees, graph=None, **options):
    graph = graph or mixture()
    return Space(graph, asking(graph, degrees, **options))


@pytest.mark.parametrize("degrees", [FOUR_AXES, "cp=4,ep=2,etp=4"])
def test_the_schedule_the_model_and_the_verifier_agree(degrees):
    space, rng = space_of(degrees, accumulate=2), random.Random(0)
    for _ in range(2):
        schedule = random_schedule(space, rng)
        found = replayed(schedule)
        assert found.peak_bytes == schedule.peak_bytes
        assert found.step_time_s == pytest.approx(schedule.time_s, rel=1e-9)
    assert_exact(space, rng)


def test_one_slot_and_unfused_attention_take_degrees_too():
    space = space_of(FOUR_AXES, mixture(slots=1, attention="eager"))
    nodes = [n for n in space.flow.nodes if n.op and n.op.kind in (DISPATCH, COMBINE)]
    (choices,) = {s[1] for node in nodes for s in space.grouping.assignment[node].strategies}
    assert REPLICATED not in choices
    replayed(random_schedule(space, random.Random(0)))


def test_four_axes_with_roles_have_fewer_labels_than_two_without():
    spaces = space_of(FOUR_AXES), space_of(None)
    assert [len(space.mesh) for space in spaces] == [4, 2]
    narrow, wide = (sum(len(group.labels) for group in space.groups) for space in spaces)
    assert narrow < wide / 2


def test_attention_may_gather_the_keys_or_exchange_the_heads():
    space = space_of("tp=2,cp=2")
    node = next(n for n in space.flow.nodes if n.op and "attention" in n.op.kind)
    strategies = space.grouping.assignment[node].strategies
    cuts = {(query[1].dim, key[1] == REPLICATED) for query, key, *_ in strategies}
    assert cuts >= {(2, True), (1, False)}


def test_a_layer_sends_its_rows_four_times():
    """With links that are all that costs, an exchange takes its bytes over the bandwidth."""
    graph, on = mixture(), devices(4, flops_per_s=1e30, memory_bandwidth=1e30, latency_s=0)
    plan = solve(graph, asking(graph, "ep=4", on, recipe="ddp", overlap=False)).plan
    local = solve(graph, asking(graph, "ep=1", on, recipe="ddp", overlap=False)).plan
    slots = ROWS * LENGTH * SLOTS // 4
    rows_bytes = slots * (4 * 2 * WIDTH + 8 + 2 * 2)  # also the choices, and the scores both ways
    experts_bytes = sum(t.size_bytes for t in graph.tensors if "experts" in (t.gradient_of or ""))
    added_s = plan.summary.time.communication_s - local.summary.time.communication_s
    assert added_s == pytest.approx((rows_bytes - 2 * experts_bytes) * 3 / 4 / 1e5, rel=1e-3)


def test_a_combine_that_splits_the_tokens_otherwise_is_refused():
    """Without expert axes the solver is free to do so, which on them would mix up the rows."""
    space, rng = space_of(None, on="h100:4"), random.Random(0)
    nodes = [n for n in space.flow.nodes if n.op and n.op.kind in (DISPATCH, COMBINE)]
    labels = random_schedule(space, rng).layouts.labels
    assert len({space.strategy(node, labels)[1] for node in nodes}) > 1
    schedule = Schedule(space, Decisions(labels), Layouts(space, labels))
    replayed(schedule)
    space.request = asking(space.graph, "ep=4", "h100:4")
    with pytest.raises(InvalidPlanError) as refusal:
        replayed(schedule)
    assert refusal.value.code == "exchange_layout"


def test_a_plan_with_degrees_carries_over_to_a_shorter_sequence():
    plan = solve(mixture(), asking(mixture(), FOUR_AXES, recipe="zero1", accumulate=2)).plan
    smaller = transfer(plan, mixture(length=96))

    def cuts(own):
        """For each operand of each op, the dim that each axis cuts."""
        runs = (step for step in own.steps if step.do == "compute")
        return {r.op: [[p[:2] for p in own.values[v].layout] for v in r.inputs] for r in runs}

    assert cuts(smaller) == cuts(plan)
    assert smaller.summary.peak_bytes < plan.summary.peak_bytes


def test_a_plan_for_another_runtime_says_what_it_assumes():
    own, other = (
        solve(mixture(), asking(mixture(), "ep=4", "h100:4", recipe="fsdp", runtime=name)).summary
        for name in ("meshplan", "llm-foundry")
    )
    assert not own.warnings
    assert "equally many tokens" in other.warnings[0]


@pytest.mark.parametrize(
    ("degrees", "graph", "cause"),
    [
        ("tp=2", mixture, "8 data-parallel ranks"),
        ("tp=4,ep=16,etp=1", mixture, "does not divide the 8 experts"),
        ("tp=4,ep=2", functools.partial(mixture, exact=True), "without exact=True"),
        ("cp=4", mlp, "no sequence"),
        ("ep=4", mlp, "no routed experts"),
    ],
)
def test_degrees_that_the_graph_cannot_take_are_refused(degrees, graph, cause):
    with pytest.raises(InputError, match=cause):
        space_of(degrees, graph())


def test_zero1_shards_the_state_alone_and_gathers_once_per_step():
    graph = mlp()
    summaries = {
        recipe: solve(
            graph, request(graph, devices(4), recipe=f"{recipe}/none", accumulate=8)
        ).summary
        for recipe in ("ddp", "zero1")
    }
    ddp, zero1 = (summaries[name].peak.bytes_by_kind for name in ("ddp", "zero1"))
    assert zero1["parameters"] == ddp["parameters"]
    assert zero1["optimizer_state"] * 4 == ddp["optimizer_state"]
    assert summaries["zero1"].time.communication_s == summaries["ddp"].time.communication_s


def test_no_plan_is_slower_than_zero1_where_that_fits():
    graph = mlp(rows=8)
    asked = functools.partial(request, graph, devices(4, link=1e3), accumulate=64, inputs="local")
    zero1 = solve(graph, asked(recipe="zero1/none")).summary
    plan = solve(graph, asked(memory=zero1.peak_bytes)).plan
    assert plan.summary.step_time_s <= zero1.step_time_s
