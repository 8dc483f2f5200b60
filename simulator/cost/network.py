"""What the network's levels come to along one mesh axis."""

import math
from typing import NamedTuple

from meshplan.schemas.devices import Devices
from meshplan.simulator.cost.layouts import Mesh


class Link(NamedTuple):
    """The figures with which the ring formulas price an axis."""

    bandwidth_bytes_per_s: float
    latency_s: float
    all_to_all_bytes_per_s: float


def link_of(devices: Devices, mesh: Mesh, axis: int) -> Link:
    """The link of a mesh axis: the slowest level that it crosses, shared by the ranks below."""
    ranks, first = mesh[axis], math.prod(mesh[axis + 1 :])
    last = first * ranks
    bandwidth = direct_bandwidth = math.inf
    longest_s, rings_s, below = 0.0, 0.0, 1
    for level in reversed(devices.levels):
        span = below * level.size
        # An axis whose ranks do not line up with a level's groups reaches the next level too.
        if level.size > 1 and first < span and below % last:
            near = max(1, below // first)
            members = max(2, math.ceil(min(span, last) / max(below, first)))
            among = level.bandwidth_among(members, is_pair=last == 2)
            bandwidth = min(bandwidth, among * near)
            longest_s = max(longest_s, level.latency_s)
            rings_s += (members - 1) * level.latency_s
            # In an all-to-all each rank has its own bytes for the far ones, so nothing is shared.
            far_share = max(1, ranks - near) / (ranks - 1)
            direct_bandwidth = min(direct_bandwidth, among / far_share)
        below = span
    if not devices.hierarchical:
        return Link(bandwidth, longest_s, bandwidth)
    return Link(bandwidth, min(longest_s, rings_s / (ranks - 1)), direct_bandwidth)


def axes_by_level(devices: Devices, mesh: Mesh) -> list[list[int]]:
    """The mesh axes, in groups that share their slowest link: the outermost level they cross."""
    sizes = [level.size for level in reversed(devices.levels)]
    spans = [math.prod(sizes[:count]) for count in range(len(sizes) + 1)]
    groups: dict[int | None, list[int]] = {}
    for axis in range(len(mesh)):
        holder = next((span for span in spans if span % math.prod(mesh[axis:]) == 0), None)
        groups.setdefault(holder, []).append(axis)
    return list(groups.values())
