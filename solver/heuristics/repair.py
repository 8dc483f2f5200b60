"""Makes a schedule that is a little over the budget fit, by dropping what is cheapest to redo."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from meshplan.solver.engines.arrays import Bools
from meshplan.solver.schedule.events import EARLY, END, position_of, tick
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.space.flow import Node
from meshplan.solver.space.space import Copy, Decisions
from meshplan.solver.space.tables import ABSENT


class Drop(NamedTuple):
    """A node or a copy that could be redone. That frees `lives`, and needs `sources` to stay."""

    time_s: float
    saved_bytes: int
    lives: list[int]
    sources: list[int]
    redone: Node | Copy


def repairs(schedule: Schedule, budget_bytes: int, beats_s: float) -> Iterator[Schedule]:
    """Ever leaner schedules, until one fits or is too slow to beat `beats_s`."""
    while schedule.needed_bytes > budget_bytes and schedule.least_time_s < beats_s:
        excess_bytes = schedule.needed_bytes - budget_bytes
        redone = [drop.redone for drop in _cheapest(_drops(schedule), excess_bytes)]
        if not redone:
            return
        labels, recomputed, repeated, offloaded = schedule.decisions
        decisions = Decisions(
            labels,
            recomputed.union(each for each in redone if isinstance(each, Node)),
            repeated.union(each for each in redone if not isinstance(each, Node)),
            offloaded,
        )
        schedule = Schedule(schedule.space, decisions, schedule.layouts)
        yield schedule


def _cheapest(drops: list[Drop], excess_bytes: int) -> list[Drop]:
    freeing: defaultdict[int, list[int]] = defaultdict(list)
    needing: defaultdict[int, list[int]] = defaultdict(list)
    for index, drop in enumerate(drops):
        for life in drop.lives:
            freeing[life].append(index)
        for life in drop.sources:
            needing[life].append(index)
    time_s = np.array([drop.time_s for drop in drops], dtype=float)
    saved_bytes = np.array([drop.saved_bytes for drop in drops])
    chosen: list[Drop] = []
    while drops and excess_bytes > 0:
        index = int((time_s / np.minimum(saved_bytes, excess_bytes)).argmin())
        if time_s[index] == np.inf:
            break
        best = drops[index]
        chosen.append(best)
        excess_bytes -= best.saved_bytes
        rivals = [other for life in best.lives for other in needing[life]]
        rivals += [other for life in best.sources for other in freeing[life]]
        time_s[[index, *rivals]] = np.inf
    return chosen


def _drops(schedule: Schedule) -> list[Drop]:
    """What could be redone to free memory at the peak."""
    flow, layouts, (runs, uses, lives, reshards, *_) = (
        schedule.space.flow, schedule.layouts, schedule.events,
    )  # fmt: skip
    peak = tick(*schedule.peak_moment)
    is_idle = _idle_lives(schedule, peak)
    # Whatever the forward pass keeps, the other passes in flight hold too, idle or not.
    forward_end = tick(flow.backward_start, 0, 0)
    others = (flow.in_flight - 1) * (position_of(peak) < flow.optimizer_start)
    is_kept = (lives.born < forward_end) & (forward_end <= lives.last) & (lives.last != END)
    freed = lives.size_bytes * (is_idle + others * is_kept)
    revived = lives.size_bytes * ((lives.last < peak) + others * (lives.last < forward_end))
    revived[_remade_lives(schedule)] = 0
    frees, freed_bytes, revived_bytes = freed > 0, freed.tolist(), revived.tolist()
    found: list[Drop] = []
    blockers = {node for trip in schedule.offloaded.values() for node in trip.blockers}

    def add(time_s: float, freed: list[int], sources: list[int], redone: Node | Copy) -> None:
        saved_bytes = sum(freed_bytes[life] for life in freed)
        saved_bytes -= sum(revived_bytes[life] for life in set(sources))
        if saved_bytes > 0:
            found.append(Drop(time_s, saved_bytes, freed, sources, redone))

    for run in np.unique(lives.run[frees & (lives.run != ABSENT)]).tolist():
        node = flow.nodes[runs.node[run]]
        if node.can_repeat and node not in schedule.due and node not in blockers:
            results = range(runs.first_result[run], runs.first_result[run + 1])
            operands = uses.life[runs.first_use[run] : runs.first_use[run + 1]].tolist()
            dropped = [life for life in results if freed_bytes[life]]
            add(layouts.time_s[node.index], dropped, operands, node)
    is_droppable = (
        (reshards.era == EARLY) & frees[reshards.target] & ~layouts.must_stay[reshards.copy]
    )
    rows = np.stack((reshards.copy, reshards.source, reshards.target), 1)[is_droppable]
    for copy, source, target in rows.tolist():
        redone, price = layouts.copies[copy], layouts.routes[layouts.copy_route[copy]].price
        time_s = price.local_s if redone[0].reshards_late_in_background else price.total_s
        add(time_s, [target], [source], redone)
    return found


def _remade_lives(schedule: Schedule) -> Bools:
    """The results and copies that backward makes anyway, so that a recompute keeps none alive."""
    runs, _, lives, reshards, *_ = schedule.events
    is_remade: Bools = np.isin(runs.node[lives.run], runs.node[runs.is_repeat]) & (
        lives.run != ABSENT
    )
    is_remade[reshards.target] = np.isin(reshards.copy, reshards.copy[reshards.era != EARLY])
    return is_remade


def _idle_lives(schedule: Schedule, now: int) -> Bools:
    """Alive now, done with the forward pass, and not yet read in the backward pass."""
    runs, uses, lives, reshards, *_ = schedule.events
    life = np.concatenate((uses.life, reshards.source, reshards.source))
    at = np.concatenate((runs.at[uses.run], lives.born[reshards.target], reshards.ready))
    is_in_forward = position_of(at) < schedule.space.flow.backward_start
    is_idle: Bools = (lives.born < now) & (now < lives.last)
    is_idle[life[np.where(is_in_forward, at >= now, at <= now)]] = False
    return is_idle
