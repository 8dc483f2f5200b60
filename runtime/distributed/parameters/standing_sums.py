"""Gradients that a plan sums on each rank over a step's passes, and then reduces once.

Until then `.grad` is a partial DTensor, which is pending: whatever uses it early reduces it.
"""

import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.program import SsaValue
from meshplan.runtime.distributed.collectives.mesh import RankMesh
from meshplan.runtime.distributed.collectives.resharding import Resharding
from meshplan.runtime.distributed.parameters import dtensors
from meshplan.runtime.distributed.parameters.pending import PendingGradient
from meshplan.runtime.distributed.parameters.sharded_steps import ShardedSteps
from meshplan.schemas.layout import PARTIAL, Layout


class StandingSum(NamedTuple):
    parameter: str
    gradient: SsaValue
    layout: Layout
    reduced_layout: Layout
    reduce: Resharding


class StandingSums:
    def __init__(self, model: nn.Module, ranks: RankMesh, steps: ShardedSteps) -> None:
        self.ends_step: bool | None = None
        """Whether the next pass is its step's last, if the user has said so."""
        self._model, self._ranks, self._steps = model, ranks, steps
        self._sums: list[StandingSum] = []
        self._passes = 0
        hook = register_optimizer_step_pre_hook(partial(_before_step, weakref.ref(self)))
        weakref.finalize(self, hook.remove)

    def switch_to(self, sums: list[StandingSum]) -> None:
        """Sums in another plan's layouts cannot wait any longer."""
        if sums is not self._sums:
            self.reduce()
            self._sums = sums

    def begin_backward(self, passes_per_step: int) -> None:
        found = [(own, self._model.get_parameter(own.parameter)) for own in self._sums]
        is_under_way = any(_is_unreduced(parameter) for _, parameter in found)
        self._passes = self._passes + 1 if is_under_way else 1
        for own, parameter in found:
            gradient = parameter.grad
            is_blank = isinstance(gradient, PendingGradient) and gradient.is_blank
            if (
                isinstance(gradient, DTensor)
                and not is_blank
                and self._rests_as_planned(parameter, own)
            ):
                parameter.grad = self._as_term(gradient, own)
        is_last = self._passes >= passes_per_step if self.ends_step is None else self.ends_step
        if self.ends_step:
            self.ends_step = None
        if found:
            internals.after_backward(self.reduce if is_last else self._leave_pending)

    def reduce(self, only: Iterable[Tensor] | None = None) -> None:
        for gradient in self._mark(only):
            gradient.settle()

    def _leave_pending(self) -> None:
        self._mark()

    def _mark(self, only: Iterable[Tensor] | None = None) -> list[PendingGradient]:
        """Tells each unreduced sum how the plan reduces it."""
        wanted = None if only is None or not self._sums else set(map(id, only))
        marked = []
        for own in self._sums:
            parameter = self._model.get_parameter(own.parameter)
            if _is_unreduced(parameter) and (wanted is None or id(parameter) in wanted):
                assert isinstance(parameter, DTensor)
                marked.append(PendingGradient.of(parameter))
                placements = self._steps.gradient_placements(own.parameter, parameter)
                marked[-1].finish = partial(_reduced, self._ranks, own, placements)
        return marked

    def _rests_as_planned(self, parameter: Tensor, own: StandingSum) -> bool:
        assert isinstance(parameter, DTensor)
        placements = self._steps.gradient_placements(own.parameter, parameter)
        return placements == dtensors.placements(self._ranks, own.reduced_layout)

    def _as_term(self, gradient: DTensor, own: StandingSum) -> DTensor:
        """A reduced gradient, as `zero_grad(set_to_none=False)` leaves, goes to the first rank."""
        placements = dtensors.placements(self._ranks, own.layout)
        if gradient.placements == placements:
            return gradient
        whole = [Replicate() if placement.is_partial() else placement for placement in placements]
        local = dtensors.local_part(gradient.redistribute(placements=whole))
        along_axes = zip(own.layout, self._ranks.position.coordinates, strict=True)
        if any(placement == PARTIAL and coordinate for placement, coordinate in along_axes):
            local.zero_()
        return dtensors.wrapped(self._ranks, local, own.gradient, own.layout)


def _reduced(
    ranks: RankMesh, own: StandingSum, placements: Sequence[Placement], total: DTensor
) -> DTensor:
    if total.placements == dtensors.placements(ranks, own.layout):
        local = own.reduce(dtensors.local_part(total))
        total = dtensors.wrapped(ranks, local, own.gradient, own.reduced_layout)
    return total.redistribute(placements=placements)


def _is_unreduced(parameter: Tensor) -> bool:
    gradient = parameter.grad
    if isinstance(gradient, PendingGradient):
        return True
    return isinstance(gradient, DTensor) and any(p.is_partial() for p in gradient.placements)


def _before_step(reference: weakref.ref[StandingSums], optimizer: Optimizer, *_: object) -> None:
    """A step may come after fewer passes than planned, as at the end of an epoch."""
    if (sums := reference()) is not None:
        sums.reduce(parameter for group in optimizer.param_groups for parameter in group["params"])
