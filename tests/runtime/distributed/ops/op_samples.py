"""Real calls of every op that has a rule."""

import re
import warnings
from itertools import product

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from meshplan.adapters.pytorch.internals import overloads, schema
from meshplan.adapters.pytorch.quantized.products import quantized_linear
from meshplan.adapters.pytorch.routed import combine, dispatch, routed_matmul
from meshplan.adapters.pytorch.structure import tensors_in
from tests.adapters.pytorch.stepping import real_calls

aten = torch.ops.aten
IMAGE, VOLUME, MATRIX = (5, 6, 4, 4), (3, 2, 4, 4, 4), (5, 6)
SIGNALS = ((5, 6, 4), IMAGE, VOLUME)


def ids(count, *shape):
    return torch.arange(torch.Size(shape).numel()).mul(7).remainder(count).view(shape)


def assigned(x, y):
    x = x.clone()
    x[:, 1:4] = y
    return x


def written(x, y, accumulate):
    return x.index_put((ids(5, 5 if not accumulate else 8).to(x.device),), y, accumulate)


def resized(mode, **options):
    return lambda x: F.interpolate(x, scale_factor=2, mode=mode, **options)


def padded(mode):
    return lambda x: F.pad(x, (1, 1) * (x.dim() - 2), mode)


def with_loss(loss):
    return lambda x, y: [loss(x.sigmoid(), y.sigmoid().detach(), reduction=r) for r in REDUCTIONS]


def int8_linear(x, bias, *parts):
    """With no outliers, which each rank finds among its own rows."""
    return quantized_linear(x, bias, parts, "int8", parts[0].shape, 0, None, 0.0)


REDUCTIONS = ("mean", "sum", "none")
LOSSES = (F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy, F.soft_margin_loss)
ACTIVATIONS = (
    F.elu, F.gelu, F.hardshrink, F.hardsigmoid, F.hardswish, F.hardtanh, F.leaky_relu, F.mish,
    F.silu, F.softplus, F.softshrink, F.logsigmoid, F.glu, torch.tanh, torch.relu,
)  # fmt: skip

