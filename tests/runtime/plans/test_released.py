import torch
from torch import nn

import meshplan
from tests.simulator.test_released import FOLDER


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 16)

    def forward(self, x):
        x = self.project(x)
        return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True).tanh().sum()


def test_a_plan_of_the_first_release_is_applied():
    model, x = Attending(), torch.randn(4, 2, 8, 16)
    expected = torch.autograd.grad(model(x), model.project.weight)[0]
    meshplan.apply(model, meshplan.Plan.load(FOLDER / "attention.plan.json.gz"))(x).backward()
    torch.testing.assert_close(model.project.weight.grad, expected)
