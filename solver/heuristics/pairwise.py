"""Layouts for a space that is too large for the joint model, from the choose engine.

The engine sees a cost per label and per pair of labels, and the memory at one moment. It knows
nothing of recomputes, shared copies or overlap, so its answers are only candidates.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from meshplan.simulator.cost.layouts import local_bytes
from meshplan.solver.choose import Choice, Problem, choose
from meshplan.solver.engines.arrays import Floats, Ints
from meshplan.solver.engines.clock import Clock
from meshplan.solver.model.subspace import Domains, layouts_at
from meshplan.solver.schedule.events import tick
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.space.groups import Port
from meshplan.solver.space.space import Costs, PortEdge
from meshplan.solver.space.tables import ABSENT

# Costs are whole numbers, of which the best schedule takes this many.
RESOLUTION = 2**40
# In units of work, for pricing one route.
WORK_PER_ROUTE = 2e-5


def pairwise_labels(
    best: Schedule,
    domains: Domains,
    budget_bytes: int,
    exposed_shares: Sequence[float],
    clock: Clock,
    workers: int,
) -> Iterator[tuple[int, ...]]:
    """Labels within the domains, which must hold those of `best`.

    There is one search for each share of the background traffic that is taken not to hide.
    """
    space = best.space
    unit_s = best.time_s / RESOLUTION
    known: dict[Hashable, Floats] = {}
    tables = []
    for (source, target), edge in space.edges.items():
        if clock.is_up:
            return
        key = (layouts_at(source, domains), layouts_at(target, domains), *_content(edge))
        if key not in known:
            known[key] = _edge_times(source, target, edge, domains) * space.flow.passes / unit_s
            clock.charge(WORK_PER_ROUTE * known[key].size / 2)
        tables.append(known[key])

    start = [
        domain.index(label) for domain, label in zip(domains, best.layouts.labels, strict=True)
    ]
    usages = [row[list(domain)] for row, domain in zip(_usages(best), domains, strict=True)]
    held_bytes = sum(int(row[at]) for row, at in zip(usages, start, strict=True))
    times = zip(space.label_times, domains, strict=True)
    costs = [np.array(row)[list(domain)] / unit_s for row, domain in times]
    for share in exposed_shares:
        charged = {id(table): table[0] + share * table[1] for table in known.values()}
        problem = Problem.of(
            costs,
            [(source.group.index, target.group.index) for source, target in space.edges],
            [charged[id(table)] for table in tables],
            usages=usages,
            limit=held_bytes + budget_bytes - best.needed_bytes,
        )
        found = _choose(problem, start, clock.share(0.5), workers, space.request.options.seed)
        if found.labels is not None:
            yield tuple(domain[at] for domain, at in zip(domains, found.labels, strict=True))


def _choose(problem: Problem, start: list[int], clock: Clock, workers: int, seed: int) -> Choice:
    amount = max(clock.left, 0.0)
    if not clock.counts_work:
        return choose(problem, seconds=amount, workers=workers, seed=seed, start=start)
    clock.charge(amount)
    return choose(problem, seconds=clock.left_s, seed=seed, work_limit=amount, start=start)


def _content(edge: PortEdge) -> tuple[Hashable, ...]:
    return edge.has_update, frozenset(edge.buffers.items())


def _edge_times(source: Port, target: Port, edge: PortEdge, domains: Domains) -> Floats:
    """For each pair of labels, the time that blocks and the time that may hide."""
    rests, wants = layouts_at(source, domains), layouts_at(target, domains)
    times_s = np.zeros((2, len(rests), len(wants)))
    for row, rest in enumerate(rests):
        for column, wanted in enumerate(wants):
            for (router, is_background), count in edge.buffers.items() if rest != wanted else ():
                if edge.has_update or not router.connects(rest, wanted):
                    times_s[0, row, column] = np.inf
                    break
                route = router.route(rest, wanted)
                blocking_s = route.price.local_s if is_background else route.price.total_s
                times_s[0, row, column] += count * blocking_s
                times_s[1, row, column] += count * is_background * sum(route.least_wire_s)
    return times_s


def _usages(schedule: Schedule) -> list[Ints]:
    """For each group and label, the bytes of the tensors that are alive at the schedule's peak."""
    space, lives, peak = schedule.space, schedule.events.lives, tick(*schedule.peak_moment)
    usages = [np.zeros(len(group.labels), dtype=np.int64) for group in space.groups]
    is_in_passes = schedule.peak_moment[0] < space.flow.optimizer_start
    for tensor, port, count in space.standing_kinds + space.second_sums * is_in_passes:
        sizes = [local_bytes(tensor, layout, space.mesh) for layout in port.layouts]
        usages[port.group.index] += count * np.array(sizes)
    end = tick(space.flow.backward_start if is_in_passes else space.flow.optimizer_start, 0, 0)
    holders = (space.flow.in_flight - 1) * ((lives.born < end) & (end <= lives.last))
    holders += (lives.born <= peak) & (peak <= lives.last)
    kinds: Counter[tuple[Costs, int]] = Counter()
    for life in np.flatnonzero(holders * (lives.run != ABSENT)).tolist():
        buffer = space.flow.buffers[lives.buffer[life]]
        if buffer.writer:
            kinds[space.costs[buffer.writer], buffer.output] += int(holders[life])
    for (costs, output), count in kinds.items():
        usages[costs.group.index] += count * np.array([r.output_bytes[output] for r in costs.runs])
    return usages