# A function and its operands: a shape stands for a parameter. Its backward pass counts too.
SAMPLES = [
    (lambda x: [f(x) for f in ACTIVATIONS] + [x.sigmoid().logit()], MATRIX),
    (lambda x, w: F.prelu(x, w), IMAGE, (6,)),
    (lambda x: [x.squeeze(), x.squeeze(1), x.squeeze((0, 1)), x.view(6, 2, 2)], (2, 1, 12)),
    (lambda x: [*x.unbind(1), *x.split(2, 1), *x.split([1, 5], 1), *x.split(4, 1)], (5, 6, 4)),
    (lambda x: [*x.unsafe_split(3, 1), *x.unsafe_split_with_sizes([3, 3], 1)], MATRIX),
    (lambda x: [x.unfold(1, 3, 2), x[:, 1::2], x[2], x.repeat(2, 1, 3), x.t()], MATRIX),
    (lambda x: [x.diagonal(), x.as_strided((2, 2), (1, 2)), x.diag_embed()], MATRIX),
    (lambda x: aten._reshape_alias(x, (30,), (1,)), MATRIX),
    (lambda x: torch.view_as_real(torch.view_as_complex(x).conj() * 2), (5, 6, 2)),
    (lambda x: [torch.fft.irfft(torch.fft.fft(torch.fft.rfft(x)))], MATRIX),
    (lambda x, y: [torch.stack([x, y], 1), torch.cat([x, y], 1)], MATRIX, MATRIX),
    (lambda x, y: [x - y, x / y.exp()], MATRIX, MATRIX),
    (lambda x: [x.mean(), x.mean(0), x.mean((0, 2), True), x.sum(1), x.nansum(1)], (5, 6, 4)),
    (lambda x: [x.var(1), x.std(0), *torch.var_mean(x, 1), *torch.std_mean(x, 1)], (5, 6, 4)),
    (lambda x: [*x.max(1), *x.min(0), x.amax(1), x.logsumexp(1), x.norm(dim=1)], (5, 6, 4)),
    (lambda x: [x.softmax(1), x.log_softmax(0), x.cumsum(1), *x.sort(1), *x.topk(2)], (5, 6, 4)),
    (lambda x: [x.flip(1), x.roll(1, 2), x.tril(), F.pad(x, (0, 0, 1, -1), value=2)], (5, 6, 4)),
    (lambda x, i: [x.gather(1, i), x.scatter(1, i, 1.0)], MATRIX, ids(6, 5, 2)),
    (lambda x, i: x.scatter_add(1, i, x), MATRIX, ids(6, 5, 6)),
    (lambda x, i: x.scatter_reduce(1, i, x * 2, "sum"), MATRIX, ids(6, 5, 6)),
    (assigned, MATRIX, (5, 3)),
    (lambda x, y: x.slice_scatter(y, 1, 1, 4), MATRIX, (5, 3)),
    (lambda x, y: written(x, y, False), MATRIX, MATRIX),
    (lambda x, y: written(x, y, True), MATRIX, (8, 6)),
    (lambda x, i: [x[i], x[:, i], x[i, :, i], aten._unsafe_index(x, [i])], (5, 6, 4), ids(4, 3, 2)),
    (lambda x, y, i: aten._unsafe_index_put(x, [i], y, True), MATRIX, (8, 6), ids(5, 8)),
    (lambda x, y, i: [x.index_select(1, i), x.index_add(1, i, y)], MATRIX, (5, 8), ids(6, 8)),
    (lambda x, y, i: [x.index_copy(1, i, y), x.index_fill(1, i, 2)], MATRIX, (5, 3), ids(6, 3)),
    (lambda w, i: F.embedding(i, w, padding_idx=7), (11, 6), ids(11, 5, 4)),
    (lambda w, i: F.embedding(i, w), (24, 4), ids(24, 6, 8)),
    (lambda w, i: F.embedding(i, w, scale_grad_by_freq=True), (11, 6), ids(11, 5, 4)),
    (lambda x, w, i: F.cross_entropy(x @ w, i, ignore_index=7), MATRIX, (6, 258), ids(258, 5)),
    (
        lambda x, w, b, i: F.cross_entropy(F.linear(x, w, b).tanh() * 3, i * 9),
        *(MATRIX, (258, 6), (258,), ids(258, 5)),
    ),
    (lambda x, y, b: [torch.addmm(b, x, y, beta=2), x @ y], MATRIX, (6, 4), (4,)),
    (lambda x, y, b: [torch.baddbmm(b, x, y), x @ y], (3, 5, 6), (3, 6, 4), (5, 4)),
    (lambda x, y, b: [torch.addmv(b, x, y), x @ y, y @ y], MATRIX, (6,), (5,)),
    (lambda x, w, b: F.conv2d(x, w, b, padding=1), IMAGE, (5, 6, 3, 3), (5,)),
    (lambda x, w, b: F.conv2d(x, w, b, groups=2), IMAGE, (4, 3, 3, 3), (4,)),
    (lambda x, w: F.conv_transpose2d(x, w, stride=2), IMAGE, (6, 5, 2, 2)),
    (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        *((3, 8, 5, 8), (3, 2, 5, 8), (3, 2, 5, 8)),
    ),
    (
        lambda q, k, m: F.scaled_dot_product_attention(q, k, k, m.detach()),
        *((3, 5, 8, 8), (3, 5, 8, 8), (1, 5, 8, 8)),
    ),
    (lambda x, w, b: [F.layer_norm(x, (4,), w, b), F.rms_norm(x, (4,), w)], (5, 6, 4), (4,), (4,)),
    (lambda x, w, b: F.group_norm(x, 2, w, b), IMAGE, (6,), (6,)),
    (lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), IMAGE, (6,), (6,)),
    (lambda x, w, m: F.batch_norm(x, m, m.abs() + 1, w, w), IMAGE, (6,), torch.arange(6.0)),
    (lambda v, g: torch._weight_norm(v, g, 0), MATRIX, (5, 1)),
    *((resized(mode), shape) for mode, shape in product(("nearest", "nearest-exact"), SIGNALS)),
    (resized("linear"), (5, 6, 4)),
    (resized("bilinear"), IMAGE),
    (resized("bilinear", antialias=True), IMAGE),
    (resized("bicubic"), IMAGE),
    (resized("trilinear"), VOLUME),
    *((padded(mode), shape) for mode, shape in product(("reflect", "replicate"), SIGNALS)),
    (lambda x: [f(x, 2) for f in (F.avg_pool2d, F.max_pool2d, F.adaptive_max_pool2d)], IMAGE),
    (lambda x: [f(x, 2) for f in (F.avg_pool3d, F.max_pool3d, F.adaptive_max_pool3d)], VOLUME),
    (lambda x, y: [F.adaptive_avg_pool2d(x, 3), F.adaptive_avg_pool3d(y, 3)], IMAGE, VOLUME),
    (lambda x: [F.pixel_unshuffle(x, 2), F.unfold(x, 2)], IMAGE),
    (lambda x, grid: F.grid_sample(x, grid, align_corners=True), IMAGE, (5, 3, 3, 2)),
    (lambda x, grid: F.grid_sample(x, grid, align_corners=True), VOLUME, (3, 2, 2, 2, 3)),
    *((with_loss(loss), MATRIX, MATRIX) for loss in (*LOSSES, F.binary_cross_entropy_with_logits)),
    (
        lambda x, y, w: [F.nll_loss(x, y, w, ignore_index=2, reduction=r) for r in REDUCTIONS],
        *((10, 6), ids(6, 10), torch.arange(1.0, 7.0)),
    ),
    (lambda x, y: [F.nll_loss(x, y, reduction=r) for r in REDUCTIONS], IMAGE, ids(6, 5, 4, 4)),
    (lambda x: [F.dropout(x), torch.native_dropout(x, 0.5, True)[0]], MATRIX),
    (lambda x: x * torch.empty_like(x).uniform_() + torch.rand_like(x), MATRIX),
    (lambda x: [F.rrelu(x), F.rrelu(x, training=True), x.exp().multinomial(2)], MATRIX),
    (lambda x, y: [x @ y, x.permute(2, 0, 1), x.clamp(-1, 1)], (5, 6, 4), (4, 3)),
    (lambda x, y: [torch.cdist(x, y), torch.linalg.cross(x, y)], (5, 4, 3), (5, 4, 3)),
    (lambda x, y: [torch.bucketize(x, y), torch.vdot(x[0], y)], MATRIX, torch.arange(6.0)),
    (lambda x: aten._safe_softmax(x, 1, torch.float64), MATRIX),
    (lambda x, i: x.repeat_interleave(i, 0, output_size=10), MATRIX, ids(5, 5)),
    (lambda x, y, i: aten._index_put_impl_(x * 2, [i], y, True), MATRIX, (8, 6), ids(5, 8)),
    (lambda x, total: [x * total.clone(), total.add_(x.detach())], MATRIX, torch.ones(MATRIX)),
    (lambda x: torch.empty_strided((5, 6), (1, 5)).bool().any() | True, MATRIX),
    (torch._grouped_mm, (8, 12), (2, 12, 8), torch.tensor([3, 8]).int()),
    (lambda x: aten.slice(x, 0, 0, 99), MATRIX),
    (routed_matmul, (5, 6), ids(6, 5, 3), (6, 6, 4)),
    (lambda x, i, w: routed_matmul(x, i, w.mT), (12, 6), ids(3, 6, 2), (5, 4, 6)),
    *((lambda x, i: combine(dispatch(x, i, 4), i, 4), (n, 4), ids(4, 6, 2)) for n in (6, 12)),
    (lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True), *[(1, 1, 12, 8)] * 2),
    (int8_linear, (6, 8), (4,), ids(127, 4, 8).to(torch.int8), torch.linspace(0.5, 2, 4)),
]  # fmt: skip


