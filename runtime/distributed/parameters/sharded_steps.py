"""ZeRO-1: each rank steps its own shard of a replicated parameter, which is then gathered again.

For the time of a step the parameter itself becomes a sharded DTensor. So any optimizer makes its
state in that layout and keeps it under the usual key, and a checkpoint holds plain DTensors.
The shard is moved to the front of the parameter's own memory, where it is dense and takes no room.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.program import SsaValue
from meshplan.runtime.distributed.collectives.mesh import RankMesh
from meshplan.runtime.distributed.collectives.resharding import Resharding
from meshplan.runtime.distributed.parameters import dtensors
from meshplan.schemas.layout import Layout
from meshplan.schemas.plan import Plan
from meshplan.simulator.cost.collectives import Hop
from meshplan.simulator.cost.parallel.states import regathering

StepArguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Stepped(NamedTuple):
    """How a parameter is stepped: in the layout of its state, between a cut and a gather."""

    layout: Layout
    cut: Resharding
    gather: Resharding


class ShardedSteps:
    """The parameters of a model whose optimizer state is sharded further than they are."""

    def __init__(self, model: nn.Module, ranks: RankMesh) -> None:
        self._model, self._ranks = model, ranks
        self._plan: Plan | None = None
        self._stepped: dict[str, _Stepped] = {}
        self._whole: dict[str, Tensor] = {}
        """For each parameter that is a shard at present, what it was before."""
        self._watched: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        hook = register_optimizer_step_pre_hook(partial(_before_step, weakref.ref(self)))
        weakref.finalize(self, hook.remove)

    def follow(self, plan: Plan) -> None:
        """From their next step on, optimizers keep their state in the layouts of this plan."""
        if plan is self._plan:
            return
        self._plan, self._stepped, ranks = plan, {}, self._ranks
        for state, value in plan.given.items():
            name, tensor = state.rpartition(".")[0], plan.tensors[state]
            if tensor.role != "state" or tensor.shape != plan.tensors[name].shape:
                continue
            layout, resting = (dtensors.layout_of(plan, v) for v in (value, plan.given[name]))
            hops = regathering(layout, resting, tensor.shape, ranks.position.mesh)
            if not hops or name in self._stepped:
                continue
            parameter = self._model.get_parameter(name)
            if getattr(parameter, "placements", None) == dtensors.placements(ranks, resting):
                whole = SsaValue.like(parameter)
                cut = Resharding(whole, [Hop("slice", 0, resting, layout)], ranks.position, ())
                gather = Resharding(whole, hops, ranks.position, ranks.groups)
                self._stepped[name] = _Stepped(layout, cut, gather)

    def gradient_placements(self, name: str, parameter: DTensor) -> Sequence[Placement]:
        """A gradient lies as its parameter's state does."""
        own = self._stepped.get(name)
        return dtensors.placements(self._ranks, own.layout) if own else parameter.placements

    def begin(self, optimizer: Optimizer) -> bool:
        """Makes shards of the parameters that this optimizer is about to step, if it has any."""
        # A wrapper, such as Accelerate's, has no groups of its own.
        groups = vars(optimizer).get("param_groups", ()) if self._stepped else ()
        wanted = {id(parameter) for group in groups for parameter in group["params"]}
        found = {name: self._model.get_parameter(name) for name in self._stepped}
        found = {name: parameter for name, parameter in found.items() if id(parameter) in wanted}
        for name, parameter in found.items():
            if isinstance(parameter, DTensor) and parameter.grad is not None:
                self._shard(name, parameter, optimizer.state.get(parameter, {}))
        if found and optimizer not in self._watched:
            self._watched.add(optimizer)
            internals.first_after_step(optimizer, partial(_after_step, weakref.ref(self)))
        return bool(found)

    @torch.no_grad()
    def end(self) -> None:
        """Gathers the shards. A pass does so too, as it may run in a step or after a failed one."""
        for name in list(self._whole):
            parameter, whole = self._model.get_parameter(name), self._whole.pop(name)
            shard = dtensors.local_part(parameter).clone()
            self._stepped[name].gather.fill(dtensors.local_part(whole), shard)
            internals.take_shards(parameter, whole)
            del shard

    @torch.no_grad()
    def _shard(self, name: str, parameter: DTensor, state: dict[str, Any]) -> None:
        own, gradient = self._stepped[name], parameter.grad
        placements = self.gradient_placements(name, parameter)
        if isinstance(gradient, DTensor) and gradient.placements != placements:
            internals.take_shards(gradient, gradient.redistribute(placements=placements))
        for key, entry in state.items():
            is_alike = isinstance(entry, DTensor) and entry.shape == parameter.shape
            if is_alike and entry.placements != placements:
                state[key] = entry.redistribute(placements=placements)
        if name not in self._whole:
            whole = self._whole[name] = parameter.detach()
            local = dtensors.local_part(whole)
            shard = own.cut(local)
            shard = local.as_strided(shard.shape, shard.stride()).copy_(shard)
            moved = dtensors.wrapped(self._ranks, shard, SsaValue.like(whole), own.layout)
            internals.take_shards(parameter, moved)


def _before_step(
    reference: weakref.ref[ShardedSteps],
    optimizer: Optimizer,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> StepArguments | None:
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if (steps := reference()) is None or not steps.begin(optimizer) or not callable(closure):
        return None
    return args[:1], kwargs | {"closure": partial(_then_begin, steps, optimizer, closure)}


def _then_begin(steps: ShardedSteps, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
    loss = closure()
    steps.begin(optimizer)
    return loss


def _after_step(reference: weakref.ref[ShardedSteps], *_: object) -> None:
    if (steps := reference()) is not None:
        steps.end()
