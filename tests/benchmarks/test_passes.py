"""The baselines do what their passes do, so that a gain over them means something."""

import math

from benchmarks.baselines.sequential import Passes, State, greedy_reuse_bytes
from benchmarks.passes import BEST, cases_of, summary_rows
from meshplan.solver.space.space import Space
from tests.solver.graphs import Builder, chain, mlp, request
from tests.solver.model.test_model import replayed
from tests.solver.search.test_search import planned

ACTIVATION_BYTES = 4096


def test_the_threshold_search_takes_a_chain_to_about_twice_the_root_of_its_length():
    graph = chain(100)
    passes = Passes(graph, request(graph), [])
    plain = State((0,) * len(Space(graph, request(graph)).groups))
    assert passes.split(plain, 2**30) == plain
    found = replayed(passes.schedule(passes.split(plain, 0)))
    assert 14 <= found.peak_bytes / ACTIVATION_BYTES <= 2 * math.sqrt(100) + 3


def test_greedy_reuse_cannot_join_two_dead_buffers_as_an_arena_can():
    build = Builder()
    x = build.input(16, 16)
    halves = [build.pointwise("exp", [x]), build.pointwise("cos", [x])]
    small = build.op("dot", halves, [16, 1], "a b, a b -> a _")
    build.tensors[build.op("tile", [small], [16, 32], "a _ -> a _")]["role"] = "output"
    plan = planned(build.graph(mode="infer"))
    assert (plan.arena.size_bytes, greedy_reuse_bytes(plan)) == (2048 + 64, 2 * 2048 + 64)


def test_no_baseline_beats_a_proved_plan():
    graph = mlp(rows=256, blocks=2)
    cases = list(cases_of("mlp", graph, request(graph)))
    assert all(case.plan.summary.status == "optimal" for case in cases)
    assert not any(case.is_lost_to(BEST) for case in cases)
    assert any(case.baselines_s[BEST] < math.inf for case in cases)
    slowed = cases[0]._replace(baselines_s={BEST: cases[0].time_s / 2})
    assert list(summary_rows([slowed]))[-1].endswith("| -100.0% | 1 |")
