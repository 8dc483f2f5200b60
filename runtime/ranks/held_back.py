"""Gradients whose reduction waits for a later pass, as FSDP's do without gradient sync."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from meshplan.schemas.plan import Deliver, Plan, Run, Start
from meshplan.schemas.units import format_bytes

_REDUCTIONS = ("all_reduce", "reduce_scatter")


class Reduction(NamedTuple):
    delivered: int
    saved_bytes: int
    """How much smaller the gradient is after it."""


class Unreduced(NamedTuple):
    total: Tensor
    """This rank's term of the sum, over the passes so far."""
    reduce: Callable[[Tensor], DTensor]
    """From that term to the parameter's gradient."""


class HeldBack:
    def __init__(self, model: nn.Module) -> None:
        self.is_holding = False
        self.by_parameter: dict[str, Unreduced] = {}
        self._model = model
        self._plan: Plan | None = None
        self._has_warned = False

    def begin(self, plan: Plan, reductions: Iterable[Reduction]) -> None:
        """Starts a backward pass. Terms in another plan's layouts cannot wait any longer."""
        while plan is not self._plan and self.by_parameter:
            name, (total, reduce) = self.by_parameter.popitem()
            parameter = self._model.get_parameter(name)
            assert isinstance(parameter, DTensor)
            gradient = reduce(total).redistribute(placements=parameter.placements)
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        self._plan = plan
        if not self.is_holding or self._has_warned:
            return
        self._has_warned = True
        if (extra_bytes := sum(reduction.saved_bytes for reduction in reductions)) > 0:
            warnings.warn(
                "Gradients that are held back stay unsharded, which takes "
                f"{format_bytes(extra_bytes)} more than the plan counts. "
                "Leave room for that, or keep gradient sync on.",
                stacklevel=2,
            )


def final_reductions(plan: Plan) -> dict[int, Reduction]:
    """By their targets, the reductions whose results are delivered and not otherwise read."""
    steps = [step for phase in plan.phases if phase.name == "backward" for step in phase.steps]
    owners: dict[int, int] = {}
    readers: defaultdict[int, list[Run | Start | Deliver]] = defaultdict(list)
    for step in steps:
        match step:
            case Run(do="view", inputs=(source,)):
                owners.update(dict.fromkeys(step.outputs, owners.get(source, source)))
            case Run():
                for value in step.inputs:
                    readers[owners.get(value, value)].append(step)
            case Start(source=value) | Deliver(value=value):
                readers[owners.get(value, value)].append(step)
    found = {}
    for step in steps:
        if isinstance(step, Start) and any(c.kind in _REDUCTIONS for c in step.collectives):
            match readers[step.target]:
                case [Deliver(value=value)]:
                    before, after = plan.values[step.source], plan.values[step.target]
                    found[step.target] = Reduction(value, before.size_bytes - after.size_bytes)
    return found
