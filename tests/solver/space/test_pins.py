"""Pins and the runtime's limits reach the plan; the verifier checks each plan against them."""

import pytest

from meshplan.schemas.errors import InputError
from meshplan.schemas.plan import Free, Run, Start
from meshplan.schemas.request import Pins
from meshplan.solver import solve
from tests.solver.graphs import chain, devices, mlp, request
from tests.solver.search.test_search import FAST_LINKS, collectives, planned, steps

GRAPH = mlp(rows=256, cast=True)
ACTIVATIONS = [op for op in GRAPH.ops if op.kind == "act"]
TWO = devices(2, **FAST_LINKS)


def test_always_on_a_scope_skips_what_cannot_repeat_and_an_ops_own_mark_wins():
    spared = ACTIVATIONS[1].name
    pins = [{"scope": "layers.*", "recompute": "always"}, {"op": spared, "recompute": "never"}]
    free, pinned = planned(GRAPH), planned(GRAPH, pins=pins)
    assert free.choices.recomputed == ()
    assert ACTIVATIONS[0].name in pinned.choices.recomputed
    assert spared not in pinned.choices.recomputed
    assert pinned.summary.step_time_s > free.summary.step_time_s


def test_never_can_make_a_budget_unreachable():
    budget = planned(GRAPH).summary.peak_bytes - 1
    assert planned(GRAPH, None, budget).choices.recomputed
    pins = [{"kind": "*", "recompute": "never"}]
    assert solve(GRAPH, request(GRAPH, None, budget, pins=pins)).summary.status == "infeasible"


def test_only_the_named_tensors_are_split_points():
    graph, allowed = chain(12), {"t3", "t8"}
    pins = [{"tensor": name, "split_point": True} for name in allowed]
    budget = 8 * 4096 + 4
    assert not set(planned(graph, None, budget).split_points) <= allowed
    assert set() < set(planned(graph, None, budget, pins=pins).split_points) <= allowed


@pytest.mark.parametrize("text", ["R", "S0", "S1"])
def test_a_fixed_layout_holds_for_a_parameter_and_a_result(text):
    pins = [{"tensor": "t1", "layout": [text]}, {"op": ACTIVATIONS[0].name, "layout": [text]}]
    plan = planned(GRAPH, TWO, pins=pins)
    (run,) = [step for step in steps(plan, Run) if step.op == ACTIVATIONS[0].name]
    assert plan.values[plan.given["t1"]].layout == plan.values[run.outputs[0]].layout == (text,)


def test_a_layout_pin_on_one_repeated_block_leaves_the_others_free():
    graph = mlp(rows=256, blocks=24, cast=True)
    first, second = [op for op in graph.ops if op.kind == "act"][3:5]
    plan = planned(graph, TWO, time_limit_s=10, pins=[{"op": first.name, "layout": ["R"]}])
    layouts = {s.op: plan.values[s.outputs[0]].layout for s in steps(plan, Run) if s.outputs}
    assert layouts[first.name] == ("R",) != layouts[second.name]


def test_a_preserved_tensor_is_neither_overwritten_nor_freed():
    name = planned(GRAPH).reuses[0].donor
    plan = planned(GRAPH, pins=[{"tensor": name, "preserve": True}])
    freed = {plan.values[value].tensor for step in steps(plan, Free) for value in step.values}
    assert name not in freed | {reuse.donor for reuse in plan.reuses}


def test_a_collective_is_not_repeated_where_a_pin_forbids_it():
    assert planned(GRAPH, TWO, recipe="fsdp/none").choices.repeated
    pins = [{"tensor": "*", "repeat_collective": False}]
    assert planned(GRAPH, TWO, recipe="fsdp/none", pins=pins).choices.repeated == ()


@pytest.mark.parametrize("kinds", [(), ("all_reduce",), ("all_gather", "reduce_scatter")])
def test_a_plan_keeps_to_the_runtimes_collectives(kinds):
    plan = planned(mlp(rows=256, blocks=1), TWO, collectives=kinds, overlap=False, alignment=4096)
    used = collectives(plan) - {"slice", "mask"}
    assert used <= set(kinds)
    assert bool(used) == bool(kinds)
    assert not any(step.background for step in steps(plan, Start))
    assert all(offset % 4096 == 0 for offset in plan.arena.offsets if offset)


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ([{"scope": "layer.1", "recompute": "never"}], r"layer\.1.*matches nothing.*'layers\.1'"),
        ([{"kind": "act", "scope": "", "preserve": True}], None),
        ([{"kind": "sum", "scope": "layers.0", "preserve": True}], "nothing matches all"),
        (
            [{"scope": "layers.*", "recompute": "always"}, {"scope": "*.1", "recompute": "never"}],
            r'"layers\.\*".* and .*"\*\.1".* contradict',
        ),
        (
            [{"tensor": "t1", "layout": ["S0"]}, {"tensor": "t1", "layout": ["S1"]}],
            "S0.* and .*S1.* contradict",
        ),
        (
            [{"op": "mm1", "recompute": "always"}, {"op": "mm1", "preserve": True}],
            "always.* and .*preserve.* contradict",
        ),
        ([{"op": "adam.t1", "recompute": "always"}], "no pure forward op"),
        ([{"tensor": "t1", "layout": ["S0", "R"]}], "one placement per axis"),
        ([{"tensor": "t1", "layout": ["P"]}], "a parameter rests"),
        ([{"tensor": "t0", "layout": ["S0"]}], "the caller lays out each input"),
        ([{"op": ACTIVATIONS[0].name, "layout": ["P"]}], "cannot give its result"),
        ([{"tensor": "t1"}], "what it does"),
        ([{"preserve": True}], "what it is for"),
        ([{"tensor": "t1", "preserv": True}], "Did you mean 'preserve'"),
    ],
)
def test_a_bad_pin_is_named(pins, message):
    with pytest.raises(InputError, match=message):
        solve(GRAPH, request(GRAPH, TWO, pins=Pins.parse(pins).pins))
