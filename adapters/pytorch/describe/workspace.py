"""The memory that a kernel takes while it runs, beyond its results.

The CPU's figures follow the allocations that the profiler shows for each kernel. CUDA's follow
from how its kernels work; cuBLAS's workspace and the allocator's rounding are left to the reserve.
An ATen op that the table lacks gets room for one copy of its operands on the CPU.
"""

from collections.abc import Callable

import torch

from meshplan.adapters.ops import rules
from meshplan.adapters.ops.calls import DEQUANTIZE, INT8_MATMUL
from meshplan.adapters.pytorch import routed
from meshplan.adapters.pytorch.describe.convolution_workspace import cpu_convolution_bytes
from meshplan.adapters.pytorch.describe.linalg_workspace import LINALG_KERNELS
from meshplan.adapters.pytorch.describe.rules import entry_for
from meshplan.adapters.pytorch.fused import Fused, inner_shape
from meshplan.adapters.pytorch.kernels import OnCopies, backward_hook
from meshplan.adapters.pytorch.program import GENERATOR_STATE_BYTES, OpCall, SsaValue
from meshplan.adapters.pytorch.quantized.products import FOUR_BIT
from meshplan.adapters.pytorch.settings import CaptureSettings, Cpu

NUMBER_BYTES = 16
"""A CPU kernel holds a Python number as a tensor, and again in its operand's dtype."""
_FLOAT_BYTES, _INDEX_BYTES = 4, 8
_FEW_INDICES = 3072
"""Up to here CUDA sums an embedding's gradient without sorting."""
_SMALL_IMAGE_SIDES = 128
"""A result whose height and width sum to no more is resampled in channels-last copies."""
_PANEL_ROWS, _PANEL_COLUMNS, _PANEL_DEPTH, _PANEL_SCRATCH_BYTES = 256, 64, 32, 16 * 1024
_LONG_ROW = 2048
_SORT_INDICES = 6
"""Per element that is sorted: keys and places, twice over, and what the sort is given."""
_NEED_CONTIGUOUS = (
    "_softmax", "_log_softmax", "native_layer_norm", "native_group_norm", "nll_loss", "embedding",
    "max_pool", "avg_pool", "_adaptive_avg_pool", "adaptive_max_pool", "upsample", "reflection_pad",
    "replication_pad", "index_select", "im2col", "col2im", "histc", "_weight_norm", "_upsample",
    "tril", "triu", "searchsorted", "bucketize", "_cdist", "grid_sampler", "pixel_",
    "masked_scatter", "log_sigmoid", "rrelu",
)  # fmt: skip
"""Prefixes of the ops that first copy an input that is not contiguous."""
_NEVER_CHANNELS_LAST = (
    "_softmax", "_log_softmax", "native_layer", "embed", "im2col", "tril", "triu", "searchsorted",
    "bucketize", "_cdist", "masked_scatter", "log_sigmoid", "rrelu",
)  # fmt: skip
"""Those of them that copy a channels-last image too."""


def workspace_bytes(call: OpCall, settings: CaptureSettings) -> int:
    if call.kind in (routed.MATMUL, routed.OUTER):
        return _SORT_INDICES * _INDEX_BYTES * int(call.get("experts").elements)
    if call.kind == DEQUANTIZE:
        return _dequantizing_bytes(call, settings.target)
    if call.kind == INT8_MATMUL:
        return _int8_matmul_bytes(call, settings.target)
    if isinstance(call.kernel, Fused):
        return call.kernel.workspace_bytes(inner_shape(call)) + NUMBER_BYTES
    if call.kernel is backward_hook:  # the copies that the hook is given, and what it returns
        return 2 * sum(value.size_bytes for value in call.inputs) + NUMBER_BYTES
    if settings.target == "cuda":
        return _copied_bytes(call) + _cuda_bytes(call)
    own = _resampling if "upsample" in call.kind else _CPU_KERNELS.get(call.kind)
    if own is None and _is_unknown(call):
        own = _unknown
    total = _copied_bytes(call) + _promoted_bytes(call) + (own(call, settings.cpu) if own else 0)
    return max(total, GENERATOR_STATE_BYTES) if call.random else total


