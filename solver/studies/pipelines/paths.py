"""A bound on a pipeline's step, from bounds on its stages.

A step is no shorter than any path through its schedule, followed by any mean of the ranks'
optimizers. The paths here take the first micro-batch to some stage, stay on that rank until the
stage's last backward, and go back to the first stage. The stages of a rank share its memory as
suits the path best.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from meshplan.schemas.request import MOST_PASSES
from meshplan.simulator.pipeline.course import Timetable


class Corner(NamedTuple):
    """Memory at the end of the warm-up, and the time of all of a stage's passes and optimizer."""

    size_bytes: float
    time_s: float


class StageBound(NamedTuple):
    """What holds for every plan of a stage.

    Each plan needs as much memory and time as one of the `corners`, at least. `pass_s` bounds a
    pass with one part in `MOST_PASSES` of the optimizer. `transfers_s` is the way of a micro-batch
    to the next stage and back.
    """

    pass_s: float
    corners: Sequence[Corner]
    transfers_s: float


def warmed_up(table: Timetable, rank: int) -> Counter[int]:
    """The passes that each stage of a rank has in flight before the rank's first backward."""
    forwards = takewhile(lambda action: action.phase == "forward", table.actions(rank))
    return Counter(action.stage for action in forwards)


def least_step_s(table: Timetable, stages: Sequence[StageBound], rooms: Sequence[int]) -> float:
    """`rooms` has the memory that each rank's stages share."""
    hulls = [_hull(stage.corners) for stage in stages]
    passes, ranks = table.micro_batches, table.ranks

    def length_s(counts: list[int], shares: list[float]) -> float:
        # A stage's corners serve as far as both its passes and its optimizer are on the path.
        whole = [min(count / passes, shares[at % ranks]) for at, count in enumerate(counts)]
        left = [count - passes * weight for count, weight in zip(counts, whole, strict=True)]
        time_s = sum(count * stage.pass_s for count, stage in zip(left, stages, strict=True))
        time_s += sum(_least_s(hulls[r::ranks], whole[r::ranks], rooms[r]) for r in range(ranks))
        # No rank's optimizer takes longer than the step, which bounds its part in `pass_s`.
        return time_s / (1 + sum(max(left[r::ranks]) for r in range(ranks)) / MOST_PASSES)

    found = []
    for turn, counts in _paths(table):
        transfers_s = sum(stage.transfers_s for stage in stages[:turn])
        others = min(turn, ranks - 1)
        for share in (0.0, 1 / max(passes, ranks)):
            shares = [share * (rank < turn) for rank in range(ranks)]
            shares[turn % ranks] = 1 - others * share
            found.append(transfers_s + length_s(counts, shares))
    return max(found)


def _paths(table: Timetable) -> Iterator[tuple[int, list[int]]]:
    """For each rank's first and last stage, the passes through every stage on its path."""
    actions = table.shortened().actions(0)
    # An earlier stage on the rank has so many forwards before the path, and backwards after it.
    size = len(list(takewhile(lambda action: action[:2] == actions[0][:2], actions)))
    for turn in {*range(table.ranks), *range(table.stages - table.ranks, table.stages)}:
        counts = [int(at < turn) for at in range(table.stages)]
        for at in table.stages_of(turn % table.ranks):
            counts[at] += table.micro_batches - size * (at < turn)
        yield turn, counts


def _hull(corners: Sequence[Corner]) -> list[Corner]:
    """Their lower convex envelope, from the leanest to the fastest."""
    hull: list[Corner] = []
    for corner in sorted(corners):
        if not hull or corner.time_s < hull[-1].time_s:
            while len(hull) > 1 and _gain(*hull[-2:]) <= _gain(hull[-1], corner):
                hull.pop()
            hull.append(corner)
    return hull


def _gain(lean: Corner, fast: Corner) -> float:
    return (lean.time_s - fast.time_s) / (fast.size_bytes - lean.size_bytes)


def _least_s(hulls: Sequence[list[Corner]], weights: Sequence[float], room_bytes: float) -> float:
    """The least weighted time of a rank's stages, if each may mix the corners of its hull."""
    pairs = list(zip(hulls, weights, strict=True))
    time_s = sum(weight * hull[0].time_s for hull, weight in pairs)
    room_bytes -= sum(hull[0].size_bytes for hull in hulls)
    edges = (
        (weight * _gain(lean, fast), fast.size_bytes - lean.size_bytes)
        for hull, weight in pairs
        for lean, fast in pairwise(hull)
    )
    for gain, size_bytes in sorted(edges, reverse=True):
        time_s -= gain * min(size_bytes, max(room_bytes, 0))
        room_bytes -= size_bytes
    return time_s
