"""Where a pipeline's ranks lie: its axis is the outermost, so each has a run of the devices."""

import math

from meshplan.schemas.devices import Devices


def devices_of_rank(devices: Devices, ranks: int) -> Devices:
    """The devices of one pipeline rank."""
    left, levels = devices.count // ranks, []
    for at, level in reversed(list(enumerate(devices.levels))):
        size = math.gcd(left, level.size) if at else left
        left //= size
        if size > 1:
            levels.append(level.model_copy(update={"size": size}))
    name = devices.name.partition(":")[0]
    return devices.model_copy(update={"name": name, "levels": tuple(levels[::-1])})


def transfer_s(devices: Devices, ranks: int, source: int, target: int, size_bytes: int) -> float:
    """The time in which each device of one rank sends so many bytes to its peer in another."""
    count = devices.count // ranks
    first, last = min(source, target) * count, (max(source, target) + 1) * count - 1
    span = 1
    for level in reversed(devices.levels) if source != target else ():
        span *= level.size
        if first // span == last // span:
            rate = level.bandwidth_among(2, is_pair=first // 2 == last // 2)
            return level.latency_s + size_bytes / rate
    return 0.0
