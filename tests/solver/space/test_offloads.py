"""Offloads and variants: the schedule, the model, the verifier and brute force agree on them."""

import random
from itertools import count

import pytest

from meshplan.schemas.errors import InvalidPlanError
from meshplan.schemas.plan import HostCopy, Plan, Wait
from meshplan.simulator import verify
from meshplan.simulator.timeline import HOST_LINK, timeline
from meshplan.simulator.transfer import transfer
from meshplan.simulator.verifier.replay import replay
from meshplan.solver import solve
from meshplan.solver.engines.clock import Clock
from meshplan.solver.engines.cpsat import Effort, minimise
from meshplan.solver.engines.program import ZERO, Row
from meshplan.solver.model.joint import JointModel
from meshplan.solver.model.subspace import Subspace
from meshplan.solver.schedule.buckets import bucketed
from meshplan.solver.space.space import Space
from tests.solver.graphs import Builder, devices, host, mlp, request, with_variants
from tests.solver.model.test_model import (
    MESHES,
    assert_exact,
    assert_feasible,
    assert_no_row_can_be_lower,
    loads_of,
    random_schedule,
    replayed,
    under_some_runtime,
)
from tests.solver.search.test_exhaustive import assert_equals_exhaustive_search, outcomes


def offloading_space(seed, blocks=4):
    rng = random.Random(seed)
    graph = with_variants(mlp(32, 8, rng.choice([8, 24]), blocks, cast=seed % 2))
    own_host = host(rng.choice([1e5, 3e5, 1e7]), rng.choice([2**15, 2**40]))
    options = {"accumulate": rng.choice([1, 2]), "in_flight": rng.choice([1, 1, 2])}
    asked = request(graph, devices(*MESHES[seed % 4], host=own_host), **options)
    return Space(graph, under_some_runtime(asked, seed), state_share=rng.choice([0, 0.3])), rng


def test_the_verifier_finds_the_time_and_peak_of_schedules_that_offload():
    offloads = 0
    for seed in range(24):
        space, rng = offloading_space(seed)
        for _ in range(3):
            schedule = random_schedule(space, rng)
            found = replayed(schedule)
            assert found.peak_bytes == schedule.peak_bytes
            assert found.step_time_s == pytest.approx(schedule.time_s, rel=1e-9)
            merged = bucketed(schedule, 2**40)
            assert replayed(schedule, merged).step_time_s == pytest.approx(merged.own_time_s)
            offloads += len(schedule.offloaded)
    assert offloads > 50


@pytest.mark.parametrize("seed", [seed for seed in range(24) if seed % 4 < 3])
@pytest.mark.sampled(2)
def test_an_exact_model_has_their_time_and_memory(seed):
    assert_no_row_can_be_lower(*assert_exact(*offloading_space(seed)))


@pytest.mark.parametrize("seed", [0, 1, 4, 5, 8, 9])
def test_an_aggregated_model_never_overstates_them(seed):
    space, rng = offloading_space(seed, blocks=24)
    schedule = next(s for s in (random_schedule(space, rng) for _ in range(20)) if s.offloaded)
    counted = Subspace.everything(space)._replace(partition=dict.fromkeys(space.blocks.part_of, 0))
    model = JointModel(space, counted, schedule.time_s, 2**30)
    for _, moment in rng.sample(loads_of(schedule), 8):
        model.add_cut(moment)
    time = model.time
    values = model.program.values_in(schedule)
    assert_feasible(model, values)
    assert time.at(values) * model.unit_s <= schedule.time_s
    sizes, variables = {moment: size for size, moment in loads_of(schedule)}, model.variables
    decisions = [chosen for labels in variables.label for chosen in labels.values()]
    decisions += [like.recomputed for like in variables.recomputes]
    decisions += [like.offloaded for like in variables.copies]
    rows = [Row(decision - decision.at(values), True) for decision in decisions]
    rows += [Row(held - sizes[at], False) for at, held in model.held.items() if at in sizes]
    assert minimise(model.program, ZERO, rows, Effort(Clock.start(60))).solutions


def layers(rng):
    """Blocks of one matmul each, of which only the activations may be recomputed."""
    build = Builder()
    x = build.input(32, 16)
    for block in range(4):
        build.scope = f"layers.{block}"
        x = build.linear(x, rng.choice([16, 24, 40]))
        if rng.random() < 0.6:
            x = build.activation(x, rng.choice(["input", "output"]), rng.random() < 0.5)
    return build.finish(build.linear(x, 16))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled(3)
