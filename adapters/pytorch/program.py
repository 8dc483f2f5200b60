"""A traced step: kernel calls on values. The graph describes it, and the runtime runs it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshplan.adapters.pytorch.internals import OpOverload, quick_device, schema
from meshplan.schemas.graph import PhaseName, Role

Kernel = Callable[..., Any]
Convert = Callable[[Any, str], Any]
"""From a part of a layout or an argument, and its name, to what stands for it."""
GENERATOR_STATE_BYTES = 5056
"""The CPU's generator is restored through a tensor."""
OUR_OWN = ("aten", "meshplan")


@dataclass(eq=False)
class SsaValue:
    """A tensor that is made once and never changed. Its sizes may be symbolic."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    offset: int = 0
    maker: OpCall | None = field(default=None, repr=False)
    name: str = ""
    role: Role = "activation"

    @classmethod
    def like(cls, tensor: Tensor) -> SsaValue:
        offset: Any = tensor.storage_offset()
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, quick_device(tensor), offset)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.elements * self.dtype.itemsize

    @property
    def base(self) -> SsaValue:
        """The value that owns this one's memory."""
        return self.maker.inputs[0].base if self.maker and self.maker.view else self

    @property
    def order(self) -> list[int]:
        """The dims from the outermost in memory to the innermost."""
        return sorted(range(self.rank), key=lambda d: (-self.stride[d], bool(self.shape[d] == 1)))

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill a block of memory, each once."""
        return self._is_packed(self.order)

    @property
    def is_contiguous(self) -> bool:
        return self._is_packed(list(range(self.rank)))

    @property
    def is_channels_last(self) -> bool:
        return self.rank > 3 and self._is_packed([0, *range(2, self.rank), 1])

    def _is_packed(self, order: list[int]) -> bool:
        expected = 1
        for dim in reversed(order):
            if self.shape[dim] != 1 and self.stride[dim] != expected:
                return self.elements == 0
            expected *= self.shape[dim]
        return True

    def lies_like(self, other: SsaValue) -> bool:
        """Whether either can stand for the other in any kernel."""
        if (self.shape, self.dtype, self.device) != (other.shape, other.dtype, other.device):
            return False
        strides = zip(self.shape, self.stride, other.stride, strict=True)
        return self.elements == 0 or all(size == 1 or a == b for size, a, b in strides)

    def blank(self) -> Tensor:
        """An uninitialised tensor that lies like this value."""
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)


@dataclass(eq=False)
class OpCall:
    """One call `kernel(**arguments)`, with an `SsaValue` for each tensor."""

    kernel: Kernel
    arguments: dict[str, Any]
    phase: PhaseName
    scope: str
    results: list[SsaValue | None] = field(default_factory=list)
    """What the kernel returns, flattened; None for whatever is not a tensor."""
    view: bool = False
    impure: bool = False
    name: str = ""
    draw: int | None = None
    """Its number among the calls that may draw random numbers."""

    @property
    def op(self) -> OpOverload | None:
        """The PyTorch op that the kernel is, or wraps."""
        op = getattr(self.kernel, "wrapped", self.kernel)
        return op if isinstance(op, OpOverload) else None

    @property
    def kind(self) -> str:
        op = self.op
        return self.kernel.__name__ if op is None else schema(op).name.removesuffix("_")

    @property
    def random(self) -> bool:
        if self.op is None:
            return "generator" in self.arguments
        is_seeded = torch.Tag.nondeterministic_seeded in self.op.tags
        return is_seeded and self.get("dropout_p") != 0

    @property
    def may_draw(self) -> bool:
        """A user's op often draws without saying so."""
        return self.random or (self.op is not None and self.op.namespace not in OUR_OWN)

    @property
    def operands(self) -> list[tuple[str, SsaValue]]:
        """The inputs in order, each with the name of its argument."""
        return [(name, v) for name, given in self.arguments.items() for v in _values_in(given)]

    @property
    def inputs(self) -> list[SsaValue]:
        values = []  # Every pass over a program asks this of every call, so it is spelled out.
        for given in self.arguments.values():
            if type(given) is SsaValue:
                values.append(given)
            elif isinstance(given, (list, tuple)):
                values += [item for item in given if type(item) is SsaValue]
        return values

    @property
    def outputs(self) -> list[SsaValue]:
        return [value for value in self.results if value is not None]

    def get(self, name: str) -> Any:
        """An argument or its default; None if the kernel has no such argument."""
        if name in self.arguments or self.op is None:
            return self.arguments.get(name)
        return schema(self.op).defaults.get(name)

    def returning(self, *results: SsaValue | None) -> OpCall:
        self.results = list(results)
        for value in self.outputs:
            value.maker = self
        return self


