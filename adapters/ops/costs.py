"""FLOPs, and the bytes that an op moves where its operands' sizes would mislead."""

import math

from meshplan.adapters.ops.calls import CallLike, ValueLike, values_of

_CPU_DRAW_NS = 7.5
"""Measured for dropout's masks on one core of an AMD EPYC."""


def no_flops(call: CallLike) -> float:
    return 0


def element_flops(call: CallLike) -> float:
    """One per element of the largest operand, which for an elementwise op is the result."""
    return max((value.elements for value in values_of(call)), default=0)


def result_flops(call: CallLike) -> float:
    return call.outputs[0].elements


def matmul_flops(call: CallLike) -> float:
    left = call.inputs[-2]
    return 2 * call.outputs[0].elements * left.shape[-1]


def grouped_matmul_flops(call: CallLike) -> float:
    left, right = call.get("self"), call.get("mat2")
    batches = left.shape[0] if left.rank == right.rank == 3 else 1
    return float(2 * batches * math.prod(left.shape[-2:]) * right.shape[-1])


def routed_flops(call: CallLike) -> float:
    """Each slot meets one expert's matrix, however many experts there are."""
    _, sorted_left, sorted_right, _ = call.outputs
    return float(2 * sorted_left.elements * sorted_right.shape[1])


def int8_matmul_flops(call: CallLike) -> float:
    return 2 * call.outputs[0].elements * call.inputs[0].shape[-1]


def int8_matmul_bytes(call: CallLike) -> int:
    """The rows pass through float16, a search for outliers and int8; the result through int32."""
    return operand_bytes(call) + 16 * (call.inputs[0].elements + call.outputs[0].elements)


def chunked_loss_flops(call: CallLike) -> float:
    """A matmul for the logits, and one for each gradient but the bias's."""
    products = 1 + sum(call.get("wanted")[:2])
    return float(2 * products * call.get("hidden").elements * call.get("weight").shape[1])


def convolution_flops(call: CallLike) -> float:
    is_forward = call.kind == "convolution"
    result = call.outputs[0] if is_forward else call.get("grad_output")
    positions = call.get("input") if call.get("transposed") else result
    passes = 1 if is_forward else sum(call.get("output_mask")[:2])
    return float(2 * passes * positions.elements * math.prod(call.get("weight").shape[1:]))


def attention_flops(call: CallLike) -> float:
    """A causal kernel skips the scores above the diagonal."""
    query, key, value = call.get("query"), call.get("key"), call.get("value")
    rows, columns = query.shape[2], key.shape[2]
    side = min(rows, columns)
    scores = side * side / 2 + (rows - side) * columns if call.get("is_causal") else rows * columns
    width = query.shape[3] + value.shape[3]
    if call.kind.endswith("backward"):
        # The scores again, then the gradients of the weights, the value, the query and the key.
        width = 3 * query.shape[3] + 2 * value.shape[3]
    return float(2 * query.shape[0] * query.shape[1] * scores * width)


def serial_time_s(call: CallLike, target: str) -> float | None:
    """The CPU draws random numbers one by one, some 70 times slower than it could write them."""
    is_drawn = target == "cpu" and call.random and call.outputs
    return call.outputs[0].elements * _CPU_DRAW_NS / 1e9 if is_drawn else None


def operand_bytes(call: CallLike) -> int:
    """An expanded input is read once, however large it looks."""
    return sum(map(_distinct_bytes, call.inputs)) + sum(v.size_bytes for v in call.outputs)


def lookup_bytes(call: CallLike) -> int:
    """A lookup reads only the rows that it returns."""
    table = call.inputs[0]
    return operand_bytes(call) - max(_distinct_bytes(table) - call.outputs[0].size_bytes, 0)


def scores_unread_bytes(call: CallLike) -> int:
    """The negative log-likelihood touches one score per row."""
    return operand_bytes(call) - _distinct_bytes(call.get("self"))


def _distinct_bytes(value: ValueLike) -> int:
    sizes = (size for size, stride in zip(value.shape, value.stride, strict=True) if stride)
    return min(math.prod(sizes) * value.dtype.itemsize, value.size_bytes)
