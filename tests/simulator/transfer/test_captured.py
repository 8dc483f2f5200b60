"""A plan for a captured model serves its other shapes and paths."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshplan
from meshplan.simulator.cost.presets import preset_devices
from meshplan.simulator.seeds import redraws
from meshplan.solver import solve
from tests.runtime.distributed.plans import random_plans
from tests.simulator.transfer.test_transfer import transferred, with_budget
from tests.solver.graphs import request

WIDTH, HEADS, LAYERS = 16, 4, 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Sequential(nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1))

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT if mask is None else (q @ k.mT).masked_fill(mask, -1e9)
        return x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self, path):
        super().__init__()
        self.path, self.table = path, nn.Embedding(32, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(LAYERS))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, ids, mask=None):
        self.steps += 1
        x = self.table(ids)
        for number in self.path:
            x = self.layers[number](x, mask)
        return F.cross_entropy((x @ self.table.weight.T).flatten(0, 1), ids.flatten())


@cache
def graph(rows=8, length=32, path=(0, 1, 2), masked=False, training=True, frozen=None):
    model = Model(path).train(training)
    if frozen:
        model.get_submodule(frozen).requires_grad_(False)
    masks = [torch.ones(length, length, dtype=torch.bool)] * masked
    return meshplan.capture(model, (torch.zeros(rows, length, dtype=torch.long), *masks))


@cache
def leanest(devices, path=(0, 1, 2)):
    asked = request(graph(path=path), preset_devices(devices), objective="memory", work_limit=0.3)
    return solve(graph(path=path), asked, workers=1).plan


@pytest.fixture(params=["cpu:1", "cpu:2", "cpu:2x2"])
def plan(request):
    return leanest(request.param)


def test_its_own_graph_keeps_its_figures(plan):
    assert plan.choices.recomputed
    result = transferred(plan, graph())
    assert result.summary.peak_bytes == plan.summary.peak_bytes
    assert result.summary.step_time_s == pytest.approx(plan.summary.step_time_s, rel=1e-9)
    assert set(result.choices.recomputed) == set(plan.choices.recomputed)


@pytest.mark.parametrize(
    "change",
    [
        {"rows": 7, "length": 31},
        {"rows": 1, "length": 29},
        {"rows": 3, "length": 1},
        {"path": (0, 2)},
        {"path": (1,)},
        {"training": False},
        {"frozen": "layers.1"},
    ],
    ids=str,
)
def test_less_work_stays_within_the_peak_with_no_repair(plan, change):
    result = transferred(with_budget(plan, 2**40), graph(**change))
    assert result.summary.peak_bytes <= plan.summary.peak_bytes


def test_a_mask_or_a_dropped_layer_put_back_is_recomputed_like_the_rest():
    plan = leanest("cpu:1")
    for old, new in ((plan, graph(masked=True)), (leanest("cpu:1", (0, 2)), graph())):
        result = transferred(with_budget(old, 2**40), new)
        assert result.summary.peak_bytes <= 1.15 * plan.summary.peak_bytes


class Attending(nn.Linear):
    def forward(self, x):
        q = super().forward(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        return F.scaled_dot_product_attention(q, q, q, dropout_p=0.1).float().square().sum()


def test_attentions_backward_is_split_as_the_forward_that_drew_its_mask():
    def captured(rows, **options):
        inputs = torch.zeros(rows, 32, 64)
        return meshplan.capture(Attending(64, 64), inputs, target="cuda", **options)

    old = captured(8, precision="bf16-mixed")
    assert redraws(old)
    plans = list(random_plans(old, (2, 2), range(6), accumulate=2))
    for new in (captured(3, precision="bf16-mixed"), captured(1), captured(8)):
        for plan in plans:
            transferred(plan, new)
