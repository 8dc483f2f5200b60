"""Any well-formed graph gets a verified plan or a refusal, however odd it is."""

import random

import pytest

from meshplan.simulator import verify
from meshplan.solver import solve
from meshplan.solver.space.space import Space
from tests.solver.graphs import Builder, devices, mlp, request
from tests.solver.model.test_model import assert_exact, random_schedule, replayed


def odd_graph(rng):
    """Views of every kind, tables, effects, dead results and several outputs, in all phases."""
    build = Builder()
    n = rng.choice([4, 6])
    weights = [build.tensor([n, n], "parameter") for _ in range(2)]
    counter = build.tensor([n, n], "buffer")
    pool = [build.input(n, n), *weights, counter]

    def add(phase):
        x, y = rng.choice(pool[-4:]), rng.choice(pool)

        def op(kind, inputs, shape, rule, **fields):
            return build.op(kind, inputs, shape, rule, phase, **fields)

        match rng.randrange(11):
            case 0 | 1:
                return op("mm", [x, y], [n, n], "m k, k n -> m n", flops=8 * n**3)
            case 2:
                return op("t", [x], [n, n], "a b -> b a", view=True)
            case 3:
                flat = op("flatten", [x], [n * n], "a b -> (a b)", view=True)
                other = op("fold", [flat], [2, n * n // 2], "(a b) -> a b", view=True)
                return op("unfold", [other], [n, n], None, view=True)
            case 4:
                row = op("select", [x], [n], "_ b -> b", view=True)
                return op("expand", [row], [n, n], "b -> a b", view=True)
            case 5:
                rows = [{"inputs": ["S0", "R"], "outputs": ["S1"]}]
                return op("table", [x, y], [n, n], None, strategies=rows, flops=50)
            case 6:
                first = op("pair", [x], [n, n], "a b -> a b, b a", flops=9)
                pool.append(build.tensor([n, n]))
                build.ops[-1]["outputs"].append(pool[-1])
                return first
            case 7:
                rule = "a b, a b -> a b"
                return op("count", [counter, x], [n, n], rule, updates=[0], impure=True)
            case 8:
                return op("noise", [], [n, n], "-> a b", random=True)
        return build.pointwise("add", [x, y], phase, linear=[[0, 1]], overwrites=[0, 1])

    for phase in ("forward", "backward", "optimizer"):
        for _ in range(rng.randint(2, 5)):
            pool.append(add(phase))
        if phase == "backward":
            pool.append(add(phase))
            build.tensors[pool[-1]].update(role="gradient", gradient_of=weights[0])
        elif rng.random() < 0.7:
            build.tensors[pool[-1]]["role"] = "output"
    if rng.random() < 0.5:
        build.op("sgd", [weights[0], pool[-1]], [n, n], "a b, a b -> a b", "optimizer", updates=[0])
    return build.graph()


def odd_request(graph, rng, **fields):
    mesh = rng.choice([(), (2,), (3,), (2, 2)])
    options = {
        "accumulate": rng.choice([1, 2]),
        "arena": rng.random() < 0.2,
        "inputs": rng.choice(["whole", "whole", "local"]) if mesh == (2,) else "whole",
    }
    return request(graph, devices(*mesh, latency_s=1e-2), **options, **fields)


@pytest.mark.parametrize("seed", range(150))
def test_any_schedule_replays_as_predicted(seed):
    rng = random.Random(seed)
    graph = odd_graph(rng)
    schedule = random_schedule(Space(graph, odd_request(graph, rng)), rng)
    found = replayed(schedule)
    assert found.peak_bytes == schedule.peak_bytes
    assert found.step_time_s == pytest.approx(schedule.time_s, rel=1e-9)


@pytest.mark.parametrize("seed", range(25))
def test_a_solve_verifies_and_no_sampled_plan_beats_its_bound(seed):
    rng = random.Random(seed)
    graph = odd_graph(rng)
    asked = odd_request(graph, rng, time_limit_s=1)
    space = Space(graph, asked)
    sampled = [random_schedule(space, rng) for _ in range(30)]
    budget = min(schedule.needed_bytes for schedule in sampled) - rng.choice([0, 0, 100])
    summary, plan = solve(graph, asked.model_copy(update={"memory_budget_bytes": budget}))
    fitting = [schedule.time_s for schedule in sampled if schedule.needed_bytes <= budget]
    if plan is None:
        assert summary.min_memory_bytes > budget
        assert summary.status == "unknown" or not fitting
    else:
        assert verify(graph, plan).peak_bytes <= budget
        assert all(summary.lower_bound_s <= time_s * (1 + 1e-9) for time_s in fitting)


@pytest.mark.parametrize("seed", range(60))
def test_the_exact_model_holds_every_schedule(seed):
    rng = random.Random(seed)
    graph = odd_graph(rng)
    assert_exact(Space(graph, odd_request(graph, rng)), rng)


def test_three_mesh_axes():
    graph = mlp(rows=64, blocks=1, optimizer=False)
    summary, plan = solve(graph, request(graph, devices(2, 2, 2), time_limit_s=3))
    assert verify(graph, plan).step_time_s <= min(b.step_time_s for b in summary.baselines) * (
        1 + 1e-9
    )
    assert {len(value.layout) for value in plan.values} == {3}
