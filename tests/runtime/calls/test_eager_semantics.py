"""Odd but legal PyTorch code, run under a plan that recomputes and reuses all that it can."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshplan
from tests.runtime.checks import assert_runs_like_eager, assert_same, forced, observe


class Around(nn.Module):
    """Two layers around a function of the hidden tensor, which has shape [4, 6, 8]."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.first, self.last = nn.Linear(8, 8), nn.LazyLinear(3)
        self.register_buffer("average", torch.zeros(8))
        self(torch.randn(4, 6, 8))

    def forward(self, x):
        hidden = self.first(x)
        takes_self = not isinstance(self.function, nn.Module)
        hidden = self.function(self, hidden) if takes_self else self.function(hidden)
        hidden = hidden[0] if isinstance(hidden, tuple) else hidden
        return self.last(hidden.to(x.dtype)).square().mean()


def writes_to_slices(self, h):
    out = h.new_zeros(4, 6, 8)
    out[:, 1:5:2, :4] = h[:, :2, 4:].tanh()
    out[2] += h[0]
    out[..., -1].mul_(3)
    return out


def reads_a_view_after_its_base_changed(self, h):
    h = h.clone()
    early = h.transpose(1, 2)[:, 2:]
    h.add_(1).permute(2, 0, 1).mul_(2)
    return h + early.sum()


def writes_to_a_diagonal(self, h):
    scores = h @ h.mT
    scores.diagonal(dim1=1, dim2=2).zero_()
    return scores


def writes_through_split(self, h):
    out = torch.empty(4, 6, 8)
    with torch.no_grad():
        for part, value in zip(out.split([3, 5], dim=2), (1.0, 2.0), strict=True):
            part.fill_(value)
        out.unbind(1)[2].neg_()
    return out * h


def writes_by_index(self, h):
    h = h.clone()
    h[:, torch.tensor([0, 3])] = 0.5
    h.masked_fill_(h > 1, -1.0).index_add_(2, torch.tensor([1, 1]), h[..., :2] * 2)
    return h.unsqueeze_(0)


def changes_a_literal(self, h):
    return h * torch.tensor([1.0, 2.0] * 4).mul_(2)


def updates_a_buffer(self, h):
    scaled = h * (self.average + 1)
    self.average.lerp_(h.detach().mean((0, 1)), 0.5)
    return scaled + self.average


def replaces_a_buffer(self, h):
    self.average = 0.5 * self.average + h.detach().mean((0, 1))
    return h * self.average


def uses_out(self, h):
    norm = torch.empty(0)
    torch.sum(h.detach().abs(), -1, keepdim=True, out=norm)
    return h / norm


def routes_with_ties(self, h):
    scores = h.round().clamp(-1, 1).detach() + (h - h.detach())
    weights, chosen = scores.topk(2)
    return h.gather(-1, chosen) * weights.softmax(-1)


def draws_in_many_ways(self, h):
    torch.rand(3)  # unread, but it moves the generator
    return h * torch.rand_like(h) + torch.empty_like(h).normal_() + h[:, torch.randperm(6)]


def branches_on_constants(self, h):
    is_dropped = torch.rand([]) < 0.0
    return h if is_dropped or torch.arange(6).max() > 10 else h.sin()


def rotates_complex_numbers(self, h):
    turns = torch.polar(torch.ones(4), torch.arange(4.0))
    return torch.view_as_real(torch.view_as_complex(h.reshape(4, 6, 4, 2)) * turns).flatten(2)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0].cos()


def checkpointed(reentrant):
    def noisy(h):
        return F.dropout(h.tanh(), 0.5)

    return lambda self, h: checkpoint(noisy, h, use_reentrant=reentrant)


FUNCTIONS = {
    "R2 dropout": nn.Sequential(nn.Dropout(0.3), nn.Tanh(), nn.Dropout(0.6), nn.AlphaDropout(0.2)),
    "R3 batch norm": nn.Sequential(nn.BatchNorm1d(6), nn.Tanh()),
    "R4 relu_": lambda self, h: h.relu_() * h,
    "R4 selu_": lambda self, h: F.selu(h * 2, inplace=True).square(),
    "R5 tied scores": routes_with_ties,
    "instance norm": nn.InstanceNorm1d(6, affine=True, track_running_stats=True),
    "spectral norm": nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "weight norm": nn.utils.parametrizations.weight_norm(nn.Conv1d(6, 6, 3)),
    "rms norm": nn.Sequential(nn.RMSNorm(8), nn.PReLU(6), nn.GLU(), nn.LogSigmoid()),
    "encoder layer": nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    "gru": nn.GRU(8, 4, batch_first=True),
    "rrelu": nn.RReLU(),
    "own backward": lambda self, h: Reverse.apply(h),
    "checkpoint": checkpointed(reentrant=False),
    "reentrant checkpoint": checkpointed(reentrant=True),
    "strided": lambda self, h: h[1:].as_strided((3, 5), (7, 2)),
} | {
    function.__name__.replace("_", " "): function
    for function in (
        *(writes_to_slices, reads_a_view_after_its_base_changed, writes_to_a_diagonal),
        *(writes_through_split, writes_by_index, changes_a_literal, updates_a_buffer),
        *(replaces_a_buffer, uses_out, draws_in_many_ways, branches_on_constants),
        rotates_complex_numbers,
    )
}


