"""What is known of each op. A new op is one name, or one line, in `_ROWS`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from meshplan.adapters.ops import costs, rules
from meshplan.adapters.ops.calls import (
    CHUNKED_LOSS,
    COMBINE,
    DEQUANTIZE,
    DISPATCH,
    INT8_MATMUL,
    ROUTED_MATMUL,
    ROUTED_OUTER,
    CallLike,
)
from meshplan.adapters.ops.rules import along, elementwise, pattern, reduction, whole


@dataclass(frozen=True)
class Entry:
    """A row of the table: how a family of ops is sharded and priced."""

    rule: rules.RuleMaker
    flops: Callable[[CallLike], float] = costs.element_flops
    moved_bytes: Callable[[CallLike], int] = costs.operand_bytes
    linear: tuple[str, ...] = ()
    """Sets of arguments, each joined by spaces, through which a partial sum passes."""
    addend: str | None = None
    on_shards: Literal["rescale", "mask", "route", "exchange", "merge"] | None = None
    """What a runtime must add to the kernel: a mean's divisor is that of the whole tensor,
    indices outside a shard of the vocabulary, or of the experts, count for nothing, a softmax
    needs the sums of the other shards, and a part of attention's queries runs in pieces."""
    inexact_rule: rules.RuleMaker | None = None
    """A rule with more splits, for a capture that need not keep eager's bits."""


def _view(rule: rules.RuleMaker) -> Entry:
    return Entry(rule, costs.no_flops)


def _linear(rule: rules.RuleMaker, *sets: str) -> Entry:
    return Entry(rule, costs.result_flops, linear=sets)


def _matmul(results: str, addend: str | None = None, **inputs: str) -> Entry:
    return Entry(pattern(results, **inputs), costs.matmul_flops, addend=addend)


def _lookup(rule: rules.RuleMaker, on_shards: Literal["mask"] | None = None) -> Entry:
    return Entry(rule, costs.result_flops, costs.lookup_bytes, on_shards=on_shards)


def _with_backward(names: str) -> str:
    return " ".join(f"{name} {name}_backward" for name in names.split())


def _spatial(dims: int, names: str) -> dict[str, Entry]:
    return {_with_backward(names.replace("#", f"{dims}d")): Entry(along(last=dims))}


_SPATIAL = """
    avg_pool# _adaptive_avg_pool# adaptive_max_pool# max_pool#_with_indices upsample_nearest#
    _upsample_nearest_exact#
"""
_ELEMENTWISE = """
    abs acos acosh addcdiv addcmul angle asin asinh atan atan2 atanh bitwise_and
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil celu clamp
    clamp_max clamp_min copysign cos cosh digamma eq erf erfc erfinv exp exp2 expm1 floor
    floor_divide fmax fmin fmod frac ge gt hypot isinf isnan isneginf isposinf le lerp lgamma log
    log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor lt masked_fill
    maximum minimum nan_to_num ne pow reciprocal relu remainder round rsqrt rsub sgn sign signbit
    sin sinc sinh sqrt tan trunc where xlogy
""" + _with_backward("""
    elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logit mish sigmoid silu softplus
    softshrink tanh threshold
""")
_GROUP_NORM = dict.fromkeys(("input", "grad_out", "mean", "rstd"), "n *")
_SAMPLER = dict.fromkeys(("input", "grid", "grad_output"), "n *")
ELEMENTWISE = Entry(elementwise)