def _dequantizing_bytes(call: OpCall, target: str) -> int:
    """The scales as floats. The CPU also multiplies halves by them in two copies of floats."""
    scheme, scales = call.get("scheme"), call.inputs[1]
    if scheme == "int8":
        return (
            scales.size_bytes + NUMBER_BYTES + (target == "cpu") * 2 * _as_floats(call.outputs[0])
        )
    return _FLOAT_BYTES * scales.elements if scheme in FOUR_BIT and len(call.inputs) > 2 else 0


def _int8_matmul_bytes(call: OpCall, target: str) -> int:
    """At first the rows in float16, their magnitudes and a mask; or later the rows in int8, and the
    result in int32 and in float16. The CPU takes both through floats. Outliers are taken to be few.
    """
    rows, result = call.inputs[0].elements, call.outputs[0].elements
    if target == "cuda":
        return max(6 * rows, rows + 6 * result)
    return max(16 * rows, rows + 16 * result)


def _is_unknown(call: OpCall) -> bool:
    return call.op is not None and call.op.namespace == "aten" and entry_for(call) is None


def _unknown(call: OpCall, cpu: Cpu) -> int:
    """A rare kernel is often made of others. It is given room to copy every operand once."""
    return sum(value.size_bytes for value in call.inputs + call.outputs) + NUMBER_BYTES


def _copied_bytes(call: OpCall) -> int:
    if call.kind in ("max", "min") and len(call.inputs) == len(call.outputs) == 1:  # of everything
        return 0 if call.inputs[0].is_contiguous else call.inputs[0].size_bytes
    if call.kind.startswith(_NEED_CONTIGUOUS):
        is_image = not call.kind.startswith(_NEVER_CHANNELS_LAST)
        return sum(
            value.size_bytes
            for name, value in call.operands
            if not (value.is_contiguous or name == "weight" or (is_image and _all_last(call)))
        )
    if call.kind in ("mm", "addmm", "bmm", "baddbmm"):
        return sum(value.size_bytes for value in call.inputs[-2:] if not _suits_blas(value))
    return 0


def _all_last(call: OpCall) -> bool:
    images = [value for value in call.inputs if value.rank > 3]
    return bool(images) and all(image.is_channels_last for image in images)


def _suits_blas(matrix: SsaValue) -> bool:
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride[-2:]
    by_rows = (across == 1 or columns == 1) and (down >= columns or rows == 1)
    return by_rows or ((down == 1 or rows == 1) and (across >= rows or columns == 1))


