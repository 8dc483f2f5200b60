"""Turns a model's parameters into DTensors, in the layouts in which a plan has them rest."""

import warnings
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.program import Value
from meshplan.runtime.ranks import dtensors, hooks
from meshplan.runtime.ranks.moves import cut_out
from meshplan.runtime.ranks.optimizers import EarlyOptimizers
from meshplan.runtime.ranks.team import Team, digest
from meshplan.schemas.layout import REPLICATED, Layout
from meshplan.schemas.plan import Plan
from meshplan.simulator.cost.layouts import replicated

_SAMPLE_SIZE = 32
_OTHER_EXTRAS = (
    "The parameters on {} differ from those on rank 0 in which have a gradient or optimizer "
    "state. Load that state on every rank, or do so after optimize or apply."
)


@torch.no_grad()
def distribute(model: nn.Module, plan: Plan, team: Team) -> None:
    """Every rank takes the first rank's values, one tensor at a time.

    Ties are kept, and a parameter's gradient, hooks and optimizers follow it.
    """
    places: dict[int, list[tuple[dict[str, Tensor], str]]] = {}
    for module in model.modules():
        for table in internals.own_tensors(module):
            for key, tensor in table.items():
                places.setdefault(id(tensor), []).append((table, key))
    parameters = {name: id(parameter) for name, parameter in model.named_parameters()}
    buffers = [id(buffer) for buffer in model.buffers()]
    optimizers = EarlyOptimizers(list(model.parameters()))
    team.require_same([_extras(old, optimizers) for old in model.parameters()], _OTHER_EXTRAS)
    hooked = hooks.hooked_anywhere(list(model.parameters()), team)
    for (name, identity), is_hooked in zip(parameters.items(), hooked, strict=True):
        table, key = places[identity][0]
        old, layout = table[key], dtensors.layout_of(plan, plan.given[name])
        new = _parameter(old, layout, team)
        if new is not old:
            hooks.carry_hooks(name, old, new, is_hooked)
            optimizers.replace(name, old, new, partial(_state, old.shape, layout, team))
        for table, key in places[identity]:
            table[key] = new
    for identity in buffers:
        table, key = places[identity][0]
        new = _first_ranks(table[key], team)
        for table, key in places[identity]:
            table[key] = new


@torch.no_grad()
def align_replicas(model: nn.Module, team: Team) -> None:
    """After `to_empty()` each rank has drawn its own values, also where they must be equal."""
    for tensor in (*model.parameters(), *model.buffers()):
        cuts = tensor.placements if isinstance(tensor, DTensor) else None
        axes = [i for i, axis in enumerate(team.axes) if not cuts or cuts[axis].is_replicate()]
        team.broadcast(dtensors.local_part(tensor), axes)


def warn_of_equal_shards(model: nn.Module, team: Team) -> None:
    """On the CPU, ranks with one seed initialise their shards with the same numbers."""
    parameters = (p for p in model.parameters() if isinstance(p, DTensor))
    sharded = [p for p in parameters if any(cut.is_shard() for cut in p.placements)]
    if not sharded:
        return
    local = dtensors.local_part(max(sharded, key=Tensor.numel))
    sample = local[(0,) * (local.dim() - 1)][:_SAMPLE_SIZE].tolist()
    samples, are_varied = team.exchange(digest(sample), len(set(sample)) > 2)
    if len(set(samples)) == 1 and all(are_varied):
        warnings.warn(
            "Every rank has initialised its shards with the same numbers. Seed each rank "
            "differently first, as with torch.manual_seed(seed + rank).",
            stacklevel=2,
        )


def _extras(parameter: Tensor, optimizers: EarlyOptimizers) -> object:
    """What moves with a parameter. Ranks that differ in it would issue other collectives."""
    shapes = [
        [(key, getattr(entry, "shape", None)) for key, entry in state.items()]
        for state in optimizers.states(parameter)
    ]
    return parameter.grad is None, shapes


def _parameter(old: Tensor, layout: Layout, team: Team) -> Tensor:
    wanted = (team.mesh, dtensors.placements(team, layout))
    if isinstance(old, DTensor) and (old.device_mesh, old.placements) == wanted:
        return old
    new = nn.Parameter(_laid_out(old, layout, team), old.requires_grad)
    if old.grad is not None:
        new.grad, old.grad = _laid_out(old.grad, layout, team), None
    # Libraries leave marks on parameters, such as that one is exempt from weight decay.
    if not isinstance(old, DTensor):
        vars(new).update(vars(old))
    return new


def _state(shape: torch.Size, layout: Layout, team: Team, entry: Tensor) -> Tensor:
    """An optimizer's tensor for a parameter of this shape and layout."""
    if entry.shape == shape:
        return _laid_out(entry, layout, team)
    return _laid_out(entry, replicated(team.position.mesh), team) if entry.dim() else entry


def _laid_out(tensor: Tensor, layout: Layout, team: Team) -> DTensor:
    if not isinstance(tensor, DTensor):
        whole = _first_ranks(tensor.detach(), team)
    elif tensor.is_meta:
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    else:
        whole = tensor.full_tensor().to(team.device)
    value = Value.like(whole)
    is_whole = all(placement == REPLICATED for placement in layout)
    local = whole if is_whole else cut_out(whole, value, layout, team.position)
    return dtensors.wrapped(team, local, value, layout)


def _first_ranks(tensor: Tensor, team: Team) -> Tensor:
    if not tensor.is_meta:
        tensor = tensor.to(team.device)
        team.broadcast(tensor)
    return tensor
