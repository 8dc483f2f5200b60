"""What follows the joint model: nested checkpoints, buckets, offsets and ordering edges."""

import json
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshplan.schemas.errors import InvalidPlanError
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Plan, Run, Start
from meshplan.simulator import verify
from meshplan.simulator.resolve import resolve_request
from meshplan.solver import solve
from meshplan.solver.engines import OPTIMAL_GAP
from meshplan.solver.engines.pack import pack
from meshplan.solver.studies.rebatch import rebatch
from tests.schemas.examples import MLP_FILE
from tests.solver.graphs import Builder, chain, devices, mlp, random_graph, request
from tests.solver.search.test_search import planned, steps

ACTIVATION_BYTES, LOSS_BYTES = 4096, 4
SLOW_START = devices(4, flops_per_s=1e9, link=1e8, latency_s=1e-3, memory_bandwidth=1e10)


@cache
def least_runs(layers, slots):
    """Layer runs to hand backward the results of `layers` layers, last first."""
    if layers <= 1 or slots == 0:
        return layers * (layers + 1) // 2
    return min(
        held + least_runs(layers - held, slots - 1) + least_runs(held - 1, slots)
        for held in range(1, layers)
    )


@pytest.mark.parametrize(("layers", "activations"), [(100, 10), (40, 6), (12, 4)])
def test_a_chain_fits_with_nearly_the_least_extra_work(layers, activations):
    # The input, two gradients and the result being read leave this many checkpoints.
    least = least_runs(layers - 1, activations - 4) - (layers - 1)
    plan = planned(chain(layers), None, activations * ACTIVATION_BYTES + LOSS_BYTES, time_limit_s=3)
    extra = sum(step.do == "recompute" for step in steps(plan, Run))
    assert layers < least <= extra <= 1.05 * least
    assert plan.summary.lower_bound_s <= layers + least + layers


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled(2)
def test_the_stated_minimum_fits_and_one_percent_less_does_not(seed):
    on = devices(2) if seed % 3 == 0 else devices()
    graph = random_graph(seed, layers=3 if seed % 3 == 0 else 12)
    refusal, _ = solve(graph, request(graph, on, 1), workers=1)
    assert (refusal.status, refusal.min_memory_proved) == ("infeasible", True)
    least = refusal.min_memory_bytes
    assert planned(graph, on, least).summary.peak_bytes <= least
    assert planned(graph, on, objective="memory").summary.peak_bytes == least
    assert solve(graph, request(graph, on, int(0.99 * least))).summary.status == "infeasible"


def test_a_proved_minimum_does_not_depend_on_which_of_equal_layouts_a_search_meets():
    example, least = Graph.load(MLP_FILE), []
    for batch in (59_392, 61_440, 63_488):
        graph = rebatch(example, batch)
        refusals = [
            solve(graph, resolve_request(graph.hash, "h100:4", memory), workers=1).summary
            for memory in ("1GiB", "5GiB")
        ]
        assert {(each.status, each.min_memory_proved) for each in refusals} == {
            ("infeasible", True)
        }
        first, second = (each.min_memory_bytes for each in refusals)
        assert first == pytest.approx(second, rel=OPTIMAL_GAP)  # A search stops within that gap.
        least.append(first)
    assert all(1 < larger / smaller < 1.035 for smaller, larger in pairwise(least))


def test_ops_are_reordered_only_where_the_budget_needs_it():
    build = Builder()
    x = build.input(64, 64)
    wide = [build.pointwise("noise", [x], random=True) for _ in range(4)]
    for name in wide:
        build.tensors[build.op("sum", [name], [], "a b ->")]["role"] = "output"
    graph, size = build.graph(mode="infer"), 64 * 64 * 4

    def order(plan):
        return [step.op for step in steps(plan, Run)]

    assert order(planned(graph)) == [op.name for op in graph.ops]
    tight = planned(graph, None, 2 * size + 16)
    assert order(tight)[::2] == ["noise0", "noise1", "noise2", "noise3"]
    assert "frees memory early" in tight.summary.search_space
    assert planned(graph, objective="memory").summary.peak_bytes == 2 * size + 16
    for deep, least in ((True, 2 * size + 16), (False, 5 * size + 4)):
        refusal, _ = solve(graph, request(graph, None, 2 * size, deep=deep))
        assert (refusal.status, refusal.min_memory_bytes) == ("infeasible", least)


def test_reuse_never_raises_the_peak():
    build = Builder()
    x = build.input(64, 64)
    large = build.pointwise("exp", [x])
    column = build.op("sum", [large], [64, 1], "a b -> a _")
    small = build.pointwise("relu", [column], overwrites=[0])
    wide = build.pointwise("cos", [x])
    result = build.op("scale", [wide, small], [64, 64], "a b, a _ -> a b", overwrites=[0])
    build.tensors[result]["role"] = "output"
    graph = build.graph(mode="infer")
    with_reuse, without = (planned(graph, reuse=reuse).summary for reuse in (True, False))
    assert with_reuse.peak_bytes == with_reuse.arena_peak_bytes == 2 * 64 * 64 * 4 + 256
    assert with_reuse.peak_bytes < without.peak_bytes


