"""Matmuls in which each row picks its matrix, as the tokens of a mixture of experts do.

`experts[t, k]` is the choice of token `t` in its slot `k`. Rows come one per slot in that order,
or one per token for all its slots. The sort by expert stays inside each kernel, so a kernel is
true of any subset of the tokens, and gives the bits of a grouped matmul on sorted rows.

Each kernel returns its result and then its three sorted temporaries, which nothing reads. As
outputs they are counted at their true size under any split; workspace would be taken to shrink
with the work, which the rows do not when the experts or the columns are split.
The time of a split by experts assumes balanced routing; memory does not depend on the routing.

`dispatch` and `combine` enclose the experts' work. On one rank they copy a token to its slots and
sum them again. Under expert parallelism they also take the slots to other ranks and back, so the
ops between them must treat each row on its own.
"""

from typing import Any

import torch
from torch import Tensor

from meshplan.adapters.ops import calls
from meshplan.adapters.ops.calls import ROUTED_MATMUL, ROUTED_OUTER
from meshplan.adapters.pytorch.custom_ops import define_op

MATMUL, OUTER = ROUTED_MATMUL, ROUTED_OUTER
DISPATCH, COMBINE = calls.DISPATCH, calls.COMBINE
_Results = tuple[Tensor, Tensor, Tensor, Tensor]


def routed_matmul(rows: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """`rows[slot] @ weights[experts[slot]]` for each slot, with gradients."""
    product: Tensor = _RoutedMatmul.apply(rows, experts, weights)  # type: ignore[no-untyped-call]
    return product


def dispatch(rows: Tensor, experts: Tensor, count: int) -> Tensor:
    """A row for each slot, from one per token or per slot. `count` is the number of experts."""
    sent: Tensor = _Dispatch.apply(rows, experts, count)  # type: ignore[no-untyped-call]
    return sent


def combine(rows: Tensor, experts: Tensor, count: int) -> Tensor:
    """For each token, the sum of its slots' rows."""
    total: Tensor = _Combine.apply(rows, experts, count)  # type: ignore[no-untyped-call]
    return total


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, experts: Tensor, count: int) -> Any:
        ctx.save_for_backward(experts)
        ctx.arguments = count, bool(rows.shape[0] < experts.numel())
        return torch.ops.meshplan.dispatch(rows, experts, count)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return torch.ops.meshplan.combine(gradient, *ctx.saved_tensors, *ctx.arguments), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, experts: Tensor, count: int) -> Any:
        ctx.save_for_backward(experts)
        ctx.count = count
        return torch.ops.meshplan.combine(rows, experts, count, True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return torch.ops.meshplan.dispatch(gradient, *ctx.saved_tensors, ctx.count), None, None


class _RoutedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, experts: Tensor, weights: Tensor) -> Any:
        ctx.save_for_backward(rows, experts, weights)
        return torch.ops.meshplan.routed_matmul(rows, experts, weights)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        rows, experts, weights = ctx.saved_tensors
        ops, of_rows, of_weights = torch.ops.meshplan, None, None
        if ctx.needs_input_grad[2]:
            if weights.stride(-1) == 1:
                of_weights = ops.routed_outer(rows, experts, gradient, len(weights))[0]
            else:  # made transposed, so that it lies like the parameter
                of_weights = ops.routed_outer(gradient, experts, rows, len(weights))[0].mT
        if ctx.needs_input_grad[0]:
            sums_slots = bool(rows.shape[0] < gradient.shape[0])
            of_rows = ops.routed_matmul(gradient, experts, weights.mT, sums_slots)[0]
        return of_rows, None, of_weights


def _matmul(
    rows: Tensor, experts: Tensor, weights: Tensor, sums_slots: bool = False, skips: bool = False
) -> _Results:
    """With `skips`, a slot may choose the expert after the last, and then gives zeros."""
    order, ends = _sort(experts, len(weights))
    rows = _in_order(rows, experts, order)
    product = grouped_matmul(rows, weights, ends)
    if skips:
        product.masked_fill_((torch.arange(len(order), device=ends.device) >= ends[-1])[:, None], 0)
    if sums_slots:
        tokens = order.floor_divide_(experts.shape[1])
        result = product.new_zeros(len(experts), product.shape[1])
        result.index_put_((tokens,), product, accumulate=True)
    else:
        result = product.new_empty(product.shape).index_copy_(0, order, product)
    return result, rows, product, order


