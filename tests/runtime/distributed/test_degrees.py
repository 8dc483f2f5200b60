"""Context, expert and ZeRO-1 plans train on four ranks as one device does, inside their memory."""

import functools

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
import transformers as hf
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import meshplan
from meshplan.schemas.degrees import Degrees
from meshplan.schemas.plan import Run
from tests.runtime.distributed.cluster import CAN_MEASURE, held_bytes, mesh_of, take_peak_bytes
from tests.runtime.distributed.models import assert_close
from tests.runtime.distributed.plans import recipe_plan
from tests.runtime.distributed.test_training import SCALAR_BYTES, TEXT, adamw, batch

STEPS, SAVED_AT, EXPERTS = 10, 8, 8
BY_SEQUENCE = {"kind": "*attention_for_cpu", "layout": ("S2:16x2", "S1:1x2")}
BY_HEADS = {"kind": "*attention_for_cpu", "layout": ("S1:2x2", "S1:1x2")}
RUNS = {
    "gathered keys": ("llama", "cp=2,tp=2", "fsdp/none", {"pins": (BY_SEQUENCE,)}),
    "exchanged heads": (
        "llama",
        "cp=2,tp=2",
        "zero1/block",
        {"accumulate": 2, "pins": (BY_HEADS,)},
    ),
    "experts": ("mixture", "ep=4", "zero1/none", {}),
    "one busy rank": ("skewed", "ep=4", "fsdp/block", {}),
    "experts on two axes": ("mixture", "tp=2,ep=4,etp=1", "ddp/selective", {}),
}


def build(name):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 8, **TEXT}
    if name == "llama":
        return hf.LlamaForCausalLM(
            hf.LlamaConfig(intermediate_size=176, num_key_value_heads=4, **sizes)
        )
    experts = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
    model = hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(num_key_value_heads=2, **experts, **sizes))
    if name == "skewed":
        # Every token gets a large first feature, for which the router picks the last two experts.
        router = model.model.layers[0].mlp.gate.weight.requires_grad_(False)
        router[-2:, 0] = 2
        model.model.embed_tokens.weight.data[:, 0] = 1
    return model


def train_step(model, optimizer, step, passes):
    for part in range(passes):
        loss = model(**batch(passes * step + part)).loss
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


@functools.cache
def eager_run(name, passes):
    model, chosen = build(name), set()
    if name != "llama":
        gate = model.model.layers[0].mlp.gate
        gate.register_forward_hook(lambda *call: chosen.update(call[2][-1].flatten().tolist()))
    optimizer = adamw(model)
    return [train_step(model, optimizer, step, passes) for step in range(STEPS)], chosen


def applied(name, path):
    plan = meshplan.Plan.load(path)
    model = meshplan.apply(build(name), plan, mesh=mesh_of(*plan.request.mesh))
    return model, adamw(model)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def training(name, path, folder):
    mesh_of(*meshplan.Plan.load(path).request.mesh)
    before, losses, peaks = held_bytes(), [], []
    model, optimizer = applied(name, path)
    for step in range(STEPS):
        if step == SAVED_AT:
            checkpoint.save(state_of(model, optimizer), checkpoint_id=folder)
            held_bytes()
        take_peak_bytes()
        losses.append(train_step(model, optimizer, step, model.plan.request.options.passes))
        peaks.append(take_peak_bytes() - before)
    return {"losses": losses, "peak_bytes": max(peaks[1:])}


def resuming(name, path, folder, passes):
    model, optimizer = applied(name, path)
    state = state_of(model, optimizer)
    checkpoint.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return [train_step(model, optimizer, step, passes) for step in range(SAVED_AT, STEPS)]


@functools.cache
def plan_for(run):
    name, degrees, recipe, options = RUNS[run]
    graph = meshplan.capture(build(name), (), batch(0))
    mesh = Degrees.parse(degrees).mesh(4)
    return recipe_plan(graph, mesh, recipe, degrees=degrees, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("degrees")


@pytest.fixture(scope="module")
def path_of(folder):
    def saved(run):
        plan_for(run).save(path := folder / f"{run}.json")
        return str(path)

    return functools.cache(saved)


@pytest.fixture(scope="module")
def trained(ranks, path_of, folder):
    return functools.cache(
        lambda run: ranks.run(training, RUNS[run][0], path_of(run), f"{folder}/{run}")
    )


def input_layouts(run, kind):
    plan = plan_for(run)
    step = next(step for step in plan.steps if isinstance(step, Run) and kind in step.op)
    return [plan.values[value].layout for value in step.inputs]


def test_the_plans_split_what_their_names_say():
    queries, keys, _ = input_layouts("gathered keys", "attention_for_cpu")
    assert (queries[0], keys[0]) == ("S2:16x2", "R")
    assert input_layouts("exchanged heads", "attention_for_cpu")[1][0] == "S1:2x2"
    rows, _, weights = input_layouts("experts", "routed_matmul")
    assert (rows, weights) == (("S0:1x8",), ("S0",))
    assert input_layouts("experts on two axes", "routed_matmul")[2] == ("S0", "S0")


def test_the_skewed_router_sends_every_token_to_the_last_rank():
    assert eager_run("skewed", 1)[1] == {EXPERTS - 2, EXPERTS - 1}
    assert eager_run("mixture", 1)[1] == set(range(EXPERTS))


@pytest.mark.parametrize("run", RUNS)
def test_losses_match_one_device(trained, run):
    expected, _ = eager_run(RUNS[run][0], plan_for(run).request.options.passes)
    assert expected[-1] < expected[0] - 0.01
    for rank in trained(run):
        assert rank["losses"] == pytest.approx(expected, abs=1e-4)
    error = max(abs(a - b) for a, b in zip(rank["losses"], expected, strict=True))
    print(f"{run}: losses within {error:.1e}")


@pytest.mark.skipif(not CAN_MEASURE, reason="needs glibc and a C compiler")
@pytest.mark.parametrize("run", RUNS)
def test_no_ranks_peak_passes_the_prediction(trained, run):
    peaks = [rank["peak_bytes"] for rank in trained(run)]
    predicted = plan_for(run).summary.peak_bytes
    print(f"{run}: predicted {predicted}, measured {peaks}")
    assert 0.8 * predicted < max(peaks) <= predicted + SCALAR_BYTES


@pytest.mark.parametrize(
    ("saved", "resumed"), [("exchanged heads", "gathered keys"), ("experts on two axes", "experts")]
)
def test_a_checkpoint_resumes_under_other_degrees(ranks, trained, path_of, folder, saved, resumed):
    expected, passes = trained(saved)[0]["losses"], plan_for(saved).request.options.passes
    arguments = (RUNS[saved][0], path_of(resumed), f"{folder}/{saved}", passes)
    for losses in ranks.run(resuming, *arguments):
        assert losses == pytest.approx(expected[SAVED_AT:], abs=1e-4)


def odd_loop(name, path):
    """A smaller batch, clipping, a step with a closure, and a step that fails."""
    eager = build(name)
    pairs = (applied(name, path)[0], eager)
    smaller = {key: rows[:7, :29].contiguous() for key, rows in batch(1).items()}
    for model in pairs:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        model(**smaller).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        optimizer.step(lambda model=model: model(**batch(2)).loss.backward())
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
    assert_close(*(model(**batch(3)).loss for model in pairs))
    for ours, theirs in zip(*(model.parameters() for model in pairs), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("run", ["experts", "gathered keys"])
def test_an_unusual_loop_trains_as_on_one_device(ranks, path_of, run):
    ranks.run(odd_loop, RUNS[run][0], path_of(run))