def test_the_optimum_with_offloads_and_variants_equals_exhaustive_search(seed):
    rng = random.Random(seed)
    options = {"deep": False, "pins": [{"kind": "mm", "recompute": "never"}]}
    for _ in count():
        graph = with_variants(layers(rng)) if seed % 2 else layers(rng)
        on = devices(host=host(rng.choice([1e5, 2e5, 1e6]), rng.choice([2**13, 2**40])))
        space = Space(graph, request(graph, on, **options))
        if 2 <= len(space.offloads.trips) <= 4:
            plans = outcomes(space)
            without = outcomes(Space(graph, request(graph, on, offload=False, **options)))
            if min(plans)[0] < min(without)[0]:
                return assert_equals_exhaustive_search(graph, on, options, plans, rng)


@pytest.fixture(scope="module")
def offloading():
    graph, on = mlp(256, 16, 64, blocks=6, optimizer=False), devices(host=host())
    plain = solve(graph, request(graph, on)).summary
    return graph, plain, solve(graph, request(graph, on, int(0.75 * plain.peak_bytes))).plan


def test_offloading_is_faster_than_recomputing_and_shows_on_the_timeline(offloading):
    graph, plain, plan = offloading
    without = solve(
        graph, request(graph, plan.request.devices, plan.summary.peak_bytes, offload=False)
    )
    assert plain.step_time_s < plan.summary.step_time_s < without.summary.step_time_s
    assert plan.summary.host_bytes > 0
    assert not without.plan.choices.offloaded
    spans = [span for span in timeline(graph, plan).spans if span.lane == HOST_LINK]
    assert len(spans) == 2 * len(plan.choices.offloaded)


def test_a_similar_graph_takes_the_offloads_over(offloading):
    plan = offloading[2]
    moved = transfer(plan, mlp(128, 16, 64, blocks=6, optimizer=False))
    assert sorted(moved.choices.offloaded) == sorted(plan.choices.offloaded)
    assert moved.summary.host_bytes == plan.summary.host_bytes // 2


def changed(plan, change):
    content = plan.model_dump()
    change(content, content["summary"]["request"])
    return Plan.model_validate(content)


def read_from_the_host(content, _):
    steps = content["phases"][1]["steps"]
    back = next(step for step in steps if step["do"] == "reload")
    reader = next(step for step in steps if back["target"] in step.get("inputs", ()))
    reader["inputs"] = [back["source"] if v == back["target"] else v for v in reader["inputs"]]
    content["phases"][1]["steps"] = [
        step for step in steps if back["source"] not in step.get("values", ())
    ]


@pytest.mark.parametrize(
    ("code", "change"),
    [
        ("offload_forbidden", lambda _, asked: asked["options"].update(offload=False)),
        ("host_full", lambda _, asked: asked["devices"]["host"].update(memory_bytes=2**10)),
        ("false_host_bytes", lambda content, _: content["summary"].update(host_bytes=1)),
        ("wrong_place", read_from_the_host),
    ],
)
def test_the_verifier_refuses_a_false_offload(offloading, code, change):
    graph, _, plan = offloading
    with pytest.raises(InvalidPlanError) as refusal:
        verify(graph, changed(plan, change))
    assert refusal.value.code == code


def test_compute_waits_for_a_slower_link(offloading):
    graph, _, plan = offloading
    slow = changed(plan, lambda _, a: a["devices"]["host"].update(bandwidth_bytes_per_s=1e3))
    sent = [plan.values[s.source].size_bytes for s in plan.steps if s.do == "offload"]
    assert replay(graph, slow).step_time_s > 2 * sum(sent) / 1e3
    assert {type(step) for step in plan.steps} >= {HostCopy, Wait}


def test_the_optimizers_state_goes_to_the_host_only_where_nothing_else_fits():
    graph, on = mlp(4, 64, 64, blocks=4), devices(host=host())
    least = solve(graph, request(graph, on, objective="memory", offload=False)).summary.peak_bytes
    shares = []
    for budget in (least, least * 9 // 10, least * 6 // 10):
        plan = solve(graph, request(graph, on, budget)).plan
        assert verify(graph, plan).peak_bytes <= budget
        states = [v for name, v in plan.given.items() if plan.tensors[name].role == "state"]
        shares.append(sum(plan.values[value].on_host for value in states) / len(states))
    assert shares[0] == 0 < shares[1] < shares[2]

    refusal = solve(graph, request(graph, on, least // 4)).summary
    assert (refusal.status, refusal.min_memory_proved) == ("infeasible", True)
    assert solve(graph, request(graph, on, refusal.min_memory_bytes)).plan
    assert refusal.min_memory_bytes < least * 6 // 10
    assert solve(graph, request(graph, on, least - 1, deep=False)).plan is None
