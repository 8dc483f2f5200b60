"""The kernels that CUDA would choose, for a trace on fake CPU tensors.

Left alone, the CPU spells attention out in its quadratic form and dropout with a mask of floats.
"""

from contextlib import AbstractContextManager
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from meshplan.adapters.pytorch import internals

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_FLASH_MAX_HEAD_DIM = 256
_ALIGNMENT = 8
"""Of a head's dim and of a mask's rows, in elements."""


def cuda_choices() -> AbstractContextManager[None]:
    return internals.replaced_composites(
        {"scaled_dot_product_attention": _attention, "dropout": _dropout}
    )


def _dropout(tensor: Tensor, p: float, train: bool) -> Tensor:
    if not train or p == 0 or not tensor.numel():
        return tensor
    return tensor.mul(0) if p == 1 else torch.native_dropout(tensor, p, train)[0]


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    operands = (query, key, value)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        zero, never = (query.new_full((), fill) for fill in (0.0, float("-inf")))
        attn_mask = torch.where(attn_mask, zero, never)
    is_fusable = query.dtype in (*_HALVES, torch.float32) and all(
        t.dim() == 4 and t.stride(-1) == 1 and len(t) == len(query) for t in operands
    )
    if is_fusable and attn_mask is None and _suits_flash(query, key, value, is_causal):
        width = query.shape[-1]
        padded = [F.pad(t, (0, -width % _ALIGNMENT)) if width % _ALIGNMENT else t for t in operands]
        scale = width**-0.5 if scale is None else scale
        flash = aten._scaled_dot_product_flash_attention
        result = flash(*padded, dropout_p, is_causal, scale=scale)[0][..., :width]
    elif is_fusable and _suits_efficient(query, key, value):
        bias = None if attn_mask is None else _aligned(attn_mask, query, key)
        keeps_lse = torch.is_grad_enabled() and any(t.requires_grad for t in operands)
        efficient = aten._scaled_dot_product_efficient_attention
        result = efficient(*operands, bias, keeps_lse, dropout_p, is_causal, scale=scale)[0]
    else:
        result = aten._scaled_dot_product_attention_math(
            *operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    return cast(Tensor, result)


def _suits_flash(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> bool:
    is_square = query.shape[2] == key.shape[2]
    is_narrow = query.shape[-1] == value.shape[-1] <= _FLASH_MAX_HEAD_DIM
    return query.dtype in _HALVES and is_narrow and (is_square or not is_causal)


def _suits_efficient(query: Tensor, key: Tensor, value: Tensor) -> bool:
    is_aligned = all(t.shape[-1] * t.element_size() % 16 == 0 for t in (query, value))
    return is_aligned and query.shape[1] == key.shape[1]


def _aligned(mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
    if mask.stride(-1) != 1 or any(stride % _ALIGNMENT for stride in mask.stride()[:-1]):
        width = mask.shape[-1]
        mask = F.pad(mask, (0, _ALIGNMENT - width % _ALIGNMENT))[..., :width]
    return mask.expand(*query.shape[:3], key.shape[2])
