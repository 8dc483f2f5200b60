"""The ranks of a pipeline. The mesh's first axis is the pipeline's, and the rest are a stage's."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from meshplan.runtime.distributed.collectives.groups import AxisGroup
from meshplan.runtime.distributed.collectives.mesh import RankMesh

_made: WeakKeyDictionary[dist.ProcessGroup, dict[str, dist.ProcessGroup]] = WeakKeyDictionary()
"""The groups that were made here, under the group along their pipeline."""


class PipelineMesh:
    """A device mesh as one rank of a pipeline sees it."""

    def __init__(self, whole: RankMesh) -> None:
        self.whole, self.device = whole, whole.device
        self.group = whole.groups[0]
        """This device, and its peer in each other rank of the pipeline."""
        self.rank, self.size = self.group.rank, self.group.size
        self._devices = whole.mesh.mesh.reshape(self.size, -1)
        self.stage = RankMesh(self._stage_mesh())

    def peer(self, rank: int) -> int:
        """The global rank of this device's peer."""
        return dist.get_global_rank(self.group.process_group, rank % self.size)

    def among(self, ranks: Sequence[int]) -> AxisGroup | None:
        """The group of the peers in these ranks, if this is one. All must first ask together."""
        if len(ranks) == self.size:
            return self.group
        group = self._group(self._devices[list(ranks)].t())
        return None if group is None else type(self.group)(group)

    def _stage_mesh(self) -> DeviceMesh:
        mesh, axes = self.whole.mesh, self.whole.axes[1:]
        if not axes:
            alone = self._group(self._devices)
            assert alone is not None
            return DeviceMesh.from_group(alone, mesh.device_type)
        names = mesh.mesh_dim_names or [f"axis{axis}" for axis in range(mesh.ndim)]
        return DeviceMesh.from_group(
            [mesh.get_group(axis) for axis in axes],
            mesh.device_type,
            self._devices[self.rank].reshape(self.whole.position.mesh[1:]),
            mesh_dim_names=tuple(names[axis] for axis in axes),
        )

    def _group(self, table: Tensor) -> dist.ProcessGroup | None:
        """Makes a group of each row, once, and gives this device's."""
        lines, made = table.tolist(), _made.setdefault(self.group.process_group, {})
        own = next((line for line in lines if dist.get_rank() in line), None)
        if (key := repr(lines)) not in made:
            backend = dist.get_backend(self.group.process_group)
            if self.whole.size == dist.get_world_size():
                made[key], _ = dist.new_subgroups_by_enumeration(lines, backend=backend)  # type: ignore[no-untyped-call]
            elif own:
                made[key] = dist.new_group(own, backend=backend, use_local_synchronization=True)
        return made[key] if own else None
