"""An ONNX model once every shape is known, in the form that the table of ops reads."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from meshplan.schemas.graph import DTYPE_BYTES, DType, Role

FAULTS = (
    ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, StopIteration,
    TypeError, ValueError,
)  # fmt: skip
"""What reading raises where a node's operands or attributes are not as its op has them."""


class ElementType(NamedTuple):
    name: DType

    @property
    def itemsize(self) -> int:
        return DTYPE_BYTES[self.name]

    @property
    def is_floating_point(self) -> bool:
        return "float" in self.name


@dataclass(eq=False)
class OnnxValue:
    """A tensor of an ONNX model, with its shape resolved."""

    name: str
    shape: tuple[int, ...]
    dtype: ElementType
    role: Role = "activation"
    known: list[Any] | None = None
    """The elements of a small constant, such as a shape or a list of axes."""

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
    def stride(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[dim + 1 :]) for dim in range(self.rank))


@dataclass(eq=False)
class OnnxNode:
    """A node of an ONNX model. An optional input or output that is left out is None."""

    name: str
    op_type: str
    version: int
    scope: str
    inputs: list[OnnxValue | None]
    results: list[OnnxValue | None]
    attributes: dict[str, Any]

    def input(self, place: int) -> OnnxValue | None:
        return self.inputs[place] if place < len(self.inputs) else None

    def shape(self, place: int) -> tuple[int, ...]:
        value = self.input(place)
        return value.shape if value else ()

    def setting(self, attribute: str, place: int) -> Any:
        """What early versions of an op take as an attribute, and later ones as an input."""
        value = self.input(place)
        return self.attributes.get(attribute, value.known if value else None)


@dataclass
class OnnxCall:
    """A node under the names of ATen's arguments."""

    kind: str
    operands: list[tuple[str, OnnxValue]]
    results: list[OnnxValue | None]
    arguments: dict[str, Any] = field(default_factory=dict)
    random: bool = False

    @property
    def inputs(self) -> list[OnnxValue]:
        return [value for _, value in self.operands]

    @property
    def outputs(self) -> list[OnnxValue]:
        return [value for value in self.results if value is not None]

    def get(self, name: str) -> Any:
        return self.arguments.get(name, dict(self.operands).get(name))


class Model(NamedTuple):
    inputs: list[OnnxValue]
    nodes: list[OnnxNode]
    batch_dims: dict[str, int]
    producer: str
