"""Layers that hold what a quantised checkpoint holds, to be built on the meta device."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from meshplan.adapters.pytorch.quantized.products import (
    FOUR_BIT,
    NESTED_BLOCK,
    RUNNABLE,
    Packing,
    dequantized,
    quantized_linear,
)

Parts = Mapping[str, Tensor]
"""By their names in a checkpoint, the packed values first."""
BLOCK = 64
"""So many of a 4-bit weight's elements share a scale."""
UNREAD = "quant_map"
"""The 16 values of the 4-bit code, which the kernels have built in."""


def blank(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def four_bit_parts(elements: int, is_nested: bool, storage: torch.dtype) -> Parts:
    blocks = ceil_div(elements, BLOCK)
    parts = {
        "weight": blank(storage, ceil_div(elements, 2 * storage.itemsize), 1),
        "absmax": blank(torch.uint8 if is_nested else torch.float32, blocks),
    }
    if is_nested:
        parts["nested_absmax"] = blank(torch.float32, ceil_div(blocks, NESTED_BLOCK))
        parts["nested_quant_map"] = blank(torch.float32, 256)
        parts["nested_offset"] = blank(torch.float32)
    return parts | {UNREAD: blank(torch.float32, 16)}


class Packed(nn.Module):
    """A frozen weight in parts. The scales of bitsandbytes are no parameters, so never sharded."""

    def __init__(self, parts: Parts, packing: Packing) -> None:
        super().__init__()
        self.packing = packing
        self.part_names = tuple(name for name in parts if name != UNREAD)
        for place, (name, part) in enumerate(parts.items()):
            if place and packing.scheme in RUNNABLE:
                self.register_buffer(name, part)
            else:
                self.register_parameter(name, nn.Parameter(part, requires_grad=False))

    def parts(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.part_names]


class PackedLinear(Packed):
    """Computes as bitsandbytes' layers do. `computing` is the dtype to which it casts its input."""

    bias: Tensor | None

    def __init__(
        self, parts: Parts, packing: Packing, bias: Any, computing: torch.dtype | None = None
    ) -> None:
        super().__init__(parts, packing)
        self.computing = computing
        self.register_parameter("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        return cast_linear(x, self.bias, self.parts(), self.packing, self.computing)


class PackedExperts(Packed):
    """Called for the experts' matrices, all at once. A plan may make them again for backward."""

    def forward(self) -> Tensor:
        assert self.packing.dtype is not None
        return dequantized(self.parts(), self.packing, self.packing.dtype)


def cast_linear(
    x: Tensor,
    bias: Tensor | None,
    parts: list[Tensor],
    packing: Packing,
    computing: torch.dtype | None,
) -> Tensor:
    cast = x.to(computing or x.dtype)
    bias = None if bias is None else bias.to(cast.dtype)
    result = quantized_linear(cast, bias, parts, *packing)
    return result.to(x.dtype) if packing.scheme in FOUR_BIT else result


def pack_experts(module: nn.Module, packed: Mapping[str, PackedExperts]) -> None:
    """Each of these parameters becomes a property, which dequantises it when it is read."""
    members = {}
    for name, experts in packed.items():
        delattr(module, name)
        module.add_module(f"{name}_packed", experts)
        members[name] = property(experts_reader(f"{name}_packed"))
    module.__class__ = type(type(module).__name__, (type(module),), members)


def experts_reader(name: str) -> Any:
    return lambda module: getattr(module, name)()
