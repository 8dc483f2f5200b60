"""Between a plan's layouts and DTensors, which are what the user sees of a sharded tensor."""

import torch
from torch import Tensor
from torch.distributed import tensor as dt
from torch.distributed.tensor import DTensor

from meshplan.adapters.pytorch.program import SsaValue
from meshplan.runtime.distributed.collectives.mesh import RankMesh
from meshplan.schemas.layout import PARTIAL, Layout, Shard, parse_layout
from meshplan.schemas.plan import Plan


def layout_of(plan: Plan, value: int) -> Layout:
    entry = plan.values[value]
    return parse_layout(entry.layout, plan.tensors[entry.tensor].shape)


def placements(ranks: RankMesh, layout: Layout) -> tuple[dt.Placement, ...]:
    """The layout must be one in which a parameter could rest, or its gradient's sum."""
    cuts = dict(zip(ranks.axes, layout, strict=True))
    return tuple(_placement(cuts.get(axis)) for axis in range(ranks.mesh.ndim))


def _placement(cut: object) -> dt.Placement:
    if isinstance(cut, Shard):
        return dt.Shard(cut.dim)
    return dt.Partial() if cut == PARTIAL else dt.Replicate()


def wrapped(ranks: RankMesh, local: Tensor, whole: SsaValue, layout: Layout) -> DTensor:
    # PyTorch cannot deep-copy a DTensor that starts within its storage, as a bucket's members do.
    if whole.role == "gradient" and (start := local.storage_offset() * local.element_size()):
        own = local.untyped_storage()[start : start + local.nbytes]
        local = local.new_empty(0).set_(own, 0, local.shape, local.stride())
    return DTensor.from_local(
        local,
        ranks.mesh,
        placements(ranks, layout),
        run_check=False,
        shape=torch.Size(whole.shape),
        stride=whole.stride,
    )


def in_layout(ranks: RankMesh, tensor: Tensor, layout: Layout) -> DTensor:
    """A plain tensor counts as replicated. Gradients flow back to the tensor as it was given."""
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor, ranks.mesh, run_check=False)
    return tensor.redistribute(placements=placements(ranks, layout))


def local_part(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def dealt_like(whole: Tensor, like: DTensor) -> DTensor:
    """A tensor that every rank holds, in another's placements, with no communication."""
    mesh, cuts = like.device_mesh, like.placements
    sharded = [dt.Replicate() if cut.is_partial() else cut for cut in cuts]
    local = DTensor.from_local(whole, mesh).redistribute(placements=sharded).to_local()
    if any(cut.is_partial() and mesh.get_local_rank(axis) for axis, cut in enumerate(cuts)):
        local = torch.zeros_like(local)
    return DTensor.from_local(local, mesh, cuts, shape=like.shape, stride=like.stride())
