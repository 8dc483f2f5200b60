"""On several ranks too, the model's Python is that of one device, for any smaller batch."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import meshplan
from meshplan import InputError
from meshplan.runtime.plans import solved
from tests.runtime.checks import counted_traces, seed
from tests.runtime.distributed import models
from tests.runtime.distributed.cluster import mesh_of
from tests.runtime.distributed.models import assert_close, assert_same_gradients, own_rows, whole
from tests.runtime.programs import PROGRAMS, WIDTH, Deep

ROWS = 24
SETTINGS = {"recipe": "fsdp/block", "time_limit": 1, "optimizer": "sgd"}


def built(names):
    seed(0)
    return Deep(nn.Sequential(*(PROGRAMS[name]() for name in names))).double()


def train(model, own=lambda x: x):
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.5), []
    for step in range(3):
        seed(step)
        for part in model.part:
            part.before(step)
        loss = model(own(torch.randn(ROWS, WIDTH).double())) + sum(
            part.extra_loss() for part in model.part
        )
        loss.backward()
        seen += [loss.detach(), *(own for part in model.part for own in part.seen().values())]
        optimizer.step()
        optimizer.zero_grad()
    return [*seen, *map(whole, model.state_dict().values())]


def as_on_one_device(names, inputs):
    mesh = mesh_of(4)
    own = (lambda x: own_rows(x, mesh)) if inputs == "local" else lambda x: x
    example = own(torch.zeros(ROWS, WIDTH).double())
    planned = meshplan.optimize(built(names), (example,), mesh=mesh, inputs=inputs, **SETTINGS)
    with torch.compiler.set_stance("default"):  # torch.cond has no backward without Dynamo
        eager = train(built(names))
    for found, expected in zip(train(planned, own), eager, strict=True):
        assert_close(found, expected)
    with counted_traces() as traces:
        planned(example)
    return len(traces)


@pytest.mark.thorough
def test_guarded_python(ranks):
    names = ["Counter", "AnnealedSetting", "StoredPenalty", "Memory", "TappedByHook"]
    assert ranks.run(as_on_one_device, names, "local", guarded=True) == [0] * 4


@pytest.mark.parametrize(
    "names",
    [
        ["Counter", "NumpyNoise", "SkipsByPython", "CumulativeNorm", "SummedPenalty"],
        ["HooksOnGradients", "AveragedTeacher", "ScaledByFirstBatch", "Branches", "Memory"],
    ],
)
@pytest.mark.sampled(2)
def test_python_that_runs_in_every_step(ranks, names):
    assert ranks.run(as_on_one_device, names, "whole") == [1] * 4


def draws_of_differently_seeded_ranks():
    model = built(["SkipsByTorch", "LogOfValues", "SharedMask"])
    model.part[2].other = model.part[2].layer
    planned = meshplan.optimize(
        model, (torch.ones(ROWS, WIDTH).double(),), mesh=mesh_of(4), **SETTINGS
    )
    torch.manual_seed(dist.get_rank())
    planned.part[2].register_forward_hook(
        lambda part, _, out: setattr(part, "gap", out.abs().max())
    )
    planned.part[1].register_forward_hook(
        lambda part, _, out: setattr(part, "top", out.abs().mean())
    )
    for _ in range(3):
        planned(torch.ones(ROWS, WIDTH).double()).backward()
        assert planned.part[2].gap == 0
        assert planned.part[1].top >= abs(planned.part[1].log[-4])
    return planned.part[1].log


def test_every_rank_reads_the_first_ranks_draws_and_a_rewind_repeats_them(ranks):
    logs = ranks.run(draws_of_differently_seeded_ranks)
    assert logs[1:] == logs[:-1]


def ranks_that_part_ways():
    x = torch.ones(ROWS, WIDTH).double()
    planned = meshplan.optimize(built(["NumpyNoise"]), (x,), mesh=mesh_of(4), **SETTINGS)
    np.random.seed(dist.get_rank())
    with pytest.raises(InputError, match="seed alike"):
        planned(x)
    np.random.seed(0)
    planned.part.register_forward_hook(lambda *_: 1 / (dist.get_rank() - 2) and None)
    with pytest.raises((InputError, ZeroDivisionError), match="division by zero"):
        planned(x)


def test_ranks_that_draw_otherwise_or_fail_alone_all_raise(ranks):
    ranks.run(ranks_that_part_ways)


def smaller_batches(is_alone):
    mesh = (
        init_device_mesh("cpu", (4, 1), mesh_dim_names=("all", "one"))["one"]
        if is_alone
        else mesh_of(2, 2)
    )
    whole_batch = models.batch()
    planned = meshplan.optimize(models.build(), (), whole_batch, mesh=mesh, time_limit=1)
    eager, solve = models.build(), solved.solve_supervised
    solved.solve_supervised = None
    try:
        with counted_traces() as traces:
            for rows, length in [(10, 4), (7, 3), (5, 2), (10, 3)]:
                batch = {name: own[:rows, :length].clone() for name, own in whole_batch.items()}
                for model in (planned, eager):
                    model.zero_grad()
                    model(**batch)["loss"].backward()
                assert_same_gradients(planned, eager)
    finally:
        solved.solve_supervised = solve
    assert len(traces) == 1


@pytest.mark.parametrize("is_alone", [False, True])
@pytest.mark.thorough
def test_smaller_batches_take_no_solve_and_no_trace(ranks, is_alone):
    ranks.run(smaller_batches, is_alone, guarded=True)