def test_the_budget_can_bind_the_arena():
    graph, options = mlp(rows=100, width=30, hidden=50), {"alignment": 4096, "time_limit_s": 5}
    loose = planned(graph, **options).summary
    assert loose.arena_peak_bytes > loose.peak_bytes
    bound = planned(graph, None, loose.peak_bytes, arena=True, **options).summary
    assert bound.arena_peak_bytes <= loose.peak_bytes
    assert bound.step_time_s > loose.step_time_s


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 6), st.integers(0, 9)), max_size=25))
def test_buffers_alive_together_never_overlap(buffers):
    first, length, size = np.array(buffers, dtype=np.int64).reshape(-1, 3).T
    offsets = pack(first, first + length, size)
    for moment in range(20):
        alive = np.flatnonzero((first <= moment) & (moment <= first + length))
        cells = [cell for i in alive for cell in range(offsets[i], offsets[i] + size[i])]
        assert len(cells) == len(set(cells))


def network_calls(plan):
    starts = [s for s in steps(plan, Start) if any(c.kind != "slice" for c in s.collectives)]
    return len(starts) - sum(len(bucket.targets) - 1 for bucket in plan.buckets)


def test_buckets_save_latency_and_a_tight_budget_makes_them_smaller():
    graph = mlp(rows=64, width=32, hidden=64, blocks=6, cast=True, optimizer=False)
    apart = planned(graph, SLOW_START, recipe="fsdp/block", bucketed=())
    start = {"start": apart}

    def within(extra_bytes):
        asked = request(graph, SLOW_START, apart.summary.peak_bytes + extra_bytes, 1e-9,
                        pins=[{"tensor": "t1", "layout": ["S0"]}])  # fmt: skip
        return solve(graph, asked, **start).plan

    merged = planned(graph, SLOW_START, recipe="fsdp/block")
    assert apart.buckets == ()
    assert merged.summary.peak_bytes <= apart.summary.peak_bytes
    assert merged.summary.step_time_s < apart.summary.step_time_s
    assert network_calls(within(10**9)) < network_calls(merged) < network_calls(apart)


@pytest.fixture(scope="module")
def bucketed_plan():
    graph = mlp(rows=512, width=32, hidden=64, blocks=3, optimizer=False)
    return graph, planned(graph, SLOW_START, recipe="ddp/none")


def test_pins_say_which_collectives_share_a_bucket(bucketed_plan):
    graph, free = bucketed_plan
    parameter_of = {t.name: t.gradient_of for t in graph.tensors}

    def groups(plan):
        return [{parameter_of[plan.values[v].tensor] for v in b.targets} for b in plan.buckets]

    members = sorted(max(groups(free), key=len))
    assert len(members) >= 4
    pins = [{"tensor": name, "bucket": "own"} for name in members[:2]]
    pins.append({"tensor": members[2], "bucket": False})
    pinned = groups(planned(graph, SLOW_START, recipe="ddp/none", pins=pins))
    assert set(members[:2]) in pinned
    assert not any(members[2] in group for group in pinned)


def damaged_buckets(graph, document):
    """Each yields a message, after changing the document so that only that rule is broken."""
    targets = max((bucket["targets"] for bucket in document["buckets"]), key=len)
    options = document["summary"]["request"].setdefault("options", {})
    tensor = document["values"][targets[0]]["tensor"]
    offsets = document["arena"]["offsets"]
    return {
        "in two buckets": lambda: document["buckets"].append({"targets": targets[:2]}),
        "no collective makes": lambda: targets.append(0),
        "start and end together": targets.reverse,
        "out of buckets": lambda: options.update(bucketed=["all_gather"]),
        "pins keep": lambda: options.update(pins=[{"tensor": tensor, "bucket": "own"}]),
        "next padded slice": lambda: offsets.__setitem__(targets[1], offsets[targets[0]]),
    }


@pytest.mark.parametrize(
    "problem",
    ["in two buckets", "no collective makes", "start and end together", "out of buckets",
     "pins keep", "next padded slice"],
)  # fmt: skip
def test_a_damaged_bucket_is_rejected(bucketed_plan, problem):
    graph, plan = bucketed_plan
    document = json.loads(plan.to_bytes())
    damaged_buckets(graph, document)[problem]()
    with pytest.raises(InvalidPlanError, match=problem):
        verify(graph, Plan.parse(document))


@pytest.mark.parametrize(
    ("problem", "is_dropped"),
    [
        ("holds the recompute", lambda before, after: getattr(after, "do", "") == "recompute"),
        ("be read before its reuse", lambda before, after: getattr(after, "overwrites", None) == 0),
    ],
)
def test_a_plan_without_its_ordering_edges_is_rejected(problem, is_dropped):
    build = Builder()
    h = build.activation(build.input(8, 8))
    side = build.pointwise("peek", [h])
    y = build.add(build.activation(h, saves="output", in_place=True), side)
    graph = build.finish(build.activation(y))
    plan = planned(graph, pins=[{"kind": "act", "recompute": "always"}], alignment=2**20)
    flat = [step for phase in plan.phases for step in phase.steps]
    kept = tuple(
        (a, b) for a, b in plan.ordering
        if not (isinstance(flat[a], Run) and is_dropped(flat[a], flat[b]))
    )  # fmt: skip
    with pytest.raises(InvalidPlanError, match=problem):
        verify(graph, plan.model_copy(update={"ordering": kept}))
