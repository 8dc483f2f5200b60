"""Which kernel a runtime runs for an op, and the rates that this kernel reaches on the device."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from meshplan.schemas.graph import DTYPE_BYTES, DType, Graph, Op, Tensor, Variant
from meshplan.schemas.request import Request
from meshplan.schemas.rule import Shape
from meshplan.schemas.runtime import AttentionKernel
from meshplan.simulator.cost.dense import (
    Attention,
    attention_of,
    diagonal_flops,
    is_dense,
    matmul_of,
    matmul_padding,
    whole_tiles,
)
from meshplan.simulator.cost.layouts import local_shape
from meshplan.simulator.cost.strategies import Strategy

# The fast matmul kernels load this much at once, so every row must start at a multiple of it.
VECTOR_BYTES = 16
# The head for which a device states its attention_efficiency, and the widest that cuDNN takes.
USUAL_HEAD, WIDEST_CUDNN_HEAD = 128, 256
# The memory-efficient kernel makes each float32 product of this many in TF32.
TF32_PRODUCTS = 3

_HALVES = ("bfloat16", "float16")
MATMULS = frozenset({"mm", "addmm", "bmm", "baddbmm"})
_CONVOLUTIONS = frozenset({"convolution", "convolution_backward"})
_EFFICIENT_ATTENTION = frozenset(
    {"_scaled_dot_product_efficient_attention", "_scaled_dot_product_efficient_attention_backward"}
)
_PER_CHANNEL = frozenset({
    "native_batch_norm", "native_batch_norm_backward", "cudnn_batch_norm",
    "cudnn_batch_norm_backward", "max_pool2d_with_indices", "max_pool2d_with_indices_backward",
    "avg_pool2d", "avg_pool2d_backward",
})  # fmt: skip
# They reduce along a dim, although their operands all have one shape.
_ROW_WISE = frozenset({
    "_softmax", "_safe_softmax", "_log_softmax", "_softmax_backward_data",
    "_log_softmax_backward_data", "cumsum", "sort",
})  # fmt: skip


class Rates(NamedTuple):
    """How a kernel works through an op. `copies` is how often it first rewrites its operands."""

    compute_s: float
    bytes_per_s: float
    copies: int = 0


class KernelRates:
    """The kernels of one request's runtime on its devices."""

    def __init__(self, request: Request) -> None:
        self._devices, self._kernels = request.devices, request.runtime.kernels
        self._mesh, self._request = request.mesh, request
        self.counts_alignment = self._kernels.misaligned_matmul != 1

    def row_dims(self, graph: Graph, op: Op) -> tuple[int, ...]:
        """The contiguous dim of a matmul's two factors and its result, if alignment counts."""
        if op.kind not in MATMULS or not self.counts_alignment:
            return ()
        return tuple([_row_dim(graph, name) for name in (op.inputs + op.outputs)[-3:]])

    def of(self, graph: Graph, op: Op, strategy: Strategy, flops: float, is_fused: bool) -> Rates:
        """For the busiest rank, which has `flops` of the op."""
        kernels, bandwidth = self._kernels, self._devices.memory_bandwidth_bytes_per_s
        tensors = [graph.tensor_by_name[name] for name in op.inputs + op.outputs]
        if attention := attention_of(op):
            query = local_shape(tensors[0].shape, strategy[0], self._mesh)
            flops = self._attention_flops(attention, query, _keys(tensors), flops)
            return Rates(flops / self._attention_rate(graph, op, tensors[0]), bandwidth)
        rate = self._dense_rate(graph, op)
        if op.kind in _CONVOLUTIONS:
            copies = int(kernels.convolution_transposes)
            return Rates(flops / (rate * kernels.convolution), bandwidth, copies)
        # A product with a vector is streamed, not tiled.
        if not is_dense(graph, op):
            rate = rate_of(self._devices.flops_per_s, graph, op)
            return Rates(flops / rate, bandwidth * (1 if is_fused else self._light(op, tensors)))
        if matmul := matmul_of(graph.rule_of(op)):
            result = local_shape(tensors[-1].shape, strategy[-1], self._mesh)
            flops *= matmul_padding(matmul, result, self._devices.matmul_tile)
        rows = zip(tensors[-3:], strategy[-3:], self.row_dims(graph, op), strict=False)
        aligned = self._aligned(
            (tensor, size)
            for tensor, layout, dim in rows
            for shape in (tensor.shape, local_shape(tensor.shape, layout, self._mesh))
            for size in shape[dim:][:1]
        )
        return Rates(flops / (rate * kernels.matmul * aligned), bandwidth)

    def of_pieces(self, graph: Graph, op: Op, strategy: Strategy, variant: Variant) -> float:
        """The FLOP/s of a variant, whose pieces are multiplied by the matrices that they reread."""
        names = op.inputs + op.outputs
        aligned = self._aligned(
            (tensor, size)
            for index in variant.rereads
            if len((tensor := graph.tensor_by_name[names[index]]).shape) == 2
            for size in tensor.shape + local_shape(tensor.shape, strategy[index], self._mesh)
        )
        return self._dense_rate(graph, op) * self._kernels.matmul * aligned

    def _dense_rate(self, graph: Graph, op: Op) -> float:
        tf32_rate = uses_tf32(self._request, graph, op) and self._devices.tf32_flops_per_s
        return tf32_rate or rate_of(self._devices.flops_per_s, graph, op)

    def _aligned(self, rows: Iterable[tuple[Tensor, int]]) -> float:
        """Each halving of the alignment costs one factor. Off the matrix units it costs nothing."""
        widths = (
            math.gcd(size * DTYPE_BYTES[tensor.dtype], VECTOR_BYTES)
            for tensor, size in rows
            if tensor.dtype in _HALVES or self._request.options.tf32
        )
        halvings = math.log2(VECTOR_BYTES / min(widths, default=VECTOR_BYTES))
        return float(self._kernels.misaligned_matmul ** (halvings / math.log2(VECTOR_BYTES / 2)))

    def _light(self, op: Op, tensors: list[Tensor]) -> float:
        """The share of the bandwidth. Only like operands are read as vectors; a mask may differ."""
        if op.kind in _PER_CHANNEL:
            return self._kernels.per_channel
        sizes = {tensor.elements for tensor in tensors} - {1}
        dtypes = {t.dtype for t in tensors[: len(op.inputs)] if t.elements > 1} - {"bool"}
        is_plain = len(sizes) <= 1 and len(dtypes) <= 1 and op.kind not in _ROW_WISE
        is_tuned = op.kind == "fused" or op.phase == "optimizer"
        return 1 if is_plain or is_tuned else self._kernels.unvectorized

    def _attention_flops(
        self, attention: Attention, query: Shape, keys: int, flops: float
    ) -> float:
        """With what whole tiles and the softmax add."""
        tile, softmax = self._devices.matmul_tile, self._kernels.softmax_width
        flops += diagonal_flops(attention, query, tile)
        if self._kernels.attention and len(query) == 4 and all(query):
            flops *= whole_tiles(query[2], tile) * whole_tiles(keys, tile)
            flops *= (1 + softmax / query[3]) / (1 + softmax / USUAL_HEAD)
        return flops

    def _attention_rate(self, graph: Graph, op: Op, query: Tensor) -> float:
        devices, shares = self._devices, self._kernels.attention
        rate = rate_of(devices.flops_per_s, graph, op)
        if not shares:
            return rate * devices.attention_efficiency
        if query.dtype == "float32" and devices.tf32_flops_per_s:
            rate = devices.tf32_flops_per_s / TF32_PRODUCTS
        takers = (shares[kernel] for kernel in _attention_kernels(op, query) if kernel in shares)
        return rate * devices.attention_efficiency * next(takers, min(shares.values()))


