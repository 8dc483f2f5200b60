"""The fastest layouts among some labels, with nothing recomputed."""

import math
from typing import NamedTuple

from meshplan.solver.engines import OPTIMAL_GAP
from meshplan.solver.engines.clock import Clock
from meshplan.solver.engines.cpsat import Effort, minimise
from meshplan.solver.engines.program import Sum
from meshplan.solver.engines.relaxation import Relaxation
from meshplan.solver.model.joint import JointModel
from meshplan.solver.model.subspace import Domains, Subspace
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.space.space import Decisions, Space


class Fastest(NamedTuple):
    """The fastest layouts found, whether they are proved so, and any as fast with a lower peak."""

    layouts: Layouts
    is_proved: bool
    leaner: Layouts | None = None


def fastest_layouts(
    space: Space, domains: Domains, effort: Effort, breaks_ties: bool = False
) -> Fastest | None:
    """The labels of least time within the domains. If it `breaks_ties`, leaner ones too."""
    first, amount = Layouts(space, tuple(domain[0] for domain in domains)), effort.clock.left
    if all(len(domain) == 1 for domain in domains):
        return Fastest(first, True) if first.is_legal else None
    start = Schedule(space, Decisions(first.labels), first) if first.is_legal else None
    typical_s = start.time_s if start else sum(map(max, space.label_times))
    subspace = Subspace(domains, frozenset(), dict.fromkeys(space.blocks.part_of, 0))
    model = JointModel(space, subspace, typical_s, start.peak_bytes if start and breaks_ties else 1)
    # With no budget the relaxation is nearly always whole, and far quicker than a search.
    bound, rounded = _relax(model, model.time, effort.clock.lasting(amount))
    proved_s, start = bound * model.unit_s / (1 - OPTIMAL_GAP), rounded or start
    if rounded and rounded.least_time_s <= proved_s:
        leaner = _leaner(model, rounded, effort.clock.lasting(amount)) if breaks_ties else None
        is_tie = leaner and leaner.least_time_s <= proved_s
        return Fastest(rounded.layouts, True, leaner.layouts if leaner and is_tie else None)
    hint = model.program.values_in(start) if start else None
    effort = effort._replace(clock=effort.clock.lasting(amount / 2))
    result = minimise(model.program, model.time, [], effort, hint)
    if result.solutions:
        labels = model.variables.decode(result.solutions[-1]).labels
        return Fastest(Layouts(space, labels), result.is_finished)
    return Fastest(start.layouts, False) if start else None


def _leaner(model: JointModel, fastest: Schedule, clock: Clock) -> Schedule | None:
    """A schedule with a lower peak, where all of that peak is worth a tie's share of the time."""
    model.add_cut(fastest.peak_moment)
    [held] = model.held.values()
    ratio = (fastest.peak_bytes / model.unit_bytes) / (fastest.time_s / model.unit_s or 1.0)
    _, rounded = _relax(model, model.time * math.ceil(ratio / OPTIMAL_GAP) + held, clock)
    return rounded if rounded and rounded.peak_bytes < fastest.peak_bytes else None


def _relax(model: JointModel, objective: Sum, clock: Clock) -> tuple[float, Schedule | None]:
    """A relaxation's bound, and the schedule of its rounded labels if they are legal."""
    relaxation = Relaxation(model.program, objective)
    relaxation.load(clock)
    bound, point, *_ = relaxation.solve(clock)
    layouts = None if point is None else Layouts(model.space, model.round(point).labels)
    if layouts is None or not layouts.is_legal:
        return bound, None
    return bound, Schedule(model.space, Decisions(layouts.labels), layouts)
