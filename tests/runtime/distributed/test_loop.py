"""What a distributed training script does around the step."""

import copy
import warnings
from collections import Counter
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import meshplan
from meshplan.runtime.distributed.collectives.groups import GlooGroup
from meshplan.schemas.request import NETWORK_KINDS
from tests.runtime.distributed.cluster import CAN_MEASURE, held_bytes, mesh_of, take_peak_bytes
from tests.runtime.distributed.models import (
    assert_close,
    assert_same_gradients,
    batch,
    build,
    own_rows,
    planned,
    whole,
)
from tests.runtime.distributed.plans import plan_of, starts


@pytest.fixture(scope="module")
def graph():
    return meshplan.capture(build(), (), batch())


def collectives_in(action):
    """By kind. Exchanges between the ranks' runtimes, which are of integers, do not count."""
    counts = Counter()

    def counted(kind):
        def method(self, tensor, *others):
            counts[kind] += tensor.is_floating_point()
            with_inner = counts["all_to_all"]
            real(self, tensor, *others)
            if kind == "reduce_scatter":  # which on gloo is made of one
                counts["all_to_all"] = with_inner

        real = getattr(GlooGroup, kind)
        return method

    with patch.multiple(GlooGroup, **{kind: counted(kind) for kind in NETWORK_KINDS}):
        action()
    return +counts


def accumulating(path, holds_back):
    model, eager, counts = planned(path), build(), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for seed in range(3):
            model.set_requires_gradient_sync(seed == 2 or not holds_back)
            counts.append(collectives_in(lambda s=seed: model(**batch(seed=s))["loss"].backward()))
            eager(**batch(seed=seed))["loss"].backward()
    assert_same_gradients(model, eager)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    assert_close(norm, nn.utils.clip_grad_norm_(eager.parameters(), 0.1))
    assert_same_gradients(model, eager)
    return counts, [str(warning.message) for warning in caught]


@pytest.mark.parametrize(("mesh", "recipe"), [((4,), "ddp"), ((2, 2), "hsdp")])
def test_gradients_accumulate_with_the_plans_collectives_or_held_back(
    ranks, saved, graph, mesh, recipe
):
    plan = plan_of(graph, mesh, recipe, accumulate=3, hold_gradients=False)
    riders = {target for bucket in plan.buckets for target in bucket.targets[1:]}
    issued = [start for start in starts(plan) if start.target not in riders]
    reshards = [c.kind for start in issued for c in start.collectives if c.kind in NETWORK_KINDS]
    backward = plan.phases[1].steps
    reductions = {"all_reduce", "reduce_scatter"}
    merged = sum(
        step.do == "start" and step.target in riders and step.collectives[-1].kind in reductions
        for step in backward
    )
    assert ranks.run(accumulating, saved(plan), False)[0] == [[Counter(reshards)] * 3, []]
    (held, _, last), messages = ranks.run(accumulating, saved(plan), True)[0]
    assert last == Counter(reshards)
    assert sum(held.values()) <= len(reshards) - (len(list(build().parameters())) - merged)
    assert ["stay unsharded" in message for message in messages] == [True] * (recipe == "hsdp")


def evaluating(path):
    model, eager, mesh = planned(path).eval(), build().eval(), mesh_of(2, 2)
    local = planned(path, inputs="local").eval()
    with torch.no_grad():
        assert_close(model(**batch(rows=7))["logits"], eager(**batch(rows=7))["logits"])
        mine = {key: own_rows(tensor, mesh) for key, tensor in batch().items()}
        assert_close(local(**mine)["logits"], eager(**mine)["logits"])
    model(**batch(rows=7))["loss"].backward()
    eager(**batch(rows=7))["loss"].backward()
    assert_same_gradients(model, eager)

    twin = copy.deepcopy(model).train()
    twin.zero_grad()
    given = {k: distribute_tensor(t, mesh, [Shard(1), Shard(0)]) for k, t in batch().items()}
    assert_close(torch.compile(twin, backend="eager")(**given)["loss"], eager(**batch())["loss"])
    assert list(twin.state_dict()) == list(eager.state_dict())


