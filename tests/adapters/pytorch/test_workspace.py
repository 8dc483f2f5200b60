"""No kernel takes more memory than its results and its workspace, whatever its settings."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import fft, linalg, nn

import meshplan
from meshplan.adapters.pytorch.program import substitute
from meshplan.adapters.pytorch.settings import CaptureSettings, Cpu
from meshplan.adapters.pytorch.step import capture_step, example_call
from meshplan.runtime.measure import peak_bytes
from meshplan.schemas.request import Options
from meshplan.simulator.resolve import resolve_request
from meshplan.solver import solve
from tests.runtime.checks import measured_peak_bytes

SQUARES, TALL, IMAGES = (3, 48, 48), (3, 96, 48), (4, 8, 24, 24)


class Applied(nn.Module):
    """A function of its parameters, and a loss."""

    def __init__(self, function, *shapes, dtype=torch.float32):
        super().__init__()
        self.function = function
        self.operands = nn.ParameterList(torch.randn(shape, dtype=dtype) for shape in shapes)

    def forward(self, scale):
        return self.function(*self.operands).abs().sum() * scale


def captured(model, optimizer="none"):
    invocation, _ = example_call(model, (torch.ones(()),), {}, None)
    return capture_step(
        model, invocation, CaptureSettings("cpu", optimizer=optimizer, cpu=Cpu.in_use())
    )[0]


def assert_within_workspace(model, kinds):
    """Runs the ops whose kind holds one of these words, on operands laid out as in the step."""
    step = captured(model)
    ops = {op.name: op for op in step.graph.ops}
    calls = [
        call for call in step.program.calls if any(word in call.kind for word in kinds.split())
    ]
    assert calls
    for call in calls:
        run = partial(call.kernel, **substitute(call.arguments, operand))
        results_bytes = sum(value.size_bytes for value in call.outputs)
        assert peak_bytes(run) <= results_bytes + ops[call.name].workspace_bytes, call.name


def operand(value):
    """Floats make matrices that are well conditioned. Integers are valid as indices and pivots."""
    tensor = value.blank()
    tensor.untyped_storage().fill_(0)
    if value.is_dense and value.rank > 1 and tensor.is_floating_point():
        tensor.uniform_().diagonal(dim1=-2, dim2=-1).add_(max(value.shape))
    return tensor + 1 if value.dtype == torch.int32 else tensor


@pytest.mark.parametrize("seed", [*range(20), 25, 289, 291])
def test_a_convolution_of_any_form_stays_within_its_workspace(seed):
    pick = random.Random(seed).choice
    dims, groups, is_transposed = pick([1, 2, 2, 3]), pick([1, 1, 2, 8]), pick([False, False, True])
    before, after, taps = groups * pick([1, 3, 8]), groups * pick([1, 2, 8]), pick([1, 3, 3, 5])
    dilation, side = pick([1, 2, 3]), {1: 200, 2: 24, 3: 13}[dims]
    convolve = partial(
        getattr(F, f"conv{'_transpose' * is_transposed}{dims}d"),
        stride=pick([1, 1, 2]), padding=dilation * (taps // 2), dilation=dilation, groups=groups,
    )  # fmt: skip
    channels = (before, after // groups) if is_transposed else (after, before // groups)
    shapes = (pick([1, 2, 4]), before, *[side] * dims), (*channels, *[taps] * dims), (after,)
    dtype = pick([torch.float32, torch.float32, torch.bfloat16])
    assert_within_workspace(Applied(convolve, *shapes, dtype=dtype), "convolution")


@pytest.mark.parametrize(
    ("kinds", "function", "shapes"),
    [
        ("svd", linalg.svdvals, [TALL]),
        ("qr", lambda a: linalg.qr(a).R, [TALL]),
        ("eig", linalg.eigvalsh, [SQUARES]),
        ("inv", linalg.inv, [SQUARES]),
        ("pinv", linalg.pinv, [TALL]),
        ("solve", lambda a, b: linalg.solve(a, b.mT), [SQUARES, TALL]),
        ("matrix_exp", linalg.matrix_exp, [SQUARES]),
        ("fft abs", lambda a: fft.rfft(a, dim=1), [TALL]),
        ("fft", lambda a: fft.irfft2(fft.rfft2(a)), [IMAGES]),
        ("sort", lambda a: a.sort(1).values, [TALL]),
        ("kthvalue", lambda a: a.kthvalue(3).values, [TALL]),
        ("median", torch.median, [TALL]),
        ("dist", torch.cdist, [TALL, SQUARES]),
        ("dist", torch.dist, [TALL, TALL]),
        ("upsample", partial(F.interpolate, scale_factor=2, mode="bilinear"), [IMAGES]),
        ("upsample", partial(F.interpolate, size=9, mode="bicubic", antialias=True), [IMAGES]),
        ("im2col col2im", partial(F.unfold, kernel_size=3), [IMAGES]),
        ("tril", lambda a: a.mT.tril(), [TALL]),
        ("bmm", lambda a, b: a.bfloat16() @ b.bfloat16(), [TALL, SQUARES]),
    ],
)
def test_a_rarer_kernel_stays_within_its_workspace(kinds, function, shapes):
    assert_within_workspace(Applied(function, *shapes), kinds)


def dilated(images, weight):
    return F.conv2d(F.pad(images, [4] * 4, "circular"), weight, dilation=2).relu()


@pytest.mark.parametrize(
    ("function", "shapes"),
    [(dilated, [(1, 8, 40, 40), (4, 8, 5, 5)]), (linalg.svdvals, [(4, 96, 64)])],
)
def test_a_step_of_such_kernels_keeps_to_its_least_budget(function, shapes):
    model = Applied(lambda *operands: function(*(t * 2 for t in operands)), *shapes)
    graph = captured(model, optimizer="sgd").graph
    options = Options(objective="memory", deep=False)
    plan = solve(graph, resolve_request(graph.hash, "cpu", None, 5, options), workers=1).plan
    planned, kwargs = meshplan.apply(model, plan), {"scale": torch.ones(())}
    assert (
        measured_peak_bytes(planned, kwargs, optimizer=torch.optim.SGD) <= plan.summary.peak_bytes
    )
