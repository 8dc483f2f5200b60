"""Spells out one op on local tensors. It knows nothing of plans, steps or memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from keyword import iskeyword
from typing import Any, Protocol

import torch
from torch import Tensor

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.describe import in_place_kernel
from meshplan.adapters.pytorch.internals import OpOverload, schema
from meshplan.adapters.pytorch.program import Call, Kernel, Value, flatten
from meshplan.adapters.pytorch.symbols import Numbers
from meshplan.adapters.pytorch.variants import WritingOver
from meshplan.runtime.namespace import NUMBERS, Namespace

aten = torch.ops.aten
# The commonest ops, as eager code calls them: that takes half the time of `torch.ops`.
_METHODS: dict[Kernel, Kernel] = {
    op: getattr(torch.Tensor.__base__, schema(op).name)
    for op in (
        aten.t.default, aten.transpose.int, aten.permute.default, aten.expand.default,
        aten.unsqueeze.default, aten.select.int, aten.clone.default, aten.sum.dim_IntList,
        aten.mean.dim, aten.mm.default, aten.bmm.default, aten.addmm.default, aten.add.Tensor,
        aten.add_.Tensor, aten.mul.Tensor, aten.mul_.Tensor, aten.mul.Scalar, aten.mul_.Scalar,
        aten.div.Tensor, aten.div_.Tensor, aten.div.Scalar, aten.div_.Scalar, aten.neg.default,
        aten.neg_.default, aten.pow.Tensor_Scalar, aten.pow_.Scalar, aten.rsqrt.default,
        aten.rsqrt_.default, aten.tanh.default, aten.tanh_.default,
    )
}  # fmt: skip
# These give a view too, unless a kernel gave other strides than its shape function promised.
_METHODS |= dict.fromkeys((aten.view.default, aten._unsafe_view.default), Tensor.reshape)
_METHODS[aten.cat.default] = torch.cat


class LocalCall(Protocol):
    """From an op's inputs to its outputs, both in the graph's order."""

    def __call__(self, inputs: Sequence[Tensor], numbers: Numbers = ..., /) -> Sequence[Tensor]: ...


@dataclass
class KernelCall:
    """A `LocalCall` that is one kernel, and so can be written into generated code."""

    call: Call
    arguments: dict[str, Any]
    """The call's own, with any sizes made local."""
    overwrites: int | None = None

    def __call__(self, inputs: Sequence[Tensor], numbers: Numbers = (), /) -> Sequence[Tensor]:
        results: Sequence[Tensor] = self._function(numbers, *inputs)
        return results

    def statement(self, names: Namespace, inputs: Sequence[str], outputs: Sequence[str]) -> str:
        call, overwrites = self.call, self.overwrites
        kernel = call.kernel if overwrites is None else in_place_kernel(call, overwrites)
        assert kernel is not None, "the verifier checks every reuse"
        operands = iter(inputs)

        def text(given: Any) -> str:
            if isinstance(given, list | tuple):
                return f"[{', '.join(map(text, given))}]"
            return next(operands) if isinstance(given, Value) else names.text(given)

        texts = {name: text(given) for name, given in self.arguments.items()}
        if isinstance(kernel, WritingOver):
            texts[kernel.out] = texts[kernel.donor]
            kernel = kernel.op
        leading, is_single, is_flat = [], False, False
        if isinstance(kernel, OpOverload):
            own = schema(kernel)
            leading = list(takewhile(texts.__contains__, own.arguments[: own.positional]))
            is_single = own.returns == ("Tensor",)
            is_flat = set(own.returns) == {"Tensor"} or own.returns == ("List[Tensor]",)
            kernel = _METHODS.get(kernel) or internals.unboxed(kernel)
        positional = [texts.pop(name) for name in leading]
        named = [
            f"**{{{name!r}: {own}}}" if iskeyword(name) else f"{name}={own}"
            for name, own in texts.items()
        ]
        expression = names.call(kernel, *positional, *named)
        if not outputs:
            return expression
        if is_single:
            return f"{outputs[0]} = {expression}"
        if is_flat and None not in call.results:
            return f"{', '.join(outputs)}, = {expression}"
        places = [place for place, value in enumerate(call.results) if value is not None]
        return f"{', '.join(outputs)}, = {names.call(_picked, expression, names.text(places))}"

    @cached_property
    def _function(self) -> Callable[..., Any]:
        names = Namespace()
        inputs = [f"i{place}" for place in range(len(self.call.inputs))]
        outputs = [f"o{place}" for place in range(len(self.call.outputs))]
        lines = [self.statement(names, inputs, outputs), f"return [{', '.join(outputs)}]"]
        return names.function(", ".join([NUMBERS, *inputs]), lines)


def _picked(result: Any, places: list[int]) -> list[Tensor]:
    results = flatten(result)
    return [results[place] for place in places]
