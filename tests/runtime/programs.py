"""Small programs whose Python matters in every step. Each is a part for the middle of `Deep`."""

import functools
import random
import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

ROWS, WIDTH = 96, 8
PROGRAMS = {}


class Part(nn.Module):
    """`before` is the loop's turn ahead of a step, and `seen` what it reads after backward."""

    def __init_subclass__(cls):
        PROGRAMS[cls.__name__] = cls

    def __init__(self):
        super().__init__()
        self.layer, self.other = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.build()

    def build(self):
        pass

    def before(self, step):
        pass

    def extra_loss(self):
        return 0

    def seen(self):
        return {}


class Deep(nn.Module):
    """Enough layers around a part that the least budget recomputes some."""

    def __init__(self, part):
        super().__init__()
        self.first, self.last = (
            nn.Sequential(*(m for _ in range(2) for m in (nn.Linear(WIDTH, WIDTH), nn.GELU())))
            for _ in range(2)
        )
        self.part = part

    def forward(self, x):
        return self.last(self.part(self.first(x))).square().mean()


class ChosenByName(Part):
    def build(self):
        self.chosen = ["layer"]

    def before(self, step):
        self.chosen[0] = ("layer", "other")[step % 2]

    def forward(self, h):
        return getattr(self, self.chosen[0])(h)


class AnnealedSetting(Part):
    def build(self):
        self.settings = types.SimpleNamespace(sharpness=1.0)

    def before(self, step):
        self.settings.sharpness = 1 + step / 3

    def forward(self, h):
        return (self.layer(h) * self.settings.sharpness).softmax(1)


class AnnealedDropout(Part):
    def build(self):
        self.drop = nn.Dropout(0.5)

    def before(self, step):
        self.drop.p = 0.4 - step / 10

    def forward(self, h):
        return self.drop(self.layer(h))


class Counter(Part):
    calls = 0

    def forward(self, h):
        self.calls += 1
        return h + self.layer(h) * min(self.calls / 3, 1.0)

    def seen(self):
        return {"calls": self.calls}


class LogOfValues(Part):
    def build(self):
        self.log = []

    def forward(self, h):
        h = F.dropout(self.layer(h), 0.2)
        self.log += [h.mean().item(), float(f"{h.max():.4f}"), *h[0, :2].tolist()]
        return h if h.sum() > 0 else -h

    def seen(self):
        return {"log": self.log[:]}


class StoredPenalty(Part):
    def forward(self, h):
        gates = self.other(h).sigmoid()
        self.penalty = gates.mean(0).var()
        return self.layer(h) * gates

    def extra_loss(self):
        return 3 * self.penalty


class SummedPenalty(Part):
    def build(self):
        self.total = torch.zeros(())

    def before(self, step):
        self.total = torch.zeros(())

    def forward(self, h):
        self.total += h.abs().mean()
        return self.layer(h)

    def extra_loss(self):
        return self.total


class TappedByHook(Part):
    def build(self):
        self.taps = taps = []
        self.layer.register_forward_hook(lambda module, args, output: taps.append(output))

    def forward(self, h):
        return self.layer(h).tanh()

    def extra_loss(self):
        return self.taps.pop().square().mean()

    def seen(self):
        return {"left": len(self.taps)}


class HookComesAndGoes(Part):
    def before(self, step):
        if step == 1:
            self.handle = self.layer.register_forward_pre_hook(lambda module, args: args[0].sin())
        if step == 2:
            self.handle.remove()

    def forward(self, h):
        return self.layer(h)


class HooksOnGradients(Part):
    def build(self):
        self.norms, self.scale = [], 1.0
        self.other.register_full_backward_hook(self.note)

    def note(self, module, of_inputs, of_outputs):
        self.norms.append(of_outputs[0].norm().item())
        return (of_inputs[0].clamp(-1e-5, 1e-5),)

    def before(self, step):
        self.scale = -1.0 - step

    def forward(self, h):
        h = self.layer(h)
        h.register_hook(lambda gradient: gradient * self.scale)
        self.row = h[:1] * 2
        self.row.retain_grad()
        return self.other(h + self.row)

    def seen(self):
        return {"norms": self.norms[:], "retained": self.row.grad}


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -ctx.strength, None


class GrowingReversal(Part):
    strength = 0.5

    def before(self, step):
        self.strength = 0.5 + step

    def forward(self, h):
        return Reversal.apply(self.layer(h), self.strength)


