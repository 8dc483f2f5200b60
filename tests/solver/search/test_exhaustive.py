"""The solver against a search of every point of its space, priced by the verifier."""

import math
import random
from itertools import chain, combinations, count, product

import pytest

from meshplan.simulator import verify
from meshplan.solver import solve
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.space.space import Decisions, Space
from tests.solver.graphs import devices, random_graph, request
from tests.solver.model.test_model import replayed

GRAPHS = 60
MOST_POINTS = 130


def subsets(items):
    return chain.from_iterable(combinations(items, size) for size in range(len(items) + 1))


def every_point(space):
    repeatable = [node for node in space.flow.nodes if node.can_repeat]
    for labels in product(*(range(len(group.labels)) for group in space.groups)):
        layouts = Layouts(space, labels)
        read_late = {
            (read.buffer, layout)
            for read, layout in layouts.copied.items()
            if (read.is_late or read.node.can_repeat) and not read.buffer.is_resharded_once
        }
        copies = list(layouts.made_early.keys() & read_late)
        for chosen in product(*map(subsets, (repeatable, copies, list(space.offloads.trips)))):
            yield layouts, Decisions(labels, *map(frozenset, chosen))


def outcomes(space):
    """The (peak, time) of every distinct plan."""
    schedules = (Schedule(space, decisions, layouts) for layouts, decisions in every_point(space))
    distinct = {s.decisions: s for s in schedules if s.layouts.is_legal}
    return [(found.peak_bytes, found.step_time_s) for found in map(replayed, distinct.values())]


def random_pin(graph, rng):
    op = rng.choice([op for op in graph.ops if op.phase == "forward"])
    effect = rng.choice(
        [{"recompute": "always"}, {"recompute": "never"}, {"split_point": True},
         {"preserve": True}, {"repeat_collective": False}]
    )  # fmt: skip
    return {"kind": op.kind, **effect}


def small_problem(seed):
    """Half are on one device, with more layers; the rest choose layouts too."""
    rng = random.Random(seed)
    for attempt in count():
        mesh = () if seed % 2 else (rng.choice([2, 3, 4]),)
        layers = rng.randint(4, 7) if seed % 2 else rng.randint(1, 3)
        graph = random_graph(1000 * seed + attempt, layers)
        on = devices(*mesh, link=rng.choice([1e4, 1e6, 1e8]))
        options = {"accumulate": rng.choice([1, 1, 2]), "deep": False, "bucketed": ()}
        if seed % 3 == 0:
            options["in_flight"] = 2 + seed % 4
        if seed % 5 == 0:
            options["pins"] = [random_pin(graph, rng)]
        space = Space(graph, request(graph, on, **options))
        labels = math.prod(len(group.labels) for group in space.groups)
        if labels * 2 ** sum(node.can_repeat for node in space.flow.nodes) <= MOST_POINTS:
            return graph, on, options, outcomes(space), rng


@pytest.mark.parametrize("seed", range(GRAPHS))
@pytest.mark.sampled(3)
def test_optimum_and_refusal_equal_exhaustive_search(seed):
    assert_equals_exhaustive_search(*small_problem(seed))


def assert_equals_exhaustive_search(graph, on, options, plans, rng):
    least = min(plans)[0]
    fastest_peak = min(plans, key=lambda plan: (plan[1], plan[0]))[0]
    for budget in {least, rng.randint(least, fastest_peak), max(least, fastest_peak - 1)}:
        summary, plan = solve(graph, request(graph, on, budget, **options), workers=1)
        optimum = min(time_s for peak, time_s in plans if peak <= budget)
        assert summary.status == "optimal"
        assert verify(graph, plan).step_time_s == pytest.approx(optimum, rel=1e-4)
        assert summary.lower_bound_s <= optimum * (1 + 1e-9)

    summary, plan = solve(graph, request(graph, on, least - 1, **options), workers=1)
    assert (summary.status, plan) == ("infeasible", None)
    assert (summary.min_memory_bytes, summary.min_memory_proved) == (least, True)
