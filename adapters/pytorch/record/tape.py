"""The list of calls as it grows, and the ways to add one."""

from typing import Any

import torch
from torch import Tensor

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.internals import OpOverload, schema
from meshplan.adapters.pytorch.program import Kernel, OpCall, SsaValue, flatten, substitute
from meshplan.schemas.graph import PhaseName

_UNDECLARED_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})


def is_view(kernel: Kernel) -> bool:
    if isinstance(kernel, OpOverload):
        return schema(kernel).returns_view or schema(kernel).name in _UNDECLARED_VIEWS
    return kernel is kernels.strided_view


class Tape:
    def __init__(self) -> None:
        self.calls: list[OpCall] = []
        self.phase: PhaseName = "forward"
        self.scope = ""

    def record(self, kernel: Kernel, arguments: dict[str, Any], result: Any) -> OpCall:
        """Adds a call whose result on fake tensors is known."""
        results = [SsaValue.like(r) if isinstance(r, Tensor) else None for r in flatten(result)]
        call = OpCall(kernel, arguments, self.phase, self.scope, view=is_view(kernel))
        self.calls.append(call.returning(*results))
        return call

    def call(self, kernel: Kernel, /, **arguments: Any) -> OpCall:
        """Adds a call that the model did not make."""
        return self.record(kernel, arguments, try_out(kernel, arguments))

    def value(self, kernel: Kernel, /, **arguments: Any) -> SsaValue:
        return self.call(kernel, **arguments).outputs[0]

    def conform(self, value: SsaValue, wanted: SsaValue) -> SsaValue:
        """The value, copied if it does not lie in memory as the later calls expect."""
        return value if value.lies_like(wanted) else self.copy(value, wanted)

    def copy(self, value: SsaValue, wanted: SsaValue) -> SsaValue:
        return self.value(kernels.copy_as, source=value, **layout_of(wanted))


def try_out(kernel: Kernel, arguments: dict[str, Any]) -> Any:
    """The kernel's result on fake tensors."""
    with torch.no_grad():
        return kernel(**substitute(arguments, SsaValue.blank))


def layout_of(value: SsaValue) -> dict[str, Any]:
    """The arguments with which one of our kernels makes a tensor like this."""
    size = list(value.shape)
    return {"size": size, "order": value.order, "dtype": value.dtype, "device": value.device}