def attending(backend):
    def attend(*operands):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*(t.bfloat16() for t in operands), is_causal=True)

    return attend


HEADS = (3, 4, 64, 64)
GPU_SAMPLES = [
    (attending(SDPBackend.FLASH_ATTENTION), HEADS, HEADS, HEADS),
    (attending(SDPBackend.EFFICIENT_ATTENTION), HEADS, HEADS, HEADS),
    (attending(SDPBackend.CUDNN_ATTENTION), HEADS, HEADS, HEADS),
    (lambda x, w: F.rms_norm(x, (4,), w), (5, 6, 4), (4,)),
    (lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), IMAGE, (6,), (6,)),
    (lambda x, h, w: torch.lstm_cell(x, (h, h), w, w), (5, 4), (5, 4), (16, 4)),
    (lambda x, h, w: torch.gru_cell(x, h, w, w), (5, 4), (5, 4), (12, 4)),
    (lambda w, i: F.embedding(i, w, padding_idx=7), (11, 6), ids(11, 5, 4)),
    (lambda w, i: F.embedding(i, w), (24, 4), ids(24, 64, 128)),
]
GPU_ONLY = re.compile(r"_thnn_fused|_fused_rms|cudnn_|_scaled_dot_product_(?!.*for_cpu)")


class Sample(nn.Module):
    def __init__(self, function, operands):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.ones(()))
        self.names = [f"operand{index}" for index in range(len(operands))]
        for name, operand in zip(self.names, operands, strict=True):
            if isinstance(operand, torch.Tensor):
                self.register_buffer(name, operand)
            else:
                self.register_parameter(name, nn.Parameter(torch.randn(operand)))

    def forward(self):
        results = self.function(*(getattr(self, name) for name in self.names))
        # The sine gives each element a gradient of its own.
        return self.scale * sum(t.abs().sin().sum() for t in real_results(results))


