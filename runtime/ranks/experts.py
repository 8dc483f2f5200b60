"""A routed matmul and its weights' gradient, where a rank holds only some of the experts."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from meshplan.adapters.pytorch import routed
from meshplan.adapters.pytorch.program import Call
from meshplan.adapters.pytorch.symbols import Numbers
from meshplan.runtime.local_call import KernelCall, LocalCall
from meshplan.runtime.ranks.position import Position
from meshplan.runtime.ranks.vocabulary import HeldRows
from meshplan.simulator.cost.strategies import Strategy


def on_own_experts(
    call: Call, arguments: dict[str, Any], strategy: Strategy, position: Position
) -> LocalCall:
    """Slots that chose another rank's expert count for nothing, so the ranks' results add up."""
    is_matmul = call.kind == routed.MATMUL
    operand = 2 if is_matmul else 3  # the weights, or their gradient
    shape, layout = (call.inputs + call.outputs)[operand].shape, strategy[operand]
    cuts = {shard: part for shard, part in position.ranges(layout).items() if shard.dim == 0}
    if not cuts:
        return KernelCall(call, arguments, None)
    held, count = HeldRows(shape[0], cuts), position.shape(shape, layout)[0]
    kernel = KernelCall(
        call, arguments | ({"skips": True} if is_matmul else {"count": count}), None
    )

    def run(inputs: Sequence[Tensor], numbers: Numbers = ()) -> Sequence[Tensor]:
        first, experts, second = inputs
        local, elsewhere = held.locate(experts)
        return kernel([first, local.masked_fill_(elsewhere, count), second], numbers)

    return run