def test_evaluation_copies_and_dtensor_inputs(ranks, saved, graph):
    ranks.run(evaluating, saved(plan_of(graph, (2, 2), "hsdp")))


class Wide(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(512, 512), nn.LayerNorm(512), nn.LayerNorm(512))
        self[2].weight = self[1].weight

    def forward(self, x):
        return super().forward(x).sin().mean()


def from_the_meta_device():
    mesh, x = mesh_of(2, 2), torch.ones(8, 512)
    before, _ = held_bytes(), take_peak_bytes()
    with torch.device("meta"):
        model = Wide()
    model = meshplan.optimize(model, x, mesh=mesh, recipe="hsdp", time_limit=20)
    with pytest.raises(meshplan.InputError, match="to_empty"):
        model(x)
    blank = copy.deepcopy(model)
    model.to_empty(device="cpu")
    torch.manual_seed(dist.get_rank())
    warnings.filterwarnings("ignore", "DTensor random operators")
    for layer in model:
        layer.reset_parameters()
    peak_bytes = take_peak_bytes() - before
    assert model[2].weight is model[1].weight and isinstance(model[0].weight, DTensor)
    alike = copy.deepcopy(blank).to_empty(device="cpu")
    torch.manual_seed(0)
    alike[0].reset_parameters()
    with pytest.warns(UserWarning, match="Seed each rank differently"), torch.no_grad():
        alike(x)
    warnings.filterwarnings("error", "Every rank")
    loss, eager = model(x), Wide()
    loss.backward()
    eager.load_state_dict({name: whole(tensor) for name, tensor in model.state_dict().items()})
    eager(x).backward()
    assert_same_gradients(model, eager)
    return {"loss": loss.item(), "peak_bytes": peak_bytes, "sum": eager[0].weight.sum().item()}


def test_a_model_on_the_meta_device_is_never_whole(ranks):
    by_rank = ranks.run(from_the_meta_device)
    assert len({(found["loss"], found["sum"]) for found in by_rank}) == 1
    assert by_rank[0]["sum"] != 0
    if CAN_MEASURE:
        shares = [found["peak_bytes"] / (512 * 512 * 4) for found in by_rank]
        assert shares == pytest.approx([0.5] * 4, abs=0.1)


def new_shapes():
    """Ranks start from other weights, and gradients are held back across two plans."""
    mesh, eager = mesh_of(2, 2), build()

    def mine(rows):
        return {key: own_rows(tensor, mesh) for key, tensor in batch(rows=rows).items()}

    options = {"mesh": mesh, "inputs": "local", "accumulate": 2, "recipe": "fsdp", "time_limit": 20}
    model, plans = meshplan.optimize(build(seed=dist.get_rank()), (), mine(8), **options), []
    warnings.filterwarnings("error", "The plan for this call")
    warnings.filterwarnings("ignore", "Gradients that are held back")
    for rows in (8, 12):
        model.set_requires_gradient_sync(rows == 12)
        model(**mine(rows))["loss"].backward()
        eager(**batch(rows=rows))["loss"].backward()
        plans.append(model.plan.id)
    assert_same_gradients(model, eager)
    return plans


def test_optimize_plans_each_shape_on_one_rank_for_all(ranks):
    by_rank = ranks.run(new_shapes)
    assert all(plans == by_rank[0] for plans in by_rank)
    assert len(set(by_rank[0])) == 2


def mixed_precision(path):
    model, eager = planned(path), build()
    model(**batch())["loss"].backward()
    eager(**batch())["loss"].backward()
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad, rtol=0.05, atol=0.03)
    with torch.no_grad():
        assert model(**batch())["logits"].dtype == torch.bfloat16


def test_mixed_precision(ranks, saved):
    graph = meshplan.capture(build(), (), batch(), precision="bf16-mixed")
    ranks.run(mixed_precision, saved(plan_of(graph, (4,), "fsdp")))
