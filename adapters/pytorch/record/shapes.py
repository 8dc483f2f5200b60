"""An op's result on fake tensors, corrected where PyTorch's shape function and kernel differ.

Results are cached by the operands' layouts, since repeated blocks ask the same questions. PyTorch
has such a cache too, but its look-ups take half of a trace.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.internals import FakeLayout, OpOverload, schema
from meshplan.adapters.pytorch.program import OUR_OWN, flatten
from meshplan.adapters.pytorch.routed import ROW_ALIGNMENT_BYTES
from meshplan.adapters.pytorch.symbols import SYMBOLIC, expression

_ANSWERS_KEPT = 50_000
_PLAIN = (
    type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format,
)  # fmt: skip


class _Result(NamedTuple):
    layout: FakeLayout
    is_view: bool
    """Of the op's first argument."""


class _NotPlainError(Exception):
    """An argument or a result is more than its layout or its value."""


Answers = dict[Hashable, Any]
_answers: Answers = {}


def cached_result(op: OpOverload, arguments: dict[str, Any], own: Answers | None) -> Any:
    """`op(**arguments)` on fake tensors. A trace with symbols keeps its `own` answers."""
    if own is None:
        return _cached(op, arguments, _answers)
    with internals.symbolic_shape_functions():
        return _cached(op, arguments, own)


def _cached(op: OpOverload, arguments: dict[str, Any], answers: Answers) -> Any:
    if op.namespace not in OUR_OWN or schema(op).written:
        return op(**arguments)
    try:
        forms = tuple([(name, _form(given)) for name, given in arguments.items()])
    except _NotPlainError:
        return op(**arguments)
    key, first = (op, torch.get_default_dtype(), forms), next(iter(arguments.values()), None)
    if key in answers:
        return _each(answers[key], lambda known: _rebuilt(known, first))
    result = op(**arguments)
    if _is_plain(result, arguments, first):
        if len(answers) >= _ANSWERS_KEPT:
            answers.clear()
        answers[key] = _each(result, lambda made: _described(made, first))
    return result


def _form(given: Any) -> tuple[Any, ...]:
    if isinstance(given, _PLAIN):
        return type(given), given  # 1, 1.0 and True are equal, but promote differently
    if isinstance(given, list):
        return tuple([_form(item) for item in given])
    if isinstance(given, SYMBOLIC):
        return type(given), expression(given)
    if _is_only_a_layout(given):
        layout = internals.fake_layout(given)
        if not internals.is_symbolic(given):
            return layout
        numbers = (*layout.shape, *layout.stride, layout.offset)
        return *map(expression, numbers), layout.dtype, layout.device
    raise _NotPlainError


def _is_only_a_layout(tensor: Any) -> bool:
    if not internals.is_fake(tensor) or internals.has_known_value(tensor):
        return False
    return tensor.layout == torch.strided and not tensor.is_complex() and not tensor.is_neg()


def _is_plain(result: Any, arguments: dict[str, Any], first: Any) -> bool:
    """Whether each result is a view of the first argument, or starts a memory of its own."""
    given = [item for item in flatten(list(arguments.values())) if isinstance(item, Tensor)]
    taken = set(map(internals.storage_id, given))
    for made in (item for item in flatten(result) if item is not None):
        if not _is_only_a_layout(made) or made is first:
            return False
        if not _is_view(made, first):
            if expression(made.storage_offset()) != 0 or internals.storage_id(made) in taken:
                return False
            taken.add(internals.storage_id(made))
    return True


def _is_view(made: Tensor, first: Any) -> bool:
    return isinstance(first, Tensor) and internals.storage_id(made) == internals.storage_id(first)


def _described(made: Tensor, first: Any) -> _Result:
    return _Result(internals.fake_layout(made), _is_view(made, first))


def _rebuilt(known: _Result, first: Any) -> Tensor:
    return internals.new_fake(known.layout, first if known.is_view else None)


def _each(result: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(result, Tensor | _Result):
        return convert(result)
    if result is None:
        return None
    return (list if isinstance(result, list) else tuple)(_each(item, convert) for item in result)


def fake_result(op: OpOverload, arguments: dict[str, Any], target: str, own: Answers | None) -> Any:
    name = schema(op).name
    if name == "_grouped_mm":
        return _grouped_mm(arguments)
    result = cached_result(op, arguments, own)
    if name == "native_layer_norm" and target == "cuda" and result[1].dtype.itemsize < 4:
        return result[0], result[1].float(), result[2].float()
    if name == "native_layer_norm_backward" and result[0] is not None:
        result = (result[0].contiguous(), *result[1:])
    if mask := arguments.get("output_mask"):
        return tuple(r if wanted else None for r, wanted in zip(result, mask, strict=True))
    return result


def _grouped_mm(arguments: dict[str, Any]) -> Tensor:
    """The stock shape function takes only bfloat16, though the kernels take any float."""
    left, right = arguments["self"], arguments["mat2"]
    shape = [left.shape[-2], right.shape[-1]]
    if left.dim() == right.dim():
        shape.insert(0, (arguments["offs"] if left.dim() == 2 else left).shape[0])
    dtype = arguments.get("out_dtype") or left.dtype
    row = shape[-1] + -shape[-1] % (ROW_ALIGNMENT_BYTES // dtype.itemsize)
    stride = [shape[-2] * row, row, 1][-len(shape) :]
    return torch.empty_strided(shape, stride, dtype=dtype, device=left.device)
