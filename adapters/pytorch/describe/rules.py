"""A call's sharding rule and costs: from the table of ops, or from the user's `rules=`."""

from collections.abc import Mapping
from typing import Any

import torch

from meshplan.adapters.ops.table import ELEMENTWISE, TABLE, Entry
from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.fused import Fused
from meshplan.adapters.pytorch.program import OpCall
from meshplan.schemas.document import suggestion
from meshplan.schemas.errors import InputError

_FIELDS = (
    "rule",
    "flops",
    "moved_bytes",
    "workspace_bytes",
    "linear",
    "addends",
    "random",
    "impure",
)


class UserRules:
    def __init__(self, rules: Mapping[Any, Any]) -> None:
        if not isinstance(rules, Mapping):
            raise InputError("rules must map ops to rules, as in {'mylib::op': 'a b -> a b'}.")
        self._by_kind = {_kind(op): _fields(op, given) for op, given in rules.items()}

    def unused(self, kinds: set[str]) -> list[str]:
        """A sentence for each rule that matches no op."""
        return [
            f"rules= names {kind!r}, which the step does not call.{suggestion(kind, kinds)}"
            for kind in self._by_kind
            if kind not in kinds
        ]

    def fields_for(self, call: OpCall) -> dict[str, Any]:
        """A field that is a function is called with the shapes of the op's tensor inputs."""
        fields = self._by_kind.get(call.kind, {})
        shapes = [value.shape for value in call.inputs] if fields else []
        try:
            return {k: given(*shapes) if callable(given) else given for k, given in fields.items()}
        except Exception as error:
            raise InputError(
                f"A function in the rule of {call.kind!r} failed: {error}. "
                f"It is called with one shape per tensor input, here {shapes}."
            ) from error


def _kind(op: object) -> str:
    name = op.replace("::", ".") if isinstance(op, str) else internals.op_name(op)
    if name is None:
        raise InputError(
            f"rules= has the key {op!r}, which is no PyTorch op. Define it with "
            "torch.library.custom_op, and use the op or its name, such as 'mylib::op'."
        )
    return name.removeprefix("aten.").removesuffix(".default").removesuffix("_")


def _fields(op: object, given: Any) -> dict[str, Any]:
    fields = dict(given) if isinstance(given, Mapping) else {"rule": given}
    for name in fields:
        if name not in _FIELDS:
            raise InputError(
                f"The rule of {op} has the unknown field {name!r}.{suggestion(str(name), _FIELDS)} "
                f"The fields are {', '.join(_FIELDS)}."
            )
    return fields


def entry_for(call: OpCall) -> Entry | None:
    if isinstance(call.kernel, Fused):
        return call.kernel.entry
    is_tagged = call.op is not None and torch.Tag.pointwise in call.op.tags
    return TABLE.get(call.kind, ELEMENTWISE if is_tagged else None)