def real_results(results):
    return [t.abs() if t.is_complex() else t.float() for t in tensors_in(results, "").values()]


def sample_calls(function, *operands, device="cpu"):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No rule covers")
        calls = real_calls(Sample(function, operands).to(device))
        # A later call writes to the buffer that a snapshot reads.
        return [
            (c, op, made if c.kind == "snapshot" else read, made) for c, op, read, made in calls
        ]


_GUESSES = {
    "int": 1, "Optional[int]": 1, "List[int]": [1], "Optional[List[int]]": [1], "float": 0.5,
    "number": 2, "Optional[number]": 2, "bool": False,
}  # fmt: skip
_OPERANDS = (
    lambda: torch.rand(5, 6, 4),
    lambda: torch.randint(1, 4, (5, 6, 4)),
    lambda: torch.rand(5, 6, 4) < 0.5,
)


def guessed_calls(kind):
    """Calls made from the op's signature alone, so that a new plain op needs no sample."""
    for op, operand in product(overloads(kind), _OPERANDS):
        own = schema(op)
        types = {
            name: type_
            for name, type_ in zip(own.arguments, own.types, strict=True)
            if name not in own.defaults or name in ("dim", "dims")
        }
        if own.written or not set(types.values()) <= {"Tensor", *_GUESSES}:
            continue
        fixed = {name: _GUESSES[type_] for name, type_ in types.items() if type_ != "Tensor"}
        fixed |= {name: [5, 6] for name in fixed if name == "size"}
        names = [name for name in types if name not in fixed]
        operands = [operand() for _ in names]

        def function(*tensors, op=op, names=names, fixed=fixed):
            return op(**dict(zip(names, tensors, strict=True)), **fixed)

        try:
            function(*operands)
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue
        if found := [c for c in sample_calls(function, *operands) if c[0].kind == kind]:
            return found
    return []
