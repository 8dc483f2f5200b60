"""Lays runs out in time, with the lives of their results and the reshards that make copies."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from meshplan.solver.engines.arrays import Bools, Ints, starts_of
from meshplan.solver.schedule.events import (
    COMPUTE,
    EARLY,
    END,
    Events,
    Holds,
    HostTrips,
    Lives,
    Loads,
    Reshards,
    Runs,
    Uses,
    away,
    position_of,
    start_substep,
    tick,
    wait_substep,
)
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.space.flow import BACKWARD, Buffer, Flow
from meshplan.solver.space.offloads import Trip
from meshplan.solver.space.tables import ABSENT, Tables


class Issue(NamedTuple):
    """The start of the copies that some uses read: the era, the position, and whether it hides."""

    era: Ints
    position: Ints
    is_background: Bools


LateRule = Callable[[Ints, Ints, Bools], Issue]
"""From the read, position and repetition of uses whose copies are not kept from forward."""


def lay_out(
    tables: Tables,
    layouts: Layouts,
    repeats: Ints,
    is_kept: Bools,
    late_rule: LateRule,
    offloaded: Mapping[Buffer, Trip],
) -> Events:
    """The events for some recomputes, in rows of node and position, kept copies and offloads."""
    nodes, reads = tables.nodes, tables.reads
    runs = _runs(tables, repeats)
    run, read = _operands(runs.node, runs.first_use, nodes.first_read)
    lives = _originals(tables, layouts, runs)

    # A use reads the latest life of its buffer, and a resident one comes before every run.
    keys = lives.buffer * (len(runs.node) + 1) + lives.run + 1
    by_key = keys.argsort()
    latest = keys[by_key].searchsorted(reads.buffer[read] * (len(runs.node) + 1) + run, "right")
    uses = Uses(run, read, by_key[latest - 1])
    is_in_backward = reads.is_late[read] | runs.is_repeat[run]
    lives, trips = _with_trips(uses, is_in_backward, lives, offloaded)
    lives, reshards = _with_copies(tables, layouts, runs, uses, lives, is_kept, late_rule)
    events = Events(runs, uses, lives, reshards, trips)

    life, last = uses.life, lives.last
    np.maximum.at(last, life, np.where(reads.holds[read], END, runs.at[run]))
    np.maximum.at(last, events.reshards.source, events.reshards.ready)
    donors = np.flatnonzero(layouts.may_donate[read] & (last[life] == runs.at[run]))
    reusing, first = np.unique(run[donors], return_index=True)
    runs.donor[reusing] = donors[first]
    return events


def holds_of(tables: Tables, layouts: Layouts, events: Events) -> Holds:
    runs, uses, lives, reshards, *_ = events
    used_at = runs.at[uses.run]
    sliced_until = np.where(tables.reads.holds[uses.read], END, used_at)
    sizes = (
        lives.size_bytes,
        layouts.scratch_bytes[reshards.copy],
        layouts.workspace_bytes[runs.node],
        layouts.sliced_bytes[uses.read],
    )
    return Holds(
        np.concatenate((lives.born, lives.born[reshards.target], runs.at, used_at)),
        np.concatenate((lives.last, reshards.ready, runs.at, sliced_until)),
        np.concatenate(sizes),
    )


def loads_of(events: Events, holds: Holds, standing_bytes: int) -> Loads:
    runs, _, lives, reshards, *_ = events
    size = holds.size_bytes.copy()
    reusing = np.flatnonzero(runs.donor != ABSENT)
    size[len(lives.born) + len(reshards.copy) + reusing] -= lives.size_bytes[
        runs.first_result[reusing]
    ]
    held = np.flatnonzero(size)
    first, last, size = np.append(0, holds.first[held]), holds.last[held], size[held]
    by_first, by_last = first.argsort(kind="stable"), last.argsort(kind="stable")
    first, taken = first[by_first], np.append(standing_bytes, size)[by_first].cumsum()
    is_final = np.append(first[1:] != first[:-1], True)
    at = first[is_final]
    return Loads(at, taken[is_final] - starts_of(size[by_last])[last[by_last].searchsorted(at)])


def with_other_passes(loads: Loads, holds: Holds, flow: Flow, second_sum_bytes: int) -> Loads:
    """Adds what each other pass in flight keeps for its backward, and then what it leaves."""
    forward_end, passes_end = tick(flow.backward_start, 0, 0), tick(flow.optimizer_start, 0, 0)
    is_left = (holds.first < passes_end) & (holds.last == END)
    is_kept = is_left | ((holds.first < forward_end) & (forward_end <= holds.last))
    others = flow.in_flight - 1
    during = others * int(holds.size_bytes[is_kept].sum()) + second_sum_bytes
    after = others * int(holds.size_bytes[is_left].sum())
    return Loads(loads.at, loads.size_bytes + np.where(loads.at < passes_end, during, after))


def _runs(tables: Tables, repeats: Ints) -> Runs:
    nodes, count = tables.nodes, len(tables.nodes.at)
    again, due = repeats.T
    node = np.concatenate((np.arange(count), again))
    at = tick(np.concatenate((nodes.at, due)), node, COMPUTE)
    order = at.argsort(kind="stable")
    node = node[order]
    return Runs(
        node=node,
        at=at[order],
        is_repeat=order >= count,
        first_use=starts_of(nodes.first_read[node + 1] - nodes.first_read[node]),
        first_result=starts_of(nodes.first_result[node + 1] - nodes.first_result[node]),
        donor=np.full(len(node), ABSENT),
    )


def _operands(node: Ints, of_run: Ints, of_node: Ints) -> tuple[Ints, Ints]:
    """For every operand of every run: the run, and the operand's index among all nodes'."""
    run = np.arange(len(node)).repeat(of_run[1:] - of_run[:-1])
    return run, (of_node[node] - of_run[:-1])[run] + np.arange(len(run))


def _originals(tables: Tables, layouts: Layouts, runs: Runs) -> Lives:
    run, result = _operands(runs.node, runs.first_result, tables.nodes.first_result)
    residents = np.flatnonzero(tables.buffers.writer == ABSENT)
    buffer = np.concatenate((tables.nodes.results[result], residents))
    born = np.concatenate((runs.at[run], np.zeros_like(residents)))
    run = np.concatenate((run, np.full_like(residents, ABSENT)))
    last = np.where(tables.buffers.is_held[buffer] | (run == ABSENT), END, born)
    return Lives(buffer, layouts.size_bytes[buffer], run, born, last)


def _with_trips(
    uses: Uses, is_in_backward: Bools, lives: Lives, offloaded: Mapping[Buffer, Trip]
) -> tuple[Lives, HostTrips]:
    """Gives each offloaded result a life on the host, and one for its uses in backward."""
    rows = [
        (
            buffer.index,
            tick(trip.leaves.first, 0, 0),
            *(tick(*moment) for moment in away(trip)),
            tick(trip.returns.last, trip.returns.last, COMPUTE),
        )
        for buffer, trip in offloaded.items()
    ]
    buffer, sent, stored, fetched, ready = np.array(rows, dtype=np.int64).reshape(-1, 5).T
    if not rows:
        return lives, HostTrips(*[buffer] * 5)
    count, life_of = len(lives.buffer), np.zeros(lives.buffer.max() + 1, dtype=np.int64)
    life_of[lives.buffer] = np.arange(count)
    source, host = life_of[buffer], count + np.arange(len(rows))
    target, late_life = host + len(rows), np.arange(count)
    late_life[source], lives.last[source] = target, stored
    uses.life[is_in_backward] = late_life[uses.life[is_in_backward]]
    no_run = np.full(len(rows), ABSENT)
    on_host = Lives(buffer, np.zeros_like(buffer), no_run, sent, ready)
    reloaded = Lives(buffer, lives.size_bytes[source], no_run, fetched, ready)
    lives = Lives(*map(np.concatenate, zip(lives, on_host, reloaded, strict=True)))
    return lives, HostTrips(source, host, target, stored, ready)


def _with_copies(
    tables: Tables,
    layouts: Layouts,
    runs: Runs,
    uses: Uses,
    originals: Lives,
    is_kept: Bools,
    late_rule: LateRule,
) -> tuple[Lives, Reshards]:
    """The first use of a copy in an era calls for its reshard. Uses of copies get their lives."""
    reads = tables.reads
    copying = np.flatnonzero(layouts.copy_of[uses.read] != ABSENT)
    run, read = uses.run[copying], uses.read[copying]
    copy, node, position = layouts.copy_of[read], runs.node[run], position_of(runs.at[run])
    is_in_backward = reads.is_late[read] | runs.is_repeat[run]
    is_late = is_in_backward & ~is_kept[copy]
    late = late_rule(read, position, runs.is_repeat[run])
    era = np.where(is_late, late.era, EARLY)
    issue_at = np.where(is_late, late.position, reads.issue_at[read])
    early_in_background = tables.buffers.reshards_early_in_background[reads.buffer[read]]
    is_background = np.where(is_late, late.is_background, early_in_background)

    _, first, reshard = np.unique(era * len(is_kept) + copy, return_index=True, return_inverse=True)
    starts = tick(issue_at, node, start_substep(reads.slot[read]))
    born, may_hasten = starts[first], is_late | ~is_in_backward
    np.minimum.at(born, reshard[may_hasten], starts[may_hasten])
    reshards = Reshards(
        copy=copy[first],
        era=era[first],
        source=uses.life[copying[first]],
        target=len(originals.buffer) + np.arange(len(first)),
        ready=tick(position, node, wait_substep(reads.slot[read]))[first],
        phase=np.where(is_late, BACKWARD, tables.nodes.phase[node])[first],
        is_background=is_background[first],
    )
    uses.life[copying] = reshards.target[reshard]
    copies = Lives(
        layouts.copy_buffer[reshards.copy],
        layouts.copy_bytes[reshards.copy],
        np.full(len(first), ABSENT),
        born,
        born,
    )
    return Lives(*map(np.concatenate, zip(originals, copies, strict=True))), reshards
