"""Mixtures of experts from the transformers library, on one device."""

import copy

import pytest
import torch
import transformers as hf
from transformers.integrations import moe

import meshplan
from meshplan.adapters.pytorch import routed
from meshplan.adapters.pytorch.settings import CaptureSettings
from meshplan.adapters.pytorch.step import capture_step, example_call
from tests.adapters.pytorch import zoo
from tests.runtime.checks import assert_same, observe
from tests.runtime.schedules import forced_plan

SIZES = zoo.DECODER | {"num_hidden_layers": 1, "intermediate_size": 32, "pad_token_id": None}
FAMILIES = {
    "one slot": lambda: hf.MixtralConfig(num_local_experts=3, num_experts_per_tok=1, **SIZES),
    "more experts than slots": lambda: hf.Qwen3MoeConfig(
        num_experts=128, num_experts_per_tok=4, moe_intermediate_size=8, **SIZES
    ),
    "a loss for balance": lambda: hf.OlmoeConfig(
        num_experts=8, num_experts_per_tok=3, output_router_logits=True, **SIZES
    ),
    "biases and transposed weights": lambda: hf.GptOssConfig(
        num_local_experts=4, num_experts_per_tok=3, head_dim=16, **SIZES
    ),
}

pytestmark = pytest.mark.usefixtures("without_dynamo")


def build(family):
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(FAMILIES[family]()).train(), zoo.tokens(2, 12)


def assert_recomputed_like_eager(model, kwargs, graph):
    planned = meshplan.apply(copy.deepcopy(model), forced_plan(graph, recompute=True))
    seen, expected = observe(planned, (), kwargs), observe(model, (), kwargs)
    for name in [name for name in expected if name.endswith("proj_bias.grad")]:
        # An expert's bias sums its rows in the order of the tokens, and eager in that of its sort.
        assert_same({name: seen.pop(name)}, {name: expected.pop(name)}, atol=1e-6)
    assert_same(seen, expected)


def kinds_in(graph):
    return {op.kind for op in graph.ops}


@pytest.mark.filterwarnings("error:No rule covers")
@pytest.mark.parametrize("family", FAMILIES)
def test_routed_experts_give_eagers_bits(family):
    model, kwargs = build(family)
    graph = meshplan.capture(model, (), kwargs, exact=True)
    assert {routed.MATMUL, routed.OUTER} <= kinds_in(graph)
    assert kinds_in(graph).isdisjoint({"sort", "_grouped_mm"})
    assert_recomputed_like_eager(model, kwargs, graph)


@pytest.mark.filterwarnings("error:No rule covers")
@pytest.mark.parametrize("family", FAMILIES)
def test_dispatched_experts_differ_from_eager_by_rounding(family):
    model, kwargs = build(family)
    graph = meshplan.capture(model, (), kwargs)
    assert {routed.DISPATCH, routed.COMBINE} <= kinds_in(graph)
    planned = meshplan.apply(copy.deepcopy(model), forced_plan(graph, recompute=True))
    assert_same(observe(planned, (), kwargs), observe(model, (), kwargs), atol=1e-6)


def test_experts_with_tied_scores_get_the_gradients_that_forward_chose():
    model, kwargs = build("a loss for balance")
    model.model.layers[0].mlp.gate.weight.detach().zero_()
    assert_recomputed_like_eager(
        model.bfloat16(), kwargs, meshplan.capture(model, (), kwargs, exact=True)
    )


def test_frozen_experts_get_no_gradient():
    model, kwargs = build("one slot")
    model.model.layers[0].mlp.experts.requires_grad_(False)
    graph = meshplan.capture(model, (), kwargs, exact=True)
    assert routed.OUTER not in kinds_in(graph)
    assert_recomputed_like_eager(model, kwargs, graph)


def test_a_plan_for_the_librarys_own_sort_still_applies():
    model, kwargs = build("one slot")
    invocation, _ = example_call(model, (), kwargs, None)
    graph = capture_step(
        model, invocation, CaptureSettings("cpu", routes_experts=False, exact=True)
    )[0].graph
    assert "_grouped_mm" in kinds_in(graph)
    assert_recomputed_like_eager(model, kwargs, graph)


def test_capture_leaves_the_librarys_table_alone_and_respects_a_users_entry():
    model, kwargs = build("one slot")
    model.config._experts_implementation = "grouped_mm"
    table = moe.ALL_EXPERTS_FUNCTIONS
    before = dict(table)
    assert routed.MATMUL in kinds_in(meshplan.capture(model, (), kwargs, mode="infer"))
    assert dict(table) == before
    table["grouped_mm"] = moe.batched_mm_experts_forward
    try:
        assert routed.MATMUL not in kinds_in(meshplan.capture(model, (), kwargs, mode="infer"))
    finally:
        del table["grouped_mm"]
