"""Runs one op on this rank's shards."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from meshplan.adapters.pytorch.describe.rules import entry_for
from meshplan.adapters.pytorch.program import OpCall
from meshplan.adapters.pytorch.record.rewrites import MEAN
from meshplan.adapters.pytorch.routed import with_aligned_rows
from meshplan.adapters.pytorch.symbols import Numbers
from meshplan.runtime.distributed import split_tables
from meshplan.runtime.distributed.collectives.groups import AxisGroup
from meshplan.runtime.distributed.collectives.position import Position
from meshplan.runtime.distributed.split_attention import SplitAttention
from meshplan.runtime.lowering.local_call import KernelCall, LocalCall
from meshplan.schemas.errors import InputError
from meshplan.schemas.rule import Shape
from meshplan.simulator.cost.parallel.context import sequence_cuts
from meshplan.simulator.cost.strategies import Strategy

_RESULT_SHAPES = ("size", "input_size", "input_sizes")
"""The arguments that spell out the shape of the first result."""


def shard_call(
    call: OpCall,
    overwrites: int | None,
    strategy: Strategy,
    position: Position,
    groups: Sequence[AxisGroup] = (),
) -> LocalCall:
    """`strategy` has a layout for each input, and then for each output."""
    values = call.inputs + call.outputs
    shapes = [position.shape(v.shape, layout) for v, layout in zip(values, strategy, strict=True)]
    if shapes == [value.shape for value in values]:
        return KernelCall(call, call.arguments, overwrites)
    inputs, outputs = shapes[: len(call.inputs)], shapes[len(call.inputs) :]
    if call.kind in ("squeeze", "_reshape_alias"):  # a shard's dim of size 1 must stay
        view = replace(call, kernel=torch.ops.aten.view.default)
        return KernelCall(view, {"self": call.inputs[0], "size": outputs[0]}, None)
    entry = entry_for(call)
    if entry and entry.on_shards == "route":
        return split_tables.on_own_experts(call, strategy, position)
    if entry and entry.on_shards == "exchange":
        return split_tables.on_own_classes(call, strategy, position, groups)
    if entry and entry.on_shards == "merge" and sequence_cuts(strategy[0]):
        return SplitAttention(call, strategy, position)
    if call.op is not None and call.op.namespace != "aten":
        return _checked(KernelCall(call, call.arguments, overwrites), call, outputs)
    arguments = call.arguments | _local_sizes(call, inputs, outputs)
    if entry and entry.on_shards == "mask":
        return split_tables.masked(call, arguments, strategy, position)
    run = KernelCall(call, arguments, overwrites)
    if entry and entry.on_shards == "rescale":
        return _scaled(run, _share_of_mean(call, inputs, outputs))
    if call.kind == "_grouped_mm":
        return lambda inputs, numbers=(): run(list(map(with_aligned_rows, inputs)), numbers)
    return run


def _local_sizes(call: OpCall, inputs: list[Shape], outputs: list[Shape]) -> dict[str, Any]:
    if not outputs or call.kind == "unfold":  # the `size` of `unfold` is a window's
        return {}
    sizes: dict[str, Any] = dict.fromkeys(_RESULT_SHAPES, outputs[0])
    if "split" in call.kind:
        lengths = [shape[call.get("dim")] for shape in outputs]
        sizes = {"split_size": lengths[0], "split_sizes": lengths}
    elif call.kind.startswith("native_group_norm"):
        sizes = {"N": inputs[0][0]}
    elif call.kind == "convolution_backward" and call.get("bias_sizes"):
        sizes = {"bias_sizes": [inputs[0][1]]}
    elif call.kind == "unfold_backward":
        del sizes["size"]
    return {name: size for name, size in sizes.items() if name in call.arguments}


def _share_of_mean(call: OpCall, inputs: list[Shape], outputs: list[Shape]) -> float:
    """The kernel divides by the count of its own elements, and not by that of all."""
    if call.kind == "mean":
        local = math.prod(inputs[0]) * call.outputs[0].elements
        return local / max(call.inputs[0].elements * math.prod(outputs[0]), 1)
    if call.get("reduction") != MEAN:
        return 1.0
    return _broadcast_count(inputs) / max(_broadcast_count([v.shape for v in call.inputs]), 1)


def _broadcast_count(shapes: list[Shape]) -> int:
    return math.prod(torch.broadcast_shapes(*shapes))  # type: ignore[no-untyped-call]


def _scaled(run: LocalCall, factor: float) -> LocalCall:
    return run if factor == 1 else lambda inputs, numbers=(): [run(inputs, numbers)[0].mul_(factor)]


def _checked(run: LocalCall, call: OpCall, shapes: list[Shape]) -> LocalCall:
    """A user's op may take sizes as arguments, which no rule tells of."""

    def checked(inputs: Sequence[Tensor], numbers: Numbers = ()) -> Sequence[Tensor]:
        results = run(inputs, numbers)
        if (found := [tuple(result.shape) for result in results]) != shapes:
            raise InputError(
                f"On shards, {call.kind} returns the shapes {found} where its rule implies "
                f"{shapes}. Correct the rule, or mark those factors as never split, as in k!."
            )
        return results

    return checked
