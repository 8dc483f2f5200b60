"""Optimizers that were learnt stay inside their plans' memory on several ranks."""

import pytest
import torch

import meshplan
from tests.adapters.pytorch.test_optimizers import KINDS, TOKENS, Net, listed, train
from tests.runtime.distributed.cluster import CAN_MEASURE, held_bytes, mesh_of, take_peak_bytes
from tests.runtime.distributed.plans import recipe_plan


def training(kind, plan_path):
    mesh, before = mesh_of(4), held_bytes()
    torch.manual_seed(0)
    model = meshplan.apply(Net(), meshplan.Plan.load(plan_path), mesh=mesh)
    optimizers = listed(KINDS[kind](model.parameters()))
    for _ in range(2):
        take_peak_bytes()
        train(model, optimizers)
    return take_peak_bytes() - before


@pytest.mark.skipif(not CAN_MEASURE, reason="needs glibc and a C compiler")
@pytest.mark.parametrize("kind", ["adamw-foreach", "muon"])
def test_no_ranks_peak_passes_the_prediction(ranks, saved, kind):
    plan = recipe_plan(meshplan.capture(Net(), (TOKENS,), optimizer=kind), (4,), "fsdp/none")
    peak_bytes = max(ranks.run(training, kind, saved(plan)))
    # Muon is given room for whole matrices, of which DTensor may gather less.
    assert 0.6 * plan.summary.peak_bytes < peak_bytes <= plan.summary.peak_bytes
