"""Spells out one op on local tensors as a line of Python. It knows nothing of plans or memory.

No name from a plan or a model enters the code: it refers to objects through a `Namespace`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from keyword import iskeyword
from typing import Any, Protocol

import torch
from torch import Tensor

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.describe.graph import in_place_kernel
from meshplan.adapters.pytorch.internals import OpOverload, schema
from meshplan.adapters.pytorch.program import Kernel, OpCall, SsaValue, flatten
from meshplan.adapters.pytorch.symbols import Numbers, Slot
from meshplan.adapters.pytorch.variants import WritingOver

NUMBERS = "n"
"""The variable that holds the numbers of the present call."""


@dataclass(frozen=True)
class Source:
    """An argument that the generated code works out as it runs."""

    text: str


class Namespace:
    def __init__(self) -> None:
        self._objects: dict[str, Any] = {}
        self._names: dict[int, str] = {}

    def text(self, given: Any) -> str:
        """An expression for a constant, a slot, or a list of them."""
        if isinstance(given, Source):
            return given.text
        if isinstance(given, Slot):
            return f"{NUMBERS}[{given.index}]"
        if type(given) in (list, tuple):
            return f"[{', '.join(map(self.text, given))}]"
        if given is None or type(given) in (bool, int):
            return repr(given)
        name = self._names.setdefault(id(given), f"c{len(self._names)}")
        self._objects[name] = given
        return name

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.text(function)}({', '.join(arguments)})"

    def function(self, parameters: str, lines: list[str]) -> Callable[..., Any]:
        source = "\n".join([f"def generated({parameters}):", *indented(lines)])
        exec(compile(source, "<meshplan step>", "exec"), self._objects)
        function: Callable[..., Any] = self._objects.pop("generated")
        return function


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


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

    call: OpCall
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
            return next(operands) if isinstance(given, SsaValue) else names.text(given)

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
