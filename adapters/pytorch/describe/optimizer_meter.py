"""Watches an optimizer step on meta tensors: what it allocates and moves, and for which parameter.

A result belongs to the parameter that its largest operand belongs to. Tensors that the optimizer
makes on the CPU, such as step counts and lookup tables, are real.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.describe.workspace import NUMBER_BYTES, workspace_bytes
from meshplan.adapters.pytorch.program import OpCall, SsaValue
from meshplan.adapters.pytorch.settings import CaptureSettings

FLOAT_BYTES = 4
OPAQUE_COPIES = 6
"""Float32 copies of the parameter within a library's own CPU kernel. bitsandbytes makes five."""
_FILLS = ("zero", "ones", "full", "fill", "empty", "new_", "copy", "_to_copy", "rand", "_unsafe")
_MATMULS = ("mm", "addmm", "bmm", "baddbmm")
_CPU = torch.device("cpu")


@dataclass(eq=False)
class Allocation:
    size_bytes: int
    owner: str | None = None
    is_freed: bool = False


class Change(NamedTuple):
    """Memory is taken or, if the bytes are negative, given back."""

    allocation: Allocation
    size_bytes: int


class KernelRun(NamedTuple):
    owner: str | None
    workspace_bytes: int


class Matmul(NamedTuple):
    owner: str | None
    flops: int
    dtype: torch.dtype


def plain_tensors(item: object) -> Iterator[tuple[tuple[object, ...], Tensor]]:
    """The tensors in nested containers and in wrappers such as a quantised one, with their keys."""
    if isinstance(item, Tensor) and not hasattr(item, "__tensor_flatten__"):
        yield (), item
        return
    entries: Any = ()
    if isinstance(item, Tensor):
        entries = [(name, getattr(item, name)) for name in item.__tensor_flatten__()[0]]  # type: ignore[attr-defined]
    elif isinstance(item, dict | list | tuple):
        entries = item.items() if isinstance(item, dict) else enumerate(item)
    for key, entry in entries:
        if isinstance(entry, Tensor | dict | list | tuple):
            yield from (((key, *keys), tensor) for keys, tensor in plain_tensors(entry))


