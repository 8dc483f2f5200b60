"""A mixture of experts on four ranks, split by tokens, by hidden width and by experts."""

import functools

import pytest
import torch
import transformers as hf

import meshplan
from meshplan.adapters.pytorch import routed
from tests.runtime.distributed.cluster import mesh_of
from tests.runtime.distributed.models import assert_close, assert_same_gradients
from tests.runtime.distributed.plans import plan_of, random_plans

SIZES = {"vocab_size": 19, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}


def mixtral():
    torch.manual_seed(0)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = hf.MixtralConfig(
        num_local_experts=7, initializer_range=0.3, use_cache=False, **SIZES, **heads
    )
    return hf.MixtralForCausalLM(config)


def batch():
    ids = torch.randint(19, (8, 6), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids}


@functools.cache
def graph():
    return meshplan.capture(mixtral(), (), batch())


def one_pass(path):
    plan, eager = meshplan.Plan.load(path), mixtral()
    model = meshplan.apply(mixtral(), plan, mesh=mesh_of(*plan.request.mesh))
    found, expected = model(**batch()).loss, eager(**batch()).loss
    found.backward()
    expected.backward()
    assert_close(found, expected)
    assert_same_gradients(model, eager)


def operand_layouts(plan, kind):
    """For each run of such an op, the layouts of its inputs and of its result."""
    steps = (step for phase in plan.phases for step in phase.steps)
    return [
        [plan.values[value].layout for value in (*step.inputs, step.outputs[0])]
        for step in steps
        if kind in getattr(step, "op", "")
    ]


def test_fsdp_splits_the_tokens_of_every_routed_op(ranks, saved):
    plan = plan_of(graph(), (4,), "fsdp/block")
    runs = operand_layouts(plan, routed.MATMUL) + operand_layouts(plan, routed.OUTER)
    assert len(runs) == 8
    assert all(experts[0].startswith("S0") for _, experts, _, _ in runs)
    ranks.run(one_pass, saved(plan))


@pytest.mark.parametrize("weights_dim", [0, 1], ids=["experts", "width"])
def test_ranks_that_hold_parts_of_the_weights_add_up(ranks, saved, weights_dim):
    def splits_weights(plan):
        return any(
            weights[0].startswith(f"S{weights_dim}") and result[0] == "P"
            for _, _, weights, result in operand_layouts(plan, routed.MATMUL)
        )

    seeds = range(100 * weights_dim, 100 * weights_dim + 100)
    ranks.run(one_pass, saved(next(filter(splits_weights, random_plans(graph(), (4,), seeds)))))
