"""The graph: one training or inference step at global shapes, with no weights."""

import math
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from meshplan.schemas import rule as rules
from meshplan.schemas.capture import Capture
from meshplan.schemas.document import Document, Record, content_hash

DType = Literal[
    "float64", "float32", "float16", "bfloat16", "float8", "complex64", "complex128",
    "int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8", "bool",
]  # fmt: skip
DTYPE_BYTES: dict[DType, int] = {
    "float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "float8": 1, "complex64": 8,
    "complex128": 16, "int64": 8, "int32": 4, "int16": 2, "int8": 1, "uint64": 8, "uint32": 4,
    "uint16": 2, "uint8": 1, "bool": 1,
}  # fmt: skip

Role = Literal["input", "parameter", "buffer", "state", "activation", "gradient", "output"]
GIVEN_ROLES: frozenset[Role] = frozenset({"input", "parameter", "buffer", "state"})
"""Tensors that exist before the step and outlive it; no op makes them."""

PhaseName = Literal["forward", "backward", "optimizer"]
PHASES: tuple[PhaseName, ...] = ("forward", "backward", "optimizer")

MAX_BYTES = 2**56
Name = Annotated[str, Field(min_length=1, max_length=1024)]
Count = Annotated[int, Field(ge=0, le=MAX_BYTES)]


class Tensor(Record):
    name: Name
    shape: tuple[Count, ...] = Field(max_length=16)
    dtype: DType = "float32"
    role: Role = "activation"
    gradient_of: Name | None = Field(None, description="A gradient's parameter.")
    state_of: Name | None = Field(None, description="The parameter of an optimizer state.")
    batch_dim: Count | None = Field(None, description="The dim of an input that is the batch.")

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.elements * DTYPE_BYTES[self.dtype]


class TableRow(Record):
    """One legal way to run an op along one mesh axis: a placement per operand."""

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()


class Op(Record):
    name: Name
    kind: Name
    inputs: tuple[Name, ...] = ()
    outputs: tuple[Name, ...] = ()
    phase: PhaseName = "forward"
    scope: str = Field("", max_length=1024, description="The module path, joined by dots.")
    attributes: dict[str, JsonValue] = Field({}, description="For the runtime only.")

    flops: float = Field(0.0, ge=0, le=1e30)
    moved_bytes: Count | None = Field(None, description="Default: the operands' sizes.")
    workspace_bytes: Count = 0
    time_s: float | None = Field(None, ge=0, le=1e9, description="Measured on one device.")

    view: bool = Field(False, description="The outputs share the memory of the one input.")
    random: bool = Field(False, description="A repeat must restore the generator's state.")
    impure: bool = Field(False, description="Runs exactly once.")
    overwrites: tuple[Count, ...] = Field(
        (), description="Inputs that output 0 may be written over, once they are dead."
    )
    updates: tuple[Count, ...] = Field(
        (), description="Parameters, buffers or states among the inputs that the op changes."
    )

    rule: Annotated[str, Field(max_length=65536), AfterValidator(rules.normalise)] | None = None
    linear: tuple[tuple[Count, ...], ...] = Field(
        (), description="Sets of inputs that may be partial together, making all outputs partial."
    )
    addends: tuple[Count, ...] = Field(
        (), description="Inputs added after the sum, such as a bias: partial when the sum is."
    )
    strategies: tuple[TableRow, ...] = Field((), description="A table in place of a rule.")


class Phase(Record):
    name: PhaseName
    repeat: int = Field(1, ge=1, le=2**20, description="Passes per optimizer step.")


class Graph(Document):
    format: Literal["meshplan.graph/1"] = "meshplan.graph/1"
    title: str = ""
    mode: Literal["train", "infer"] = "train"
    target: Literal["cuda", "cpu"] = "cuda"
    phases: tuple[Phase, ...] = tuple(Phase(name=name) for name in PHASES)
    tensors: tuple[Tensor, ...]
    ops: tuple[Op, ...] = Field(min_length=1)
    metadata: dict[str, JsonValue] = Field({}, description="Free for the user; not hashed.")
    capture: Capture | None = Field(None, description="If it came from a model; not hashed.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        from meshplan.schemas.graph_checks import check_graph

        if "ordered_ops" not in self.__dict__:  # Pydantic asks again when a request holds it.
            check_graph(self)
        return self

    @cached_property
    def hash(self) -> str:
        """The SHA-256 of the content, without the title, metadata, capture and defaults."""
        exclude = {"title", "metadata", "capture"}
        return content_hash(self.model_dump(mode="json", exclude_defaults=True, exclude=exclude))

    @cached_property
    def tensor_by_name(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self.tensors}

    @cached_property
    def ordered_ops(self) -> tuple[Op, ...]:
        """The ops by phase and then as listed, except that a writer comes before its readers."""
        from meshplan.schemas.graph_checks import run_order

        return run_order(self)

    @property
    def passes(self) -> int:
        """Forward and backward passes per optimizer step."""
        return next((phase.repeat for phase in self.phases if phase.name == "forward"), 1)

    def shapes(self, names: tuple[str, ...]) -> tuple[rules.Shape, ...]:
        tensors = self.tensor_by_name
        return tuple([tensors[name].shape for name in names])

    def rule_of(self, op: Op) -> rules.Rule | None:
        if op.rule is None:
            return None
        return rules.bind(op.rule, self.shapes(op.inputs), self.shapes(op.outputs))

    def __repr__(self) -> str:
        return f"<Graph {self.title!r}: {len(self.ops)} ops, {len(self.tensors)} tensors>"

    __str__ = __repr__
