"""Pipelines whose stages offload, run compiled code, or split the context or the experts."""

import pytest
import torch
import transformers as hf

import meshplan
from meshplan.schemas.plan import Run
from meshplan.simulator.cost.presets import preset_devices
from meshplan.solver.studies.pipelines import assembly
from tests.runtime.compiling.cases import compiled_runs, quickly_built
from tests.runtime.distributed.cluster import CAN_MEASURE, held_bytes, mesh_of, take_peak_bytes
from tests.runtime.distributed.test_training import TEXT
from tests.runtime.test_offloading import HOST, Blocks
from tests.simulator.pipeline.plans import pipelined

pytestmark = pytest.mark.thorough
STEPS, MICRO_BATCHES = 3, 3
WITH_HOST = preset_devices("cpu:4").model_copy(update={"host": HOST})


def build(name):
    torch.manual_seed(0)
    if name in ("tall", "wide"):
        return Blocks(64, 8) if name == "tall" else Blocks(256, 4)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, **TEXT}
    if name == "llama":
        sizes |= {"intermediate_size": 96, "vocab_size": 301}
        return hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=2, **sizes))
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
    model = hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(num_key_value_heads=2, **experts, **sizes))
    for layer in model.model.layers if name == "skewed" else ():
        layer.mlp.gate.weight.requires_grad_(False)[-2:, 0] = 2
        model.model.embed_tokens.weight.data[:, 0] = 1
    return model


def batch(name, step, micro_batches=MICRO_BATCHES):
    generator = torch.Generator().manual_seed(step)
    if name in ("tall", "wide"):
        rows, width = (1024, 64) if name == "tall" else (8, 256)
        return {"x": torch.randn(micro_batches * rows, width, generator=generator)}
    ids = torch.randint(40, (micro_batches * 2, 1), generator=generator) + torch.arange(64) * 3
    labels = ids.clone()
    labels[0, : 5 * step + 9] = -100
    return {"input_ids": ids, "labels": labels}


def losses_of(name, model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(STEPS):
        loss = model(**batch(name, step))
        (loss := getattr(loss, "loss", loss)).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def training(name, path, compiles):
    plan = meshplan.Plan.load(path)
    mesh, before = mesh_of(*plan.request.mesh), held_bytes()
    model = meshplan.apply(build(name), plan, mesh=mesh, compile=compiles)
    with quickly_built(), compiled_runs() as runs:
        steps = losses_of(name, model)
        losses = [next(steps)]
        held_bytes(), take_peak_bytes()
        losses += steps
    peak_bytes = take_peak_bytes() - before
    # The budget has the inputs of the micro-batches in flight, and the loop holds the step's.
    return losses, peak_bytes - sum(own.nbytes for own in batch(name, 0).values()), len(runs)


@pytest.fixture
def check(ranks, saved):
    def trains_as_one_device(name, plan, compiles=False):
        expected = list(losses_of(name, build(name)))
        predicted = [rank.peak_bytes for rank in plan.summary.pipeline.ranks for _ in range(2)]
        found = ranks.run(training, name, saved(plan), compiles)
        print(f"{name}: predicted {predicted}, measured {[own[1] for own in found]}")
        for (losses, peak_bytes, runs), most_bytes in zip(found, predicted, strict=True):
            assert losses == pytest.approx(expected, abs=1e-4)
            assert not CAN_MEASURE or peak_bytes <= most_bytes
            assert bool(runs) == compiles

    return trains_as_one_device


def plan_for(name, degrees, schedule, devices="cpu:4", fused=False, exact=False, **options):
    graph = meshplan.capture(build(name), (), batch(name, 0, 1), fused=fused, exact=exact)
    return pipelined(graph, devices, degrees, schedule, MICRO_BATCHES, fused=fused, **options)


def layouts_read_by(kind, plan):
    first = plan.pipeline.plans[0]
    step = next(step for step in first.steps if isinstance(step, Run) and kind in step.op)
    return [first.values[value].layout for value in step.inputs]


@pytest.mark.parametrize("layout", ["S2:32x2", "S1:1x2"], ids=["gathered keys", "exchanged heads"])
def test_a_stage_may_split_the_context(check, layout):
    plan = plan_for("llama", "pp=2,cp=2", "1f1b", recipe="fsdp/block", exact=layout == "S1:1x2")
    assert layouts_read_by("attention_for_cpu", plan)[0] == (layout,)
    check("llama", plan)


@pytest.mark.parametrize(("name", "recipe"), [("mixture", "zero1/none"), ("skewed", "fsdp/block")])
def test_a_stage_may_split_the_experts(check, name, recipe):
    plan = plan_for(name, "pp=2,ep=2", "1f1b", recipe=recipe)
    assert layouts_read_by("routed_matmul", plan)[2] == ("S0",)
    check(name, plan)


def test_a_stage_may_offload_what_its_passes_keep(check, monkeypatch):
    request = assembly.stage_request  # A rank's transfers need room beside its stage.
    monkeypatch.setattr(assembly, "stage_request", lambda *own: request(*own[:-1], 2000 * 2**10))
    plan = plan_for("tall", "pp=2", "gpipe", WITH_HOST, work_limit=0.1)
    assert any(stage.choices.offloaded for stage in plan.pipeline.plans)
    check("tall", plan)


def test_a_stage_may_keep_its_state_on_the_host(check):
    plan = plan_for("wide", "pp=2", "1f1b", WITH_HOST, objective="memory", work_limit=0.1)
    assert all(any(value.on_host for value in stage.values) for stage in plan.pipeline.plans)
    check("wide", plan)


def test_a_stage_may_run_compiled_code(check):
    check("tall", plan_for("tall", "pp=2", "1f1b", fused=True, recipe="fsdp/block"), compiles=True)