def _cuda_bytes(call: OpCall) -> int:
    if call.kind.endswith("attention_backward"):
        query, key = call.get("query"), call.get("key")
        groups = query.shape[1] // key.shape[1]
        # The query's gradient is summed in float32. Those of grouped keys are made per query head.
        sums = _FLOAT_BYTES * (query.elements + query.elements // query.shape[-1])
        return int(sums + (2 * groups * key.size_bytes if groups > 1 else 0))
    if call.kind.startswith("convolution"):
        # cuDNN's tensor-core kernels work on channels-last copies.
        operands = [value for value in call.inputs + call.outputs[:1] if value.rank > 2]
        return sum(value.size_bytes for value in operands[:3] if not value.is_channels_last)
    if call.kind == "_softmax_backward_data":  # it first multiplies its two inputs
        return call.inputs[0].size_bytes
    if call.kind == "embedding_dense_backward" and call.get("indices").elements > _FEW_INDICES:
        # Sorted indices, and a float32 partial sum for each run of equal ones.
        rows, gradient = call.get("indices").elements, call.get("grad_output")
        runs = min(rows, call.get("num_weights")) + rows // 10
        return int(6 * _INDEX_BYTES * rows + _FLOAT_BYTES * runs * gradient.shape[-1])
    if call.kind == "sort":
        return 2 * sum(value.size_bytes for value in call.outputs)
    return 0


def _promoted_bytes(call: OpCall) -> int:
    """The CPU computes in one dtype, so it first converts each operand that has another."""
    entry = entry_for(call)
    if entry is None or entry.rule is not rules.elementwise or not call.inputs or not call.outputs:
        return 0
    if call.op is None or call.kind in ("_to_copy", "clone"):
        return 0
    numbers = sum(isinstance(given, int | float) for given in call.arguments.values())
    operands = [v for name, v in call.operands if name not in ("mask", "condition")]
    common = call.outputs[0].dtype
    if common == torch.bool and operands:  # a comparison
        common = max((v.dtype for v in operands), key=lambda t: (t.is_floating_point, t.itemsize))
    converted = sum(v.elements for v in operands if v.dtype != common) * common.itemsize
    copy = call.outputs[0].size_bytes if isinstance(call.kernel, OnCopies) and converted else 0
    return numbers * NUMBER_BYTES + converted + copy


def _attention(call: OpCall, cpu: Cpu) -> int:
    """Each thread works on one tile of the scores."""
    query, key = call.get("query"), call.get("key")
    length, width = query.shape[2:]
    rows = min(length, 256 if length >= 768 else 64 if length >= 192 else 32)
    tile = rows * min(key.shape[2], 512)
    is_half = query.dtype.itemsize < _FLOAT_BYTES
    item_bytes = max(query.dtype.itemsize, _FLOAT_BYTES)
    if not call.kind.endswith("backward"):
        per_thread = item_bytes * (tile + rows * (2 + width)) + is_half * 2 * tile
        packed = is_half * (key.size_bytes + call.get("value").size_bytes)
        return int(cpu.threads * per_thread + packed)
    per_thread = item_bytes * (2 * tile + rows) + is_half * 4 * tile
    gradient = call.get("grad_out")
    by_position = gradient.is_dense and gradient.order[:3] == [0, 2, 1]
    sums = is_half * _FLOAT_BYTES * sum(value.elements for value in call.outputs)
    return int(cpu.threads * per_thread + sums + (0 if by_position else gradient.size_bytes))


def _reduction(call: OpCall, cpu: Cpu) -> int:
    source, result = call.inputs[0], call.outputs[0]
    is_half_mean = call.kind == "mean" and source.dtype.itemsize < _FLOAT_BYTES
    if is_half_mean:
        converted = _FLOAT_BYTES * (source.elements + result.elements)
    else:
        converted = source.elements * result.dtype.itemsize * (source.dtype != result.dtype)
    return converted + max(NUMBER_BYTES, cpu.threads * _INDEX_BYTES * (result.elements == 1))


def _per_channel(floats: int) -> Callable[[OpCall, Cpu], int]:
    def size_bytes(call: OpCall, cpu: Cpu) -> int:
        source = call.get("input")
        return int(floats * max(source.dtype.itemsize, _FLOAT_BYTES) * source.shape[1])

    return size_bytes


def _layer_norm_backward(call: OpCall, cpu: Cpu) -> int:
    """Each thread sums its own gradients of the weight and the bias."""
    largest = max((value.size_bytes for value in call.results[1:] if value), default=0)
    return cpu.threads * 2 * largest


def _batch_norm_backward(call: OpCall, cpu: Cpu) -> int:
    """The input's gradient is allocated twice."""
    return int(call.get("input").size_bytes)


def _group_norm(call: OpCall, cpu: Cpu) -> int:
    return _per_channel(2 * max(call.get("N"), cpu.threads) + 2)(call, cpu)


def _resampling(call: OpCall, cpu: Cpu) -> int:
    """Tables of up to four indices and weights per position along each side, and a packed copy."""
    sides = max(sum(value.shape[2:]) for value in call.inputs + call.outputs)
    source, result = call.inputs[0], call.outputs[0]
    is_packed = call.kind == "upsample_bicubic2d_backward" and not source.is_contiguous
    weight_bytes = max(source.dtype.itemsize, _FLOAT_BYTES)
    total = 4 * (_INDEX_BYTES + weight_bytes) * sides + is_packed * source.size_bytes
    if call.kind.endswith("_aa_backward") and not source.is_contiguous:
        total += source.size_bytes + result.size_bytes
    if call.kind.endswith("backward"):
        is_half = source.dtype.itemsize < _FLOAT_BYTES  # Each thread sums an image in floats.
        return total + is_half * cpu.threads * _FLOAT_BYTES * result.elements // result.shape[0]
    if call.kind.endswith("_aa"):  # It resizes the rows first.
        return total + source.size_bytes // source.shape[-1] * result.shape[-1]
    is_small = source.rank == 4 and sum(result.shape[2:]) <= _SMALL_IMAGE_SIDES
    is_converted = is_small and "cubic" not in call.kind and not source.is_channels_last
    return total + is_converted * (source.size_bytes + result.size_bytes)


def _fourier(call: OpCall, cpu: Cpu) -> int:
    """The dims that are transformed are first moved to the end, and over several dims the inverse
    of a real transform is a complex one and then a real one."""
    source, dims = call.inputs[0], call.get("dim")
    if call.kind == "_fft_c2r" and len(dims) > 1:
        return 3 * source.size_bytes
    is_last = sorted(dims) == list(range(source.rank - len(dims), source.rank))
    return 0 if is_last and source.is_contiguous else source.size_bytes


def _columns(call: OpCall, cpu: Cpu) -> int:
    """`im2col` and `col2im` make their result by resizing a tensor like their input."""
    return call.inputs[0].size_bytes


def _sorted_membership(call: OpCall, cpu: Cpu) -> int:
    """`isin` joins both tensors and sorts them, with several tensors of places."""
    elements = sum(value.elements for value in call.inputs)
    return int(_SORT_INDICES * _INDEX_BYTES * elements)


def _masked_selection(call: OpCall, cpu: Cpu) -> int:
    """The mask as places, their running sum, what is selected and the zeros that pad it."""
    source = call.inputs[0]
    return 2 * (_INDEX_BYTES * source.elements + source.size_bytes) + NUMBER_BYTES


def _copies(count: int) -> Callable[[OpCall, Cpu], int]:
    """A kernel that holds so many tensors like its largest input, and one like its results."""
    return lambda call, cpu: (
        count * max(value.size_bytes for value in call.inputs)
        + sum(value.size_bytes for value in call.outputs)
        + NUMBER_BYTES
    )


def _unreduced(copies: int) -> Callable[[OpCall, Cpu], int]:
    """A loss that is computed element by element, and then reduced; halves through floats."""

    def size_bytes(call: OpCall, cpu: Cpu) -> int:
        largest = max(call.inputs, key=lambda value: value.size_bytes)
        return copies * largest.size_bytes + _as_floats(largest) + NUMBER_BYTES

    return size_bytes


def _as_floats(value: SsaValue) -> int:
    """The copy in which a kernel sums a tensor of halves."""
    is_half = value.dtype.is_floating_point and value.dtype.itemsize < _FLOAT_BYTES
    return is_half * _FLOAT_BYTES * value.elements


def _scattered(call: OpCall, cpu: Cpu) -> int:
    return _as_floats(call.outputs[0])


def _matmul(call: OpCall, cpu: Cpu) -> int:
    if not _as_floats(call.outputs[0]):
        return 0
    left, right = call.inputs[-2:]
    (rows, depth), columns = left.shape[-2:], right.shape[-1] if right.rank > 1 else 1
    turned = is_turned(left), is_turned(right)
    return panel_bytes(rows, depth, columns, turned, left.dtype.itemsize, cpu)


def is_turned(matrix: SsaValue) -> bool:
    """Whether it lies in memory otherwise than row after row."""
    return not matrix.is_contiguous or 1 in matrix.shape[-2:] or matrix.rank < 2


def panel_bytes(
    rows: int, depth: int, columns: int, turned: tuple[bool, bool], item_bytes: int, cpu: Cpu
) -> int:
    """oneDNN multiplies halves: each thread packs a panel of the right operand, and sums in floats.

    It packs some rows of the left one too, if either is turned or the rows are long.
    """
    sums = _FLOAT_BYTES * min(rows, _PANEL_ROWS) * _PANEL_COLUMNS
    packed_rows = rows + columns
    if not turned[0] and depth < _LONG_ROW:
        packed_rows = turned[1] * (rows + min(columns, _PANEL_DEPTH))
    width = min(packed_rows, _PANEL_ROWS) + _PANEL_COLUMNS
    panels = width * (depth + -depth % _PANEL_DEPTH) * item_bytes
    return cpu.threads * (sums + panels + _PANEL_SCRATCH_BYTES)


_CPU_KERNELS: dict[str, Callable[[OpCall, Cpu], int]] = {
    "convolution": cpu_convolution_bytes,
    "convolution_backward": cpu_convolution_bytes,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention,
    "native_layer_norm_backward": _layer_norm_backward,
    "native_batch_norm": _per_channel(2),
    "native_batch_norm_backward": _batch_norm_backward,
    "native_group_norm": _group_norm,
    "native_group_norm_backward": _group_norm,
    "sort": lambda call, cpu: (
        _INDEX_BYTES * call.inputs[0].shape[call.get("dim")] if call.inputs[0].rank else 0
    ),
    "histc": lambda call, cpu: (cpu.threads + 2) * call.outputs[0].size_bytes + NUMBER_BYTES,
    "roll": lambda call, cpu: call.outputs[0].size_bytes * min(len(call.get("shifts")) - 1, 2),
    "repeat": lambda call, cpu: 4 * _INDEX_BYTES * call.outputs[0].rank,
    **dict.fromkeys(("_fft_r2c", "_fft_c2r", "_fft_c2c"), _fourier),
    **dict.fromkeys(("im2col", "col2im"), _columns),
    **dict.fromkeys(("logsumexp", "median", "isinf", "searchsorted"), _copies(1)),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "index_add"), _scattered),
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm", "mv", "addmv"), _matmul),
    **dict.fromkeys(("sum", "mean", "cumsum", "linalg_vector_norm", "norm"), _reduction),
    # Each thread keeps a count, a mean and a sum of squares.
    **dict.fromkeys(("std", "var", "std_mean", "var_mean"), lambda call, cpu: 32 * cpu.threads),
    **dict.fromkeys(("soft_margin_loss_backward", "nanmedian", "multinomial"), _copies(2)),
    **LINALG_KERNELS,
    "kthvalue": lambda call, cpu: (
        call.inputs[0].size_bytes + _INDEX_BYTES * call.inputs[0].elements
    ),
    "abs": lambda call, cpu: call.inputs[0].dtype.is_complex * call.inputs[0].size_bytes,
    "scatter_reduce": lambda call, cpu: _copies(2)(call, cpu) + _scattered(call, cpu),
    "masked_scatter_backward": _masked_selection,
    "binary_cross_entropy_backward": lambda call, cpu: NUMBER_BYTES,
    "_euclidean_dist": _copies(4),
    "_trilinear": _copies(3),
    "affine_grid_generator": lambda call, cpu: 4 * call.outputs[0].size_bytes,
    "unfold_backward": lambda call, cpu: _INDEX_BYTES * sum(call.outputs[0].shape),
    "isin": _sorted_membership,
    **dict.fromkeys(("soft_margin_loss", "mse_loss", "smooth_l1_loss"), _unreduced(1)),
    **dict.fromkeys(("huber_loss", "binary_cross_entropy"), _unreduced(1)),
    "binary_cross_entropy_with_logits": _unreduced(3),
}
