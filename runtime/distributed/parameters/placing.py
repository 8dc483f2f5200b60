"""Turns a model's parameters into DTensors, in the layouts in which a plan has them rest."""

import warnings
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.program import SsaValue
from meshplan.adapters.pytorch.quantized.layers import drop_second_references, named_scales
from meshplan.runtime.distributed.collectives.mesh import RankMesh, digest
from meshplan.runtime.distributed.collectives.resharding import cut_out
from meshplan.runtime.distributed.parameters import dtensors, hooks
from meshplan.runtime.distributed.parameters.optimizers import EarlyOptimizers
from meshplan.schemas.layout import REPLICATED, Layout
from meshplan.schemas.plan import Plan
from meshplan.simulator.cost.layouts import replicated

_SAMPLE_SIZE = 32
_OTHER_EXTRAS = (
    "The parameters on {} differ from those on rank 0 in which have a gradient or optimizer "
    "state. Load that state on every rank, or do so after optimize or apply."
)


@torch.no_grad()
def distribute(model: nn.Module, plan: Plan, ranks: RankMesh) -> None:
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
    ranks.require_same([_extras(old, optimizers) for old in model.parameters()], _OTHER_EXTRAS)
    hooked = hooks.hooked_anywhere(list(model.parameters()), ranks)
    for (name, identity), is_hooked in zip(parameters.items(), hooked, strict=True):
        if name not in plan.given:  # another stage of a pipeline holds it
            continue
        table, key = places[identity][0]
        old, layout = table[key], dtensors.layout_of(plan, plan.given[name])
        new = _parameter(old, layout, ranks)
        if new is not old:
            hooks.carry_hooks(name, old, new, is_hooked)
            optimizers.replace(name, old, new, partial(_state, old.shape, layout, ranks))
        for table, key in places[identity]:
            table[key] = new
    drop_second_references(model)
    for _, scale in named_scales(model):
        ranks.broadcast(scale)
    for identity in buffers:
        table, key = places[identity][0]
        new = _first_ranks(table[key], ranks)
        for table, key in places[identity]:
            table[key] = new


@torch.no_grad()
def align_replicas(model: nn.Module, ranks: RankMesh) -> None:
    """After `to_empty()` each rank has drawn its own values, also where they must be equal."""
    for tensor in (*model.parameters(), *model.buffers()):
        cuts = tensor.placements if isinstance(tensor, DTensor) else None
        axes = [i for i, axis in enumerate(ranks.axes) if not cuts or cuts[axis].is_replicate()]
        ranks.broadcast(dtensors.local_part(tensor), axes)


def warn_of_equal_shards(model: nn.Module, ranks: RankMesh) -> None:
    """On the CPU, ranks with one seed initialise their shards with the same numbers."""
    parameters = (p for p in model.parameters() if isinstance(p, DTensor))
    sharded = [p for p in parameters if any(cut.is_shard() for cut in p.placements)]
    if not sharded:
        return
    local = dtensors.local_part(max(sharded, key=Tensor.numel))
    sample = local[(0,) * (local.dim() - 1)][:_SAMPLE_SIZE].tolist()
    samples, are_varied = ranks.exchange(digest(sample), len(set(sample)) > 2)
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


def _parameter(old: Tensor, layout: Layout, ranks: RankMesh) -> Tensor:
    wanted = (ranks.mesh, dtensors.placements(ranks, layout))
    if isinstance(old, DTensor) and (old.device_mesh, old.placements) == wanted:
        return old
    new = nn.Parameter(_laid_out(old, layout, ranks), old.requires_grad)
    if old.grad is not None:
        new.grad, old.grad = _laid_out(old.grad, layout, ranks), None
    # Libraries leave marks on parameters, such as that one is exempt from weight decay.
    if not isinstance(old, DTensor):
        vars(new).update(vars(old))
    return new


def _state(shape: torch.Size, layout: Layout, ranks: RankMesh, entry: Tensor) -> Tensor:
    """An optimizer's tensor for a parameter of this shape and layout."""
    if entry.shape == shape:
        return _laid_out(entry, layout, ranks)
    return _laid_out(entry, replicated(ranks.position.mesh), ranks) if entry.dim() else entry


def _laid_out(tensor: Tensor, layout: Layout, ranks: RankMesh) -> DTensor:
    if not isinstance(tensor, DTensor):
        whole = _first_ranks(tensor.detach(), ranks)
    elif tensor.is_meta:
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    else:
        whole = tensor.full_tensor().to(ranks.device)
    value = SsaValue.like(whole)
    is_whole = all(placement == REPLICATED for placement in layout)
    local = whole if is_whole else cut_out(whole, value, layout, ranks.position)
    return dtensors.wrapped(ranks, local, value, layout)


def _first_ranks(tensor: Tensor, ranks: RankMesh) -> Tensor:
    if not tensor.is_meta:
        tensor = tensor.to(ranks.device)
        ranks.broadcast(tensor)
    return tensor
