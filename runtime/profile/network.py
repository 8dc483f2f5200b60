"""Each collective on each axis of a mesh, as the figures of the ring formula."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from meshplan.adapters.pytorch.timing import ROUNDS, mean_time_s
from meshplan.runtime.distributed.collectives.groups import AxisGroup
from meshplan.runtime.distributed.collectives.mesh import RankMesh
from meshplan.schemas.devices import Level
from meshplan.schemas.request import NETWORK_KINDS, NetworkKind

PAYLOAD_BYTES = {"cpu": 2**23, "cuda": 2**28}
SMALL_REPEATS = 10


class Measured(NamedTuple):
    kind: NetworkKind
    level: Level


def measured_collectives(ranks: RankMesh, axis: int, name: str) -> list[Measured]:
    """Every group of the axis runs at once, as in a step."""
    group, found = ranks.groups[axis], []
    elements = PAYLOAD_BYTES[ranks.device.type] // 4 // group.size
    for kind in NETWORK_KINDS:
        ring_steps = (group.size - 1) * (2 if kind == "all_reduce" else 1)
        small_s = _time_s(ranks, _collective(group, kind, 1, ranks.device), SMALL_REPEATS)
        large_s = _time_s(ranks, _collective(group, kind, elements, ranks.device), 1)
        # On a busy host the small one can take as long as the large one.
        moving_s = max(large_s - small_s, large_s / 2)
        level = Level(
            name=name,
            size=group.size,
            bandwidth_bytes_per_s=ring_steps * 4 * elements / moving_s,
            latency_s=small_s / ring_steps,
        )
        found.append(Measured(kind, level))
    return found


def typical(measured: list[Measured]) -> Level:
    """A level has one bandwidth and one latency for all collectives."""
    levels = [own.level for own in measured]
    medians = {
        "bandwidth_bytes_per_s": statistics.median(own.bandwidth_bytes_per_s for own in levels),
        "latency_s": statistics.median(own.latency_s for own in levels),
    }
    return levels[0].model_copy(update=medians)


def _collective(
    group: AxisGroup, kind: NetworkKind, piece_elements: int, device: torch.device
) -> Callable[[], None]:
    pieces, others = torch.zeros(2, group.size * piece_elements, device=device)
    own = others[:piece_elements]
    return {
        "all_gather": partial(group.all_gather, pieces, own),
        "reduce_scatter": partial(group.reduce_scatter, own, pieces),
        "all_reduce": partial(group.all_reduce, pieces),
        "all_to_all": partial(group.all_to_all, others, pieces),
    }[kind]


def _time_s(ranks: RankMesh, run: Callable[[], None], repeats: int) -> float:
    """The slowest rank's. The counts are fixed, since all ranks must make the same calls."""
    run()
    own_s = statistics.median(mean_time_s(run, ranks.device, repeats) for _ in range(ROUNDS))
    return max(ranks.exchange(round(own_s * 1e9))[0]) / 1e9
