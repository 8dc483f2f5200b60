"""The schedule, the verifier and the model's rows are three accounts of one plan."""

import math
import random
from itertools import count

import numpy as np
import pytest

from meshplan.schemas.runtime import Kernels, Runtime
from meshplan.schemas.summary import Summary
from meshplan.simulator.verifier.replay import replay
from meshplan.solver.emit.plan import draft_plan
from meshplan.solver.engines.clock import Clock
from meshplan.solver.engines.cpsat import Effort, minimise
from meshplan.solver.engines.program import Row, total
from meshplan.solver.heuristics.nested import NestedSchedule, SegmentChain
from meshplan.solver.model.joint import JointModel
from meshplan.solver.model.subspace import Subspace
from meshplan.solver.schedule.buckets import bucketed
from meshplan.solver.schedule.events import moment_of
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.space.space import Decisions, Space
from tests.solver.graphs import devices, mlp, random_graph, request

MESHES = [(), (2,), (3,), (2, 2)]


def replayed(schedule, merged=None):
    space = schedule.space
    summary = Summary(
        graph_hash=space.graph.hash, request=space.request, status="unknown", memory_budget_bytes=0
    )
    return replay(space.graph, draft_plan(schedule, summary, merged))


def random_schedule(space, rng):
    draws = (tuple(rng.randrange(len(group.labels)) for group in space.groups) for _ in count())
    labels = next(labels for labels in draws if Layouts(space, labels).is_legal)
    share = rng.random()
    recomputed = [n for n in space.flow.nodes if n.can_repeat and rng.random() < share]
    copies = sorted(Layouts(space, labels).made_early, key=lambda c: (c[0].index, str(c[1])))
    repeated = [copy for copy in copies if rng.random() < 0.5]
    offloaded = [buffer for buffer in space.offloads.trips if rng.random() < 0.8]
    return Schedule(space, Decisions(labels, *map(frozenset, (recomputed, repeated, offloaded))))


def under_some_runtime(asked, seed):
    """With any queues, and a host that sets the pace of no phase, of some or of all."""
    rng = random.Random(-seed)
    kernels = Kernels(dispatch_s=rng.choice([0, 1e-5, 1e-3, 3e-3, 1e-1]), unvectorized=0.5)
    runtime = Runtime(queues=rng.choice(["axis", "link", "stream", "stream"]), kernels=kernels)
    on = asked.devices
    if asked.mesh == (2, 2) and rng.random() < 0.3:
        on = on.model_copy(update={"levels": (on.levels[0].model_copy(update={"size": 4}),)})
    options = asked.options.model_copy(update={"mesh": asked.mesh})
    return asked.model_copy(update={"runtime": runtime, "devices": on, "options": options})


def random_space(seed):
    rng = random.Random(seed)
    graph = random_graph(seed, layers=rng.randint(2, 7))
    options = {"accumulate": rng.choice([1, 1, 3]), "overlap": rng.random() < 0.8}
    options["in_flight"] = 3 if seed % 4 == 3 else 1
    asked = request(graph, devices(*rng.choice(MESHES)), **options)
    return Space(graph, under_some_runtime(asked, seed)), rng


@pytest.mark.parametrize("seed", range(80))
def test_the_verifier_finds_the_schedules_time_and_peak(seed):
    space, rng = random_space(seed)
    for _ in range(3):
        schedule = random_schedule(space, rng)
        found = replayed(schedule)
        assert found.peak_bytes == schedule.peak_bytes
        assert found.step_time_s == pytest.approx(schedule.time_s, rel=1e-9)


@pytest.mark.parametrize("seed", range(30))
def test_buckets_keep_a_plan_legal_within_its_limit_and_no_slower(seed):
    rng = random.Random(seed)
    graph = mlp(rows=32, width=8, hidden=12, blocks=3, cast=seed % 2)
    on = devices(*rng.choice(MESHES[1:]), latency_s=1e-2)
    options = {"accumulate": rng.choice([1, 2]), "alignment": rng.choice([1, 96])}
    asked = request(graph, on, in_flight=1 + (seed % 3 == 0), **options)
    space = Space(graph, under_some_runtime(asked, seed))
    schedule = random_schedule(space, rng)
    limit = schedule.peak_bytes + rng.choice([0, 2000, 10**6])
    merged = bucketed(schedule, limit)
    found = replayed(schedule, merged)
    assert found.peak_bytes <= merged.peak_bytes <= limit
    assert found.step_time_s == pytest.approx(merged.own_time_s, rel=1e-9)
    assert schedule.least_time_s * (1 - 1e-9) <= merged.own_time_s <= schedule.time_s


