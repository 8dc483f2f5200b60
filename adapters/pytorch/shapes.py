"""An op's result on fake tensors, corrected where PyTorch's shape function and kernel differ."""

from typing import Any

import torch
from torch import Tensor

from meshplan.adapters.pytorch.grouped import ROW_ALIGNMENT_BYTES
from meshplan.adapters.pytorch.internals import OpOverload, schema
from meshplan.adapters.pytorch.shape_cache import Answers, cached_result


def fake_result(op: OpOverload, arguments: dict[str, Any], target: str, own: Answers | None) -> Any:
    name = schema(op).name
    if name == "_grouped_mm":
        return _grouped_mm(arguments)
    result = cached_result(op, arguments, own)
    if name == "native_layer_norm" and target == "cuda" and result[1].dtype.itemsize < 4:
        return result[0], result[1].float(), result[2].float()
    if name == "native_layer_norm_backward" and result[0] is not None:
        result = (result[0].contiguous(), *result[1:])
    if mask := arguments.get("output_mask"):
        return tuple(r if wanted else None for r, wanted in zip(result, mask, strict=True))
    return result


def _grouped_mm(arguments: dict[str, Any]) -> Tensor:
    """The stock shape function takes only bfloat16, though the kernels take any float."""
    left, right = arguments["self"], arguments["mat2"]
    shape = [left.shape[-2], right.shape[-1]]
    if left.dim() == right.dim():
        shape.insert(0, (arguments["offs"] if left.dim() == 2 else left).shape[0])
    dtype = arguments.get("out_dtype") or left.dtype
    row = shape[-1] + -shape[-1] % (ROW_ALIGNMENT_BYTES // dtype.itemsize)
    stride = [shape[-2] * row, row, 1][-len(shape) :]
    return torch.empty_strided(shape, stride, dtype=dtype, device=left.device)
