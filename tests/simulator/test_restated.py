"""Megatron-LM and torchtitan: their graphs, their traffic and the set-ups that they are given."""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from meshplan import InputError
from meshplan.adapters.pytorch import capture_source
from meshplan.schemas.degrees import Degrees
from meshplan.schemas.job import JobRequest
from meshplan.schemas.request import Options
from meshplan.schemas.studies import SetupRequest
from meshplan.simulator import verify
from meshplan.simulator.cost.parallel.experts import distinct_share
from meshplan.simulator.resolve import resolve_request
from meshplan.simulator.restated import restated
from meshplan.solver import solve
from meshplan.solver.studies.setups import search_setups

WIDTH, INNER, SEQ, ROWS = 128, 512, 256, 2
LLAMA = {"model_type": "llama", "hidden_size": WIDTH, "intermediate_size": INNER}
LLAMA |= {"num_hidden_layers": 4, "num_attention_heads": 2, "vocab_size": 512}
GPT = {"model_type": "gpt2", "n_embd": WIDTH, "n_layer": 2, "n_head": 2, "vocab_size": 512}
GPT |= {"bos_token_id": 0, "eos_token_id": 0, "attn_pdrop": 0, "resid_pdrop": 0}


@cache
def captured(name="llama", precision=None):
    with TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_text(json.dumps({"llama": LLAMA, "gpt": GPT}[name]))
        flags = {"precision": precision} if precision else {}
        return capture_source(f"hf:{path}", batch=ROWS, seq=SEQ, **flags)


def searched(devices="h100:4", memory=None, runtime="megatron", schedule=None, **options):
    job = JobRequest.of(
        restated(captured(), runtime), devices, memory, None, options | {"runtime": runtime}
    )
    asked = SetupRequest.around(job, global_batch=16, micro_batch=1, schedule=schedule)
    return search_setups(job.graph, asked, lambda g, request, _: solve(g, request, workers=1))


def planned(graph, hides=True, **options):
    options = Options(runtime="megatron", accumulate=2, **options)
    request = resolve_request(graph.hash, "h100:2", options=options)
    if not hides:
        none = {"hidden_tensor": 0, "hidden_state": 0}
        traffic = request.runtime.traffic.model_copy(update=none)
        runtime = request.runtime.model_copy(update={"traffic": traffic})
        request = request.model_copy(update={"runtime": runtime})
    return solve(graph, request, workers=1).plan


@pytest.mark.parametrize(("precision", "gradient_bytes"), [(None, 4), ("bf16", 2)])
def test_a_weight_has_half_precision_and_three_float32_states(precision, gradient_bytes):
    graph = restated(captured("gpt", precision), "megatron")
    count = sum(t.elements for t in captured("gpt").tensors if t.role == "parameter")
    for role, each_bytes in (("parameter", 2), ("gradient", gradient_bytes), ("state", 12)):
        assert sum(t.size_bytes for t in graph.tensors if t.role == role) == each_bytes * count
    assert not any(op.outputs for op in graph.ops if op.phase == "optimizer")


def test_a_block_keeps_only_the_operands_of_its_fused_kernels():
    graph = restated(captured(), "megatron")
    late = {
        graph.base_of_view.get(n, n) for o in graph.ops if o.phase == "backward" for n in o.inputs
    }
    block = [op for op in graph.ops if op.phase == "forward" and ".layers.1" in op.scope]
    kept = [graph.tensor_by_name[name] for op in block for name in op.outputs if name in late]
    # Two norms' inputs and results, q, k, v and attention's result; gate, up and their product.
    expected_bytes = 2 * ROWS * SEQ * (8 * WIDTH + 3 * INNER)
    assert sum(tensor.size_bytes for tensor in kept) == pytest.approx(expected_bytes, rel=0.005)


def test_only_other_frameworks_restate_a_graph_and_only_once():
    graph = restated(captured(), "torchtitan")
    assert restated(graph, "torchtitan") is graph
    assert restated(captured(), "meshplan") is restated(captured(), "llm-foundry") is captured()
    variants = [
        max(len(op.variants) for op in each.ops)
        for each in (captured(), graph, restated(captured(), "megatron"))
    ]
    assert variants[0] == variants[1] > variants[2] == 1


def test_tensor_ranks_send_no_joined_weight():
    graph = restated(captured("gpt"), "megatron")
    assert graph.tensor_by_name["transformer.h.0.attn.c_attn.weight"].shape == (WIDTH, 3, WIDTH)
    plan = planned(graph, degrees=Degrees(tp=2), recipe="zero1/none")
    verify(graph, plan)
    starts = [step for step in plan.steps if hasattr(step, "collectives")]
    assert starts and not any("c_attn.w" in plan.values[s.source].tensor for s in starts)
    assert plan.summary.lower_bound_s == pytest.approx(plan.summary.step_time_s)


def test_hidden_traffic_takes_its_share_less_time():
    graph = restated(captured(), "megatron")
    plans = [planned(graph, h, degrees=Degrees(tp=2), recipe="ddp/none") for h in (True, False)]
    hidden, exposed = (plan.summary.time.communication_s for plan in plans)
    assert 0.4 * exposed < hidden < exposed


def test_a_token_goes_once_to_each_host_or_rank():
    # Two choices fall on the same of two places half of the time.
    assert distinct_share((1, 16, 1), 8, 2) == distinct_share((1, 2, 4), 8, 2) == 0.75
    assert distinct_share((1, 64, 1), 8, 1) == pytest.approx(1)


def test_all_stages_share_one_recipe_and_only_their_rank_is_held_to_the_budget():
    degrees = "tp=1,cp=1,pp=2,vpp=2"
    roomy = searched(degrees=degrees, recipe="zero1/none").plan
    found = searched(memory=roomy.summary.peak_bytes, degrees=degrees, recipe="zero1/none")
    assert verify(found.graph, found.plan).step_time_s == pytest.approx(roomy.summary.step_time_s)
    tight = searched(memory=roomy.summary.peak_bytes - 1, degrees=degrees)
    recipes = {plan.request.options.recipe for plan in tight.plan.pipeline.plans}
    assert recipes == {tight.search.best.recipe} != {"zero1/none"}
    assert all(setup.recipe.startswith("zero1/") for setup in tight.search.setups)


@pytest.mark.parametrize(
    ("runtime", "matmuls"), [("megatron", set()), ("torchtitan", {"k_proj", "o_proj", "up_proj"})]
)
def test_selective_checkpointing_repeats_what_the_framework_does(runtime, matmuls):
    found = searched("h100:2", runtime=runtime, degrees="tp=1,cp=1,pp=1", recipe="ddp/selective")
    again = {step.op for step in found.plan.steps if getattr(step, "do", "") == "recompute"}
    ops = [op for op in found.graph.ops if op.name in again]
    assert {op.scope.rpartition(".")[2] for op in ops if op.kind == "mm"} == matmuls
    assert any(op.scope.endswith("layernorm") for op in ops)
    assert any(op.kind == "cat" for op in ops) == bool(matmuls)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"schedule": "gpipe"}, "has no schedule gpipe"),
        ({"runtime": "torchtitan", "recipe": "zero1"}, "cannot run the recipe zero1/none"),
    ],
)
def test_what_a_framework_cannot_express_is_refused(asked, message):
    with pytest.raises(InputError, match=message):
        searched(**asked)