@pytest.mark.parametrize("seed", range(30))
def test_nested_checkpoints_are_legal_on_any_graph(seed):
    rng = random.Random(seed)
    graph = mlp(blocks=6, cast=True) if seed % 3 == 0 else random_graph(seed, layers=14)
    pins = [{"tensor": "t1*", "repeat_collective": False}] * (seed % 2)
    in_flight = 2 if seed % 5 == 0 else 1
    space = Space(
        graph, request(graph, devices(*rng.choice(MESHES)), pins=pins, in_flight=in_flight)
    )
    chain = SegmentChain(space, random_schedule(space, rng).layouts)
    schedule = NestedSchedule(chain, rng.randrange(4), keeps_first=in_flight == 1)
    found = replayed(schedule)
    assert found.peak_bytes == schedule.peak_bytes
    assert found.step_time_s == pytest.approx(schedule.time_s, rel=1e-9)


def loads_of(schedule):
    ticks, sizes = schedule.loads
    return list(zip(sizes.tolist(), map(moment_of, ticks.tolist()), strict=True))


def assert_feasible(model, values):
    for expression, is_equality in model.program.rows:
        assert expression.at(values) == 0 if is_equality else expression.at(values) <= 0


def assert_exact(space, rng):
    """At a random schedule, the model's time and a few of its rows are the schedule's."""
    schedule = random_schedule(space, rng)
    model = JointModel(space, Subspace.everything(space), schedule.time_s, 2**30)
    loads = rng.sample(loads_of(schedule), 5)
    for _, moment in loads:
        model.add_cut(moment)
    time = model.time
    values = model.program.values_in(schedule)
    assert_feasible(model, values)
    assert time.at(values) * model.unit_s == pytest.approx(schedule.least_time_s, rel=1e-6)
    assert [model.held[moment].at(values) for _, moment in loads] == [size for size, _ in loads]
    return model, values, loads


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.sampled(3)
def test_an_exact_model_has_the_schedules_time_and_memory(seed):
    assert_no_row_can_be_lower(*assert_exact(*random_space(seed)))


def assert_no_row_can_be_lower(model, values, loads):
    """With the decisions fixed, no other variable can make a row lower."""
    decisions = [chosen for labels in model.variables.label for chosen in labels.values()]
    decisions += [like.recomputed for like in model.variables.recomputes]
    decisions += [n for like in model.variables.copies for n in like.made_late.values()]
    decisions += [like.offloaded for like in model.variables.copies]
    fixed = [Row(decision - decision.at(values), True) for decision in decisions]
    result = minimise(model.program, total(model.held.values()), fixed, Effort(Clock.start(60)))
    assert total(model.held.values()).at(result.solutions[-1]) == sum(size for size, _ in loads)


@pytest.mark.parametrize("is_rough", [False, True])
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled(5)
def test_an_aggregated_model_never_overstates(seed, is_rough):
    rng = random.Random(seed)
    graph = mlp(blocks=24, cast=True)
    space = Space(graph, request(graph, devices(*MESHES[seed % 3]), in_flight=1 + seed // 8))
    assert space.blocks.part_of
    partition = {
        n: seed % 2 * (space.blocks.block_of[n].number == 23) for n in space.blocks.part_of
    }
    schedule = random_schedule(space, rng)
    subspace = Subspace.everything(space)._replace(
        partition=partition, is_rough=is_rough, longest_lanes=(seed % 3, seed % 4, 0)
    )
    model = JointModel(space, subspace, schedule.time_s, 2**30)
    loads = rng.sample(loads_of(schedule), 8)
    for _, moment in loads:
        model.add_cut(moment)
    time = model.time
    values = model.program.values_in(schedule)
    assert_feasible(model, values)
    assert time.at(values) * model.unit_s <= schedule.time_s
    sizes = {moment: size for size, moment in loads_of(schedule)}
    assert all(held.at(values) <= sizes.get(at, math.inf) for at, held in model.held.items())


def test_a_mixture_of_two_schedules_gives_both_labelings_back():
    rng, graph = random.Random(0), mlp(blocks=2)
    space = Space(graph, request(graph, devices(2)))
    heavy, light = random_schedule(space, rng), random_schedule(space, rng)
    assert heavy.layouts.labels != light.layouts.labels
    model = JointModel(space, Subspace.everything(space), heavy.time_s, 2**30)
    first, second = (np.array(model.program.values_in(each)) for each in (heavy, light))
    found = list(model.labelings(0.98 * first + 0.02 * second))
    assert found == [heavy.layouts.labels, light.layouts.labels]
