"""Random models with state, draws, hooks, views and writes, changed between steps, equal eager."""

import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshplan
from meshplan.runtime.measure import peak_bytes
from tests.runtime.checks import assert_same, seed, solved

ROWS, WIDTH, STEPS = 128, 8, 4
SEEDS = int(os.environ.get("MESHPLAN_TEST_SEEDS", "16"))


def count(self, h):
    self.count += 1
    return h * (1 + 1 / self.count)


def average(self, h):
    shifted = h - self.mean
    self.mean.lerp_(h.detach().mean(0), 0.5)
    return shifted


def carry(self, h):
    h, self.state = h + self.state, h.detach()[0] * 0.5
    return h


def write_slice(self, h):
    h = h.clone()
    h[:, 1::2] *= self.gain
    h.t()[0].add_(h[:, 2].detach())
    return h


def read_stale_view(self, h):
    h = h * 1
    view = h.view(-1, 2, WIDTH // 2)[:, 1]
    h.relu_()
    return h + view.sum(1, keepdim=True)


def penalise(self, h):
    self.penalty = h.abs().mean()
    return h


def hook_gradient(self, h):
    h = h.sin()
    h.register_hook(lambda gradient: self.log.append(gradient.sum().item()) or gradient * self.gain)
    return h


def replace_data(self, h):
    self.mean.data = self.mean * 0.5 + self.layer.bias.detach()
    return h * self.mean.clone().cos()


def note(self, h):
    self.log.append(h[0, 0].item())
    return h


ONE_GRAPH = [
    *(count, average, carry, write_slice, read_stale_view, penalise),
    lambda self, h: h * self.gain,
    lambda self, h: F.dropout(h, 0.25, self.training),
    lambda self, h: h + torch.randn_like(h) / 4,
    lambda self, h: self.norm(h),
    lambda self, h: h.flip(0) if self.mode == "flip" else h.tanh(),
    lambda self, h: h + F.gelu(self.layer(h)),
]
SEVERAL_GRAPHS = [
    *(hook_gradient, replace_data, note),
    lambda self, h: h * np.random.uniform(0.5, 1.5),
    lambda self, h: h if random.random() < 0.5 else h + self.layer(h).tanh(),
    lambda self, h: h if torch.rand([]) < 0.5 else F.dropout(self.layer(h), 0.1),
    lambda self, h: h.cos() if h.mean() > 0 else h.sin(),
]


class Block(nn.Module):
    def __init__(self, moves):
        super().__init__()
        self.layer, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.moves, self.log, self.state = moves, [], torch.zeros(WIDTH)
        self.count, self.gain, self.mode, self.penalty = 0, 1.5, "flip", 0

    def forward(self, h):
        h = self.layer(h).tanh()
        for move in self.moves:
            h = move(self, h)
        return h


class Model(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()


def build(number):
    choices = random.Random(number)
    moves = ONE_GRAPH + SEVERAL_GRAPHS * (number % 4 > 0)
    seed(number)
    return Model(*(Block(choices.choices(moves, k=2)) for _ in range(3)))


def change(model, choices, handles):
    block = choices.choice(list(model))
    match choices.randrange(6):
        case 0:
            block.gain = choices.uniform(0.5, 2)
        case 1:
            block.mode = "bend"
        case 2:
            handles.append(block.layer.register_forward_hook(lambda module, args, out: out * 0.75))
        case 3 if handles:
            handles.pop().remove()
        case 4:
            block.layer.bias.requires_grad_(False)
        case 5:
            block.eval()


def train(model, number):
    choices, handles, seen, peaks = random.Random(number), [], {}, []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    seed(number)
    for step in range(STEPS):
        x = torch.randn(choices.choice([ROWS, ROWS // 2 + 1]), WIDTH)

        def run():
            seen[f"loss {step}"] = loss = model(x) + sum(block.penalty for block in model)  # noqa: B023
            loss.backward()

        peaks.append(peak_bytes(run, [x, *model.parameters(), *model.buffers()]))
        now = {f"{name}.grad": p.grad for name, p in model.named_parameters()}
        now |= {name: own.clone() for name, own in model.state_dict().items()}
        now |= {str(i): (own.log[:], own.count, own.state) for i, own in enumerate(model)}
        seen |= {f"{name} {step}": own for name, own in now.items()}
        optimizer.step()
        optimizer.zero_grad()
        change(model, choices, handles)
    return seen | {"draws": [torch.rand(1).item(), random.random(), np.random.rand()]}, max(peaks)


@pytest.mark.parametrize("number", range(SEEDS))
@pytest.mark.sampled(6)
def test_a_random_model_trains_as_eager_does(number, solves):
    expected, _ = train(build(number), number)
    model, x = build(number), torch.randn(ROWS, WIDTH)
    graph = meshplan.capture(model, (x,), optimizer="sgd")
    least, most = (solved(graph, objective=own).summary.peak_bytes for own in ("memory", "time"))
    least += 2 * x.nbytes  # for the ops that a change or a branch on data adds
    budget = int(least + random.Random(number).choice([0, 0.3, 1]) * max(most - least, 0))
    planned = meshplan.optimize(model, (x,), memory=budget, optimizer="sgd", time_limit=1)
    seen, peak = train(planned, number)
    assert_same(seen, expected, rtol=1e-5, atol=1e-7)
    assert peak <= budget
