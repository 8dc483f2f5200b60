"""An ordinary loop follows a plan that sums gradients on each rank and reduces them once."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn

import meshplan
from meshplan.schemas.request import NETWORK_KINDS
from tests.runtime.distributed.cluster import mesh_of, pair
from tests.runtime.distributed.models import assert_close, assert_same_gradients, batch, build
from tests.runtime.distributed.plans import plan_of, random_plans
from tests.runtime.distributed.test_loop import collectives_in

PASSES = 3


@pytest.fixture(scope="module")
def graph():
    return meshplan.capture(build(), (), batch())


def planned(path):
    plan = meshplan.Plan.load(path)
    mesh = plan.request.mesh
    return meshplan.apply(build(), plan, mesh=pair() if mesh == (2,) else mesh_of(*mesh))


def planned_collectives(plan, *phases):
    riders = {target for bucket in plan.buckets for target in bucket.targets[1:]}
    steps = [step for phase in plan.phases if phase.name in phases for step in phase.steps]
    issued = [step for step in steps if step.do == "start" and step.target not in riders]
    return Counter(c.kind for step in issued for c in step.collectives if c.kind in NETWORK_KINDS)


def backward(model, seed):
    model(**batch(seed=seed))["loss"].backward()


def training(path, groups, set_to_none, clips):
    """For each group, the collectives of each pass and then of clipping and the step."""
    model, eager, counts = planned(path), build(), []
    ours, theirs = (torch.optim.SGD(own.parameters(), lr=0.1) for own in (model, eager))

    def step():
        if clips:
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=clips == "foreach")
            assert_close(norm, nn.utils.clip_grad_norm_(eager.parameters(), 0.1))
        ours.step()

    for passes in groups:
        counts.append([collectives_in(partial(backward, model, seed)) for seed in range(passes)])
        for seed in range(passes):
            backward(eager, seed)
        counts[-1].append(collectives_in(step))
        theirs.step()
        assert_same_gradients(model, eager)
        ours.zero_grad(set_to_none)
        theirs.zero_grad(set_to_none)
    for found, expected in zip(model.parameters(), eager.parameters(), strict=True):
        assert_close(found, expected)
    return counts


@pytest.mark.parametrize(
    ("mesh", "recipe", "set_to_none", "clips"),
    [
        ((2,), "ddp", True, "each"),
        ((2,), "ddp", False, "foreach"),
        ((2,), "fsdp", True, "each"),
        ((2, 2), "hsdp", False, None),
        ((2, 2), "hsdp", True, "foreach"),
    ],
)
@pytest.mark.sampled(2)
def test_full_and_short_groups_reduce_as_planned(
    ranks, saved, graph, mesh, recipe, set_to_none, clips
):
    plan = plan_of(graph, mesh, recipe, accumulate=PASSES)
    each = planned_collectives(plan, "forward", "backward")
    once = planned_collectives(plan, "optimizer")
    assert once.total() == (0 if recipe == "fsdp" else len(list(build().parameters())))
    full, short = [each, each, each + once, {}], [each, each, once]
    for counts in ranks.run(training, saved(plan), [3, 2, 3], set_to_none, clips):
        assert counts == [full, short, full]


@pytest.mark.thorough
def test_any_legal_sums_give_eagers_gradients(ranks, saved, graph):
    plans = list(random_plans(graph, (2, 2), range(3), accumulate=PASSES))
    assert any(planned_collectives(plan, "optimizer")["reduce_scatter"] for plan in plans)
    for plan in plans:
        ranks.run(training, saved(plan), [2, 4], False, "each")


def ending_early(path):
    model, eager = planned(path), build()
    backward(model, 7)
    model.zero_grad()  # which also starts the count again
    backward(model, 0)
    backward(model, 1)
    assert all(parameter.grad.placements[0].is_partial() for parameter in model.parameters())
    model.zero_grad()
    model.set_requires_gradient_sync(True)
    backward(model, 0)
    backward(eager, 0)
    assert_same_gradients(model, eager)


def test_a_group_can_be_dropped_or_ended_early(ranks, saved, graph):
    ranks.run(ending_early, saved(plan_of(graph, (2,), "ddp", accumulate=PASSES)))


def two_shapes(says_when):
    options = {"mesh": mesh_of(2, 2), "accumulate": PASSES, "recipe": "hsdp", "time_limit": 20}
    model, eager = meshplan.optimize(build(), (), batch(), **options), build()
    assert planned_collectives(model.plan, "optimizer")
    for rows in (10, 10, 8):
        if says_when:
            model.set_requires_gradient_sync(rows == 8)
        for own in (model, eager):
            own(**batch(rows=rows))["loss"].backward()
    torch.optim.SGD(model.parameters()).step()
    assert_same_gradients(model, eager)


@pytest.mark.parametrize("says_when", [False, True])
def test_optimize_holds_sums_across_a_short_last_batch(ranks, says_when):
    ranks.run(two_shapes, says_when)
