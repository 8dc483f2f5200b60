"""PyTorch's grouped matmul, for matrices of any width."""

import torch
from torch import Tensor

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
