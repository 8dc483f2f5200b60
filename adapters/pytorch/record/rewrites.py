"""Ops that are recorded as other calls, which give the same bits but plan better.

A rewrite returns one value per result of the op, or None to have the op recorded as it is.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.program import OpCall, SsaValue
from meshplan.adapters.pytorch.record.tape import Tape, layout_of
from meshplan.schemas.errors import InputError

aten = torch.ops.aten
Results = Sequence[SsaValue | None] | None
MEAN, SUM = 1, 2
"""ATen's codes for the reduction of a loss."""


def _filled(tape: Tape, call: OpCall, value: object = None) -> Results:
    """`zeros_like` and its kin read only a shape, and must not keep a tensor alive for it."""
    if value is None:
        value = call.get("fill_value") if "fill_value" in call.arguments else call.get("value")
    if isinstance(value, SsaValue):
        return [tape.copy(value, call.outputs[0])]
    return [tape.value(kernels.full, value=value, **layout_of(call.outputs[0]))]


def _empty(tape: Tape, call: OpCall) -> Results:
    return [tape.value(kernels.empty, **layout_of(call.outputs[0]))]


def _copy(tape: Tape, call: OpCall) -> Results:
    source = call.get("src")
    return [tape.conform(source, call.outputs[0])] if isinstance(source, SsaValue) else None


def _bernoulli(tape: Tape, call: OpCall) -> Results:
    """The CPU's dropout draws a mask of floats. Drawn as bools, it is cheaper to keep."""
    wanted = call.outputs[0]
    if wanted.device.type != "cpu" or isinstance(call.get("p"), SsaValue) or not wanted.is_dense:
        return None
    mask = tape.value(
        kernels.random_mask,
        size=list(wanted.shape),
        order=wanted.order,
        p=call.get("p"),
        device=wanted.device,
        generator=call.get("generator"),
    )
    return [tape.conform(mask, wanted)]


def _nll_loss(tape: Tape, call: OpCall) -> Results:
    """A sum and a count stay exact when the rows are sharded; a mean does not."""
    if call.get("reduction") != MEAN or call.outputs[0].dtype == torch.float16:  # may overflow
        return None
    total, count = tape.call(call.kernel, **call.arguments | {"reduction": SUM}).outputs
    return [tape.value(aten.div.Tensor, self=total, other=count), count]


def _safe_softmax(tape: Tape, call: OpCall) -> Results:
    """Spelled out, because the composite holds two more tensors of the scores' size."""
    scores, dim = call.get("self"), call.get("dim")
    if scores.dtype != call.outputs[0].dtype or not scores.elements:
        return None
    largest = tape.value(aten.amax.default, self=scores, dim=[dim], keepdim=True)
    masked_rows = tape.value(aten.isneginf.default, self=largest)
    weights = tape.value(aten._softmax.default, self=scores, dim=dim, half_to_float=False)
    weights = tape.value(aten.masked_fill.Scalar, self=weights, mask=masked_rows, value=0.0)
    return [tape.conform(weights, call.outputs[0])]


def _cat(tape: Tape, call: OpCall) -> Results:
    """Drops the empty vector from which a key-value cache grows."""
    parts = [part for part in call.get("tensors") if part.shape != (0,)]
    if len(parts) in (0, len(call.get("tensors"))):
        return None
    if len(parts) > 1:
        parts = [tape.value(call.kernel, **call.arguments | {"tensors": parts})]
    return [tape.conform(parts[0], call.outputs[0])]


def _embedding(tape: Tape, call: OpCall) -> Results:
    if call.get("sparse"):
        raise InputError("A sparse gradient has no size to plan for. Drop sparse=True.")
    return None


def _batch_norm_backward(tape: Tape, call: OpCall) -> Results:
    """In training it is handed the running statistics, but does not read them."""
    if call.get("train") is not False:
        call.arguments.update(running_mean=None, running_var=None)
    return None


def _attention(tape: Tape, call: OpCall, seeds: tuple[int, int]) -> Results:
    assert call.op is not None
    values = tape.call(kernels.SeedsPerHead(call.op, seeds), **call.arguments).outputs
    by_place = dict(zip((0, 1, *seeds), values, strict=True))
    return [by_place.get(place) for place in range(len(call.results))]


def _attention_backward(tape: Tape, call: OpCall) -> Results:
    assert call.op is not None
    call.kernel = kernels.FirstSeeds(call.op)
    return None


REWRITES: dict[str, Callable[[Tape, OpCall], Results]] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero_"), partial(_filled, value=0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), partial(_filled, value=1)),
    **dict.fromkeys(("full", "full_like", "new_full", "fill_", "fill"), _filled),
    **dict.fromkeys(("empty_like", "new_empty", "new_empty_strided"), _empty),
    "copy_": _copy,
    "bernoulli_": _bernoulli,
    "nll_loss_forward": _nll_loss,
    "nll_loss2d_forward": _nll_loss,
    "_safe_softmax": _safe_softmax,
    "cat": _cat,
    "embedding": _embedding,
    "native_batch_norm_backward": _batch_norm_backward,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "_scaled_dot_product_flash_attention": partial(_attention, seeds=(6, 7)),
    "_scaled_dot_product_cudnn_attention": partial(_attention, seeds=(6, 7)),
    "_scaled_dot_product_efficient_attention": partial(_attention, seeds=(2, 3)),
    "_scaled_dot_product_flash_attention_backward": _attention_backward,
    "_scaled_dot_product_cudnn_attention_backward": _attention_backward,
    "_scaled_dot_product_efficient_attention_backward": _attention_backward,
}
