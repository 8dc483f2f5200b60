"""GPT-2 and Llama train on four ranks as they do on one device, inside their plans' memory."""

import functools

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
import transformers as hf
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import meshplan
from tests.runtime.distributed.cluster import CAN_MEASURE, held_bytes, mesh_of, take_peak_bytes
from tests.runtime.distributed.plans import KINDS, kinds_in, plan_of, starts

STEPS, SAVED_AT, VOCABULARY = 10, 7, 251
SCALAR_BYTES = 48
"""Autograd keeps the six Python numbers by which GPT-2 multiplies, on the host, as tensors."""
TEXT = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
RUNS = {
    "gpt2-2x2": ("gpt2", (2, 2), "fsdp+tp/selective"),
    "llama-4": ("llama", (4,), 0),
    "llama-2x2": ("llama", (2, 2), "hsdp/none"),
}


def build(name):
    torch.manual_seed(0)
    if name == "gpt2":
        still = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
        sizes = {"n_layer": 2, "n_embd": 64, "n_head": 4, "n_positions": 32}
        return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **still, **TEXT))
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **heads, **TEXT))


def batch(step):
    """Runs of rising tokens, which a model learns within a few steps."""
    first = torch.randint(40, (8, 1), generator=torch.Generator().manual_seed(step))
    ids = first + torch.arange(32) * 5
    labels = ids.clone()
    labels[step % 8, : step + 2] = -100
    return {"input_ids": ids, "labels": labels}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=4e-3)


def train_step(model, optimizer, step):
    output = model(**batch(step))
    output.loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return output.loss.item()


@functools.cache
def eager_losses(name):
    model = build(name)
    optimizer = adamw(model)
    return [train_step(model, optimizer, step) for step in range(STEPS)]


def training(name, mesh, plan_path, folder):
    mesh, before = mesh_of(*mesh), held_bytes()
    model = meshplan.apply(build(name), meshplan.Plan.load(plan_path), mesh=mesh)
    optimizer, losses, peaks = adamw(model), [], []
    for step in range(STEPS):
        if step == SAVED_AT:
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            checkpoint.save(state, checkpoint_id=folder)
            del state
            held_bytes()
        take_peak_bytes()
        losses.append(train_step(model, optimizer, step))
        peaks.append(take_peak_bytes() - before)
    return {"losses": losses, "peak_bytes": max(peaks[1:])}


def resuming(name, mesh, plan_path, folder):
    """The weights come from the checkpoint alone."""
    model = build(name)
    for parameter in model.parameters():
        parameter.detach().zero_()
    model = meshplan.apply(model, meshplan.Plan.load(plan_path), mesh=mesh_of(*mesh))
    optimizer = adamw(model)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    checkpoint.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return [train_step(model, optimizer, step) for step in range(SAVED_AT, STEPS)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("training")


@pytest.fixture(scope="module")
def plans(folder):
    graphs = {name: meshplan.capture(build(name), (), batch(0)) for name in ("gpt2", "llama")}
    found = {run: plan_of(graphs[name], *rest) for run, (name, *rest) in RUNS.items()}
    for run, plan in found.items():
        plan.save(folder / f"{run}.json")
    return found


@pytest.fixture(scope="module")
def trained(ranks, plans, folder):
    return functools.cache(
        lambda run: ranks.run(training, *RUNS[run][:2], f"{folder}/{run}.json", f"{folder}/{run}")
    )


def test_the_plans_use_every_kind_of_collective(plans):
    assert set().union(*map(kinds_in, plans.values())) == KINDS
    reshards = [start for plan in plans.values() for start in starts(plan)]
    assert any(start.background and len(start.collectives) > 1 for start in reshards)


@pytest.mark.parametrize("run", RUNS)
def test_losses_match_one_device(trained, run):
    expected = eager_losses(RUNS[run][0])
    assert expected[-1] < expected[0] - 0.5
    for rank in trained(run):
        assert rank["losses"] == pytest.approx(expected, abs=1e-4)
    error = max(abs(a - b) for a, b in zip(rank["losses"], expected, strict=True))
    print(f"{run}: losses within {error:.1e}")


@pytest.mark.skipif(not CAN_MEASURE, reason="needs glibc and a C compiler")
@pytest.mark.parametrize("run", RUNS)
def test_no_ranks_peak_passes_the_prediction(trained, plans, run):
    peaks, predicted = [rank["peak_bytes"] for rank in trained(run)], plans[run].summary.peak_bytes
    print(f"{run}: predicted {predicted}, measured {peaks}")
    # A plan counts a collective's scratch from its start to its wait, and it may be done sooner.
    assert 0.8 * predicted < max(peaks) <= predicted + SCALAR_BYTES


def test_a_checkpoint_resumes_under_another_plan_and_mesh(ranks, trained, folder):
    saved, resumed = "llama-2x2", "llama-4"
    expected = trained(saved)[0]["losses"][SAVED_AT:]
    paths = (f"{folder}/{resumed}.json", f"{folder}/{saved}")
    for losses in ranks.run(resuming, *RUNS[resumed][:2], *paths):
        assert losses == pytest.approx(expected, abs=1e-4)