@pytest.mark.filterwarnings("ignore:No rule covers")
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sampled(4)
def test_outputs_gradients_buffers_and_generator_equal_eagers(name):
    model = Around(FUNCTIONS[name])
    model.average = model.average.detach()
    assert_runs_like_eager(model, (torch.randn(4, 6, 8),))


def test_lstm_runs_as_its_cells():
    model, x = Around(nn.LSTM(8, 4, batch_first=True)), torch.randn(4, 6, 8)
    assert_same(observe(forced(model, (x,)), (x,)), observe(model, (x,)), rtol=1e-4, atol=1e-6)


def test_two_forward_passes_before_one_backward_advance_batch_norm_twice():
    eager, x = Around(nn.BatchNorm1d(6)), torch.randn(2, 4, 6, 8)
    planned = forced(eager, (x[0],))
    for model in (eager, planned):
        (model(x[0]) + model(x[1])).backward()
    assert_same(planned.state_dict(), eager.state_dict())
    assert torch.equal(planned.first.weight.grad, eager.first.weight.grad)


def test_an_input_that_the_model_changes_is_changed_once():
    eager = nn.Sequential(nn.ELU(inplace=True), Around(nn.Tanh()))
    x = torch.randn(4, 6, 8)
    mine, theirs = x.clone(), x.clone()
    assert_same(observe(forced(eager, (x,)), (mine,)), observe(eager, (theirs,)))
    assert torch.equal(mine, theirs)
    assert not torch.equal(mine, x)


def test_parameters_that_share_a_gradient_each_get_their_own():
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Parameter(torch.randn(3, 2)), nn.Parameter(torch.randn(2, 3).t())

        def forward(self, x):
            return ((x + self.a + self.b) * x).sin().sum()

    eager, x = Sum(), torch.randn(3, 2)
    planned = forced(eager, (x,))
    for model in (eager, planned):
        for _ in range(2):
            model(x).backward()
    assert torch.equal(planned.a.grad, eager.a.grad)
    assert torch.equal(planned.b.grad, eager.b.grad)


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(16, 16).requires_grad_(False)
        self.down, self.up = nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False)

    def forward(self, x):
        for _ in range(2):
            x = F.gelu(self.base(x) + self.up(self.down(F.dropout(x, 0.1))))
        return F.mse_loss(x, torch.ones_like(x))


def test_frozen_base_with_adapters_used_twice_under_autocast():
    torch.manual_seed(0)
    eager, x = LowRank(), torch.randn(8, 16)
    with torch.autocast("cpu", torch.bfloat16):
        graph = meshplan.capture(eager, (x,))
        planned = forced(eager, (x,))
    owners = {tensor.gradient_of or tensor.state_of for tensor in graph.tensors}
    assert owners == {None, "down.weight", "up.weight"}

    def gradients(model):
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(x)
        loss.backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    assert_same(gradients(planned), gradients(eager))
    assert planned.base.weight.grad is None


def test_mixed_precision_computes_in_bfloat16_and_keeps_float32_gradients():
    model, x = Around(nn.LayerNorm(8)), torch.randn(4, 6, 8)
    planned, half = forced(model, (x,), precision="bf16-mixed"), copy.deepcopy(model).bfloat16()
    seen, expected = observe(planned, (x,)), observe(half, (x.bfloat16(),))
    assert seen["first.weight.grad"].dtype == torch.float32
    assert_same(seen, expected, check_dtype=False)
    with torch.no_grad():
        assert torch.equal(planned(x), expected["output"])


@torch.library.custom_op("meshplan_tests::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


jitter.register_fake(torch.empty_like)
jitter.register_autograd(lambda ctx, gradient: gradient)


def test_a_custom_op_that_draws_without_saying_so_repeats_its_draw():
    model = Around(lambda self, h: jitter(h).sin())
    with pytest.warns(UserWarning, match="No rule covers meshplan_tests.jitter"):
        assert_runs_like_eager(model, (torch.randn(4, 6, 8),))
