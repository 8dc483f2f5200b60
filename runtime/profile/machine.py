"""The profile of one process, or of all that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from meshplan.adapters.pytorch.timing import present_device
from meshplan.runtime.distributed.collectives.mesh import RankMesh
from meshplan.runtime.profile.device import measured_device
from meshplan.runtime.profile.network import Measured, measured_collectives, typical
from meshplan.schemas.devices import Devices
from meshplan.schemas.errors import InputError

LEVELS = ("hosts", "devices")


class Profile(NamedTuple):
    devices: Devices
    collectives: list[Measured]


def profile(kind: str | None = None) -> Profile:
    """`kind` is `cpu` or `cuda`; by default, `cuda` if there is one."""
    kind = kind or ("cuda" if torch.cuda.is_available() else "cpu")
    device = present_device(kind)
    with started_ranks(kind) as (ranks, near):
        if ranks == 1:
            return Profile(measured_device(device), [])
        return profile_mesh(init_device_mesh(kind, (ranks // near, near)))


@contextmanager
def started_ranks(kind: str) -> Iterator[tuple[int, int]]:
    """Joins the processes that `torchrun` started. Gives their number, and those on each host."""
    ranks = int(os.environ.get("WORLD_SIZE") or 1)
    if ranks == 1:
        yield 1, 1
        return
    near = int(os.environ.get("LOCAL_WORLD_SIZE") or ranks)
    if kind == "cuda":
        if near > torch.cuda.device_count():
            raise InputError(f"This host has fewer GPUs than its {near} ranks. Start one per GPU.")
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK") or 0))
    dist.init_process_group("nccl" if kind == "cuda" else "gloo")
    try:
        counts = [near] * ranks
        dist.all_gather_object(counts, near)
        if len(set(counts)) > 1:
            raise InputError("The hosts have different numbers of ranks. Start as many on each.")
        yield ranks, near
    finally:
        dist.destroy_process_group()


def profile_mesh(mesh: DeviceMesh) -> Profile:
    """Of hosts by devices. All compute at once, as in a step, and the slowest sets the pace."""
    ranks = RankMesh(mesh)
    with ranks.together():
        own = measured_device(ranks.device, mesh.shape[-1])
    (rates,) = ranks.exchange(int(max(own.flops_per_s.values())))
    slowest = Devices.from_bytes(ranks.share(own.to_bytes(), rates.index(min(rates))))
    by_axis = [measured_collectives(ranks, at, LEVELS[axis]) for at, axis in enumerate(ranks.axes)]
    devices = slowest.model_copy(update={"levels": tuple(map(typical, by_axis))})
    return Profile(devices, [measured for axis in by_axis for measured in axis])
