"""Calls one op on local tensors. It knows nothing of plans, steps or memory."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from meshplan.adapters.pytorch.describe import in_place_kernel
from meshplan.adapters.pytorch.program import Call, Kernel, Value, flatten

LocalCall = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""From an op's inputs to its outputs, both in the graph's order."""

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


def local_call(call: Call, arguments: dict[str, Any], overwrites: int | None) -> LocalCall:
    """`arguments` are the call's own, with the device and any sizes made local."""
    kernel = _kernel(call, overwrites)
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


def _kernel(call: Call, overwrites: int | None) -> Kernel:
    if overwrites is not None:
        kernel = in_place_kernel(call, overwrites)
        assert kernel is not None, "matching checks every reuse"
        return kernel
    return _reshape if call.kernel in _RESHAPES else call.kernel


def _reshape(self: Tensor, size: Sequence[int]) -> Tensor:
    """A view, unless a kernel gave other strides than its shape function promised."""
    return self.reshape(size)
