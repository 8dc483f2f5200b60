"""Uneven rows and tables, dropout, and ranks that disagree."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import meshplan
from meshplan import InputError, NoPlanError
from tests.runtime.distributed.cluster import mesh_of
from tests.runtime.distributed.models import (
    assert_close,
    assert_same_gradients,
    batch,
    build,
    loss_of,
    own_rows,
    planned,
    whole,
)
from tests.runtime.distributed.plans import plan_of, random_plans

pytestmark = pytest.mark.filterwarnings("ignore:The model returns no loss")


def one_pass(name, path, inputs):
    model, eager, kwargs = planned(path, name, inputs=inputs), build(name), batch(name)
    mesh = mesh_of(*model.plan.request.mesh)
    given = batch(name) if inputs == "whole" else {k: own_rows(t, mesh) for k, t in kwargs.items()}
    found, expected = model(**given), eager(**kwargs)
    loss_of(found).backward()
    loss_of(expected).backward()
    assert_same_gradients(model, eager)
    if name == "tied":
        assert model.head.weight is model.table.weight
        assert type(found["loss"]) is torch.Tensor
        for key in expected:
            assert_close(found[key], expected[key])
    else:
        assert_close(found, expected)
        gradient = kwargs["images"].grad
        assert_close(
            given["images"].grad, gradient if inputs == "whole" else own_rows(gradient, mesh)
        )
        for ours, theirs in zip(model.buffers(), eager.buffers(), strict=True):
            assert_close(ours, theirs)
    return [list(parameter.to_local().shape) for parameter in model.parameters()]


@pytest.mark.parametrize("mesh", [(4,), (2, 2)])
@pytest.mark.parametrize("name", ["tied", "pictures"])
@pytest.mark.sampled(3)
def test_any_legal_plan_gives_the_results_of_one_device(ranks, saved, name, mesh):
    graph = meshplan.capture(build(name), (), batch(name))
    for seed, resting in enumerate(["whole", "local"]):
        plans = random_plans(graph, mesh, [seed, seed + 2], inputs=resting)
        for plan, inputs in zip(plans, ["whole", "local"], strict=True):
            ranks.run(one_pass, name, saved(plan), inputs)


@pytest.mark.parametrize("inputs", ["whole", "local"])
def test_a_mean_loss_over_10_rows_with_ignored_labels_is_that_of_one_device(ranks, saved, inputs):
    plan = plan_of(meshplan.capture(build(), (), batch()), (4,), "ddp", inputs=inputs)
    ranks.run(one_pass, "tied", saved(plan), inputs)


def test_a_tied_table_of_11_rows_has_one_layout_and_summed_gradients(ranks, saved):
    graph = meshplan.capture(build(), (), batch())

    def cuts_rows(plan):
        runs = (step for step in plan.phases[0].steps if step.do == "compute")
        lookup = next(run for run in runs if run.op.endswith("embedding"))
        tables = (plan.given["table.weight"], lookup.inputs[0])
        return all(plan.values[table].layout == ("S0",) for table in tables)

    plan = next(filter(cuts_rows, random_plans(graph, (4,), range(200))))
    shapes = ranks.run(one_pass, "tied", saved(plan), "whole")
    assert [by_parameter[0] for by_parameter in shapes] == [[3, 8], [3, 8], [3, 8], [2, 8]]


class Dropped(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(64, 64))

    def forward(self, ones):
        kept = F.dropout(ones @ self.weight / 64, 0.5)
        return {"loss": kept.sum(), "kept": kept}


def masks(path, seeds):
    plan = meshplan.Plan.load(path)
    model, found = meshplan.apply(Dropped(), plan, mesh=mesh_of(*plan.request.mesh)), []
    for seed in (seeds[dist.get_rank()], None, seeds[dist.get_rank()]):
        if seed is not None:
            torch.manual_seed(seed)
        model.zero_grad()
        output = model(torch.ones(8, 64))
        output["loss"].backward()
        kept = whole(output["kept"]).detach()
        assert_close(model.weight.grad, (kept.sum(0) / 64).expand(64, 64))
        found.append(kept.tolist())
    return found


@pytest.mark.parametrize("seeds", [(0, 0, 0, 0), (0, 1, 2, 3)])
@pytest.mark.parametrize("layout", [("R", "R"), ("S0", "R"), ("S0", "S0")])
def test_replicas_draw_the_same_mask_and_shards_draw_others(ranks, saved, layout, seeds):
    def redraws_in_layout(plan):
        steps = (step for phase in plan.phases for step in phase.steps)
        draws = [step for step in steps if getattr(step, "op", "").endswith("random_mask")]
        return len(draws) == 2 and plan.values[draws[0].outputs[0]].layout == layout

    graph = meshplan.capture(Dropped(), torch.ones(8, 64))
    plan = next(filter(redraws_in_layout, random_plans(graph, (2, 2), range(2000))))
    by_rank = ranks.run(masks, saved(plan), seeds)
    assert all(found == by_rank[0] for found in by_rank)
    first, second, reseeded = by_rank[0]
    assert first != second and first == reseeded
    assert len(set(map(tuple, first))) == 8


def refusal(action):
    with pytest.raises((InputError, NoPlanError)) as caught:
        action()
    return f"{caught.typename}: {caught.value}"


def disagreements(path, other_path):
    rank, mesh, model = dist.get_rank(), mesh_of(4), planned(path)
    mine = {key: own_rows(tensor, mesh) for key, tensor in batch().items()}
    other = build() if rank != 3 else nn.Linear(2, 2)
    return {
        "plans": refusal(lambda: planned(other_path if rank == 2 else path)),
        "mesh": refusal(lambda: meshplan.apply(build(), model.plan, mesh=mesh_of(2, 2))),
        "no mesh": refusal(lambda: meshplan.apply(build(), model.plan)),
        "tuple": refusal(lambda: meshplan.apply(build(), model.plan, mesh=(4,))),
        "models": refusal(lambda: meshplan.apply(other, model.plan, mesh=mesh)),
        "data": refusal(lambda: model(**batch(seed=int(rank == 1)))),
        "shape": refusal(lambda: model(**batch(rows=11))),
        "loss": model(**batch())["loss"].item(),
        "shapes": refusal(lambda: model(**batch(rows=9 if rank == 3 else 10))),
        "rows": refusal(lambda: planned(path, inputs="local")(**batch(rows=5) if rank else mine)),
        "budget": refusal(
            lambda: meshplan.optimize(build(), (), batch(), mesh=mesh, memory="1KiB", time_limit=1)
        ),
    }


def test_ranks_that_disagree_all_get_an_error_and_none_hangs(ranks, saved):
    graph = meshplan.capture(build(), (), batch())
    paths = [saved(plan_of(graph, (4,), recipe)) for recipe in ("fsdp", "ddp")]
    for found in ranks.run(disagreements, *paths):
        assert "The plan on rank 2 is not the plan on rank 0" in found["plans"]
        assert "for a mesh of 4, but mesh= is 2x2" in found["mesh"]
        assert "Pass mesh=" in found["no mesh"]
        assert "takes a DeviceMesh" in found["tuple"]
        assert "The plan is for another model" in found["models"]
        assert "'ids' is not the same on rank 1" in found["data"]
        assert "int64 [11, 4] here but int64 [10, 4] in the plan" in found["shape"]
        assert found["loss"] == pytest.approx(build()(**batch())["loss"].item())
        assert "The call on rank 3 differs" in found["shapes"]
        assert "hold [3, 5, 5, 5] rows" in found["rows"]
        assert found["budget"].startswith("NoPlanError")
