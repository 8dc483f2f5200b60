"""Makes a schedule that is a little over the budget fit, by dropping what is cheapest to redo."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from meshplan.solver.events import Life, Moment
from meshplan.solver.incumbents import Incumbents
from meshplan.solver.schedule import EARLY, Schedule
from meshplan.solver.space.space import Decisions

MOST_ROUNDS = 10
# Further over the budget than this, a greedy choice is seldom a good one.
NEAR = 0.25


class Drop(NamedTuple):
    """Redoing something frees `lives`, and needs `sources` to stay."""

    time_s: float
    saved_bytes: int
    lives: list[Life]
    sources: list[Life]
    decisions: Decisions


def repair(state: Incumbents, schedule: Schedule) -> None:
    """Gives up once the schedule is no faster than the best one."""
    for _ in range(MOST_ROUNDS):
        excess_bytes = schedule.needed_bytes - state.budget_bytes
        is_beaten = state.fastest is not None and schedule.least_time_s >= state.fastest.time_s
        is_far = excess_bytes > state.budget_bytes * NEAR
        if excess_bytes <= 0 or is_beaten or is_far or state.seconds_left <= 0:
            return
        drops = _cheapest(list(_drops(schedule, max(schedule.loads).moment)), excess_bytes)
        if not drops:
            return
        labels, recomputed, repeated = schedule.decisions
        decisions = Decisions(
            labels,
            recomputed.union(*(drop.decisions.recomputed for drop in drops)),
            repeated.union(*(drop.decisions.repeated for drop in drops)),
        )
        schedule = state.offer(Schedule(state.space, decisions, schedule.layouts))


def _cheapest(drops: list[Drop], excess_bytes: int) -> list[Drop]:
    chosen: list[Drop] = []
    while drops and excess_bytes > 0:
        best = min(drops, key=lambda drop: drop.time_s / min(drop.saved_bytes, excess_bytes))
        chosen.append(best)
        excess_bytes -= best.saved_bytes
        gone, needed = set(best.lives), set(best.sources)
        drops = [
            drop
            for drop in drops
            if drop is not best and gone.isdisjoint(drop.sources) and needed.isdisjoint(drop.lives)
        ]
    return chosen


def _drops(schedule: Schedule, moment: Moment) -> Iterator[Drop]:
    backward_start = schedule.space.flow.backward_start
    uses: defaultdict[Life, list[Moment]] = defaultdict(list)
    for run in schedule.executions:
        for life in run.inputs:
            uses[life].append(run.moment)
    for move in schedule.moves.values():
        uses[move.source] += [move.target.born, move.ready]

    def is_idle(life: Life) -> bool:
        """Alive now, done with the forward pass, and not yet read in the backward pass."""
        return life.born < moment < life.last and all(
            use < moment if use[0] < backward_start else use > moment for use in uses[life]
        )

    def drop(time_s: float, lives: list[Life], sources: list[Life], redone: Decisions) -> Drop:
        revived_bytes = sum(life.size_bytes for life in set(sources) if life.last < moment)
        saved_bytes = sum(life.size_bytes for life in lives) - revived_bytes
        return Drop(time_s, saved_bytes, lives, sources, redone)

    found = [
        drop(run.cost.time_s, idle, run.inputs, Decisions((), frozenset([run.node])))
        for run in schedule.executions
        if run.node.can_repeat and run.node not in schedule.due
        if (idle := [life for life in run.outputs if is_idle(life)])
    ]
    for (buffer, layout, era), move in schedule.moves.items():
        if era == EARLY and is_idle(move.target) and not buffer.is_moved_once:
            price = move.route.price
            time_s = price.local_s if buffer.moves_late_in_background else price.total_s
            redone = Decisions((), repeated=frozenset([(buffer, layout)]))
            found.append(drop(time_s, [move.target], [move.source], redone))
    return (drop for drop in found if drop.saved_bytes > 0)
