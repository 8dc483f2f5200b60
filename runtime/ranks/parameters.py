"""Turns a model's parameters into DTensors, in the layouts in which a plan has them rest."""

import warnings

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.program import Value
from meshplan.runtime.ranks import dtensors
from meshplan.runtime.ranks.moves import cut_out
from meshplan.runtime.ranks.team import Team, digest
from meshplan.schemas.layout import REPLICATED, Layout
from meshplan.schemas.plan import Plan

_SAMPLE_SIZE = 32


@torch.no_grad()
def distribute(model: nn.Module, plan: Plan, team: Team) -> None:
    """Every rank takes the first rank's values, one tensor at a time. Ties are kept."""
    places: dict[int, list[tuple[dict[str, Tensor], str]]] = {}
    for module in model.modules():
        for table in internals.own_tensors(module):
            for key, tensor in table.items():
                places.setdefault(id(tensor), []).append((table, key))
    parameters = {name: id(parameter) for name, parameter in model.named_parameters()}
    buffers = [id(buffer) for buffer in model.buffers()]
    for name, identity in parameters.items():
        table, key = places[identity][0]
        new = _parameter(table[key], dtensors.layout_of(plan, plan.given[name]), team)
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


def _parameter(old: Tensor, layout: Layout, team: Team) -> Tensor:
    if isinstance(old, DTensor):
        if (old.device_mesh, old.placements) == (team.mesh, dtensors.placements(team, layout)):
            return old
        whole = torch.empty(old.shape, dtype=old.dtype, device="meta")
        whole = whole if old.is_meta else old.full_tensor().to(team.device)
    else:
        whole = _first_ranks(old.detach(), team)
    value = Value.like(whole)
    is_whole = all(placement == REPLICATED for placement in layout)
    local = whole if is_whole else cut_out(whole, value, layout, team.position)
    new = nn.Parameter(dtensors.wrapped(team, local, value, layout), old.requires_grad)
    # Libraries leave marks on parameters, such as that one is exempt from weight decay.
    if not isinstance(old, DTensor):
        vars(new).update(vars(old))
    return new


def _first_ranks(tensor: Tensor, team: Team) -> Tensor:
    if not tensor.is_meta:
        tensor = tensor.to(team.device)
        team.broadcast(tensor)
    return tensor
