"""Gradients whose reduction waits for a later pass, as FSDP's do without gradient sync."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from meshplan.runtime.distributed.collectives.mesh import RankMesh
from meshplan.runtime.distributed.parameters.pending import PendingGradient, Unreduced, has_hooks
from meshplan.schemas.plan import Deliver, Plan, Run, Start
from meshplan.schemas.units import format_bytes

_REDUCTIONS = ("all_reduce", "reduce_scatter")
_OTHER_HOOKS = (
    "Other parameters have hooks on {} than on rank 0, and a gradient with a hook is not held "
    "back. Register the hooks on every rank, or before optimize or apply."
)


class Reduction(NamedTuple):
    delivered: int
    saved_bytes: int
    """How much smaller the gradient is after it."""


class HeldBack:
    """A model's unreduced terms. Each is kept with its `.grad`, and goes when that is dropped."""

    def __init__(self, model: nn.Module, ranks: RankMesh) -> None:
        self.is_holding = False
        self._model, self._ranks = model, ranks
        self._plan: Plan | None = None
        self._hooked: set[str] = set()
        self._has_warned = False

    def holds(self, name: str) -> bool:
        """A parameter's hooks need its true gradient in every pass."""
        return self.is_holding and name not in self._hooked

    def keep(self, name: str, term: Unreduced) -> None:
        PendingGradient.of(self._model.get_parameter(name)).held_back = term

    def take(self, name: str) -> Unreduced | None:
        """The term of the passes before this one."""
        parameter = self._model.get_parameter(name)
        gradient = parameter.grad
        if not isinstance(gradient, PendingGradient):
            return None
        term, gradient.held_back = gradient.held_back, None
        if gradient.is_blank:
            parameter.grad = None
        return term

    def begin(self, plan: Plan, reductions: Iterable[Reduction]) -> None:
        """Starts a backward pass. Terms in another plan's layouts cannot wait any longer."""
        for parameter in self._model.parameters() if plan is not self._plan else ():
            if isinstance(parameter.grad, PendingGradient) and parameter.grad.held_back:
                parameter.grad.settle()
        self._plan = plan
        if not self.is_holding:
            return
        named = self._model.named_parameters()
        self._hooked = {name for name, leaf in named if has_hooks(leaf)}
        self._ranks.require_same(sorted(self._hooked), _OTHER_HOOKS)
        if self._has_warned:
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
