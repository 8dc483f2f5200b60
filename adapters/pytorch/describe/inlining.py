"""Moves elementwise ops into the ops that read them, so that their results need no memory.

A result is computed inside each of its readers, in forward and in backward, if they can all do so
and its operands then take no more memory than it would have.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from meshplan.adapters.ops import rules
from meshplan.adapters.ops.table import ELEMENTWISE
from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.describe.rules import entry_for
from meshplan.adapters.pytorch.fused import Fused, InnerOp, is_quicker_alone
from meshplan.adapters.pytorch.internals import OpOverload
from meshplan.adapters.pytorch.program import Kernel, OpCall, SsaValue, TracedProgram

aten = torch.ops.aten
MOST_INNER_OPS = 24
"""Inductor stores a result whose formula is much longer."""
SMALL_SHARE = 1 / 8
"""Operands may exceed the result by this much, for such things as a row's mean."""
_SUMS = (aten.sum.dim_IntList, aten.mean.dim)


def inline(program: TracedProgram, target: str) -> None:
    """Changes an arranged program in place."""
    inner = _inner_calls(program, target)
    program.calls = [
        _fused([*parts, call]) if (parts := _parts(call, inner)) else call
        for call in program.calls
        if not (call.outputs and call.outputs[0] in inner)
    ]


def _inner_calls(program: TracedProgram, target: str) -> dict[SsaValue, list[OpCall]]:
    """For each result that is not stored, the calls that make it from stored ones, in order."""
    readers: defaultdict[SsaValue, list[OpCall]] = defaultdict(list)
    places = {call: place for place, call in enumerate(program.calls)}
    handed_over = {*program.outputs.values(), *program.gradients.values()}
    last_read: dict[SsaValue, int] = {}
    for place, call in enumerate(program.calls):
        for value in call.inputs:
            readers[value].append(call)
            last_read[value.base] = place
    inner: dict[SsaValue, list[OpCall]] = {}
    for call in program.calls:
        # A call that serves only some outputs is skipped if those get no gradient.
        is_optional = call.phase == "backward" and len(program.incoming) > 1
        if is_optional or not _is_elementwise(call):
            continue
        value, parts = call.outputs[0], [*_parts(call, inner), call]
        if value in handed_over or len(parts) >= MOST_INNER_OPS:
            continue
        if any(is_quicker_alone(own, target) for own in [call, *readers[value]]):
            continue
        if not all(_can_compute(reader, value) for reader in readers[value]):
            continue
        until = max((places[reader] for reader in readers[value]), default=0)
        sources = {v.base for part in parts for v in part.inputs if v not in inner}
        longer = [base for base in sources if base.maker and last_read[base] < until]
        if sum(base.size_bytes for base in longer) <= value.size_bytes * (1 + SMALL_SHARE):
            inner[value] = parts
            last_read.update(dict.fromkeys(longer, until))
    return inner


def _parts(call: OpCall, inner: dict[SsaValue, list[OpCall]]) -> list[OpCall]:
    return list(dict.fromkeys(part for value in call.inputs for part in inner.get(value, ())))


def _is_elementwise(call: OpCall) -> bool:
    if call.kernel is kernels.copy_as:
        return call.inputs[0].shape == call.outputs[0].shape and _is_plain(call)
    is_aten = isinstance(call.kernel, OpOverload) and call.kernel.namespace == "aten"
    if not is_aten or (entry := entry_for(call)) is None:
        return False
    is_linear = entry.rule is rules.elementwise and bool(entry.linear)
    is_masking = call.kernel is aten.native_dropout_backward.default
    return (entry is ELEMENTWISE or is_linear or is_masking) and _is_plain(call)


def _is_plain(call: OpCall) -> bool:
    if call.view or call.random or call.impure or len(call.results) != 1 or not call.outputs:
        return False
    result = call.outputs[0]
    is_alike = all(v.device == result.device and not v.dtype.is_complex for v in call.inputs)
    return is_alike and bool(call.inputs) and result.is_dense and not result.dtype.is_complex


def _can_compute(reader: OpCall, value: SsaValue) -> bool:
    """Whether the reader takes each element once, and can run in pieces."""
    if reader.kernel in _SUMS:
        return 0 < len(_summed(reader)) < value.rank and _is_plain(reader)
    return value.rank > 0 and _is_elementwise(reader) and reader.outputs[0].shape == value.shape


def _summed(call: OpCall) -> frozenset[int]:
    dims = call.get("dim") if call.kernel in _SUMS else None
    return frozenset(dim % max(call.inputs[0].rank, 1) for dim in dims or ())


def _fused(calls: Sequence[OpCall]) -> OpCall:
    """Every number is an argument of the fused op too, since it may differ from call to call."""
    last, result = calls[-1], calls[-1].outputs[0]
    names = {call.outputs[0]: f"inner{place}" for place, call in enumerate(calls)}
    last_readers = {value: call for call in calls for value in call.inputs if value in names}
    arguments: dict[str, Any] = {}

    def named(given: Any) -> str:
        if isinstance(given, SsaValue) and given in names:
            return names[given]
        name = f"x{len(arguments)}"
        arguments[name] = given
        return names.setdefault(given, name) if isinstance(given, SsaValue) else name

    ops, held_bytes, scratch_bytes = [], 0, 0
    for call in calls:
        kernel, own = _on_any_piece(call)
        spent = [value for value, reader in last_readers.items() if reader is call]
        held_bytes += call.outputs[0].dtype.itemsize
        scratch_bytes = max(scratch_bytes, held_bytes + _converted_bytes(call))
        held_bytes -= _element_bytes(spent)
        pairs = tuple((name, named(given)) for name, given in own.items())
        ops.append(
            InnerOp(kernel, pairs, names[call.outputs[0]], tuple(map(names.__getitem__, spent)))
        )
    # The result may have to be copied into its layout.
    scratch_bytes = max(scratch_bytes, 2 * result.dtype.itemsize)
    is_mean = last.kernel is aten.mean.dim
    kernel = Fused(
        tuple(ops), tuple(result.order), result.dtype, _summed(last), is_mean, scratch_bytes
    )
    return OpCall(kernel, arguments, last.phase, last.scope).returning(result)


def _on_any_piece(call: OpCall) -> tuple[Kernel, dict[str, Any]]:
    if call.kernel is kernels.copy_as:  # it spells out its size
        return aten._to_copy.default, {"self": call.inputs[0], "dtype": call.outputs[0].dtype}
    return call.kernel, call.arguments


def _converted_bytes(call: OpCall) -> int:
    """Per element. The CPU first copies operands to their common dtype, or to that of a sum."""
    values = call.inputs + call.outputs
    widest = max(torch.float32.itemsize, *(value.dtype.itemsize for value in values))
    is_mixed = len({value.dtype for value in values}) > 1 and call.kind not in (
        "_to_copy",
        "copy_as",
    )
    return widest * len(call.inputs) if is_mixed or call.kernel in _SUMS else 0


def _element_bytes(values: Iterable[SsaValue]) -> int:
    return sum(value.dtype.itemsize for value in values)