def rate_of(flops_per_s: Mapping[DType, float], graph: Graph, op: Op) -> float:
    """The rate for the dtype of the op's first operand; the lowest, if that is not listed."""
    operands = op.inputs + op.outputs
    rate = flops_per_s.get(graph.tensor_by_name[operands[0]].dtype) if operands else None
    return rate or min(flops_per_s.values())


def uses_tf32(request: Request, graph: Graph, op: Op) -> bool:
    """Whether a dense op runs in TF32. In PyTorch convolutions do, and matmuls if asked."""
    if not request.devices.tf32_flops_per_s:
        return False
    is_float32 = bool(op.inputs) and graph.tensor_by_name[op.inputs[0]].dtype == "float32"
    return is_float32 and (request.options.tf32 or op.kind in _CONVOLUTIONS)


def _attention_kernels(op: Op, query: Tensor) -> tuple[AttentionKernel, ...]:
    """Those that take the op, in PyTorch's order of preference.

    A capture without a GPU names flash or efficient, since one graph serves all devices.
    """
    if query.dtype not in _HALVES:
        return ("efficient",)
    others: tuple[AttentionKernel, ...] = ("flash", "efficient")
    others = others[op.kind in _EFFICIENT_ATTENTION :]
    head = math.prod(query.shape[3:])
    return ("cudnn", *others) if head <= WIDEST_CUDNN_HEAD else others


def _keys(operands: list[Tensor]) -> int:
    """The keys' length, from the third operand: the values in forward, and the keys in backward."""
    return math.prod(operands[:3][-1].shape[2:3]) or 1


def _row_dim(graph: Graph, name: str) -> int:
    """The last dim, unless the operand is a transposed view."""
    if (base := graph.base_of_view.get(name)) is None:
        return -1
    shape, last = graph.tensor_by_name[name].shape, graph.tensor_by_name[base].shape[-1:]
    return -2 if last == shape[-2:-1] and last != shape[-1:] else -1
