"""The inputs of a call: the whole batch on every rank, or each rank's own rows."""

from collections.abc import Mapping
from itertools import product

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.invocation import Invocation
from meshplan.adapters.pytorch.program import Value
from meshplan.runtime.ranks import dtensors
from meshplan.runtime.ranks.team import Team
from meshplan.schemas.errors import InputError
from meshplan.schemas.layout import Shard
from meshplan.simulator.layouts import local_shape


def joined(invocation: Invocation, team: Team) -> Invocation:
    """The call on the whole batch, in which each rank's rows have become a DTensor.

    An input has rows if on every rank it is as long as the first input.
    """
    plain = {
        path: tensor
        for path, tensor in invocation.tensors().items()
        if tensor.dim() and not isinstance(tensor, DTensor)
    }
    own_rows = next(map(len, plain.values()), 0)
    rows, counts = team.exchange(own_rows, len(plain))
    if not any(counts) or len(set(counts)) > 1:  # the check of the call then names the ranks
        return invocation
    has_rows = team.exchange(*(len(tensor) == own_rows for tensor in plain.values()))
    batched = {path for path, by_rank in zip(plain, has_rows, strict=True) if all(by_rank)}
    total, mesh = sum(rows), team.position.mesh
    layout = (Shard(0, 1, total),) * len(mesh)
    due = [local_shape((total,), layout, mesh, place)[0] for place in product(*map(range, mesh))]
    if rows != due or not all(rows):
        raise InputError(
            f"The ranks hold {rows} rows, but a batch of {total} is dealt out as {due}, and no "
            "rank may be empty. Give every rank equally many, as with drop_last=True."
        )

    def join(path: str, tensor: Tensor) -> Tensor:
        if path not in batched:
            return tensor
        is_last = Value.like(tensor).is_channels_last and not tensor.is_contiguous()
        tensor = tensor if is_last else tensor.contiguous()
        order = [0, *range(2, tensor.dim()), 1] if is_last else range(tensor.dim())
        whole = kernels.empty((total, *tensor.shape[1:]), order, tensor.dtype, torch.device("meta"))
        return dtensors.wrapped(team, tensor, Value.like(whole), layout)

    return invocation.on(join)


def require_replicated(inputs: Mapping[str, Tensor], team: Team) -> None:
    """A plain tensor that differs between ranks would give a wrong result and no error."""
    for path, tensor in inputs.items():
        if isinstance(tensor, DTensor) or not tensor.numel():
            continue
        own = tensor.detach().to(team.device).flatten().contiguous().view(torch.uint8)
        first = own.clone()
        team.broadcast(first)
        team.require_same(
            torch.equal(own, first),
            f"The input {path!r} is not the same on {{}} as on rank 0. Give every rank the whole "
            "batch, or pass inputs='local' and give each its own rows.",
        )
