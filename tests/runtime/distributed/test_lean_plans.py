"""A loss in chunks, offloads and state on the host: one device's results, in the planned memory."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import meshplan
from meshplan.runtime.distributed import lone_reads
from meshplan.schemas.request import Options
from meshplan.simulator.cost.presets import preset_devices
from meshplan.simulator.resolve import resolve_request
from meshplan.solver import solve
from tests.runtime.calls.test_chunked_loss import Language, batch, capped, pieces_in, plain
from tests.runtime.distributed.cluster import CAN_MEASURE, held_bytes, mesh_of, take_peak_bytes
from tests.runtime.distributed.models import assert_close, own_rows, whole
from tests.runtime.distributed.plans import random_plans, recipe_plan
from tests.runtime.test_offloading import HOST, Blocks

CLASSES = 1001
SCALAR_BYTES = 64
"""Autograd keeps the Python numbers by which the model multiplies, as tensors."""


def case(name):
    if name in ("tall", "wide"):
        torch.manual_seed(0)
        rows, width = (2048, 64) if name == "tall" else (8, 256)
        return Blocks(width, 4), {"x": torch.randn(rows, width)}
    options = {
        "tied": {"head": "tied", "loss": lambda x, y: plain(x[:, :-1], y[:, 1:])},
        "capped": {"finish": lambda m, h: capped(m.head(h)), "bias": True},
        "frozen": {"head": "frozen"},
    }
    return Language(**options[name], classes=CLASSES), batch(10, 40, CLASSES)


def trained(model, kwargs):
    """The second step's outputs and gradients, and the peak of the first two."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], eps=1e-4)
    for _ in range(2):
        output = None
        optimizer.zero_grad()
        held_bytes(), take_peak_bytes()
        output = model(**kwargs)
        output = output if isinstance(output, dict) else {"loss": output}
        output["loss"].backward()
        optimizer.step()
    peak_bytes = take_peak_bytes()
    named = [(name, p) for name, p in model.named_parameters() if p.grad is not None]
    return output | dict(named) | {f"{name}.grad": p.grad for name, p in named}, peak_bytes


def peak_of_eagers_training(name, path):
    plan = meshplan.Plan.load(path)
    mesh, expected = mesh_of(*plan.request.mesh), trained(*case(name))[0]
    before = held_bytes()
    model, kwargs = case(name)
    if plan.request.options.inputs == "local":
        kwargs = {key: own_rows(tensor, mesh) for key, tensor in kwargs.items()}
    found, peak_bytes = trained(meshplan.apply(model, plan, mesh=mesh), kwargs)
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        assert_close(whole(found[key]), tensor)
    return peak_bytes - before


def assert_trains_within(plan, name, ranks, saved):
    peaks = ranks.run(peak_of_eagers_training, name, saved(plan))
    predicted = plan.summary.peak_bytes
    print(f"{name}: predicted {predicted}, measured {peaks}")
    assert not CAN_MEASURE or 0.7 * predicted < max(peaks) <= predicted + SCALAR_BYTES


def split_of(plan):
    """Per axis, whether the chunked loss splits the rows, the classes or nothing."""
    step = next(step for step in plan.phases[0].steps if getattr(step, "pieces", None))
    hidden, weight = (plan.values[value].layout for value in step.inputs[:2])
    pairs = zip(hidden, weight, strict=True)
    return tuple("rows" if a != "R" else "classes" if b != "R" else None for a, b in pairs)


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("capped", ("classes",)),
        ("frozen", ("rows", "classes")),
        ("tied", ("rows", "rows")),
    ],
)
@pytest.mark.sampled(2)
def test_a_loss_in_chunks_on_split_rows_or_classes(name, split, ranks, saved):
    model, kwargs = case(name)
    mesh = (4,) if len(split) == 1 else (2, 2)
    inputs = "local" if "rows" in split else "whole"
    plans = random_plans(meshplan.capture(model, (), kwargs), mesh, range(999), inputs=inputs)
    plan = next(p for p in plans if split_of(p) == split and 1 < pieces_in(p)[0] <= 8)
    assert_trains_within(plan, name, ranks, saved)


def backward_from_own_logits(path):
    (model, kwargs), (eager, _), mesh = case("tied"), case("tied"), mesh_of(4)
    model = meshplan.apply(model, meshplan.Plan.load(path), mesh=mesh)
    output, expected = model(**{k: own_rows(t, mesh) for k, t in kwargs.items()}), eager(**kwargs)
    assert_close(output["logits"].to_local(), own_rows(expected["logits"], mesh))
    for own in (output, expected):
        (own["loss"] + whole(own["logits"]).square().mean()).backward()
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)


def test_each_rank_reads_its_own_logits_and_backward_may_start_at_them(ranks, saved):
    model, kwargs = case("tied")
    plan = recipe_plan(meshplan.capture(model, (), kwargs), (4,), "fsdp", inputs="local")
    assert split_of(plan) == ("rows",)
    ranks.run(backward_from_own_logits, saved(plan))


def reading_on_one_rank(path, is_head_whole):
    (model, kwargs), (eager, _), mesh = case("tied"), case("tied"), mesh_of(4)
    model = meshplan.apply(model, meshplan.Plan.load(path), mesh=mesh)
    output, expected = model(**kwargs), eager(**kwargs)
    logits = output["logits"]
    reads = [lambda: logits.argmax(), lambda: logits.float().argmax(-1)[0], logits.full_tensor]
    with patch.object(lone_reads, "PATIENCE_S", 0.02):
        for read in reads if dist.get_rank() == 0 else ():
            with pytest.raises(meshplan.InputError, match=r"Rank 0 reads the logits.*every rank"):
                read()
        if dist.get_rank() == 0 and is_head_whole:
            assert_close(logits.to_local(), own_rows(expected["logits"], mesh))
        elif dist.get_rank() == 0:
            with pytest.raises(meshplan.InputError, match="Rank 0 reads the logits"):
                repr(logits)
    if not is_head_whole:  # Otherwise the others are at their next read by now.
        dist.barrier()
    for own in (output, expected):
        (own["loss"] + whole(own["logits"].tanh().square().mean())).backward()
    assert torch.equal(whole(logits.argmax(-1)), expected["logits"].argmax(-1))
    assert_close(model.head.weight.grad, eager.head.weight.grad)


@pytest.mark.parametrize("recipe", ["ddp", "fsdp"])
def test_a_rank_that_reads_the_logits_alone_is_right_or_refused(ranks, saved, recipe):
    model, kwargs = case("tied")
    plan = recipe_plan(meshplan.capture(model, (), kwargs), (4,), recipe)
    ranks.run(reading_on_one_rank, saved(plan), recipe == "ddp")


@pytest.mark.parametrize("name", ["tall", "wide"])
def test_results_or_the_optimizers_state_on_the_host(name, ranks, saved):
    model, kwargs = case(name)
    graph = meshplan.capture(model, (), kwargs)
    devices = preset_devices("cpu:4").model_copy(update={"host": HOST})

    def plan_within(memory):
        options = Options(mesh=(4,), inputs="local", work_limit=0.3)
        return solve(graph, resolve_request(graph.hash, devices, memory, 60, options)).plan

    plan = plan_within({"tall": "1500KiB", "wide": "2000KiB"}[name])
    has_state_there = any(plan.values[value].on_host for value in plan.given.values())
    assert plan.choices.offloaded if name == "tall" else has_state_there
    assert_trains_within(plan, name, ranks, saved)
