"""Pipeline schedules: what each rank does, in the order of `torch.distributed.pipelining`.

Stage s runs on rank s mod the number of ranks. A micro-batch is in flight on a stage from its
forward to its backward.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, get_args

from meshplan.schemas.document import suggestion
from meshplan.schemas.errors import InputError

ScheduleName = Literal["gpipe", "1f1b", "interleaved-1f1b", "looped-bfs"]
SCHEDULES: tuple[ScheduleName, ...] = get_args(ScheduleName)
LOOPED_SCHEDULES: tuple[ScheduleName, ...] = ("interleaved-1f1b", "looped-bfs")
"""Those with several stages on each rank. The others have one."""

MOST_ACTIONS = 2**21


class Action(NamedTuple):
    """One pass of one micro-batch through one stage."""

    phase: Literal["forward", "backward"]
    stage: int
    micro_batch: int


def schedule_named(text: str) -> ScheduleName:
    """Reads our name of a schedule, or PyTorch's. Raises `InputError` for any other."""
    bare = re.sub("^schedule|[-_ ]", "", text.strip().lower())
    if found := next((name for name in SCHEDULES if name.replace("-", "") == bare), None):
        return found
    cause = f"There is no schedule {text!r}.{suggestion(text, SCHEDULES)}"
    if "zerobubble" in bare or "dualpipe" in bare:
        cause = f"The schedule {text} splits backward in two, which a stage's plan does not."
    raise InputError(f"{cause} Choose one of {', '.join(SCHEDULES)}.")


def objection(schedule: ScheduleName, ranks: int, stages: int, micro_batches: int) -> str | None:
    """Why the schedule cannot run so many stages and micro-batches, if it cannot."""
    if ranks < 2 or stages % ranks or not stages:
        return "a pipeline has at least 2 ranks, with equally many stages each"
    if (schedule in LOOPED_SCHEDULES) != (stages > ranks):
        return f"{schedule} takes {'one stage' if stages > ranks else 'several stages'} per rank"
    least = ranks if schedule == "1f1b" else 2
    if micro_batches < least:
        return f"{schedule} on {ranks} ranks needs at least {least} micro-batches"
    rounds = max(1, micro_batches // ranks)
    if schedule == "interleaved-1f1b" and micro_batches % rounds:
        return f"{schedule} cannot share {micro_batches} micro-batches among {rounds} rounds"
    if 2 * stages * micro_batches > MOST_ACTIONS:
        return f"a schedule has at most {MOST_ACTIONS:,} actions"
    return None


def most_in_flight(
    schedule: ScheduleName, ranks: int, stages: int, micro_batches: int, rank: int
) -> int:
    """The most passes in flight on a rank, over all its stages."""
    per_rank = stages // ranks
    if schedule == "1f1b":
        return min(micro_batches, ranks - rank)
    if schedule == "interleaved-1f1b":
        before_backward = (per_rank - 1) * _round(ranks, micro_batches) + 2 * (ranks - rank) - 1
        return min(micro_batches * per_rank, before_backward)
    return micro_batches * per_rank


def most_waiting(
    schedule: ScheduleName, ranks: int, stages: int, micro_batches: int, rank: int
) -> int:
    """A bound on the transfers that a rank has begun to receive before their passes begin.

    With several stages on a rank, PyTorch receives each as soon as it is sent. Between the last
    rank and the first, up to a round of them wait for their turn.
    """
    size = _round(ranks, micro_batches) if schedule == "interleaved-1f1b" else micro_batches
    is_at_the_turn = schedule in LOOPED_SCHEDULES and rank in (0, ranks - 1)
    return max(2, stages // ranks // 2 + 1) + (size - 2) * is_at_the_turn


def actions(
    schedule: ScheduleName, ranks: int, stages: int, micro_batches: int, rank: int
) -> list[Action]:
    """What a rank does, in order: forwards up to its most in flight, then one of each in turn."""
    own = range(rank, stages, ranks)
    size = _round(ranks, micro_batches) if schedule == "interleaved-1f1b" else micro_batches
    forwards = [Action("forward", *each) for each in _in_rounds(own, micro_batches, size)]
    backwards = [Action("backward", *each) for each in _in_rounds(own[::-1], micro_batches, size)]
    if schedule == "looped-bfs":
        backwards = forwards[::-1]
        return forwards + [action._replace(phase="backward") for action in backwards]
    ahead = most_in_flight(schedule, ranks, stages, micro_batches, rank)
    steady = [each for pair in zip(backwards, forwards[ahead:], strict=False) for each in pair]
    return forwards[:ahead] + steady + backwards[len(forwards) - ahead :]


def in_flight_by_stage(of_rank: Sequence[Action]) -> Counter[int]:
    """The most passes that each stage has in flight during these actions."""
    now, most = Counter[int](), Counter[int]()
    for phase, stage, _ in of_rank:
        now[stage] += 1 if phase == "forward" else -1
        most[stage] = max(most[stage], now[stage])
    return most


def _round(ranks: int, micro_batches: int) -> int:
    """The micro-batches that an interleaved stage takes before the rank's next stage does."""
    return micro_batches // max(1, micro_batches // ranks)


def _in_rounds(stages: range, micro_batches: int, size: int) -> Iterator[tuple[int, int]]:
    for first in range(0, micro_batches, size):
        for stage in stages:
            yield from ((stage, each) for each in range(first, first + size))