class UnmadeLogits(NamedTuple):
    """Logits that the model returns but the step does not make, as its loss runs in chunks."""

    value: SsaValue
    operands: dict[str, str]
    """For `hidden`, `weight` and any `bias`, the path of the output that holds it."""
    steps: tuple[tuple[str, Any], ...]
    """As in `chunked_loss.py`."""


@dataclass(eq=False)
class TracedProgram:
    """The calls of one step, forward and backward, with what goes in and what comes out."""

    calls: list[OpCall]
    device: torch.device
    """Where it was traced, which for the target `cuda` may be the CPU."""
    given: list[SsaValue]
    """The inputs, parameters, buffers and other tensors that exist before the step."""
    outputs: dict[str, SsaValue]
    """By their paths in what the model returned, or as `kept.N` if it stored them elsewhere."""
    loss: str | None
    differentiable: frozenset[str]
    interior: frozenset[str]
    """The outputs from which other outputs are computed."""
    leaves: list[SsaValue]
    """The given values that a gradient can reach from some output."""
    incoming: dict[str, SsaValue]
    """The gradient that backward is given, for each output at which it starts."""
    gradients: dict[SsaValue, SsaValue]
    """Of parameters, and of inputs that need one."""
    changed: dict[SsaValue, SsaValue]
    """The last value of each given tensor that the step writes to."""
    snapshots: dict[SsaValue, SsaValue] = field(default_factory=dict)
    """The first values of those among them that a second run of forward would need."""
    exact: bool = True
    """Whether it must keep eager's bits when it is arranged."""
    unmade: dict[str, UnmadeLogits] = field(default_factory=dict)
    """By their paths, once it is arranged. They are then not among the outputs."""

    def with_numbers(self, convert: Convert) -> TracedProgram:
        """A copy in which every size and every argument but the tensors is converted.

        They are visited in the order of the given values, and then of the calls.
        """
        copies: dict[SsaValue, SsaValue] = {}

        def new(value: SsaValue) -> SsaValue:
            copies[value] = replace(
                value,
                shape=tuple(convert(size, "shape") for size in value.shape),
                stride=tuple(convert(step, "stride of a value") for step in value.stride),
                offset=convert(value.offset, "offset of a value"),
            )
            return copies[value]

        def argument(given: Any, name: str) -> Any:
            if isinstance(given, list | tuple):
                return [argument(item, name) for item in given]
            return copies[given] if isinstance(given, SsaValue) else convert(given, name)

        given, calls = list(map(new, self.given)), []
        for call in self.calls:
            arguments = {name: argument(own, name) for name, own in call.arguments.items()}
            results = [value and new(value) for value in call.results]
            calls.append(replace(call, arguments=arguments).returning(*results))
        return replace(
            self,
            calls=calls,
            given=given,
            outputs={path: copies[value] for path, value in self.outputs.items()},
            leaves=[copies[value] for value in self.leaves],
            incoming={path: copies[value] for path, value in self.incoming.items()},
            gradients={copies[a]: copies[b] for a, b in self.gradients.items()},
            changed={copies[a]: copies[b] for a, b in self.changed.items()},
            snapshots={copies[a]: copies[b] for a, b in self.snapshots.items()},
            unmade=dict(self.unmade),
        )


def substitute(
    arguments: dict[str, Any], replace: Callable[[Any], Any], kind: type = SsaValue
) -> dict[str, Any]:
    """The arguments, with each one of this kind replaced."""
    return {name: _substituted(given, replace, kind) for name, given in arguments.items()}


def _substituted(given: Any, replace: Callable[[Any], Any], kind: type) -> Any:
    if isinstance(given, list | tuple):
        return [_substituted(item, replace, kind) for item in given]
    return replace(given) if isinstance(given, kind) else given


def flatten(result: Any) -> list[Any]:
    if isinstance(result, list | tuple):
        return [leaf for item in result for leaf in flatten(item)]
    return [result]


def _values_in(given: Any) -> Iterator[SsaValue]:
    if isinstance(given, SsaValue):
        yield given
    elif isinstance(given, list | tuple):
        yield from (item for item in given if isinstance(item, SsaValue))


def generator_of(call: OpCall) -> torch.Generator:
    own: torch.Generator | None = call.get("generator")
    if own is not None:
        return own
    device = next((value.device for value in call.outputs + call.inputs), torch.device("cpu"))
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        return torch.cuda.default_generators[index]
    return torch.default_generator


@contextmanager
def rewound(generator: torch.Generator, earlier: torch.Generator | int) -> Iterator[None]:
    """Draws from an earlier state, or from a seed, and then puts the present state back."""
    present = generator.clone_state()
    if isinstance(earlier, int):
        generator.manual_seed(earlier)
    else:
        generator.set_state(earlier.get_state())
    try:
        yield
    finally:
        generator.set_state(present.get_state())
