"""A pipeline's schedule in time, and each rank's memory, from the figures of its stages.

An action starts once its rank is free and its operand has arrived; transfers hold up no rank. When
all passes are done, tied gradients are summed between their ranks, and then every rank steps its
optimizer, so that the gradients can be clipped by their whole norm.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from meshplan.schemas.devices import Devices
from meshplan.schemas.graph import PhaseName
from meshplan.schemas.pipeline import (
    Action,
    ScheduleName,
    actions,
    in_flight_by_stage,
    most_waiting,
)
from meshplan.schemas.summary import RankFigures, StageFigures
from meshplan.simulator.pipeline.placement import transfer_s

# Two rounds fill an interleaved pipeline, and a third shows all that it will hold.
SHORT_ROUNDS = 3


class Timetable(NamedTuple):
    """A schedule on its devices."""

    devices: Devices
    schedule: ScheduleName
    ranks: int
    stages: int
    micro_batches: int

    def actions(self, rank: int) -> Sequence[Action]:
        return _actions(*self[1:], rank)

    def shortened(self) -> "Timetable":
        """With fewer micro-batches, where more would only repeat what its ranks do and hold."""
        rounds = self.micro_batches // self.ranks
        if rounds <= SHORT_ROUNDS or self.schedule in ("gpipe", "looped-bfs"):
            return self
        return self._replace(micro_batches=SHORT_ROUNDS * (self.micro_batches // rounds))

    def stages_of(self, rank: int) -> range:
        return range(rank, self.stages, self.ranks)


class Tie(NamedTuple):
    """A parameter that several stages hold, and the size of its gradient on one device."""

    stages: tuple[int, ...]
    size_bytes: int


class TimedAction(NamedTuple):
    """An action with its times. It `arrives_s` at the next stage after its transfer."""

    action: Action
    start_s: float
    end_s: float
    arrives_s: float


class RankPeak(NamedTuple):
    """The most that a rank holds: during this phase of this stage, with these passes in flight."""

    size_bytes: int
    stage: int
    phase: PhaseName
    in_flight: Counter[int]


class Course(NamedTuple):
    """One optimizer step of a pipeline. `tied_s` and `optimizer_s` follow `passes_s`."""

    timed: list[list[TimedAction]]
    passes_s: float
    tied_s: float
    optimizer_s: float

    @property
    def step_time_s(self) -> float:
        return self.passes_s + self.tied_s + self.optimizer_s


def course(table: Timetable, stages: Sequence[StageFigures], ties: Sequence[Tie] = ()) -> Course:
    """Runs every rank's actions, each as early as it can."""
    ranks, last = table.ranks, table.stages - 1
    costs = {
        (phase, at): (busy_s, _transfer_s(table, at, to, size_bytes) if 0 <= to <= last else 0.0)
        for at, stage in enumerate(stages)
        for phase, to, busy_s, size_bytes in (
            ("forward", at + 1, stage.forward_s, stage.sent_forward_bytes),
            ("backward", at - 1, stage.backward_s, stage.sent_backward_bytes),
        )
    }
    todo = [table.actions(rank) for rank in range(ranks)]
    timed: list[list[TimedAction]] = [[] for _ in todo]
    arrived: dict[tuple[str, int, int], float] = {}
    awake = list(range(ranks))
    while awake:
        rank = awake.pop()
        own, done = todo[rank], timed[rank]
        before, free_s = len(done), done[-1].end_s if done else 0.0
        while len(done) < len(own):
            phase, at, micro_batch = action = own[len(done)]
            source = at - 1 if phase == "forward" else at + 1
            ready_s = arrived.get((phase, source, micro_batch)) if 0 <= source <= last else 0.0
            if ready_s is None:
                break
            busy_s, sending_s = costs[phase, at]
            start_s = max(free_s, ready_s)
            free_s = start_s + busy_s
            arrived[action] = free_s + sending_s
            done.append(TimedAction(action, start_s, free_s, free_s + sending_s))
        if len(done) > before:
            awake += [(rank - 1) % ranks, (rank + 1) % ranks]
    assert list(map(len, timed)) == list(map(len, todo)), "the schedule deadlocks"
    return Course(
        timed,
        max(done[-1].end_s for done in timed),
        sum(tie_s(table, tie) for tie in ties),
        max(sum(stage.optimizer_s for stage in stages[rank::ranks]) for rank in range(ranks)),
    )


def tie_s(table: Timetable, tie: Tie) -> float:
    """A ring all-reduce between the ranks that hold the parameter."""
    holders = sorted({stage % table.ranks for stage in tie.stages})
    piece_bytes = tie.size_bytes // len(holders)
    step_s = transfer_s(table.devices, table.ranks, holders[0], holders[-1], piece_bytes)
    return 2 * (len(holders) - 1) * step_s


def buffer_bytes(table: Timetable, rank: int, own: Sequence[StageFigures]) -> int:
    """What a rank holds for transfers: those that wait, and one that leaves in each direction."""
    count = most_waiting(*table[1:], rank) + 2
    return count * max(max(stage.sent_forward_bytes, stage.sent_backward_bytes) for stage in own)


def rank_reserve_bytes(table: Timetable, own: Sequence[StageFigures]) -> int:
    """A rank's stages share one allocator, and their communicators."""
    return table.devices.reserve_bytes + max(stage.reserve_bytes for stage in own)


def rank_peak(table: Timetable, rank: int, own: Sequence[StageFigures]) -> RankPeak:
    """Follows what a rank holds through its actions. `own` has the figures of its stages."""
    figures = dict(zip(table.stages_of(rank), own, strict=True))
    held = (
        rank_reserve_bytes(table, own)
        + buffer_bytes(table, rank, own)
        + sum(s.standing_bytes for s in own)
    )
    stepping_bytes = held + sum(stage.optimizer_bytes for stage in own)
    peak, live = RankPeak(stepping_bytes, rank, "optimizer", Counter()), Counter[int]()
    for phase, at, _ in table.actions(rank):
        stage, is_forward = figures[at], phase == "forward"
        if is_forward:
            size_bytes = held + stage.forward_bytes
        else:
            size_bytes = held - stage.kept_bytes + stage.backward_bytes
        live[at] += is_forward
        if size_bytes > peak.size_bytes:
            peak = RankPeak(size_bytes, at, phase, +live)
        live[at] -= not is_forward
        held += stage.kept_bytes if is_forward else -stage.kept_bytes
    return peak


def rank_figures(
    table: Timetable, rank: int, own: Sequence[StageFigures], passes_s: float
) -> RankFigures:
    """A rank's figures in a step whose passes take `passes_s`."""
    busy_s = table.micro_batches * sum(stage.forward_s + stage.backward_s for stage in own)
    live = most = 0
    for action in table.actions(rank):
        live += 1 if action.phase == "forward" else -1
        most = max(most, live)
    counts = in_flight_by_stage(table.actions(rank))
    return RankFigures(
        in_flight=most,
        peak_bytes=rank_peak(table, rank, own).size_bytes,
        host_bytes=sum(
            stage.host_standing_bytes + counts[at] * stage.host_kept_bytes
            for at, stage in zip(table.stages_of(rank), own, strict=True)
        ),
        busy_s=busy_s,
        idle_s=max(0.0, passes_s - busy_s),
    )


def _transfer_s(table: Timetable, source: int, target: int, size_bytes: int) -> float:
    ranks = table.ranks
    return transfer_s(table.devices, ranks, source % ranks, target % ranks, size_bytes)


_actions = lru_cache(maxsize=128)(actions)
