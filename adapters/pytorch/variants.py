"""An op's other forms: out of place for one that writes, and in place for one that does not."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.fused import Fused
from meshplan.adapters.pytorch.internals import OpOverload, overloads, schema
from meshplan.adapters.pytorch.program import Kernel, OpCall, SsaValue

_ROW_WISE = frozenset(
    {"_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"}
)
"""These finish reading an element of the last dim before they write it."""
_UPDATES = frozenset({"index_put", "index_add", "scatter", "scatter_add", "tril", "triu"})


@dataclass(frozen=True)
class WritingOver:
    """An op whose argument `out` is given the same tensor as its argument `donor`."""

    op: OpOverload
    out: str
    donor: str

    def __call__(self, /, **arguments: Any) -> Any:
        return self.op(**arguments, **{self.out: arguments[self.donor]})


@cache
def out_of_place(op: OpOverload) -> OpOverload | None:
    """`add.Tensor` for `add_.Tensor` and for `add.out`."""
    own = schema(op)
    if own.name.endswith("_"):
        return _find(own.name[:-1], _signature(op), writes=0)
    return _find(own.name, _signature(op, without=own.written), writes=0)


def in_place(call: OpCall, index: int, elementwise: bool) -> Kernel | None:
    """A kernel that takes the call's arguments and writes the same bits over input `index`."""
    name, donor = call.operands[index]
    if len(call.results) != 1 or call.random or not _can_hold_result(call, donor):
        return None
    if isinstance(call.kernel, Fused):
        return None if call.kernel.summed else replace(call.kernel, donor=name)
    if call.kernel is kernels.assign:
        return kernels.assign_ if index == 0 else None
    if not isinstance(call.kernel, OpOverload) or call.arguments[name] is not donor:
        return None
    is_row_wise = (
        call.kind in _ROW_WISE
        and call.get("dim") in (-1, donor.rank - 1)
        and all(value.is_contiguous for value in call.inputs)
    )
    is_update = call.kind in _UPDATES
    is_first = name == schema(call.kernel).arguments[0]
    if is_first and (elementwise or is_update) and (op := _underscored(call.kernel)):
        return op
    if (elementwise or is_row_wise) and (op := _with_out(call.kernel)):
        return WritingOver(op, schema(op).written[0], name)
    return None


def _can_hold_result(call: OpCall, donor: SsaValue) -> bool:
    base = donor.base
    is_ours = base.maker is not None and base.maker.kernel is not kernels.incoming_gradient
    is_whole = donor.is_dense and donor.size_bytes == base.size_bytes > 0
    is_read_once = sum(value.base is base for value in call.inputs) == 1
    return is_ours and is_whole and is_read_once and donor.lies_like(call.outputs[0])


@cache
def _underscored(op: OpOverload) -> OpOverload | None:
    return _find(schema(op).name + "_", _signature(op), writes=1)


@cache
def _with_out(op: OpOverload) -> OpOverload | None:
    for other in overloads(schema(op).name):
        written = schema(other).written
        # A generated out= form makes the result elsewhere and copies it, which saves nothing.
        is_real = len(written) == 1 and torch.Tag.generated not in other.tags
        if is_real and _signature(other, without=written) == _signature(op):
            return other
    return None


def _find(name: str, signature: list[tuple[str, str]], writes: int) -> OpOverload | None:
    for op in overloads(name):
        if len(schema(op).written) == writes and _signature(op) == signature:
            return op
    return None


def _signature(op: OpOverload, without: tuple[str, ...] = ()) -> list[tuple[str, str]]:
    pairs = zip(schema(op).arguments, schema(op).types, strict=True)
    return [pair for pair in pairs if pair[0] not in without]
