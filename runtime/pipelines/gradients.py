"""A step's gradients. The call makes them, and `loss.backward()` hands them to autograd.

So the usual loop holds: it may scale the loss, zero the gradients after the call, or add up calls.
"""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from meshplan.adapters.pytorch import internals
from meshplan.runtime.distributed.collectives.mesh import digest
from meshplan.runtime.distributed.parameters import dtensors
from meshplan.runtime.pipelines.absent import Absent, Norm
from meshplan.runtime.pipelines.holdings import Holdings
from meshplan.runtime.pipelines.mesh import PipelineMesh
from meshplan.runtime.pipelines.schedules import Outcome, Sums
from meshplan.schemas.errors import InputError


class _Waiting:
    """The gradients of one call, until its loss is gone or its backward has run."""

    def __init__(self, gradients: dict[str, DTensor], trained: set[str], scale: Tensor) -> None:
        self.gradients: dict[str, DTensor] | None = gradients
        self.trained, self.scale = trained, scale


class Gradients:
    def __init__(self, model: nn.Module, holdings: Holdings, mesh: PipelineMesh) -> None:
        self._model, self._holdings, self._mesh = model, holdings, mesh
        self._waiting: weakref.WeakSet[_Waiting] = weakref.WeakSet()
        self._awaits_backward = False
        hook = register_optimizer_step_pre_hook(partial(_before_step, weakref.ref(self)))
        weakref.finalize(self, hook.remove)

    def held_bytes(self) -> int:
        """Of the gradients that earlier calls have left."""
        held = [parameter.grad for parameter in self._model.parameters()]
        held += [own for waiting in self._waiting for own in (waiting.gradients or {}).values()]
        return sum(dtensors.local_part(own).nbytes for own in held if isinstance(own, DTensor))

    def loss_of(self, outcome: Outcome, dtype: torch.dtype, trained: set[str]) -> Tensor:
        """`trained` names the parameters that get a gradient on any rank."""
        with torch.no_grad():
            gradients = self._reduced(outcome.sums)
            self._sum_ties(gradients, trained)
        self._waiting.add(waiting := _Waiting(gradients, trained, outcome.scale))
        self._awaits_backward = True
        # A rank that trains nothing takes part in backward too.
        loss = outcome.loss.to(dtype, copy=True).requires_grad_()
        parameters = map(self._model.get_parameter, gradients)
        joined: Tensor = _Handover.apply(self, waiting, loss, *parameters)  # type: ignore[no-untyped-call]
        return joined

    def hand_over(self, waiting: _Waiting, seed: Tensor) -> list[Tensor]:
        if waiting.gradients is None or torch.is_grad_enabled():
            raise InputError(
                "A pipelined step hands its gradients over once, and has no second derivative. "
                "Call backward once for each loss, without create_graph=True."
            )
        gradients, waiting.gradients, scale = waiting.gradients, None, seed * waiting.scale
        for gradient in gradients.values():
            dtensors.local_part(gradient).mul_(scale)
        self._awaits_backward = False
        internals.after_backward(partial(self._share_norms, waiting.trained))
        return list(gradients.values())

    def require_backward(self, optimizer: Optimizer) -> None:
        if not self._awaits_backward:
            return
        # Distributed checkpoints make an optimizer's state by a step at a rate of 0.
        groups = (group for group in optimizer.param_groups if group.get("lr", 1))
        stepped = {id(parameter) for group in groups for parameter in group["params"]}
        if any(id(parameter) in stepped for parameter in self._model.parameters()):
            raise InputError(
                "The optimizer steps before the pipeline has handed over its gradients. Call "
                "loss.backward() first, as on one device. A call that needs no gradient goes "
                "under torch.no_grad()."
            )

    def _reduced(self, by_stage: list[Sums]) -> dict[str, DTensor]:
        """Runs the reductions that the plans have held back, and frees each sum in turn."""
        gradients: dict[str, DTensor] = {}
        for sums in by_stage:
            for name in list(sums):
                (_, whole, layout, standing), local = sums.pop(name)
                if standing:
                    local, layout = standing.reduce(local), standing.reduced_layout
                own = dtensors.wrapped(self._mesh.stage, local, whole, layout)
                if name in gradients:
                    gradients[name].add_(own.redistribute(placements=gradients[name].placements))
                else:
                    gradients[name] = own
        return gradients

    def _sum_ties(self, gradients: dict[str, DTensor], trained: set[str]) -> None:
        for name, group in self._holdings.ties.items():
            if name not in trained:
                continue
            parameter = self._model.get_parameter(name)
            assert isinstance(parameter, DTensor)
            # Under ZeRO-1, the stages may shard one parameter's gradient differently.
            own = torch.tensor(digest(gradients[name].placements), device=self._mesh.device)
            group.all_gather(layouts := own.new_empty(group.size), own)
            if len(set(layouts.tolist())) > 1:
                gradients[name] = gradients[name].redistribute(placements=parameter.placements)
            group.all_reduce(dtensors.local_part(gradients[name]))

    @torch.no_grad()
    def _share_norms(self, trained: set[str]) -> None:
        """Gives each absent parameter a gradient that knows its norm."""
        mesh, named = self._mesh, dict(self._model.named_parameters())
        is_double = any(parameter.dtype == torch.float64 for parameter in named.values())
        dtype = torch.float64 if is_double else torch.float32
        squares = torch.zeros(len(named), dtype=dtype, device=mesh.device)
        for square, (name, parameter) in zip(squares, named.items(), strict=True):
            gradient = parameter.grad
            if isinstance(gradient, DTensor) and self._holdings.ranks_of[name][0] == mesh.rank:
                along = zip(gradient.placements, mesh.stage.position.coordinates, strict=False)
                if not any(placement.is_replicate() and place for placement, place in along):
                    square.copy_(torch.linalg.vector_norm(dtensors.local_part(gradient))).square_()
        for group in mesh.whole.groups:
            group.all_reduce(squares)
        for norm, (name, parameter) in zip(squares.sqrt_(), named.items(), strict=True):
            if isinstance(parameter, Absent) and (name in trained or parameter.grad is not None):
                parameter.grad = Absent.like(parameter, mesh.device, Norm.of(norm, mesh.stage.mesh))


class _Handover(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: Gradients, waiting: _Waiting, loss: Tensor, *_: Tensor) -> Tensor:
        ctx.owner, ctx.waiting = owner, waiting
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.owner.hand_over(ctx.waiting, seed)


def _before_step(reference: weakref.ref[Gradients], optimizer: Optimizer, *_: object) -> None:
    if (gradients := reference()) is not None:
        gradients.require_backward(optimizer)
