"""What a script sets up before `optimize`, or does between passes, means on ranks what it says."""

import time
import warnings
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import meshplan
from meshplan.runtime.distributed import batches
from meshplan.runtime.distributed.collectives import mesh as rank_mesh
from meshplan.runtime.plans import solved
from tests.runtime.distributed.cluster import mesh_of
from tests.runtime.distributed.models import (
    assert_close,
    assert_same_gradients,
    batch,
    build,
    planned,
    whole,
)
from tests.runtime.distributed.plans import plan_of
from tests.runtime.distributed.test_loop import collectives_in

OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.01, eps=1e-3, foreach=True),
    "adagrad": lambda parameters: torch.optim.Adagrad(parameters, 0.01, eps=1e-3),
}


@pytest.fixture(scope="module")
def graph():
    return meshplan.capture(build(), (), batch())


@pytest.fixture(
    scope="module",
    params=[("ddp", 1), ("hsdp", 3)],
    ids=lambda entry: f"{entry[0]}-{entry[1]}",
)
def plan(request, graph):
    recipe, passes = request.param
    return plan_of(graph, (2, 2), recipe, accumulate=passes)


def applied(model, path):
    warnings.filterwarnings("ignore", "Gradients that are held back")
    return meshplan.apply(model, meshplan.Plan.load(path), mesh=mesh_of(2, 2))


def backward(model, seed):
    model(**batch(seed=seed))["loss"].backward()


def assert_same_parameters(model, eager):
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        assert_close(ours, theirs)


def early_optimizer(name, steps_before):
    def train(own, optimizer, seeds):
        for seed in seeds:
            backward(own, seed)
            optimizer.step()
            optimizer.zero_grad()

    model, eager = build(), build()
    ours, theirs = (OPTIMIZERS[name](own.parameters()) for own in (model, eager))
    for own, optimizer in ((model, ours), (eager, theirs)):
        train(own, optimizer, range(steps_before))
        backward(own, 9)  # a gradient that stands
    model = meshplan.optimize(model, (), batch(), mesh=mesh_of(2, 2), recipe="fsdp", time_limit=20)
    train(model, ours, range(2))
    train(eager, theirs, range(2))
    assert_same_parameters(model, eager)


@pytest.mark.parametrize(("name", "steps_before"), [("adamw", 1), ("adagrad", 0)])
def test_an_optimizer_made_before_optimize_trains_on_with_its_state(ranks, name, steps_before):
    ranks.run(early_optimizer, name, steps_before)


def stale_parameters(path):
    model = build()
    listed = list(model.parameters())
    backward(applied(model, path), 0)
    with pytest.raises(meshplan.InputError, match=r"'table\.weight' as it was before"):
        torch.optim.SGD(listed).step()

    model = build()
    optimizer = torch.optim.Adagrad(model.parameters()) if dist.get_rank() == 1 else None
    with pytest.raises(meshplan.InputError, match=r"on rank 1 differ .* optimizer state"):
        applied(model, path)
    del optimizer

    model = build()
    names = {parameter: name for name, parameter in model.named_parameters()}
    model.table.weight.register_post_accumulate_grad_hook(lambda own: names[own])
    with pytest.raises(meshplan.InputError, match="Build that table after"):
        backward(applied(model, path), 0)


def test_what_cannot_follow_a_parameter_is_an_error(ranks, saved, graph):
    ranks.run(stale_parameters, saved(plan_of(graph, (2, 2), "fsdp")))


