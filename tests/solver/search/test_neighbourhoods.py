"""Small models around the best layouts, and the ties and deadlines that end a search."""

from itertools import product

import numpy as np
import pytest

from meshplan.schemas.graph import Tensor
from meshplan.solver import solve
from meshplan.solver.engines.clock import Clock
from meshplan.solver.engines.cpsat import Effort
from meshplan.solver.heuristics.fastest import fastest_layouts
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.search.context import StageContext
from meshplan.solver.search.goals import LeastTime
from meshplan.solver.search.incumbent import Incumbent, TimeBound
from meshplan.solver.search.neighbourhoods import cross_with, free_parameters, free_regions
from meshplan.solver.search.parameters import Parameters
from meshplan.solver.search.subspaces import Subspaces
from meshplan.solver.space.space import Decisions, Space
from tests.solver.graphs import devices, mlp, request

GRAPH = mlp(rows=64, blocks=1)
TUNING = Parameters(coarsest_gap=0)


@pytest.fixture(scope="module")
def space():
    return Space(GRAPH, request(GRAPH, devices(2), overlap=False))


def schedules(space, domains):
    """Every legal schedule among the domains that repeats nothing."""
    every = (Layouts(space, labels) for labels in product(*domains))
    return [Schedule(space, Decisions(each.labels), each) for each in every if each.is_legal]


def improved(start, search):
    """The best schedule after a search from this one."""
    space = start.space
    known = Incumbent(space.request.memory_budget_bytes).updated(start, "start")
    subspaces, clock = Subspaces(space, TUNING), Clock.start(work_limit=20)
    context = StageContext(space, subspaces, TUNING, clock, 1, None, lambda: known, LeastTime)
    for finding in search(context):
        known = known.updated(finding, "search")
    return known.fastest


def test_free_parameters_rest_in_their_best_layouts_for_the_ops(space):
    labels = solve(GRAPH, space.request).plan.choices.labels
    domains = [
        range(len(group.labels)) if isinstance(group.leader, Tensor) else [own]
        for group, own in zip(space.groups, labels, strict=True)
    ]
    best, *_, worst = sorted(schedules(space, domains), key=lambda each: each.time_s)
    assert worst.time_s > 1.05 * best.time_s
    assert improved(worst, free_parameters).time_s == pytest.approx(best.time_s)


def test_a_cross_takes_the_better_part_of_two_labelings(space):
    labels = solve(GRAPH, space.request).plan.choices.labels
    mixed = [at for at, own in enumerate(labels) if own][:7]
    every = schedules(space, [[0, own] if at in mixed else [own] for at, own in enumerate(labels)])
    first, second = (
        [0 if at in spoilt else own for at, own in enumerate(labels)]
        for spoilt in (mixed[:3], mixed[3:])
    )
    [start], [other] = (schedules(space, [[own] for own in each]) for each in (first, second))
    best_s = min(each.time_s for each in every)
    assert min(start.time_s, other.time_s) > 1.05 * best_s
    crossed = improved(start, lambda context: cross_with(context, [second]))
    assert crossed.time_s == pytest.approx(best_s)


def test_regions_lead_from_unsharded_layouts_to_the_optimum(space):
    [start] = schedules(space, [[0]] * len(space.groups))
    optimum = solve(GRAPH, space.request).summary
    assert optimum.status == "optimal"
    assert start.time_s > 1.05 * optimum.step_time_s
    no_bounds = [np.zeros(len(group.labels)) for group in space.groups]
    found = improved(start, lambda context: free_regions(context, no_bounds))
    assert found.time_s == pytest.approx(optimum.step_time_s)


def test_of_equally_fast_layouts_the_leanest_are_offered_too():
    graph, on = mlp(rows=8, blocks=1, optimizer=False), devices(2, link=1e18, latency_s=0)
    on = on.model_copy(update={"launch_s": 0, "memory_bandwidth_bytes_per_s": 1e18})
    space = Space(graph, request(graph, on, overlap=False))
    effort, everything = Effort(Clock.start(work_limit=5)), Subspaces(space, TUNING).exact.domains
    labels = fastest_layouts(space, everything, effort).layouts.labels
    domains = [
        every if isinstance(group.leader, Tensor) else [own]
        for group, own, every in zip(space.groups, labels, everything, strict=True)
    ]
    tied = schedules(space, domains)
    assert max(s.time_s for s in tied) == pytest.approx(min(s.time_s for s in tied))
    found = fastest_layouts(space, domains, effort, breaks_ties=True)
    peaks = {each.layouts.labels: each.peak_bytes for each in tied}
    assert peaks[found.leaner.labels] == min(peaks.values()) < peaks[found.layouts.labels]


@pytest.mark.parametrize(
    ("seconds", "gap", "ends"), [(60, 0.003, False), (0, 0.003, True), (0, 0.007, False)]
)
def test_a_late_search_goes_on_only_for_a_wide_gap(space, seconds, gap, ends):
    [start] = schedules(space, [[0]] * len(space.groups))
    known = Incumbent(2**40).updated(start, "start")
    known = known.updated(TimeBound(start.time_s * (1 - gap)), "bound")
    assert LeastTime(known, Clock.start(seconds), late_gap=0.005).is_reached == ends
