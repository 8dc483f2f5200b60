"""Leaves out the views that undo or replace each other. Two in five of a step's ops are views."""

from collections.abc import Mapping, Sequence

from meshplan.adapters.pytorch.program import OpCall
from meshplan.schemas.plan import Deliver, Run, Step

_RESHAPES = ("view", "_unsafe_view")


def folded(steps: Sequence[Step | None], calls: Mapping[str, OpCall]) -> list[Step | None]:
    """For one device, with None for each step left out. The rest read the same memory."""
    transposed: dict[int, int] = {}
    reshaped: dict[int, int] = {}
    same: dict[int, int] = {}
    result: list[Step | None] = []
    for step in steps:
        if isinstance(step, Run):
            inputs = tuple(same.get(value, value) for value in step.inputs)
            call = calls[step.op]
            if call.kind == "t":
                if inputs[0] in transposed:
                    same[step.outputs[0]] = transposed[inputs[0]]
                transposed[step.outputs[0]] = inputs[0]
            elif call.kind in _RESHAPES and "size" in call.arguments:
                inputs = (reshaped.get(inputs[0], inputs[0]),)
                reshaped[step.outputs[0]] = inputs[0]
            step = step if inputs == step.inputs else step.model_copy(update={"inputs": inputs})
        result.append(step)
    return _without_unread_views(result)


def _without_unread_views(steps: list[Step | None]) -> list[Step | None]:
    read, kept = set[int](), list[Step | None]()
    for step in reversed(steps):
        if isinstance(step, Run):
            if step.do == "view" and read.isdisjoint(step.outputs):
                step = None
            else:
                read.update(step.inputs)
        elif isinstance(step, Deliver):
            read.add(step.value)
        kept.append(step)
    return kept[::-1]
