"""Every redistribution between two layouts, on four real ranks."""

from itertools import permutations, product

import pytest
import torch
import torch.distributed as dist

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.program import SsaValue
from meshplan.runtime.distributed.collectives.groups import AxisGroup
from meshplan.runtime.distributed.collectives.mesh import RankMesh
from meshplan.runtime.distributed.collectives.resharding import Resharding
from meshplan.runtime.distributed.collectives.streams import background_stream
from meshplan.schemas.graph import Tensor
from meshplan.schemas.layout import PARTIAL, REPLICATED, Shard
from meshplan.schemas.request import NETWORK_KINDS
from meshplan.simulator.cost.collectives import hop_between
from meshplan.simulator.cost.layouts import is_legal
from meshplan.simulator.cost.prices import Prices
from meshplan.simulator.cost.routes import Router
from meshplan.simulator.resolve import resolve_request
from tests.runtime.distributed import shards
from tests.runtime.distributed.cluster import CAN_MEASURE, held_bytes, mesh_of, take_peak_bytes
from tests.runtime.distributed.plans import KINDS

SHAPE = (7, 3, 28)
# Uneven and even cuts, and two that read one dim as a product.
CUTS = [Shard(0, 1, 7), Shard(1, 1, 3), Shard(2, 1, 28), Shard(2, 1, 4), Shard(2, 4, 7)]


def layouts_on(mesh, cuts):
    found = product([REPLICATED, PARTIAL, *cuts], repeat=len(mesh))
    return [layout for layout in found if is_legal(layout, mesh)]


def prices_on(mesh):
    request = resolve_request("0" * 64, "cpu:4")
    options = request.options.model_copy(update={"mesh": mesh})
    return Prices(request.model_copy(update={"options": options}))


def whole_tensor(order, dtype=torch.float32):
    numbers = torch.arange(torch.Size(SHAPE).numel()).view(SHAPE)
    numbers = (
        numbers % 2 if dtype == torch.bool else numbers % 50 if dtype.itemsize < 4 else numbers
    )
    return kernels.empty(SHAPE, order, dtype, torch.device("cpu")).copy_(numbers)


def check_move(on_mesh, groups, whole, hops, in_background=False):
    """A partial result is checked by adding it up."""
    (mesh, place), value = on_mesh.position, SsaValue.like(whole)
    source = shards.shard_of(whole, hops[0].before, mesh, place, value.order)
    kept, reshard = source.clone(), Resharding(value, hops, on_mesh.position, groups)
    found = (
        background_stream(on_mesh.device).start(reshard, source)()
        if in_background
        else reshard(source)
    )
    assert found.permute(value.order).is_contiguous(), hops
    assert torch.equal(source, kept), hops
    for axis, placement in enumerate(hops[-1].after):
        if placement == PARTIAL:
            dist.all_reduce(found := found.contiguous(), group=groups[axis].process_group)
    assert torch.equal(found, shards.cut(whole, hops[-1].after, mesh, place)), hops


def every_hop(mesh, as_on_gpus):
    on_mesh, mesh = RankMesh(mesh_of(*mesh)), tuple(mesh)
    groups = (
        [AxisGroup(group.process_group) for group in on_mesh.groups]
        if as_on_gpus
        else on_mesh.groups
    )
    hops = [hop_between(*pair, mesh) for pair in permutations(layouts_on(mesh, CUTS), 2)]
    wholes = [whole_tensor(order) for order in permutations(range(3))]
    for number, hop in enumerate(filter(None, hops)):
        for whole in wholes if len(mesh) == 1 else [wholes[number % 6]]:
            check_move(on_mesh, groups, whole, [hop])
    return [hop.kind for hop in hops if hop]


@pytest.mark.parametrize(("mesh", "as_on_gpus"), [((4,), False), ((4,), True), ((2, 2), False)])
def test_every_collective_gives_its_layout(ranks, mesh, as_on_gpus):
    assert set(ranks.run(every_hop, mesh, as_on_gpus)[0]) == KINDS