def hooked(path, holds_back):
    def with_hooks(own, seen):
        def clamp(parameter):
            seen.append(whole(parameter.grad.clamp_(-0.02, 0.02)).clone())

        mask = torch.arange(8.0) % 2
        own.mix[1].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01) * mask)
        own.mix[3].weight.register_post_accumulate_grad_hook(clamp)
        if dist.get_rank() == 0:  # as a logger would
            own.table.weight.register_hook(lambda gradient: seen.append(gradient.clone()))
        return own.mix[1].bias.register_hook(lambda gradient: gradient * 3)

    model, eager, ours, theirs = build(), build(), [], []
    handles = [with_hooks(model, ours), with_hooks(eager, theirs)]
    model = applied(model, path)
    for seed in range(3):
        if holds_back:
            model.set_requires_gradient_sync(seed == 2)
        backward(model, seed)
        backward(eager, seed)
        for handle in handles:
            handle.remove()
    assert_same_gradients(model, eager)
    assert len(ours) == (6 if dist.get_rank() == 0 else 3)
    for found, expected in zip(ours, theirs, strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("holds_back", [False, True])
@pytest.mark.sampled(3)
def test_a_parameters_hooks_run_on_the_true_gradient(ranks, saved, plan, holds_back):
    ranks.run(hooked, saved(plan), holds_back)


def dropping(path):
    model, eager = applied(build(), path), build()
    optimizer = torch.optim.SGD(model.parameters())
    for zero_grad in (optimizer.zero_grad, model.zero_grad):
        for set_to_none in (True, False):
            model.set_requires_gradient_sync(False)
            backward(model, 7)
            assert not collectives_in(lambda z=zero_grad, s=set_to_none: z(s))
            eager.zero_grad()
            for seed in range(2):
                model.set_requires_gradient_sync(seed == 1)
                backward(model, seed)
                backward(eager, seed)
            assert_same_gradients(model, eager)
            model.zero_grad(set_to_none)


def test_zero_grad_drops_gradients_that_are_held_back(ranks, saved, plan):
    ranks.run(dropping, saved(plan))


def short_groups(path, holds_back):
    model, eager = applied(build(), path), build()
    if holds_back:
        model.set_requires_gradient_sync(False)
    changes = [
        lambda own: nn.utils.clip_grad_value_(own.parameters(), 0.01),
        lambda own: nn.utils.clip_grad_value_(own.parameters(), 0.01, foreach=True),
        lambda own: [parameter.grad.data.sign_() for parameter in own.mix[1].parameters()],
        lambda own: own.mix[1].weight.square().sum().backward(),  # a penalty outside the plan
    ]
    for own in (model, eager):
        optimizer = torch.optim.SGD(own.parameters(), lr=0.1)
        for change in changes:
            backward(own, 0)
            backward(own, 1)
            change(own)
            optimizer.step()
            optimizer.zero_grad()
    assert_same_parameters(model, eager)
    backward(model, 0)
    backward(eager, 0)
    assert_close(model.table.weight.grad, eager.table.weight.grad)


@pytest.mark.parametrize("holds_back", [False, True])
@pytest.mark.sampled(3)
def test_gradients_can_be_used_after_any_pass(ranks, saved, plan, holds_back):
    ranks.run(short_groups, saved(plan), holds_back)


def drifting(path):
    model = planned(path)
    backward(model, 0)
    backward(model, 1)
    given = batch()
    if dist.get_rank() == 2:
        given["labels"] = given["labels"].flip(0)
    with pytest.raises(meshplan.InputError, match="'labels' is not the same on rank 2 "):
        model(**given)
    backward(model, 2)


def test_a_whole_batch_that_differs_in_a_later_step_is_an_error(ranks, saved, graph):
    ranks.run(drifting, saved(plan_of(graph, (2, 2), "ddp")))


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
)
def test_a_checksum_sees_values_and_order_but_not_strides(dtype):
    tensor = torch.eye(70).to(dtype)
    changed = tensor.clone()
    changed[-1, -2] = 1
    others = [tensor, changed, tensor.flip(0), tensor.roll(1, 0), tensor[0, 0], tensor[:0]]
    assert len({batches.checksum({"x": other}) for other in others}) == len(others)
    assert batches.checksum({"x": tensor.t()}) == batches.checksum({"x": tensor})


def slow_solve():
    """The mesh's collectives give up after 2 s, and the ranks' patience with silence after 1 s."""
    lines = ([[0, 2], [1, 3]], [[0, 1], [2, 3]])
    groups = [dist.new_subgroups_by_enumeration(line)[0] for line in lines]
    mesh = DeviceMesh.from_group(groups, "cpu", [[0, 1], [2, 3]], mesh_dim_names=("a", "b"))
    options = {"mesh": mesh, "recipe": "ddp", "time_limit": 20}
    meshplan.optimize(build(), (), batch(), **options)
    dist.barrier()
    for group in groups:
        group.set_timeout(timedelta(seconds=2))
    solve = solved.solve_supervised

    def slowly(*arguments, **keywords):
        time.sleep(3.5)
        return solve(*arguments, **keywords)

    with patch.multiple(rank_mesh, HEARTBEAT_S=0.05, SILENCE_S=1.0):
        with patch.object(solved, "solve_supervised", slowly):
            model = meshplan.optimize(build(), (), batch(), memory="123MiB", **options)
        with pytest.raises(meshplan.NoPlanError):
            meshplan.optimize(build(), (), batch(), memory="100B", **options)
    return model.plan.id


def test_ranks_outwait_a_solve_that_is_longer_than_their_timeout(ranks):
    assert len(set(ranks.run(slow_solve))) == 1


def test_a_rank_that_falls_silent_is_not_awaited_for_ever():
    class Group:
        store = dist.HashStore()

        def get_group_store(self):
            return self.store

        def size(self):
            return 2

    began_s = time.monotonic()
    with (
        patch.multiple(rank_mesh, HEARTBEAT_S=0.01, SILENCE_S=0.2),
        rank_mesh.waiting_room([Group()]),
    ):
        pass
    assert 0.2 <= time.monotonic() - began_s < 30


def test_a_lagging_checksum_is_that_of_the_call_before_though_its_tensor_has_changed():
    checksums, x, due = batches.Checksums(lags=True), torch.zeros(4), []
    found = []
    for _ in range(3):
        due.append(batches.checksum({"x": x.add_(1)}))
        found.append(checksums({"x": x}))
    assert found == [due[0], due[0], due[1]]
