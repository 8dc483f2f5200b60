import random

import pytest

from meshplan import InputError, JobRequest, SetupRequest, verify
from meshplan.schemas.plan import Answer
from meshplan.simulator.cost.presets import preset_devices
from meshplan.solver import solve
from meshplan.solver.space.space import Space
from meshplan.solver.studies.bounds import bounds
from meshplan.solver.studies.meshes import meshes_of
from meshplan.solver.studies.rebatch import rebatch
from meshplan.solver.studies.setups import search_setups, setup_study
from tests.solver.graphs import devices, mlp, random_graph, request
from tests.solver.model.test_model import random_schedule, replayed

GRAPH = mlp(rows=8, width=8, hidden=64, blocks=1, optimizer=False)


def asking(global_batch, on=None, memory=None, max_solves=64, **options):
    job = JobRequest.of(GRAPH, on or devices(2), memory, 60, options)
    return SetupRequest.around(job, global_batch=global_batch, max_solves=max_solves)


def solved(graph, asked, start):
    return Answer(*solve(graph, asked, workers=1))


@pytest.mark.parametrize("seed", range(30))
def test_no_plan_is_under_the_bounds_even_at_its_own_peak(seed):
    rng, graph = random.Random(seed), random_graph(seed, layers=5)
    on = devices(*rng.choice([(), (), (2,), (3,)]), link=1e12, latency_s=0)
    on = on.model_copy(update={"matmul_tile": 4, "unhidden_share": 0.5, "reserve_bytes": 100})
    options = {"accumulate": rng.choice([1, 3]), "fused": rng.random() < 0.3}
    found = replayed(random_schedule(Space(graph, request(graph, on, **options)), rng))
    least = bounds(graph, request(graph, on, found.peak_bytes, **options))
    assert least.step_time_s <= found.step_time_s * (1 + 1e-9)
    assert least.peak_bytes <= found.peak_bytes


def test_the_bound_counts_the_recomputes_that_a_budget_forces():
    graph = mlp(rows=256, blocks=6, optimizer=False)
    roomy = bounds(graph, request(graph))
    assert bounds(graph, request(graph, memory=2**19)).step_time_s > 1.05 * roomy.step_time_s


@pytest.mark.parametrize(
    ("text", "meshes"),
    [
        ("h100", [()]),
        ("h100:8", [(8,), (4, 2), (2, 4)]),
        ("h100:3x4", [(3, 4), (12,), (6, 2)]),
        ("h100:4x2", [(4, 2), (8,), (2, 4)]),
    ],
)
def test_inner_axes_line_up_with_the_hosts(text, meshes):
    assert meshes_of(preset_devices(text)) == meshes


def test_the_search_finds_the_best_of_all_set_ups_and_solves_fewer():
    asked = asking(256, memory=24_000, recipe="ddp")
    study, every = setup_study(GRAPH, asked), {}
    for setup in (setup for setup in study.setups if setup.batch > 1):
        graph = rebatch(GRAPH, setup.batch)
        alone = study.trial(setup).request.model_copy(update={"graph_hash": graph.hash})
        every[setup.batch, setup.accumulate] = solved(graph, alone, None).summary
    assert {batch * passes for batch, passes in every} == {256}
    found = search_setups(GRAPH, asked, solved)
    best = found.search.best
    assert best.step_time_s == min(s.step_time_s for s in every.values() if s.step_time_s)
    assert verify(found.graph, found.plan).step_time_s == best.step_time_s
    assert {"solved", "slower", "too_large"} <= {setup.state for setup in found.search.setups}
    for setup in found.search.setups:
        if setup.state == "too_large":
            assert every[setup.batch, setup.accumulate].status == "infeasible"


def test_a_search_keeps_to_its_solves_and_goes_past_a_mesh_that_the_pins_rule_out():
    pins = [{"tensor": "t1", "layout": ["R", "R"]}]
    asked = asking(16, devices(4), max_solves=3, recipe="ddp", pins=pins)
    search = search_setups(GRAPH, asked, solved).search
    states = [setup.state for setup in search.setups]
    assert (states.count("solved"), states.count("failed"), search.best.mesh) == (1, 2, (2, 2))
    assert search.ended


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"global_batch": 0}, "global_batch"),
        ({"global_batch": 8, "accumulate": 2}, "chooses accumulate"),
        ({"global_batch": 8, "objective": "memory"}, "least time"),
        ({"global_batch": 1, "inputs": "local"}, "no row of its own"),
    ],
)
def test_a_search_that_makes_no_sense_is_refused(arguments, words):
    with pytest.raises(InputError, match=words):
        search_setups(GRAPH, asking(**arguments), solved)
