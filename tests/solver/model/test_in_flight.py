"""Several forward passes before one backward call."""

import json
import random

import pytest

from meshplan import InvalidPlanError
from meshplan.report.memory import bytes_by_kind, lives
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Plan
from meshplan.simulator import verify
from meshplan.simulator.verifier.replay import replay
from meshplan.solver import solve
from meshplan.solver.space.space import Space
from tests.solver.graphs import Builder, chain, devices, mlp, request
from tests.solver.model.test_model import assert_exact, random_schedule, replayed
from tests.solver.search.test_search import planned
from tests.solver.space.test_accumulation import SLOW_LINKS, reductions, sums

INPUT, HIDDEN, WEIGHT, LOSS = 8 * 4 * 4, 8 * 16 * 4, 4 * 16 * 4, 4


def one_layer():
    """Backward reads the input and the matmul's result, and nothing else."""
    build = Builder()
    hidden = build.linear(build.input(8, 4), 16)
    return build.finish(build.activation(hidden), optimizer=True, seed_reads_result=False)


def extra_bytes(plan, alone):
    """By phase, the distinct amounts that `plan` holds beyond the same steps in `alone`."""
    extra = iter(a - b for a, b in zip(plan.memory_bytes, alone.memory_bytes, strict=True))
    return {phase.name: {next(extra) for _ in phase.steps} for phase in plan.phases}


@pytest.mark.parametrize(("accumulate", "second_sum"), [(1, 0), (2, WEIGHT)])
def test_each_other_pass_holds_its_input_and_what_its_forward_keeps(accumulate, second_sum):
    graph = one_layer()
    plan = planned(graph, devices(), in_flight=3, accumulate=accumulate)
    alone = planned(graph, devices(), accumulate=3 * accumulate)
    during = 2 * (INPUT + HIDDEN + LOSS) + second_sum
    assert plan.phases == alone.phases
    assert plan.summary.step_time_s == alone.summary.step_time_s
    assert plan.summary.throughput == alone.summary.throughput
    assert extra_bytes(plan, alone) == {
        "forward": {during},
        "backward": {during},
        "optimizer": {2 * (INPUT + LOSS)},
    }
    arenas = 2 * (plan.arena.size_bytes + INPUT) + second_sum
    assert plan.summary.arena_peak_bytes == alone.summary.arena_peak_bytes + arenas


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_report_and_the_summary_name_the_same_kinds_at_the_peak(accumulate):
    plan = planned(mlp(), devices(2), recipe="zero2", in_flight=2, accumulate=accumulate)
    peak, series = plan.summary.peak, bytes_by_kind(plan, lives(plan))
    assert sum(peak.bytes_by_kind.values()) == plan.summary.peak_bytes
    assert {kind: sizes[peak.step] for kind, sizes in series.items()} == {
        kind: peak.bytes_by_kind.get(kind, 0) for kind in series
    }


def test_a_plan_for_passes_in_turn_is_refused_for_passes_in_flight():
    graph = one_layer()
    peak_bytes = planned(graph, devices(), accumulate=2).summary.peak_bytes
    _, plan = solve(graph, request(graph, memory=peak_bytes, accumulate=2), workers=1)
    content = json.loads(plan.to_bytes())
    content["summary"]["request"]["options"] = {"in_flight": 2}
    with pytest.raises(InvalidPlanError, match="over the budget"):
        verify(graph, Plan.parse(content))


@pytest.mark.parametrize("arena", [False, True])
def test_the_solver_recomputes_to_make_room_for_the_other_passes(arena):
    graph, options = mlp(rows=256, blocks=3), {"in_flight": 4, "arena": arena, "deep": False}
    roomy = planned(graph, devices(), **options)
    budget = int(0.8 * roomy.summary.peak_bytes)
    _, plan = solve(graph, request(graph, memory=budget, time_limit_s=3, **options), workers=1)
    assert not roomy.choices.recomputed
    assert plan.choices.recomputed
    found = verify(graph, plan)
    assert (found.arena_peak_bytes if arena else found.peak_bytes) <= budget


def test_at_the_least_memory_a_waiting_pass_holds_only_its_input_and_its_loss():
    graph, layer_bytes = chain(12), 4096
    few, many = (planned(graph, devices(), objective="memory", in_flight=n) for n in (2, 10))
    assert many.summary.peak_bytes - few.summary.peak_bytes == 8 * (layer_bytes + LOSS)
    assert few.summary.peak_bytes <= 6 * layer_bytes


def test_an_output_of_the_backward_pass_is_held_for_every_pass():
    content = json.loads(mlp(blocks=1).to_bytes())
    seed = next(op for op in content["ops"] if op["kind"] == "seed")["outputs"][0]
    next(tensor for tensor in content["tensors"] if tensor["name"] == seed)["role"] = "output"
    graph = Graph.parse(content)
    space, rng = Space(graph, request(graph, in_flight=3)), random.Random(0)
    schedule = random_schedule(space, rng)
    assert replayed(schedule).peak_bytes == schedule.peak_bytes
    assert_exact(space, rng)


def test_gradients_are_reduced_in_every_pass():
    graph, options = mlp(rows=256, blocks=0, optimizer=False), {"recipe": "ddp", "inputs": "local"}
    plan = planned(graph, SLOW_LINKS, accumulate=4, in_flight=2, **options)
    assert sums(plan) == {("R",)}
    assert reductions(plan, "backward")

    content = json.loads(planned(graph, SLOW_LINKS, accumulate=2, **options).to_bytes())
    content["summary"]["request"]["options"] |= {"accumulate": 1, "in_flight": 2}
    with pytest.raises(InvalidPlanError, match="may not rest"):
        replay(graph, Plan.parse(content))