def _outer(left: Tensor, experts: Tensor, right: Tensor, count: int) -> _Results:
    """For each of `count` experts, the sum of the outer products of its slots' rows."""
    order, ends = _sort(experts, count)
    left, right = _in_order(left, experts, order), _in_order(right, experts, order)
    return grouped_matmul(left.T, right, ends).contiguous(), left, right, order


def _dispatch(rows: Tensor, experts: Tensor, count: int) -> Tensor:
    result = _fake_dispatch(rows, experts, count)
    result.view(len(rows), len(result) // max(len(rows), 1), rows.shape[1]).copy_(rows[:, None])
    return result


def _combine(rows: Tensor, experts: Tensor, count: int, sums_slots: bool) -> Tensor:
    result = _fake_combine(rows, experts, count, sums_slots)
    if not sums_slots:
        return result.copy_(rows)
    return torch.sum(torch.unflatten(rows, 0, experts.shape), 1, out=result)


def _fake_dispatch(rows: Tensor, experts: Tensor, count: int) -> Tensor:
    return rows.new_empty(experts.numel(), rows.shape[1])


def _fake_combine(rows: Tensor, experts: Tensor, count: int, sums_slots: bool) -> Tensor:
    return rows.new_empty(experts.shape[0] if sums_slots else rows.shape[0], rows.shape[1])


def _sort(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The slots by expert, and where each expert's slots end. The host never waits for either."""
    chosen, order = experts.flatten().sort()  # not stable, since the library's is not
    every = torch.arange(count, dtype=experts.dtype, device=experts.device)
    return order, torch.searchsorted(chosen, every, right=True, out_int32=True)


def _in_order(rows: Tensor, experts: Tensor, order: Tensor) -> Tensor:
    return rows[order if len(rows) == len(order) else order // experts.shape[1]]


def _fake_matmul(
    rows: Tensor, experts: Tensor, weights: Tensor, sums_slots: bool = False, skips: bool = False
) -> _Results:
    result = rows.new_empty(experts.shape[0] if sums_slots else experts.numel(), weights.shape[2])
    return result, *_fake_temporaries(rows, experts, result)


def _fake_outer(left: Tensor, experts: Tensor, right: Tensor, count: int) -> _Results:
    result = left.new_empty(count, left.shape[1], right.shape[1])
    return result, *_fake_temporaries(left, experts, right)


def _fake_temporaries(
    first: Tensor, experts: Tensor, second: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    slots = experts.numel()
    order = experts.new_empty(slots, dtype=torch.int64)
    return first.new_empty(slots, first.shape[1]), second.new_empty(slots, second.shape[1]), order


define_op(
    MATMUL,
    "Tensor rows, Tensor experts, Tensor weights, bool sums_slots=False, bool skips=False",
    _matmul,
    _fake_matmul,
    results=4,
)
define_op(
    OUTER, "Tensor left, Tensor experts, Tensor right, int count", _outer, _fake_outer, results=4
)
_SLOTS = "Tensor rows, Tensor experts, int count"
define_op(DISPATCH, _SLOTS, _dispatch, _fake_dispatch)
define_op(COMBINE, f"{_SLOTS}, bool sums_slots", _combine, _fake_combine)


ROW_ALIGNMENT_BYTES = 16


def grouped_matmul(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    operands = with_aligned_rows(left), with_aligned_rows(right)
    return torch.nn.functional.grouped_mm(*operands, offs=ends)


def with_aligned_rows(matrices: Tensor) -> Tensor:
    """The grouped kernel needs rows that start 16 bytes apart, and a narrow shard's may not."""
    unit = ROW_ALIGNMENT_BYTES // matrices.dtype.itemsize
    if matrices.dim() < 2:
        return matrices
    inner, outer = sorted(matrices.stride()[-2:])
    if inner == 1 and outer % unit == 0 and 1 not in matrices.shape[-2:]:
        return matrices
    *leading, width = matrices.shape
    return matrices.new_empty(*leading, width + -width % unit)[..., :width].copy_(matrices)
