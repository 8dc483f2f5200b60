"""The NCCL path, as far as one GPU can take it: every collective is real, on a group of one."""

import copy
from itertools import pairwise, permutations

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import meshplan
from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.program import SsaValue
from meshplan.runtime.distributed.collectives.groups import AxisGroup
from meshplan.runtime.distributed.collectives.position import Position
from meshplan.runtime.distributed.collectives.resharding import Resharding
from meshplan.runtime.distributed.collectives.streams import background_stream
from meshplan.schemas.layout import PARTIAL, REPLICATED, Shard
from meshplan.simulator.cost.collectives import hop_between
from tests.adapters.pytorch import zoo
from tests.runtime.distributed import models
from tests.runtime.distributed.plans import KINDS
from tests.runtime.schedules import forced_plan

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PLACEMENTS = [REPLICATED, PARTIAL, Shard(0, 1, 7), Shard(1, 4, 8)]
ALONE = Position((1,), (0,))


@pytest.fixture(scope="module")
def mesh():
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cuda", (1,))
    dist.destroy_process_group()


def move_through(mesh, tensor, *placements):
    pairs = pairwise(placements)
    hops = [hop_between((before,), (after,), ALONE.mesh) for before, after in pairs]
    return hops, Resharding(SsaValue.like(tensor), hops, ALONE, [AxisGroup(mesh.get_group())])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_every_collective_runs_blocking_and_in_the_background(mesh, order, dtype):
    device, kinds = torch.device("cuda", 0), set()
    source = kernels.empty((7, 32), order, dtype, device).copy_(torch.arange(224).view(7, 32))
    for before, after in permutations(PLACEMENTS, 2):
        if hop_between((before,), (after,), ALONE.mesh):
            hops, reshard = move_through(mesh, source, before, after)
            kinds.add(hops[0].kind)
            for target in (reshard(source), background_stream(device).start(reshard, source)()):
                assert torch.equal(target, source) and target.stride() == source.stride()
    assert kinds == KINDS


def test_a_background_move_reads_after_its_writer_and_is_read_after_it_ends(mesh):
    device = torch.device("cuda", 0)
    source = torch.zeros(7, 2**22, device=device)
    _, reshard = move_through(mesh, source, PARTIAL, *PLACEMENTS[2:], REPLICATED)
    for rounds in range(1, 4):
        for _ in range(50):
            source.add_(1)
        target = background_stream(device).start(reshard, source)()
        assert (target == 50 * rounds).all()


def test_a_broadcast_runs(mesh):
    flags = torch.tensor([True, False], device="cuda")
    AxisGroup(mesh.get_group()).broadcast(flags, 0)
    assert flags.tolist() == [True, False]


@pytest.mark.parametrize("built_on", ["cuda", "cpu", "meta"])
def test_llama_trains_on_a_mesh_as_without_one(mesh, built_on):
    eager, kwargs = zoo.build("llama")
    kwargs = {key: tensor.cuda() for key, tensor in kwargs.items()}
    model = copy.deepcopy(eager).to(built_on)
    model = meshplan.optimize(model, (), kwargs, mesh=mesh, inputs="local", time_limit=10)
    first_plan, eager = model.plan, eager.cuda()
    if built_on == "meta":
        model.to_empty(device="cuda")
        pairs = zip(
            (*model.parameters(), *model.buffers()),
            (*eager.parameters(), *eager.buffers()),
            strict=True,
        )
        with torch.no_grad():
            for ours, theirs in pairs:
                (ours.to_local() if isinstance(ours, DTensor) else ours).copy_(theirs)
    losses = []
    for trained in (model, eager):
        optimizer = torch.optim.AdamW(trained.parameters(), lr=1e-3)
        for _ in range(5):
            loss = trained(**kwargs).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    assert losses[:5] == pytest.approx(losses[5:], abs=1e-3)
    assert all(isinstance(p, DTensor) and p.is_cuda for p in model.parameters())
    assert model.plan is first_plan


def test_dropout_is_the_same_when_recomputed(mesh):
    layer = torch.nn.Linear(64, 64, bias=False, device="cuda")
    torch.nn.init.ones_(layer.weight)
    model, ones = torch.nn.Sequential(layer, torch.nn.Dropout()), torch.ones(8, 64, device="cuda")
    with pytest.warns(UserWarning, match="returns no loss"):
        graph = meshplan.capture(model, ones)
    model = meshplan.apply(model, forced_plan(graph, recompute=True), mesh=mesh)
    kept = model(ones)
    kept.sum().backward()
    assert 0.3 < kept.count_nonzero() / kept.numel() < 0.7
    models.assert_close(model[0].weight.grad, (kept.detach().sum(0) / 64)[:, None].expand(64, 64))
