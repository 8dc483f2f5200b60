"""Ops whose table is split by rows: an embedding's or a head's vocabulary, or the experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshplan.adapters.pytorch import routed
from meshplan.adapters.pytorch.program import OpCall
from meshplan.adapters.pytorch.symbols import Numbers
from meshplan.runtime.distributed.collectives.groups import AxisGroup
from meshplan.runtime.distributed.collectives.position import Position
from meshplan.runtime.lowering.local_call import KernelCall, LocalCall
from meshplan.schemas.layout import Shard
from meshplan.simulator.cost.strategies import Strategy, sharing_axes


def masked(
    call: OpCall, arguments: dict[str, Any], strategy: Strategy, position: Position
) -> LocalCall:
    """Indices of other ranks' rows count for nothing, so the ranks' results add up."""
    is_forward = call.kind == "embedding"
    table, layout = (call.inputs[0], strategy[0]) if is_forward else (call.outputs[0], strategy[-1])
    cuts = {shard: part for shard, part in position.ranges(layout).items() if shard.dim == 0}
    if not cuts:
        return KernelCall(call, arguments, None)
    rows = HeldRows(table.shape[0], cuts)
    if is_forward:
        return _lookup(rows)
    return _gradient(rows, position.shape(table.shape, layout)[0], call.get("padding_idx"))


class HeldRows:
    def __init__(self, count: int, cuts: dict[Shard, range]) -> None:
        self._count, self._cuts = count, sorted(cuts.items())

    def locate(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Each index among this rank's rows, and where it is another rank's."""
        local = indices.clone(memory_format=torch.contiguous_format)
        elsewhere = torch.zeros_like(local, dtype=torch.bool)
        for shard, part in self._cuts:
            inner = self._count // (shard.outer * shard.size)
            within = indices
            if shard.outer > 1:
                block = shard.size * inner
                within = indices % block
                local -= local // block * (block - len(part) * inner)
            elsewhere |= within < part.start * inner
            elsewhere |= within >= part.stop * inner
            local -= part.start * inner
        # An index that is in no rank's rows stays out of range, so the kernel still refuses it.
        invalid = (indices < 0).logical_or_(indices >= self._count)
        local.masked_fill_(invalid, -1)
        elsewhere.masked_fill_(invalid, False)
        return local, elsewhere


def _lookup(rows: HeldRows) -> LocalCall:
    def run(inputs: Sequence[Tensor], numbers: Numbers = ()) -> Sequence[Tensor]:
        table, indices = inputs
        local, elsewhere = rows.locate(indices)
        found = torch.embedding(table, local.masked_fill_(elsewhere, 0))
        return [found.masked_fill_(elsewhere.unsqueeze(-1), 0)]

    return run


def _gradient(rows: HeldRows, local_count: int, padding: int) -> LocalCall:
    def run(inputs: Sequence[Tensor], numbers: Numbers = ()) -> Sequence[Tensor]:
        gradient, indices = inputs
        local, elsewhere = rows.locate(indices)
        elsewhere |= indices == padding
        # They go to a padding row past the end. Only the CPU's kernel can do without that row.
        count = local_count + (gradient.device.type != "cpu")
        local.masked_fill_(elsewhere, local_count)
        table = torch.ops.aten.embedding_dense_backward(gradient, local, count, local_count, False)
        return [table[:local_count]]

    return run


def on_own_experts(call: OpCall, strategy: Strategy, position: Position) -> LocalCall:
    """Slots that chose another rank's expert count for nothing, so the ranks' results add up."""
    is_matmul = call.kind == routed.MATMUL
    operand = 2 if is_matmul else 3  # the weights, or their gradient
    shape, layout = (call.inputs + call.outputs)[operand].shape, strategy[operand]
    cuts = {shard: part for shard, part in position.ranges(layout).items() if shard.dim == 0}
    if not cuts:
        return KernelCall(call, call.arguments)
    held, count = HeldRows(shape[0], cuts), position.shape(shape, layout)[0]
    kernel = KernelCall(call, call.arguments | ({"skips": True} if is_matmul else {"count": count}))

    def run(inputs: Sequence[Tensor], numbers: Numbers = ()) -> Sequence[Tensor]:
        first, experts, second = inputs
        local, elsewhere = held.locate(experts)
        return kernel([first, local.masked_fill_(elsewhere, count), second], numbers)

    return run


class HeldClasses(HeldRows):
    """A rank's part of a head's vocabulary, and the groups that hold the other parts."""

    def __init__(self, count: int, cuts: dict[Shard, range], groups: Sequence[AxisGroup]) -> None:
        super().__init__(count, cuts)
        self._groups = groups

    def joined(self, log_sums: Tensor) -> Tensor:
        for group in self._groups:
            every = log_sums.new_empty(group.size, len(log_sums))
            group.all_gather(every, log_sums)
            log_sums = every.logsumexp(0)
        return log_sums


def on_own_classes(
    call: OpCall, strategy: Strategy, position: Position, groups: Sequence[AxisGroup]
) -> LocalCall:
    """A label counts on the rank that holds its class, so the ranks' losses add up."""
    if not (cuts := position.ranges(strategy[1])):
        return KernelCall(call, call.arguments)
    sharing = [groups[axis] for axis in sharing_axes(strategy)]
    held = HeldClasses(call.get("weight").shape[1], cuts, sharing)
    return KernelCall(call, call.arguments | {"vocabulary": held})
