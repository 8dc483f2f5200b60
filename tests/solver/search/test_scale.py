"""The reductions and the fallback that let a search take on large graphs."""

import cProfile
import pstats
from itertools import product

import pytest

from meshplan.schemas.graph import Graph
from meshplan.simulator import verify
from meshplan.solver import solve
from meshplan.solver.engines.clock import Clock
from meshplan.solver.heuristics.pairwise import pairwise_labels
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.search.parameters import Parameters
from meshplan.solver.search.stages import STAGE_NAMES
from meshplan.solver.space.space import Decisions, Space
from tests.solver.graphs import Builder, devices, mlp, request
from tests.solver.search.test_search import FAST_LINKS


def rescoped(graph, rename):
    content = graph.model_dump(mode="json")
    for op in content["ops"]:
        op["scope"] = rename(op["scope"])
    return Graph.parse(content)


@pytest.mark.parametrize("rename", [lambda _: "", lambda scope: scope.replace(".", "_")])
def test_blocks_that_no_number_names_are_found_and_plan_as_well(rename):
    named, on = mlp(rows=512, blocks=40), devices(2, **FAST_LINKS)
    bare = rescoped(named, rename)
    assert len(set(Space(bare, request(bare, on)).blocks.block_of.values())) == 40
    budget = solve(named, request(named, on, recipe="ddp/half")).summary.peak_bytes
    ours, theirs = (solve(g, request(g, on, budget, work_limit=1)).summary for g in (bare, named))
    assert ours.step_time_s == pytest.approx(theirs.step_time_s, rel=0.005)
    assert ours.gap < 0.01


def test_each_stack_of_like_blocks_is_a_family_of_its_own():
    build = Builder()
    x = build.input(8, 8)
    for width, depth in ((16, 30), (24, 20)):
        x = build.linear(x, width)
        for _ in range(depth):
            x = build.add(x, build.linear(build.activation(build.linear(x, 64)), width))
    graph = build.finish(x)
    blocks = set(Space(graph, request(graph, devices(2))).blocks.block_of.values())
    families = [block.family for block in blocks]
    assert sorted(map(families.count, set(families))) == [20, 30]


def test_the_choose_engine_finds_the_best_layouts_where_costs_are_pairwise():
    build = Builder()
    x = build.linear(build.linear(build.input(8, 64), 256), 64)
    build.tensors[x]["role"] = "output"
    graph = build.graph(mode="infer")
    asked = request(graph, devices(2, **FAST_LINKS), overlap=False)
    space = Space(graph, asked)
    domains = [range(len(group.labels)) for group in space.groups]
    start = Schedule(space, Decisions((0,) * len(domains)))

    def time_s(labels):
        return Schedule(space, Decisions(labels)).time_s

    found = pairwise_labels(
        start, domains, asked.memory_budget_bytes, (0.1, 1.0), Clock.start(60), 1
    )
    found_s = min(map(time_s, found))
    assert found_s == pytest.approx(min(map(time_s, product(*domains))))
    assert found_s < start.time_s


def test_a_space_too_large_for_the_joint_model_still_beats_the_recipes():
    graph, on = mlp(rows=8, width=256, hidden=1024, blocks=3), devices(2, 2, **FAST_LINKS)
    best_s = solve(graph, request(graph, on)).summary.step_time_s
    asked = request(graph, on, time_limit_s=600, work_limit=12)
    only = frozenset(STAGE_NAMES) - {"recipes", "first_cut", "relaxation"}
    no_simplex = {"many_pairs": 0, "simplex_s_per_pair": 0, "simplex_share": 0}
    rough = Parameters(only, true_cuts_share=0, relaxed_cores=0, **no_simplex)
    bounded = solve(graph, asked, parameters=rough).summary
    assert best_s * 0.99 < bounded.lower_bound_s <= best_s

    fallback = Parameters(frozenset(STAGE_NAMES) - {"recipes", "pairwise_layouts"})
    summary, plan = solve(graph, asked, parameters=fallback)
    assert (summary.status, summary.found_by) == ("feasible", "pairwise_layouts")
    assert verify(graph, plan).step_time_s < min(r.step_time_s for r in summary.baselines)


@pytest.mark.parametrize("trains", [False, True])
def test_analysis_is_linear_in_the_readers_of_one_tensor(trains):
    def calls(readers):
        build = Builder()
        x = y = build.linear(build.input(8, 8), 8)
        for _ in range(readers):
            y = build.add(y, build.activation(x))
        graph = build.finish(y) if trains else build.graph(mode="infer")
        with cProfile.Profile() as profile:
            Space(graph, request(graph, devices(4)))
        return pstats.Stats(profile).total_calls

    assert calls(1600) < 4.5 * calls(400)
