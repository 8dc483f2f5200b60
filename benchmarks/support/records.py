"""What others achieved on the public problem sets. docs/formats.md has the credits."""

from typing import NamedTuple


class Contest(NamedTuple):
    """The best entry of the ASPLOS/EuroSys 2025 contest, which had 8 cores."""

    time_limit_s: int
    best_cost: int
    is_provable: bool = False


class Moccasin(NamedTuple):
    """On our 2 cores, with 60 s for each of its two phases."""

    extra_percent: float | None = None
    seconds: int | None = None
    is_impossible: bool = False


CONTEST = {
    "A": Contest(60, 6_548_641_531, is_provable=True),
    "B": Contest(60, 532_843, is_provable=True),
    "G": Contest(120, 217_039, is_provable=True),
    "M": Contest(180, 49_928_460_991),
    "P": Contest(240, 662_197_407_330, is_provable=True),
    "S": Contest(240, 1_534_613_444),
    "U": Contest(300, 2_569_342_178),
}
# By the budget, in percent of the peak of the graph's own order.
MOCCASIN = {
    "layered-100": {90: Moccasin(0.789, 52), 80: Moccasin(2.296, 38)},
    "layered-500": {90: Moccasin(), 80: Moccasin()},
    "resnet50": {90: Moccasin(0.108, 46), 80: Moccasin(0.459, 94)},
    "unet": {90: Moccasin(1.129, 12), 80: Moccasin(1.984, 11)},
    "vgg16": {90: Moccasin(1.968, 5), 80: Moccasin(is_impossible=True)},
}
CAPACITY = 1_048_576
# The C++ program, on our machine.
MINIMALLOC_S = {"A": 6.2, "B": 5.1, "D": 3.2, "E": 5.1, "G": 1.5, "I": 5.0, "K": 0.9}
