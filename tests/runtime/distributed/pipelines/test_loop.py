"""Loops, losses and models of other kinds under a pipelined plan, against one device."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.tensor import DTensor

import meshplan
from meshplan import InputError
from tests.runtime.distributed.cluster import mesh_of
from tests.runtime.distributed.models import assert_close
from tests.simulator.pipeline.plans import pipelined

MICRO_BATCHES, ROWS = 4, 2
PLANS = {
    "searched": ("pp=2,vpp=2", "looped-bfs", {"work_limit": 0.05}),
    "deep": ("pp=4", "1f1b", {"recipe": "ddp/block"}),
    "local": ("pp=2", "gpipe", {"recipe": "fsdp/none", "inputs": "local"}),
}
LOSSES = {
    "masked": lambda errors, mask: (errors * mask).sum() / mask.sum(),
    "mean": lambda errors, mask: 3 * errors.sum(-1).mean(),
    "sum": lambda errors, mask: errors.sum() / 7,
    "sum by rows": lambda errors, mask: errors.sum() / len(errors),
    "sum of means": lambda errors, mask: errors.mean(0).sum(),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 8)
        self.register_buffer("rows", torch.zeros(()))

    def forward(self, x):
        self.rows += len(x)
        return x + F.dropout(self.mix(x), self.dropping).tanh()


class Model(nn.Module):
    """A tied table, a result that skips the blocks, and a count of rows in each of them."""

    def __init__(self, dropping=0.0):
        super().__init__()
        self.table = nn.Embedding(11, 8)
        self.layers = nn.ModuleList(Block() for _ in range(4))
        self.loss, self.quirk = "masked", lambda model, x: None
        for layer in self.layers:
            layer.dropping = dropping

    def forward(self, ids, mask):
        first = x = self.table(ids)
        for layer in self.layers:
            x = layer(x)
        self.quirk(self, x)
        scores = (x + first) @ self.table.weight.T
        errors = (0.1 * scores).square().mean(-1)
        return {"loss": (LOSSES.get(self.loss) or self.loss)(errors, mask), "scores": scores}


def build(**options):
    torch.manual_seed(0)
    return Model(**options)


def batch(seed=0, rows=MICRO_BATCHES * ROWS, length=6):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(11, (rows, length), generator=generator)
    mask = (torch.rand(rows, length, generator=generator) < 0.6).float()
    mask[:ROWS] *= seed % 2
    return {"ids": ids, "mask": mask}


def planned(path, model=None):
    plan = meshplan.Plan.load(path)
    return meshplan.apply(model or build(), plan, mesh=mesh_of(*plan.request.mesh))


def assert_same_gradients(model, eager):
    pairs = zip(model.parameters(), eager.parameters(), strict=True)
    for ours, theirs in pairs:
        if isinstance(ours, DTensor):
            assert_close(ours.grad, theirs.grad)
        else:
            assert_close(ours.grad.norm(), theirs.grad.norm())


def assert_same_step(model, eager, inputs):
    losses = [own(**inputs)["loss"] for own in (model, eager)]
    assert_close(*losses)
    for own, loss in zip((model, eager), losses, strict=True):
        own.zero_grad()
        loss.backward()
    assert_same_gradients(model, eager)


def with_shared_plan(plan):
    """The third stage runs the plan of the second, which differs from it in names alone."""
    stages = list(plan.pipeline.stages)
    like = {"plan": stages[1].plan, "written_for": stages[1].start}
    stages[2] = stages[2].model_copy(update=like)
    pipeline = plan.pipeline.model_copy(update={"stages": tuple(stages)})
    return plan.model_copy(update={"pipeline": pipeline}).with_summary(plan.summary)


@pytest.fixture(scope="module")
def path_of(tmp_path_factory):
    folder, graph = tmp_path_factory.mktemp("plans"), meshplan.capture(build(), (), batch(1, ROWS))

    @functools.cache
    def path(name):
        degrees, schedule, options = PLANS[name]
        plan = pipelined(graph, "cpu:4", degrees, schedule, MICRO_BATCHES, **options)
        (with_shared_plan(plan) if name == "deep" else plan).save(folder / name)
        return str(folder / name)

    return path


def looping(path):
    model, eager = build(), build()
    optimizers = [torch.optim.SGD(own.parameters(), 0.1, 0.9) for own in (model, eager)]
    model = planned(path, model)
    for step in range(2):
        for own, optimizer in zip((model, eager), optimizers, strict=True):
            optimizer.zero_grad(set_to_none=False)
            for seed in range(2):
                (own(**batch(step + seed))["loss"] / 2).backward()
            nn.utils.clip_grad_norm_(own.parameters(), 0.01, foreach=bool(step))
            optimizer.step()
        assert_same_gradients(model, eager)
    assert [float(layer.rows) for layer in model.layers] == [4.0 * MICRO_BATCHES * ROWS] * 4
    with torch.no_grad():
        assert_close(model(**batch(5, rows=3))["scores"], eager(**batch(5, rows=3))["scores"])
    assert_same_step(model, eager, batch(3, length=4))


@pytest.mark.parametrize("name", ["searched", "deep"])
@pytest.mark.sampled(3)
def test_a_loop_may_scale_add_up_clip_and_evaluate(ranks, path_of, name):
    ranks.run(looping, path_of(name), guarded=name == "deep")


def other_losses(path):
    model, eager = planned(path), build()
    for name in LOSSES:
        model.loss = eager.loss = name
        assert_same_step(model, eager, batch())


@pytest.mark.thorough
def test_a_sum_or_a_mean_is_that_of_the_whole_batch(ranks, path_of):
    ranks.run(other_losses, path_of("deep"))


def own_rows(path):
    with torch.device("meta"):
        model = Model()
    model, eager = planned(path, model).to_empty(device="cpu"), build()
    set_model_state_dict(model, eager.state_dict(), options=StateDictOptions(full_state_dict=True))
    inputs, place = batch(1), mesh_of(2, 2).get_coordinate()[1]
    loss = model(**{name: own.chunk(2)[place] for name, own in inputs.items()})["loss"]
    assert_close(loss, expected := eager(**inputs)["loss"])
    loss.backward(), expected.backward()
    assert_same_gradients(model, eager)
    with pytest.raises(InputError, match="rows on ranks 2, 3 are not those of its peer"):
        model(**batch(dist.get_rank(), rows=4))


def test_a_model_may_start_on_the_meta_device_and_take_each_ranks_own_rows(ranks, path_of):
    ranks.run(own_rows, path_of("local"))


def refusals(path):
    model = planned(path)
    with pytest.raises(InputError, match="multiple of 4"):
        model(**batch(rows=6))
    with pytest.raises(InputError, match=r"'ids' is int64 \[4, 6\] here"):
        model(**batch(rows=16))
    with pytest.raises(InputError, match="'ids' is not the same on ranks 1, 2, 3"):
        model(**batch(dist.get_rank()))
    for quirk, message in (
        (lambda own, x: bool(x.sum() > 0), "depends on the parameter"),
        (lambda own, x: setattr(own, "last", x.detach()), "stores a tensor"),
    ):
        model.quirk = quirk
        with pytest.raises(InputError, match=message):
            model(**batch())
    model.quirk, model.last = build().quirk, None
    model.loss = lambda errors, mask: errors.sum() + errors.mean()
    with pytest.raises(InputError, match="neither a sum over the rows nor a mean"):
        model(**batch())
    model.loss = "masked"
    output = model(**batch())
    assert output["scores"] is None
    with pytest.raises(InputError, match=r"Call loss.backward\(\) first"):
        torch.optim.SGD(model.parameters(), 0.1).step()
    output["loss"].backward()
    with pytest.raises(InputError, match="hands its gradients over once"):
        output["loss"].backward()
    with pytest.raises(InputError, match="another rank of the pipeline holds"):
        [parameter.sum().item() for parameter in model.parameters()]
    with pytest.raises(InputError, match="spread over ranks already"):
        planned(path, model)


def test_what_cannot_be_run_rightly_is_refused_on_every_rank(ranks, path_of):
    ranks.run(refusals, path_of("deep"))


def crowding(path):
    model = planned(path)
    model(**batch())["loss"].backward()
    with pytest.raises(InputError, match=r"on top of those of an earlier call.*zero_grad"):
        model(**batch())
    model.zero_grad()
    model(**batch())


def test_a_second_set_of_gradients_needs_room_in_the_budget(ranks, path_of, saved):
    memory = meshplan.Plan.load(path_of("deep")).summary.peak_bytes
    graph, (degrees, schedule, options) = (
        meshplan.capture(build(), (), batch(1, ROWS)),
        PLANS["deep"],
    )
    plan = pipelined(graph, "cpu:4", degrees, schedule, MICRO_BATCHES, memory=memory, **options)
    ranks.run(crowding, saved(plan))


def dropping(path):
    """Along its gradient, the loss must change at the rate of that gradient's norm."""
    model = planned(path, build(dropping=0.5))

    def loss():
        torch.manual_seed(dist.get_rank())
        return model(**batch(1))["loss"]

    (before := loss()).backward()
    norm = nn.utils.get_total_norm([own.grad for own in model.parameters()]).full_tensor()
    torch.optim.SGD(model.parameters(), 1e-3).step()
    assert (before - loss()).item() == pytest.approx(1e-3 * norm.item() ** 2, rel=0.02)


def test_backward_draws_the_dropout_of_its_own_forward(ranks, saved):
    graph = meshplan.capture(build(dropping=0.5), (), batch(1, ROWS))
    plan = pipelined(graph, "cpu:4", "pp=2", "1f1b", MICRO_BATCHES, recipe="fsdp/block")
    assert all(own.choices.recomputed for own in plan.pipeline.plans)
    ranks.run(dropping, saved(plan))
