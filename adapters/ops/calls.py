"""What rules and costs read of a call. Each adapter has its own classes of these forms."""

from collections.abc import Sequence
from typing import Any, Protocol

ROUTED_MATMUL, ROUTED_OUTER = "meshplan.routed_matmul", "meshplan.routed_outer"
DISPATCH, COMBINE = "meshplan.dispatch", "meshplan.combine"
DEQUANTIZE, INT8_MATMUL = "meshplan.dequantize", "meshplan.int8_matmul"
CHUNKED_LOSS = "chunked_loss"


class DtypeLike(Protocol):
    @property
    def itemsize(self) -> int: ...
    @property
    def is_floating_point(self) -> bool: ...


class ValueLike(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def stride(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> DtypeLike: ...
    @property
    def rank(self) -> int: ...
    @property
    def elements(self) -> int: ...
    @property
    def size_bytes(self) -> int: ...


class CallLike(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def random(self) -> bool: ...
    @property
    def operands(self) -> Sequence[tuple[str, ValueLike]]: ...
    @property
    def inputs(self) -> Sequence[ValueLike]: ...
    @property
    def results(self) -> Sequence[ValueLike | None]: ...
    @property
    def outputs(self) -> Sequence[ValueLike]: ...
    def get(self, name: str) -> Any: ...


def values_of(call: CallLike) -> list[ValueLike]:
    return [*call.inputs, *call.outputs]
