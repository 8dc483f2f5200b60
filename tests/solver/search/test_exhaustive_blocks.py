"""The solver against brute force on what real models use: tied blocks, two axes, buckets, passes.

Each group is offered only a few of its labels, and pins forbid most recomputes, so that every point
can be visited.
"""

import math
import random
from itertools import islice
from operator import getitem

import numpy as np
import pytest

from meshplan.simulator import verify
from meshplan.solver import solve
from meshplan.solver.engines.clock import Clock
from meshplan.solver.engines.relaxation import Relaxation
from meshplan.solver.model.joint import JointModel
from meshplan.solver.model.label_costs import label_costs
from meshplan.solver.model.subspace import Subspace
from meshplan.solver.schedule.buckets import bucketed
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.search.parameters import Parameters
from meshplan.solver.space import blocks
from meshplan.solver.space.labels import Offers
from meshplan.solver.space.space import Space
from tests.solver.graphs import devices, mlp, request
from tests.solver.model.test_model import replayed
from tests.solver.search.test_exhaustive import every_point

FEWEST_POINTS, MOST_POINTS = 100, 1200
EVERY_OFFER = {name: getattr(Offers, name) for name in ("for_op", "for_parameter")}
# Small as these problems are, they then take the way of a large one.
AS_IF_LARGE = Parameters(
    few_labels=0, many_pairs=0, most_unaggregated_nodes=0, simplex_s_per_pair=1e-9, simplex_share=0
)


def offer_few(patch, salt):
    """Has each op and parameter offered the same one, two or three labels in every solve."""

    def narrowed(offer):
        def few(offers, *leader):
            rng = random.Random(f"{salt} {leader[-1].name}")
            return rng.sample(offer(offers, *leader), rng.choice([1, 1, 1, 1, 1, 2, 3]))

        return few

    for name, offer in EVERY_OFFER.items():
        patch.setattr(Offers, name, narrowed(offer))


def small_problem(seed, patch):
    patch.setattr(blocks, "MIN_NODES_TO_TIE", 0)
    rng, mesh = random.Random(seed), [(2,), (2, 2)][seed % 2]
    options = {"accumulate": 1 + seed // 2 % 2, "deep": False}
    if seed // 4 % 2:
        options["bucketed"] = ()
    for attempt in range(400):
        offer_few(patch, (seed, attempt))
        graph = mlp(rng.choice([16, 64]), 8, rng.choice([8, 32]), blocks=rng.choice([2, 3]))
        on = devices(*mesh, link=rng.choice([1e4, 1e6]), latency_s=rng.choice([1e-5, 1e-2]))
        once = rng.sample([tensor.name for tensor in graph.tensors], 3 * len(graph.tensors) // 4)
        options["pins"] = [
            *({"kind": kind, "recompute": "never"} for kind in ("mm", rng.choice(["act", "add"]))),
            *({"tensor": name, "repeat_collective": False} for name in once),
        ]
        space = Space(graph, request(graph, on, **options))
        if math.prod(len(group.labels) for group in space.groups) not in range(4, 40):
            continue
        points = list(islice(every_point(space), MOST_POINTS))
        if FEWEST_POINTS <= len(points) < MOST_POINTS:
            schedules = [Schedule(space, chosen, each) for each, chosen in points if each.is_legal]
            peaks = sorted({schedule.peak_bytes for schedule in schedules})
            if len(peaks) > 2:
                return space, options, schedules, rng.choice(peaks[: len(peaks) // 2 + 1])
    raise AssertionError("no problem of a suitable size was drawn")


@pytest.mark.parametrize("seed", range(16))
def test_no_point_is_below_a_bound_and_an_optimal_plan_is_the_best(seed, monkeypatch):
    space, options, schedules, budget = small_problem(seed, monkeypatch)
    graph, on = space.graph, space.request.devices
    fitting = [(s, bucketed(s, budget)) for s in schedules if s.peak_bytes <= budget]
    best_s = replayed(*min(fitting, key=lambda pair: pair[1].own_time_s)).step_time_s

    asked = request(graph, on, budget, work_limit=5, **options)
    summary, plan = solve(graph, asked, parameters=AS_IF_LARGE)
    assert "repeated blocks share" in summary.search_space
    assert summary.lower_bound_s <= best_s * (1 + 1e-9)
    assert verify(graph, plan).step_time_s >= best_s * (1 - 1e-9)
    # The bound counts on full buckets, so only without them can it always be met.
    assert summary.status == "optimal" or "bucketed" not in options
    assert summary.status != "optimal" or summary.step_time_s <= best_s * (1 + 1e-4)

    least = min(schedule.peak_bytes for schedule in schedules)
    asked = request(graph, on, least - 1, work_limit=5, **options)
    refusal, _ = solve(graph, asked, parameters=AS_IF_LARGE)
    assert (refusal.status, refusal.min_memory_bytes) == ("infeasible", least)


@pytest.mark.parametrize("seed", range(4))
def test_no_point_is_below_the_bound_of_one_of_its_labels(seed, monkeypatch):
    space, _, schedules, budget = small_problem(seed, monkeypatch)
    counted = Subspace.everything(space)._replace(partition=dict.fromkeys(space.blocks.part_of, 0))
    fitting = [each for each in schedules if each.peak_bytes <= budget]
    for is_rough in (False, True):
        model = JointModel(space, counted._replace(is_rough=is_rough), schedules[0].time_s, budget)
        model.add_cut(min(schedules, key=lambda schedule: schedule.time_s).peak_moment)
        relaxation, clock = Relaxation(model.program, model.time), Clock.start(60, work_limit=1)
        relaxation.load(clock, model.memory_within(budget // model.unit_bytes))
        cutoff = max(each.time_s for each in fitting) / model.unit_s
        for relaxed in (relaxation.solve(clock), relaxation.approximate(clock, cutoff)):
            costs = label_costs(model.variables, relaxed.reduced_costs)
            assert np.concatenate(costs).max() > 0
            for schedule in fitting:
                extra = max(map(getitem, costs, schedule.layouts.labels))
                assert (relaxed.bound + extra) * model.unit_s <= schedule.least_time_s * (1 + 1e-9)
