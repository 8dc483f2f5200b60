"""A Llama trains in a pipeline on four ranks as it does on one device, inside its plan's memory."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import transformers as hf
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import meshplan
from tests.runtime.distributed.cluster import CAN_MEASURE, held_bytes, mesh_of, take_peak_bytes
from tests.runtime.distributed.models import whole
from tests.runtime.distributed.plans import recipe_plan
from tests.simulator.pipeline.plans import pipelined

STEPS, SAVED_AT, MICRO_BATCHES, ROWS, LENGTH = 10, 8, 3, 2, 64
RUNS = {
    "gpipe": ("pp=2", "fsdp/block"),
    "1f1b": ("pp=2", "zero1/none"),
    "interleaved-1f1b": ("pp=2,vpp=2", "ddp/selective"),
}
CUTS = {"interleaved-1f1b": (0, 1, 2, 3, 4)}


def build(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    text = {"vocab_size": 301, "tie_word_embeddings": True, "use_cache": False}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **heads, **text))


def batch(step, rows=MICRO_BATCHES * ROWS):
    """The micro-batches have unequal numbers of labels, and in every third step one has none."""
    first = torch.randint(40, (rows, 1), generator=torch.Generator().manual_seed(step))
    ids = first + torch.arange(LENGTH) * 4
    labels = ids.clone()
    labels[step % rows, : 5 * step + 9] = -100
    if step % 3 == 1:
        labels[:ROWS] = -100
    return {"input_ids": ids, "labels": labels}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=4e-3)


def train_step(model, optimizer, step):
    loss = model(**batch(step)).loss
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item(), whole(norm).item()


@functools.cache
def on_one_device():
    model = build()
    optimizer = adamw(model)
    return torch.tensor([train_step(model, optimizer, step) for step in range(STEPS)])


def planned(path, seed):
    plan = meshplan.Plan.load(path)
    return meshplan.apply(build(seed), plan, mesh=mesh_of(*plan.request.mesh))


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def training(path, folder):
    mesh_of(2, 2)
    before = held_bytes()
    model = planned(path, seed=dist.get_rank())
    optimizer, figures, peaks = adamw(model), [], []
    for step in range(STEPS):
        if step == SAVED_AT:
            checkpoint.save(state_of(model, optimizer), checkpoint_id=folder)
        if step in (1, SAVED_AT):
            held_bytes()
        take_peak_bytes()
        figures.append(train_step(model, optimizer, step))
        peaks.append(take_peak_bytes() - before)
    return {"figures": figures, "peak_bytes": max(peaks[1:]), "held": sorted(model.state_dict())}


def resuming(path, folder, first, next_folder=None):
    model = planned(path, seed=9)
    optimizer = adamw(model)
    checkpoint.load(state := state_of(model, optimizer), checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    if next_folder:
        checkpoint.save(state_of(model, optimizer), checkpoint_id=next_folder)
    return [train_step(model, optimizer, step) for step in range(first, STEPS)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pipelines")


@pytest.fixture(scope="module")
def graph():
    return meshplan.capture(build(), (), batch(0, ROWS))


@pytest.fixture(scope="module")
def trained(ranks, graph, folder):
    @functools.cache
    def run(schedule):
        (degrees, recipe), cuts = RUNS[schedule], CUTS.get(schedule)
        plan = pipelined(graph, "cpu:4", degrees, schedule, MICRO_BATCHES, cuts, recipe=recipe)
        plan.save(path := f"{folder}/{schedule}.json")
        return plan, ranks.run(training, path, f"{folder}/{schedule}")

    return run


@pytest.mark.parametrize("schedule", RUNS)
@pytest.mark.sampled(2)
def test_losses_and_clipped_norms_match_one_device(trained, schedule):
    expected = on_one_device()
    assert expected[-1, 0] < expected[0, 0] - 0.5 and expected[:, 1].min() > 0.5
    found = torch.tensor([rank["figures"] for rank in trained(schedule)[1]])
    print(f"{schedule}: losses and norms within {(found - expected).abs().amax((0, 1)).tolist()}")
    torch.testing.assert_close(found, expected.expand_as(found), rtol=0, atol=1e-4)


@pytest.mark.skipif(not CAN_MEASURE, reason="needs glibc and a C compiler")
@pytest.mark.parametrize("schedule", RUNS)
@pytest.mark.sampled(2)
def test_no_ranks_peak_passes_its_prediction(trained, schedule):
    plan, results = trained(schedule)
    predicted = [rank.peak_bytes for rank in plan.summary.pipeline.ranks for _ in range(2)]
    measured = [rank["peak_bytes"] for rank in results]
    print(f"{schedule}: predicted {predicted}, measured {measured}")
    assert all(0.8 * most < own <= most for own, most in zip(measured, predicted, strict=True))


def test_a_rank_holds_its_own_stage_and_the_tied_table(trained):
    first, _, last, _ = (set(rank["held"]) for rank in trained("gpipe")[1])
    assert first & last == {"model.embed_tokens.weight", "lm_head.weight"}
    assert first | last == set(build().state_dict())
    assert not any("layers.1" in name for name in first)


@pytest.mark.thorough
def test_a_checkpoint_passes_from_a_pipeline_to_a_plan_without_one_and_on_to_another(
    ranks, trained, folder
):
    trained("1f1b"), trained("interleaved-1f1b")
    flat = recipe_plan(meshplan.capture(build(), (), batch(0)), (2, 2), "fsdp/none")
    flat.save(folder / "flat.json")
    for plan, source, *target in (
        ("flat", "1f1b", f"{folder}/flat"),
        ("interleaved-1f1b", "flat"),
    ):
        found = ranks.run(
            resuming, f"{folder}/{plan}.json", f"{folder}/{source}", SAVED_AT, *target
        )
        for figures in found:
            expected = on_one_device()[SAVED_AT:]
            torch.testing.assert_close(torch.tensor(figures), expected, rtol=0, atol=1e-4)
