"""A bucket is one collective per hop, and gives what its members would give alone."""

from itertools import pairwise
from unittest import mock

import pytest
import torch
import transformers as hf

import meshplan
from meshplan.adapters.pytorch.program import SsaValue
from meshplan.runtime.distributed.collectives.buckets import ReshardBucket
from meshplan.runtime.distributed.collectives.groups import GlooGroup
from meshplan.runtime.distributed.collectives.mesh import RankMesh
from meshplan.runtime.distributed.collectives.resharding import Resharding
from meshplan.schemas.layout import parse_layout
from meshplan.simulator.cost.collectives import hop_between
from meshplan.solver import solve
from meshplan.solver.search.parameters import Parameters
from tests.runtime.distributed.cluster import mesh_of
from tests.runtime.distributed.plans import request_for
from tests.runtime.distributed.test_training import TEXT, batch

ROUTES = ["S0,R R,R", "P,R S1,R", "P,R R,R", "R,S0 R,S1", "P,P P,S0 R,S0 R,R", "R,R S0,R S0,P"]


def merged_and_alone():
    on_mesh = RankMesh(mesh_of(2, 2))
    torch.manual_seed(torch.distributed.get_rank())
    same = []
    for route in ROUTES:
        reshards, sources = [], []
        for whole in (torch.empty(5, 7), torch.empty(4, 2), torch.empty(3, 6).T):
            shape = tuple(whole.shape)
            layouts = [parse_layout(tuple(text.split(",")), shape) for text in route.split()]
            hops = [hop_between(*pair, (2, 2)) for pair in pairwise(layouts)]
            reshards.append(
                Resharding(SsaValue.like(whole), hops, on_mesh.position, on_mesh.groups)
            )
            local = on_mesh.position.shape(shape, layouts[0])
            sources.append(
                torch.randn(local) if whole.is_contiguous() else torch.randn(local[::-1]).T
            )
        bucket = ReshardBucket(reshards)
        merged = bucket.fill(bucket.blank(sources), sources)
        alone = [reshard(source) for reshard, source in zip(reshards, sources, strict=True)]
        same += [
            a.equal(b) and a.stride() == b.stride() for a, b in zip(merged, alone, strict=True)
        ]
    return same


def test_a_bucket_equals_its_members_one_by_one(ranks):
    assert ranks.run(merged_and_alone) == [[True] * 3 * len(ROUTES)] * 4


def gpt2():
    torch.manual_seed(0)
    still = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    sizes = {"n_layer": 3, "n_embd": 32, "n_head": 4, "n_positions": 32}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **still, **TEXT))


def reductions_and_gradients(plan_path):
    model = meshplan.apply(gpt2(), meshplan.Plan.load(plan_path), mesh=mesh_of(4))
    loss = model(**batch(0)).loss
    calls = []

    def counting(name):
        real = getattr(GlooGroup, name)
        return mock.patch.object(GlooGroup, name, lambda *a: (calls.append(name), real(*a))[1])

    with counting("all_reduce"), counting("reduce_scatter"):
        loss.backward()
    gradients = torch.cat([p.grad.full_tensor().flatten() for p in model.parameters()])
    return {"calls": len(calls), "gradients": gradients[::7].tolist()}


@pytest.mark.parametrize("is_replicated", [False, True])
@pytest.mark.thorough
def test_buckets_cut_gpt2s_gradient_collectives_fivefold(ranks, tmp_path, is_replicated):
    graph = meshplan.capture(gpt2(), (), batch(0))
    parameters = [tensor.name for tensor in graph.tensors if tensor.role == "parameter"]
    pins = [{"tensor": name, "layout": ["R"]} for name in parameters if is_replicated]
    seen = {}
    for name, options in (("merged", {}), ("apart", {"bucketed": ()})):
        # With no search, both plans are the first recipe and differ in buckets alone.
        asked = request_for(graph, (4,), pins=pins, **options)
        asked = asked.model_copy(update={"time_limit_s": 1e-9})
        solve(graph, asked, parameters=Parameters(most_overrun_s=0)).plan.save(tmp_path / name)
        seen[name] = ranks.run(reductions_and_gradients, str(tmp_path / name))[0]
    print(f"{seen['apart']['calls']} reductions, {seen['merged']['calls']} with buckets")
    assert 0 < 5 * seen["merged"]["calls"] <= seen["apart"]["calls"]
    assert seen["merged"]["gradients"] == pytest.approx(seen["apart"]["gradients"], abs=1e-7)