def every_route():
    on_mesh, mesh, cuts = RankMesh(mesh_of(2, 2)), (2, 2), [CUTS[0], *CUTS[3:]]
    router = Router(prices_on(mesh), Tensor(name="x", shape=SHAPE), [cuts] * 2, NETWORK_KINDS)
    wholes = [whole_tensor(order) for order in permutations(range(3))]
    routes = [router.route(*pair).hops for pair in permutations(layouts_on(mesh, cuts), 2)]
    for number, hops in enumerate(routes):
        check_move(on_mesh, on_mesh.groups, wholes[number % 6], hops, in_background=number % 5 < 2)
    return [len(hops) for hops in routes]


def test_every_route_between_two_layouts_arrives(ranks):
    lengths = ranks.run(every_route)[0]
    assert len(lengths) == 25 * 24 and max(lengths) > 2


def other_dtypes():
    on_mesh, rows, columns = RankMesh(mesh_of(4)), (CUTS[0],), (CUTS[2],)
    for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.complex64):
        pairs = [(rows, (REPLICATED,)), (rows, columns)]
        if dtype in (torch.bfloat16, torch.complex64):
            pairs += [((PARTIAL,), rows), ((PARTIAL,), (REPLICATED,))]
        for pair in pairs:
            check_move(
                on_mesh, on_mesh.groups, whole_tensor((1, 0, 2), dtype), [hop_between(*pair, (4,))]
            )


def test_any_dtype_can_move(ranks):
    ranks.run(other_dtypes)


def scratch_of_each_kind():
    """The largest share of its predicted bytes that a reshard of each kind takes."""
    on_mesh, shape, shares = RankMesh(mesh_of(4)), (70, 30, 28), {}
    prices, tensor = prices_on((4,)), Tensor(name="x", shape=shape)
    value = SsaValue.like(torch.empty(shape, device="meta"))
    cuts = [Shard(dim, 1, size) for dim, size in enumerate(shape)]
    for pair in permutations(layouts_on((4,), cuts), 2):
        if hop := hop_between(*pair, (4,)):
            source = torch.zeros(on_mesh.position.shape(shape, hop.before))
            reshard = Resharding(value, [hop], on_mesh.position, on_mesh.groups)
            before, _ = held_bytes(collect=not shares), take_peak_bytes()
            target = reshard(source)
            taken = take_peak_bytes() - before
            assert held_bytes(collect=False) - before == target.nbytes, hop
            share = taken / (target.nbytes + prices.reshard(tensor, [hop]).scratch_bytes)
            shares[hop.kind] = max(share, shares.get(hop.kind, 0))
            del target
    return shares


@pytest.mark.skipif(not CAN_MEASURE, reason="needs glibc and a C compiler")
def test_a_move_takes_the_scratch_that_is_priced(ranks):
    shares = ranks.run(scratch_of_each_kind)
    assert shares[0] == pytest.approx(dict.fromkeys(KINDS, 1), abs=1e-3)
    assert all(share < 1.001 for by_kind in shares for share in by_kind.values())


def moving_unattended():
    """The first rank neither waits nor moves on until the others have their results."""
    on_mesh, whole = RankMesh(mesh_of(2, 2)), whole_tensor((0, 1, 2))
    (mesh, place), rows = on_mesh.position, CUTS[0]
    layouts = [(rows, rows), (rows, REPLICATED), (REPLICATED, REPLICATED)]
    hops = [hop_between(*layouts[i : i + 2], mesh) for i in range(2)]
    reshard = Resharding(SsaValue.like(whole), hops, on_mesh.position, on_mesh.background_groups)
    source, stream = (
        shards.shard_of(whole, layouts[0], mesh, place),
        background_stream(on_mesh.device),
    )
    if on_mesh.is_first:
        arrive = stream.start(reshard, source)
        dist.barrier()  # the others have not begun, so `start` did not wait for them
        dist.barrier()
        found = arrive()
    else:
        dist.barrier()
        found = reshard(source)
        dist.barrier()
    assert torch.equal(found, whole)


def test_a_background_move_of_several_hops_runs_between_its_start_and_its_wait(ranks):
    ranks.run(moving_unattended)
