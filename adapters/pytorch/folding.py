"""Values that are the same in every step, so that the model may branch on them."""

from collections.abc import Container, Mapping
from typing import Any

from torch import Tensor

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.program import Call, Value, flatten, substitute

MAX_FOLDED_BYTES = 2**28


def known_tensor(
    value: Value, constants: Mapping[Value, Tensor], lasting: Container[Value]
) -> Tensor | None:
    """Computes a value that depends on no input, parameter, buffer or random draw."""
    known: dict[Value, Tensor] = {}
    calls: dict[Call, None] = {}

    def collect(wanted: Value) -> bool:
        call = wanted.maker
        if call is None:
            if wanted in lasting or constants[wanted].is_meta:
                return False
            known[wanted] = constants[wanted]
        elif call not in calls:
            is_large = not call.view and wanted.size_bytes > MAX_FOLDED_BYTES
            if call.random or call.impure or is_large or not all(map(collect, call.inputs)):
                return False
            calls[call] = None
        return True

    try:
        if not collect(value):
            return None
    except RecursionError:  # so deep a chain comes from the model's data
        return None
    with internals.real_tensors():
        for call in calls:
            results = flatten(call.kernel(**substitute(call.arguments, known.__getitem__)))
            known.update({v: r for v, r in zip(call.results, results, strict=True) if v})
    return known[value]


def known_scalar(value: Value, constants: Mapping[Value, Tensor], lasting: Container[Value]) -> Any:
    """The value as a Python number, or None if it can differ between steps."""
    if _is_draw_below_zero(value):
        return False
    tensor = known_tensor(value, constants, lasting)
    with internals.real_tensors():
        return None if tensor is None else tensor.item()


def _is_draw_below_zero(value: Value) -> bool:
    """`torch.rand([]) < 0.0` is how a model with layer drop switched off decides to skip."""
    test = value.maker
    if test is None or test.kind != "lt" or test.get("other") != 0:
        return False
    draw = test.inputs[0].maker
    return draw is not None and draw.kind == "rand"