class Memory(Part):
    def build(self):
        self.memory = torch.zeros(WIDTH)
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, h):
        self.steps += 1
        h = self.layer(h + self.memory / self.steps)
        self.memory = h.detach().mean(0)
        return h

    def seen(self):
        return {"memory": self.memory}


class AveragedTeacher(Part):
    def build(self):
        self.other.requires_grad_(False)
        self.register_buffer("middle", torch.ones(WIDTH))

    def forward(self, h):
        self.other.weight.data = torch.lerp(self.other.weight.data, self.layer.weight.data, 0.3)
        self.other.bias.data.mul_(0.5).add_(self.layer.bias.data)
        result = self.layer(h) - self.other(h.detach()) * self.middle.clone()
        self.middle.data = result.detach().mean(0)
        return result


class ScaledByFirstBatch(Part):
    is_scaled = False

    def forward(self, h):
        if not self.is_scaled:
            self.is_scaled = True
            with torch.no_grad():
                self.layer.weight.div_(self.layer(h).std())
        return self.layer(h)


class PrunedTwice(Part):
    def build(self):
        prune.l1_unstructured(self.layer, "weight", 0.25)

    def before(self, step):
        if step == 1:
            prune.l1_unstructured(self.layer, "weight", 0.5)

    def forward(self, h):
        return self.layer(h)


class CumulativeNorm(Part):
    def build(self):
        self.norm = nn.BatchNorm1d(WIDTH, momentum=None)

    def forward(self, h):
        return self.norm(h)


class Sampled(Part):
    def forward(self, h):
        spread = self.other(h).exp()
        picks = torch.multinomial(h.detach()[0].softmax(0), 2)
        return torch.distributions.Normal(self.layer(h), spread).rsample() + h[:, picks].mean()


class NumpyNoise(Part):
    def build(self):
        self.generator = np.random.default_rng(5)

    def forward(self, h):
        noise = torch.from_numpy(self.generator.normal(size=WIDTH)).float()
        return self.layer(h[np.random.permutation(len(h))] * np.random.rand() + noise)


class SkipsByPython(Part):
    def forward(self, h):
        for layer in (self.layer, self.other):
            h = h + layer(h).tanh() if random.random() < 0.6 else h
        return h


class SkipsByTorch(Part):
    def forward(self, h):
        for layer in (self.layer, self.other):
            if torch.rand([]) < 0.4:
                continue
            h = h + F.dropout(layer(h), 0.3)
        return h


class SharedMask(Part):
    def forward(self, h):
        state = torch.get_rng_state()
        first = F.dropout(self.layer(h), 0.5)
        torch.set_rng_state(state)
        return first - F.dropout(self.other(h), 0.5)


class OwnGenerator(Part):
    def build(self):
        self.generator = torch.Generator().manual_seed(3)

    def forward(self, h):
        return self.layer(h) * torch.rand(h.shape, generator=self.generator)


class LearnedBlank(Part):
    def forward(self, h):
        h = self.layer(h)
        h[torch.rand(len(h)) < 0.3] = self.other.bias
        return h


class Branches(Part):
    def forward(self, h):
        return torch.cond(h[0, 0] > h[1, 0], torch.tanh, torch.exp, (self.layer(h),))


class Flex(Part):
    def forward(self, h):
        from torch.nn.attention.flex_attention import flex_attention

        heads = h.detach().view(12, 1, -1, WIDTH)
        mixed = flex_attention(heads, heads, heads, lambda score, b, n, i, j: score + (i - j) / 4)
        return self.layer(h + mixed.view_as(h))


class Checkpointed(Part):
    def build(self):
        self.inner = composable_checkpoint(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.5)))

    def forward(self, h):
        noisy = checkpoint(lambda x: F.dropout(self.layer(x), 0.5), h, use_reentrant=False)
        return self.inner(noisy).tanh()


class Memoised(Part):
    def build(self):
        self.ramp = functools.cache(lambda size: torch.linspace(0, 1, size))

    def forward(self, h):
        return self.layer(h) * self.ramp(WIDTH)


class Thawed(Part):
    def build(self):
        self.other.requires_grad_(False)

    def forward(self, h):
        self.other.requires_grad_(not self.other.weight.requires_grad)
        return self.other(self.layer(h))


class Slope(Part):
    def forward(self, h):
        (slope,) = torch.autograd.grad(self.layer(h).tanh().sum(), h, create_graph=True)
        return h + slope
