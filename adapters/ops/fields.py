"""The fields of a graph's op that follow from its entry in the table."""

from typing import Any

from meshplan.adapters.ops import costs
from meshplan.adapters.ops.calls import CallLike, values_of
from meshplan.adapters.ops.table import Entry


def work_fields(call: CallLike, entry: Entry | None) -> dict[str, Any]:
    """For an op that is no view: its cost, and what it does with partial sums."""
    moved_bytes = entry.moved_bytes(call) if entry else costs.operand_bytes(call)
    is_plain = moved_bytes == sum(value.size_bytes for value in values_of(call))
    return {
        "flops": entry.flops(call) if entry else costs.element_flops(call),
        "moved_bytes": None if is_plain else moved_bytes,
        "linear": _linear_sets(call, entry) if entry else [],
        "addends": _addends(call, entry) if entry else [],
    }


def _linear_sets(call: CallLike, entry: Entry) -> list[list[int]]:
    is_broadcast_sum = call.kind in ("add", "sub") and len({v.shape for v in call.inputs}) > 1
    if not entry.linear or is_broadcast_sum or call.get("rounding_mode"):
        return []
    sets = []
    for names in map(str.split, entry.linear):
        members = {i: (name, v) for i, (name, v) in enumerate(call.operands) if name in names}
        values = [*(value for _, value in members.values()), *call.outputs]
        is_all_tensors = {name for name, _ in members.values()} == set(names)
        if is_all_tensors and all(value.dtype.is_floating_point for value in values):
            sets.append(list(members))
    return sets


def _addends(call: CallLike, entry: Entry) -> list[int]:
    if call.get("accumulate") is False:
        return []
    return [index for index, (name, _) in enumerate(call.operands) if name == entry.addend]