_ROWS: dict[str, Entry] = {
    # Views
    "view _unsafe_view _reshape_alias squeeze unsqueeze": _view(rules.reshape),
    "t transpose permute": _view(rules.permute),
    "expand _conj _neg_view": _view(elementwise),
    "slice": _view(along("dim")),
    "select unbind": _view(rules.select),
    "split split_with_sizes unsafe_split unsafe_split_with_sizes": _view(rules.parts),
    "unfold": _view(rules.windows),
    "view_as_real": _view(pattern("... _", self="...")),
    "view_as_complex": _view(pattern("...", self="... _")),
    "strided_view diagonal": _view(whole),
    # New tensors
    "empty": Entry(elementwise, costs.no_flops, lambda call: 0),
    "full scalar_tensor rand randn randint random_mask": Entry(elementwise),
    "arange linspace logspace eye randperm empty_strided tril_indices triu_indices": Entry(whole),
    "incoming_gradient": Entry(elementwise, costs.no_flops, lambda call: 0),
    # Element by element
    _ELEMENTWISE: ELEMENTWISE,
    "add sub": _linear(elementwise, "self other"),
    "mul": _linear(elementwise, "self", "other"),
    "div neg clone _to_copy": _linear(elementwise, "self"),
    "copy_as": _linear(elementwise, "source"),
    "snapshot write_back complex polar native_dropout native_dropout_backward": Entry(elementwise),
    "bernoulli uniform normal exponential rand_like randn_like randint_like": Entry(elementwise),
    "log_sigmoid_forward log_sigmoid_backward _prelu_kernel": Entry(elementwise),
    "_prelu_kernel_backward rrelu_with_noise rrelu_with_noise_backward": Entry(elementwise),
    "bucketize": Entry(pattern("...", self="...")),
    "isin": Entry(pattern("...", elements="...")),
    # Along some dims
    "sum nansum": Entry(reduction(sums=True), linear=("self",)),
    "mean": Entry(reduction(sums=True), linear=("self",), on_shards="rescale"),
    "amax amin max min argmax argmin any all prod logsumexp median": Entry(reduction(sums=False)),
    "var std var_mean std_mean linalg_vector_norm norm aminmax": Entry(reduction(sums=False)),
    "_softmax _log_softmax _safe_softmax": Entry(along("dim")),
    "_softmax_backward_data _log_softmax_backward_data": Entry(along("dim")),
    "cumsum cumprod cummax cummin logcumsumexp sort topk glu glu_backward": Entry(along("dim")),
    "scatter scatter_add scatter_reduce _fft_r2c _fft_c2r _fft_c2c": Entry(along("dim")),
    "linalg_cross": Entry(along("dim")),
    "_cdist_forward _cdist_backward": Entry(along(last=2)),
    "_thnn_fused_lstm_cell _thnn_fused_lstm_cell_backward_impl": Entry(whole),
    "_thnn_fused_gru_cell _thnn_fused_gru_cell_backward": Entry(whole),
    "flip roll": _linear(along("dims"), "self"),
    "tril triu": Entry(along(last=2)),
    "slice_backward": replace(_linear(along("dim"), "grad_output"), inexact_rule=rules.unslice),
    "select_backward": _linear(rules.select, "grad_output"),
    "assign": _linear(along("dim"), "base source"),
    "slice_scatter": _linear(along("dim"), "self src"),
    "cat": _linear(rules.parts, "tensors"),
    "stack": _linear(rules.select, "tensors"),
    "repeat": _linear(rules.repeat, "self"),
    "unfold_backward": _linear(rules.windows, "grad_in"),
    "constant_pad_nd": Entry(rules.pad),
    _with_backward("reflection_pad1d reflection_pad2d reflection_pad3d"): Entry(rules.pad),
    _with_backward("replication_pad1d replication_pad2d replication_pad3d"): Entry(rules.pad),
    # Lookups
    "embedding": _lookup(pattern("... h", weight="v h", indices="..."), "mask"),
    "embedding_dense_backward": Entry(rules.embedding_backward, on_shards="mask"),
    "gather": _lookup(along("dim")),
    "index _unsafe_index": _lookup(rules.index),
    "index_select": _lookup(rules.index_select),
    "index_put _index_put_impl _unsafe_index_put": Entry(rules.index, addend="self"),
    "index_add": Entry(rules.index_select, addend="self"),
    "histc searchsorted masked_scatter index_copy index_fill multinomial": Entry(whole),
    "as_strided_scatter diagonal_backward diag_embed repeat_interleave": Entry(whole),
    # Dense kernels
    "mm": _matmul("m n", self="m k", mat2="k n"),
    "bmm": _matmul("b m n", self="b m k", mat2="b k n"),
    "mv": _matmul("m", self="m k", vec="k"),
    "dot vdot": _matmul("", self="k", tensor="k", other="k"),
    "addmm": _matmul("m n", "self", self="m n", mat1="m k", mat2="k n"),
    "addmv": _matmul("m", "self", self="m", mat="m k", vec="k"),
    "baddbmm": _matmul("b m n", "self", self="b m n", batch1="b m k", batch2="b k n"),
    "_grouped_mm": Entry(rules.grouped_matmul, costs.grouped_matmul_flops),
    f"{ROUTED_MATMUL} {ROUTED_OUTER}": Entry(rules.routed, costs.routed_flops, on_shards="route"),
    f"{DISPATCH} {COMBINE}": _linear(rules.dispatch, "rows"),
    _with_backward("convolution"): Entry(rules.convolution, costs.convolution_flops, addend="bias"),
    _with_backward("""
        _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
        _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    """): Entry(
        rules.attention,
        costs.attention_flops,
        on_shards="merge",
        inexact_rule=partial(rules.attention, splits_queries=True),
    ),
    # Quantised weights
    DEQUANTIZE: Entry(rules.dequantize, costs.result_flops),
    INT8_MATMUL: Entry(
        pattern("m n", rows="m _", weight="n _", scales="n", bias="n"),
        costs.int8_matmul_flops,
        costs.int8_matmul_bytes,
    ),
    # Normalisation
    _with_backward("native_layer_norm _fused_rms_norm"): Entry(rules.layer_norm),
    _with_backward("native_batch_norm cudnn_batch_norm"): Entry(rules.batch_norm),
    "native_group_norm": Entry(pattern("n *, n *, n *", **_GROUP_NORM)),
    "native_group_norm_backward": Entry(pattern("n *", **_GROUP_NORM)),
    _with_backward("_weight_norm_interface"): Entry(whole),
    # Images
    **_spatial(1, "upsample_nearest# _upsample_nearest_exact# upsample_linear#"),
    **_spatial(2, _SPATIAL + "upsample_bilinear# upsample_bicubic# _upsample_bilinear#_aa"),
    **_spatial(3, _SPATIAL + "upsample_trilinear#"),
    "pixel_shuffle pixel_unshuffle": Entry(along(last=3)),
    "im2col": Entry(pattern("... _ _", self="... _ _ _")),
    "col2im": Entry(pattern("... _ _ _", self="... _ _")),
    _with_backward("grid_sampler_2d grid_sampler_3d"): Entry(pattern("n *, n *", **_SAMPLER)),
    # Losses
    CHUNKED_LOSS: Entry(rules.chunked_loss, costs.chunked_loss_flops, on_shards="exchange"),
    "nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward": Entry(
        rules.nll_loss, moved_bytes=costs.scores_unread_bytes
    ),
    _with_backward("mse_loss smooth_l1_loss huber_loss binary_cross_entropy soft_margin_loss")
    + " binary_cross_entropy_with_logits": Entry(elementwise, on_shards="rescale"),
}

TABLE: dict[str, Entry] = {name: entry for names, entry in _ROWS.items() for name in names.split()}
