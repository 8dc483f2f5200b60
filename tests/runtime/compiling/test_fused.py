"""A fused capture counts no memory for inner results, and needs none even if it is not compiled."""

import random

import pytest
import torch
from torch import nn

from tests.adapters.pytorch import zoo
from tests.runtime.checks import assert_same, measured_peak_bytes, observe
from tests.runtime.compiling.cases import tight

pytestmark = pytest.mark.usefixtures("without_dynamo")
OPS = [
    lambda a, b: a * b,
    lambda a, b: a - 0.5 * b,
    lambda a, b: a.tanh(),
    lambda a, b: a.double().pow(2).float(),
    lambda a, b: torch.where(a > 0, a, b),
    lambda a, b: a / (b.square().mean(-1, keepdim=True) + 1),
    lambda a, b: a + (b * 0.1).sum(0),
    lambda a, b: a.transpose(0, 1).sin().transpose(0, 1),
    lambda a, b: nn.functional.dropout(a, 0.5),
]


class Formula(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.linear, self.scale = nn.Linear(48, 48), nn.Parameter(torch.randn(48))
        draw = random.Random(seed)
        self.steps = [(draw.choice(OPS), draw.randrange(-3, 0)) for _ in range(10)]

    def forward(self, x):
        values = [x, self.linear(x), self.linear(x) * self.scale]
        for op, other in self.steps:
            values.append(op(values[-1], values[other]))
        return values[-1].tanh().mean()


@pytest.mark.parametrize("seed", range(12))
def test_random_formulas_equal_eager_within_their_peak(seed):
    torch.manual_seed(seed)
    eager, kwargs = Formula(seed), {"x": torch.randn(5, 37, 48)}
    model = tight(eager, kwargs, recompute=seed % 2)
    assert_same(observe(model, (), kwargs), observe(eager, (), kwargs), rtol=1e-4, atol=1e-6)
    model.zero_grad()
    assert measured_peak_bytes(model, kwargs) <= model.plan.summary.peak_bytes


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_transformer_really_stores_less(name):
    eager, kwargs = zoo.build(name)
    kwargs = {key: tensor.repeat(8, 1) for key, tensor in kwargs.items()}
    plain, fused = (tight(eager, kwargs, fused=fused) for fused in (False, True))
    assert_same(observe(fused, (), kwargs), observe(eager, (), kwargs), rtol=1e-4, atol=1e-6)
    fused.zero_grad()
    planned_bytes = fused.plan.summary.peak_bytes
    assert planned_bytes < 0.9 * plain.plan.summary.peak_bytes
    assert measured_peak_bytes(fused, kwargs) == pytest.approx(planned_bytes, rel=1e-4)