class Meter(internals.TorchDispatchMode):  # type: ignore[no-untyped-call]
    """`events` is in order. `number` and `truth` answer whoever reads a meta tensor's value."""

    def __init__(self, settings: CaptureSettings) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.events: list[Change | KernelRun] = []
        self.moved_bytes: Counter[str | None] = Counter()
        self.matmuls: list[Matmul] = []
        self.number, self.truth, self.has_asked_truth = 1, False, False
        self._settings = settings
        self._allocations: dict[int, Allocation] = {}
        self._owner: str | None = None
        self._written: dict[Allocation, int] | None = None
        """Within a compiled function, the elements of each tensor that it has written to."""
        self._results: dict[Hashable, tuple[SsaValue, int]] = {}

    def allocation(self, tensor: Tensor) -> Allocation:
        key = internals.storage_id(tensor)
        if key not in self._allocations:
            storage = tensor.untyped_storage()
            is_here = tensor.is_meta or self._settings.target == "cpu"
            own = self._allocations[key] = Allocation(storage.nbytes() if is_here else 0)
            self.events.append(Change(own, own.size_bytes))
            weakref.finalize(storage, self._free, key).atexit = False
        return self._allocations[key]

    def compile(self, function: Callable[..., Any] | None = None, **options: Any) -> Any:
        """Stands for `torch.compile`: one kernel, with a float32 copy of each that it writes."""
        if function is None:
            return partial(self.compile, **options)

        def fused(*args: Any, **kwargs: Any) -> Any:
            if torch.compile != self.compile:  # a library has kept this for its real steps
                return torch.compile(function, **options)(*args, **kwargs)
            outer, self._written = self._written, {}
            result, written, self._written = function(*args, **kwargs), self._written, outer
            lasting = [own for own in written if not own.is_freed]
            operands = [tensor for _, tensor in plain_tensors((args, kwargs, result))]
            moved_bytes = sum(t.nbytes for t in operands) + sum(own.size_bytes for own in lasting)
            self._note(
                self._owner, moved_bytes, FLOAT_BYTES * sum(map(written.__getitem__, lasting))
            )
            return result

        return fused

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # the wrapper's own ops come back here
        kwargs, schema = kwargs or {}, internals.schema(op)
        arguments = dict(zip(schema.arguments, args, strict=False)) | kwargs
        operands = _tensors(arguments.values())
        if schema.name == "_local_scalar_dense" and (args[0].is_meta or self.number > 1):
            return self._answer(args[0])
        result, scratch_bytes = self._run(op, arguments, operands, args, kwargs)
        if schema.returns_view:
            return result
        written, results = [arguments.get(name) for name in schema.written], [result]
        if schema.name.startswith(("_foreach", "_fused")) and isinstance(args[0], list):
            for at in range(len(args[0])):
                lists = (arguments.values(), written, [] if written else results)
                read, changed, made = (_tensors(_column(each, at)) for each in lists)
                self._account(read, changed, made, scratch_bytes)
            return result
        self._account(
            operands, _tensors(written), [] if written else _tensors(results), scratch_bytes
        )
        if schema.name.removesuffix("_") in _MATMULS:
            left = args[-2] if len(args) < 3 else args[1]
            flops = 2 * result.numel() * left.shape[-1]
            self.matmuls.append(Matmul(self._owner, flops, left.dtype))
        return result

    def _run(
        self, op: Any, arguments: dict[str, Any], operands: list[Tensor], args: Any, kwargs: Any
    ) -> tuple[Any, int]:
        """The result, and the kernel's workspace. Shape functions are slow, so each runs once."""
        schema = internals.schema(op)
        if schema.returns_view or not any(tensor.is_meta for tensor in operands):
            return op(*args, **kwargs), 0
        if not schema.returns:
            written = _tensors(arguments.get(name) for name in schema.written)
            is_opaque = op.namespace != "aten" and self._settings.target == "cpu"
            elements = max(map(Tensor.numel, written), default=0)
            return None, is_opaque * OPAQUE_COPIES * FLOAT_BYTES * elements
        key = (op, *map(_form, arguments.values()))
        is_in_place = schema.written == ("self",) and torch.Tag.inplace_view not in op.tags
        if known := self._results.get(key):
            return args[0] if is_in_place else known[0].blank(), known[1]
        kwargs = {n: "meta" if n == "device" else _on_meta(given) for n, given in kwargs.items()}
        result = op(*map(_on_meta, args), **kwargs)
        if not isinstance(result, Tensor):
            return result, 0
        values = {name: _as_value(given) for name, given in arguments.items()}
        call = OpCall(op, values, "optimizer", "").returning(_as_value(result))
        is_elementwise = torch.Tag.pointwise in op.tags or schema.name.startswith(_FILLS)
        scratch_bytes = (
            _converted_bytes(operands, self._settings)
            if is_elementwise
            else workspace_bytes(call, self._settings)
        )
        shares = internals.storage_id(result) in map(internals.storage_id, operands)
        if is_in_place or not (shares or schema.written):
            self._results[key] = SsaValue.like(result), scratch_bytes
        return args[0] if is_in_place else result, scratch_bytes

    def _account(
        self, read: list[Tensor], written: list[Tensor], made: list[Tensor], scratch_bytes: int
    ) -> None:
        allocations = [self.allocation(tensor) for tensor in read + made]
        if owned := [own for own in allocations if own.owner is not None]:
            self._owner = max(owned, key=lambda own: own.size_bytes).owner
            for own in allocations:
                own.owner = own.owner or self._owner
        if self._written is not None:
            self._written |= {self.allocation(tensor): tensor.numel() for tensor in written}
        else:
            self._note(self._owner, sum(t.nbytes for t in read + written + made), scratch_bytes)

    def _note(self, owner: str | None, moved_bytes: int, scratch_bytes: int) -> None:
        self.moved_bytes[owner] += moved_bytes
        numbers_bytes = 2 * NUMBER_BYTES * (self._settings.target == "cpu")
        self.events.append(KernelRun(owner, scratch_bytes + numbers_bytes))

    def _answer(self, tensor: Tensor) -> bool | int | float:
        if tensor.dtype == torch.bool:
            self.has_asked_truth |= tensor.is_meta
            return self.truth if tensor.is_meta else tensor.item()
        if not tensor.is_meta and (value := tensor.item()) != 2:  # 2 is the count of steps
            return value
        return float(self.number) if tensor.is_floating_point() else self.number

    def _free(self, key: int) -> None:
        own = self._allocations.pop(key)
        own.is_freed = True
        self.events.append(Change(own, -own.size_bytes))


def _converted_bytes(operands: Sequence[Tensor], settings: CaptureSettings) -> int:
    """The CPU computes in one dtype, so it first converts each operand that has another."""
    large = [tensor for tensor in operands if tensor.dim() and tensor.dtype != torch.bool]
    if settings.target != "cpu" or len(large) < 2:
        return 0
    common = max((t.dtype for t in large), key=lambda own: (own.is_floating_point, own.itemsize))
    return common.itemsize * sum(tensor.numel() for tensor in large if tensor.dtype != common)


def _tensors(items: Any) -> list[Tensor]:
    lists = (item if isinstance(item, list | tuple) else (item,) for item in items)
    return [item for own in lists for item in own if isinstance(item, Tensor)]


def _column(items: Any, at: int) -> list[object]:
    return [item[at] for item in items if isinstance(item, list | tuple) and at < len(item)]


def _form(given: Any) -> Hashable:
    if isinstance(given, Tensor):
        return given.shape, given.stride(), given.dtype
    if isinstance(given, list):
        return tuple(map(_form, given))
    return float if isinstance(given, float) else given


def _on_meta(given: Any) -> Any:
    if isinstance(given, list):
        return [*map(_on_meta, given)]
    return given.to("meta") if isinstance(given, Tensor) else given


def _as_value(given: Any) -> Any:
    if isinstance(given, list):
        return [*map(_as_value, given)]
    if not isinstance(given, Tensor):
        return given
    return SsaValue(tuple(given.shape), given.stride(), given.dtype, _CPU)
