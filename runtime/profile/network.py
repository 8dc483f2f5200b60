"""Each collective on each axis of a mesh, as the figures of the ring formula."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from meshplan.adapters.pytorch.timing import ROUNDS, mean_time_s
from meshplan.runtime.ranks.team import Team
from meshplan.runtime.ranks.wire import Wire
from meshplan.schemas.devices import Level
from meshplan.schemas.request import NETWORK_KINDS, NetworkKind

PAYLOAD_BYTES = {"cpu": 2**23, "cuda": 2**28}
SMALL_REPEATS = 10


class Measured(NamedTuple):
    kind: NetworkKind
    level: Level


def measured_collectives(team: Team, axis: int, name: str) -> list[Measured]:
    """Every group of the axis runs at once, as in a step."""
    wire, found = team.wires[axis], []
    elements = PAYLOAD_BYTES[team.device.type] // 4 // wire.size
    for kind in NETWORK_KINDS:
        ring_steps = (wire.size - 1) * (2 if kind == "all_reduce" else 1)
        small_s = _time_s(team, _collective(wire, kind, 1, team.device), SMALL_REPEATS)
        large_s = _time_s(team, _collective(wire, kind, elements, team.device), 1)
        # On a busy host the small one can take as long as the large one.
        moving_s = max(large_s - small_s, large_s / 2)
        level = Level(
            name=name,
            size=wire.size,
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
    wire: Wire, kind: NetworkKind, piece_elements: int, device: torch.device
) -> Callable[[], None]:
    pieces, others = torch.zeros(2, wire.size * piece_elements, device=device)
    own = others[:piece_elements]
    return {
        "all_gather": partial(wire.all_gather, pieces, own),
        "reduce_scatter": partial(wire.reduce_scatter, own, pieces),
        "all_reduce": partial(wire.all_reduce, pieces),
        "all_to_all": partial(wire.all_to_all, others, pieces),
    }[kind]


def _time_s(team: Team, run: Callable[[], None], repeats: int) -> float:
    """The slowest rank's. The counts are fixed, since all ranks must make the same calls."""
    run()
    own_s = statistics.median(mean_time_s(run, team.device, repeats) for _ in range(ROUNDS))
    return max(team.exchange(round(own_s * 1e9))[0]) / 1e9
