"""The ranks of a pipeline. The mesh's first axis is the pipeline's, and the rest are a stage's."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshplan.runtime.distributed.collectives.groups import AxisGroup, own_group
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
        group = self._group(self._devices[list(ranks)].t().tolist())
        return type(self.group)(group) if self.rank in ranks else None

    def _stage_mesh(self) -> DeviceMesh:
        mesh, axes = self.whole.mesh, self.whole.axes[1:]
        if not axes:
            return DeviceMesh.from_group(self._group(self._devices.tolist()), mesh.device_type)
        names = mesh.mesh_dim_names or [f"axis{axis}" for axis in range(mesh.ndim)]
        return DeviceMesh.from_group(
            [mesh.get_group(axis) for axis in axes],
            mesh.device_type,
            self._devices[self.rank].reshape(self.whole.position.mesh[1:]),
            mesh_dim_names=tuple(names[axis] for axis in axes),
        )

    def _group(self, lines: list[list[int]]) -> dist.ProcessGroup:
        """Makes a group of each line, once, and gives this device's.

        A device in no line gets a group of its own: the loop's later groups may hang if the ranks
        differ in how many they have.
        """
        made = _made.setdefault(self.group.process_group, {})
        if (key := repr(lines)) not in made:
            rest = {*self._devices.flatten().tolist()}.difference(*lines)
            every = lines + [[device] for device in sorted(rest)]
            made[key] = own_group(every, dist.get_backend(self.group.process_group))
        return made[key]
