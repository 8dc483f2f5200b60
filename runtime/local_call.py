"""Calls one op on local tensors. It knows nothing of plans, steps or memory."""

from collections.abc import Callable, Sequence
from itertools import count, takewhile
from typing import Any

import torch
from torch import Tensor

from meshplan.adapters.pytorch.describe import in_place_kernel
from meshplan.adapters.pytorch.internals import OpOverload, schema
from meshplan.adapters.pytorch.program import Call, Kernel, Value, flatten

LocalCall = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""From an op's inputs to its outputs, both in the graph's order."""

aten = torch.ops.aten
# The commonest ops, as eager code calls them: that takes half the time of `torch.ops`.
_METHODS: dict[Kernel, Kernel] = {
    op: getattr(Tensor, schema(op).name)
    for op in (
        aten.t.default, aten.transpose.int, aten.permute.default, aten.expand.default,
        aten.unsqueeze.default, aten.clone.default, aten.sum.dim_IntList, aten.mm.default,
        aten.bmm.default, aten.addmm.default, aten.add.Tensor, aten.add_.Tensor, aten.mul.Tensor,
        aten.mul_.Tensor, aten.div.Tensor, aten.div_.Tensor,
    )
}  # fmt: skip
# These give a view too, unless a kernel gave other strides than its shape function promised.
_METHODS |= dict.fromkeys((aten.view.default, aten._unsafe_view.default), Tensor.reshape)


def local_call(call: Call, arguments: dict[str, Any], overwrites: int | None) -> LocalCall:
    """`arguments` are the call's own, with the device and any sizes made local."""
    kernel = call.kernel if overwrites is None else in_place_kernel(call, overwrites)
    assert kernel is not None, "matching checks every reuse"
    if isinstance(kernel, OpOverload) and _is_simple(kernel, call, arguments):
        return _by_position(kernel, len(call.inputs), arguments)
    return _by_name(kernel, call, arguments)


def _is_simple(op: OpOverload, call: Call, arguments: dict[str, Any]) -> bool:
    """Whether the op takes its inputs first, one by one, and returns one tensor."""
    names = tuple(name for name, _ in call.operands)
    is_leading = names == schema(op).arguments[: schema(op).positional][: len(names)]
    are_single = all(isinstance(arguments[name], Value) for name in names)
    return is_leading and are_single and schema(op).returns_one_tensor and bool(call.outputs)


def _by_position(op: OpOverload, operands: int, arguments: dict[str, Any]) -> LocalCall:
    given = list(takewhile(arguments.__contains__, schema(op).arguments[: schema(op).positional]))
    rest = [arguments[name] for name in given[operands:]]
    named = {name: value for name, value in arguments.items() if name not in given}
    kernel = _METHODS.get(op, op)
    if rest or named:
        return lambda inputs: (kernel(*inputs, *rest, **named),)
    return lambda inputs: (kernel(*inputs),)


def _by_name(kernel: Kernel, call: Call, arguments: dict[str, Any]) -> LocalCall:
    places = count()
    fixed, singles, lists = {}, [], []
    for name, given in arguments.items():
        if isinstance(given, Value):
            singles.append((name, next(places)))
        elif isinstance(given, list) and any(isinstance(item, Value) for item in given):
            lists.append((name, [None if item is None else next(places) for item in given]))
        else:
            fixed[name] = given
    picks = [place for place, value in enumerate(call.results) if value is not None]

    def run(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        bound = fixed.copy()
        for name, place in singles:
            bound[name] = inputs[place]
        for name, members in lists:
            bound[name] = [None if member is None else inputs[member] for member in members]
        result = kernel(**bound)
        if isinstance(result, Tensor):
            return (result,)
        results = flatten(result)
        return [results[place] for place in picks]

    return run
