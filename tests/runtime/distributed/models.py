"""Tiny models whose sizes divide by nothing, and how to hold them against one device."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

import meshplan
from tests.runtime.distributed.cluster import mesh_of


class Tied(nn.Module):
    """One table of 11 rows embeds and predicts."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.mix = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 14), nn.GELU(), nn.Linear(14, 8))
        self.head.weight = self.table.weight

    def forward(self, ids, labels):
        hidden = self.table(ids)
        logits = self.head(hidden + self.mix(hidden))
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


class Pictures(nn.Module):
    """Its loss is outside, its input needs a gradient, and it updates buffers."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 7, 3), nn.BatchNorm2d(7), nn.Tanh())
        self.head = nn.Linear(7, 4)

    def forward(self, images):
        return self.head(self.body(images).mean((2, 3)))


def build(name="tied", seed=0):
    torch.manual_seed(seed)
    return Tied() if name == "tied" else Pictures()


def batch(name="tied", seed=0, rows=10):
    generator = torch.Generator().manual_seed(seed)
    if name != "tied":
        return {"images": torch.randn(rows, 4, 5, 5, generator=generator).requires_grad_()}
    ids, labels = torch.randint(11, (2, rows, 4), generator=generator)
    labels[0], labels[4, :3], labels[-1] = -100, -100, -100  # the last rank may have no label
    return {"ids": ids, "labels": labels}


def own_rows(tensor, mesh):
    rows = tensor.detach()
    for size, coordinate in zip(mesh.shape, mesh.get_coordinate(), strict=True):
        rows = rows.chunk(size)[coordinate]
    return rows.clone().requires_grad_(tensor.requires_grad)


def loss_of(output):
    return output["loss"] if isinstance(output, dict) else output.square().sum() / 7


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def planned(path, name="tied", **options):
    plan = meshplan.Plan.load(path)
    return meshplan.apply(build(name), plan, mesh=mesh_of(*plan.request.mesh), **options)


def assert_close(found, expected):
    torch.testing.assert_close(whole(found), expected, rtol=1e-4, atol=2e-5)


def has_sharded_state(plan, name):
    """Under ZeRO-1 a gradient lies as the state does, and not as the parameter."""
    values = (plan.given[name], plan.given.get(f"{name}.exp_avg", plan.given[name]))
    return len({plan.values[value].layout for value in values}) > 1


def assert_same_gradients(model, eager):
    for (name, ours), theirs in zip(model.named_parameters(), eager.parameters(), strict=True):
        assert ours.grad.placements == ours.placements or has_sharded_state(model.plan, name), name
        assert_close(ours.grad, theirs.grad)
