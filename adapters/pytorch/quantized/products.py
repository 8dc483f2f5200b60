"""The product with a quantised weight, as bitsandbytes computes it in training.

The weight is dequantised for forward and dropped, and then again for backward. Both are ops of
their own here, so a plan counts each temporary for just as long as it lives. A weight is given as
its `parts`, the packed values first and then their scales, and as a `Packing`.
"""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from meshplan.adapters.ops.calls import DEQUANTIZE, INT8_MATMUL
from meshplan.adapters.pytorch.custom_ops import define_op
from meshplan.schemas.errors import InputError, MissingExtraError

FOUR_BIT = ("nf4", "fp4")
RUNNABLE = (*FOUR_BIT, "int8")
"""The schemes of bitsandbytes. Any other is only sized."""
NESTED_BLOCK = 256
"""Under double quantisation, so many of a weight's scales share one of their own."""
_INT8_STEP = 1.0 / 127.0


class Packing(NamedTuple):
    """How to read a weight's parts."""

    scheme: str
    shape: tuple[int, ...]
    block: int = 0
    dtype: torch.dtype | None = None
    """What the weight was before it was packed, if backward dequantises it to that."""
    threshold: float | None = None
    """If given, forward multiplies in int8, but for the columns that hold so large a value."""


def quantized_linear(x: Tensor, bias: Tensor | None, parts: Sequence[Tensor], *form: Any) -> Tensor:
    """`linear(x, weight, bias)`. `form` is a `Packing`, spread out so that Dynamo can pass it."""
    result: Tensor = _Product.apply(x, bias, Packing(*form), *parts)  # type: ignore[no-untyped-call]
    return result


def dequantized(parts: Sequence[Tensor], packing: Packing, dtype: torch.dtype) -> Tensor:
    form = packing.scheme, packing.shape, packing.block, dtype
    weight: Tensor = torch.ops.meshplan.dequantize(list(parts), *form)
    return weight


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, packing: Packing, *parts: Tensor) -> Any:
        ctx.parts, ctx.packing, ctx.dtype = parts, packing, x.dtype
        ctx.bias_dtype = None if bias is None else bias.dtype
        if packing.threshold is None:
            return functional.linear(x, dequantized(parts, packing, x.dtype), bias)
        rows = x.reshape(-1, x.shape[-1])
        product = torch.ops.meshplan.int8_matmul(rows, *parts, bias, packing.threshold)
        return product.reshape(*x.shape[:-1], packing.shape[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        packing, of_x, of_bias = ctx.packing, None, None
        if ctx.needs_input_grad[1]:
            of_bias = gradient.sum(0, dtype=ctx.bias_dtype)  # autograd sums over any other dims
        if ctx.needs_input_grad[0]:
            dtype = ctx.dtype if packing.scheme == "int8" else gradient.dtype
            weight = dequantized(ctx.parts, packing, packing.dtype or dtype)
            of_x = torch.matmul(gradient.to(dtype), weight.to(dtype))
        return of_x, of_bias, None, *[None] * len(ctx.parts)


def library() -> Any:
    """bitsandbytes, whose import also defines its ops."""
    try:
        return importlib.import_module("bitsandbytes")
    except ModuleNotFoundError:
        raise MissingExtraError(
            "Running quantised tensors needs bitsandbytes. Run: pip install bitsandbytes"
        ) from None


def _library_ops() -> Any:
    library()
    return torch.ops.bitsandbytes


def require_runnable(scheme: str) -> None:
    if scheme not in RUNNABLE:
        raise InputError(
            f"meshplan sizes {scheme} weights, but has no kernel to run them. Start from the "
            "unquantised model, with --quantize nf4 or int8."
        )


def _dequantize(
    parts: list[Tensor], scheme: str, shape: list[int], block: int, dtype: torch.dtype
) -> Tensor:
    require_runnable(scheme)
    packed, scales, *nested = parts
    if scheme == "int8":
        return packed.to(dtype).mul_(scales.unsqueeze(1).mul(_INT8_STEP))
    ops = _library_ops()
    if nested:
        outer, code, offset = nested
        scales = ops.dequantize_blockwise.default(scales, outer, code, NESTED_BLOCK, torch.float32)
        scales += offset
    weight: Tensor = ops.dequantize_4bit.default(packed, scales, block, scheme, shape, dtype)
    return weight


def _fake_dequantize(
    parts: list[Tensor], scheme: str, shape: list[int], block: int, dtype: torch.dtype
) -> Tensor:
    return parts[0].new_empty(shape, dtype=dtype)


def _int8_matmul(
    rows: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, threshold: float
) -> Tensor:
    """One op, since the number of outliers depends on the data."""
    ops = _library_ops()
    small, ranges, outliers = ops.int8_vectorwise_quant.default(rows.half(), threshold)
    if threshold > 0:
        product, _ = ops.int8_mixed_scaled_mm(rows, small, weight, ranges, scales, outliers, bias)
    else:
        product = ops.int8_scaled_mm.default(small, weight, ranges, scales, bias, rows.dtype)
    return cast(Tensor, product)


def _fake_int8_matmul(
    rows: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, threshold: float
) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[0])


define_op(
    DEQUANTIZE,
    "Tensor[] parts, str scheme, int[] shape, int block, ScalarType dtype",
    _dequantize,
    _fake_dequantize,
)
define_op(
    INT8_MATMUL,
    "Tensor rows, Tensor weight, Tensor scales, Tensor? bias, float threshold",
    _int8_matmul,
    _fake_int8_matmul,
)
