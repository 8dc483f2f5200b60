"""Reducing a gradient in every pass, or holding it back to reduce it once."""

import json

import pytest

from meshplan import InvalidPlanError
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Plan, Start
from meshplan.simulator.verifier.replay import replay
from meshplan.solver.space.space import Space
from tests.examples.test_run_plan import TRAINING, is_right
from tests.solver.graphs import devices, mlp, request
from tests.solver.search.test_search import planned

SLOW_LINKS = devices(4, link=2e3)


def reductions(plan, phase):
    steps = (step for each in plan.phases if each.name == phase for step in each.steps)
    return {
        (collective.kind, collective.axis)
        for step in steps
        if isinstance(step, Start) and plan.values[step.source].size_bytes > 4
        for collective in step.collectives
        if "reduce" in collective.kind
    }


def sums(plan):
    names = (name for name, tensor in plan.tensors.items() if tensor.role == "gradient")
    return {plan.values[plan.given[name]].layout for name in names}


@pytest.mark.parametrize(
    ("recipe", "every_pass", "once"),
    [
        ("ddp", set(), {0, 1}),
        ("hsdp", {1}, {0}),
        ("fsdp", {0, 1}, set()),
        ("zero2", {0, 1}, set()),
    ],
)
def test_recipes_reduce_when_their_frameworks_do(recipe, every_pass, once):
    plan = planned(Graph.parse(TRAINING), devices(2, 2), recipe=recipe, accumulate=3)
    assert {axis for _, axis in reductions(plan, "backward")} == every_pass
    assert {axis for _, axis in reductions(plan, "optimizer")} == once
    assert is_right(TRAINING, json.loads(plan.to_bytes()), order_seed=1)


def test_the_solver_holds_gradients_back_only_where_it_has_room():
    graph, options = mlp(rows=256, blocks=0, optimizer=False), {"accumulate": 8, "inputs": "local"}
    roomy = planned(graph, SLOW_LINKS, **options)
    every_pass = planned(graph, SLOW_LINKS, hold_gradients=False, **options)
    assert sums(roomy) == {("P",)}
    assert not reductions(every_pass, "optimizer")
    assert roomy.summary.step_time_s < 0.8 * every_pass.summary.step_time_s
    leanest = planned(graph, SLOW_LINKS, objective="memory", deep=False, **options)
    assert ("P",) not in sums(leanest)


def test_one_pass_has_no_such_choice():
    graph = mlp()

    def labels(**options):
        return [
            len(g.labels) for g in Space(graph, request(graph, devices(2, 2), **options)).groups
        ]

    assert labels() == labels(accumulate=2, hold_gradients=False, shard_state=False)
    assert labels() != labels(accumulate=2, shard_state=False)


def never_reduced(plan):
    plan["phases"].pop()


def delivered_unreduced(plan):
    start, _, deliver = plan["phases"][-1]["steps"][:3]
    deliver["value"] = start["source"]


def reduced_in_the_passes(plan):
    backward, optimizer = (phase["steps"] for phase in plan["phases"][-2:])
    backward += [optimizer.pop(0), optimizer.pop(0)]


def delivered_again(plan):
    steps = plan["phases"][-1]["steps"]
    steps.append(steps[2])


def forbidden(plan):
    plan["summary"]["request"]["options"]["hold_gradients"] = False


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (never_reduced, "held back and never reduced"),
        (delivered_unreduced, "not reduced from its sum"),
        (reduced_in_the_passes, "after the last pass"),
        (delivered_again, "delivered twice"),
        (forbidden, "may not rest"),
    ],
)
def test_the_verifier_rejects_a_wrong_reduction_of_a_held_sum(damage, words):
    graph = mlp(blocks=0, optimizer=False)
    content = json.loads(planned(graph, devices(2), recipe="ddp", accumulate=2).to_bytes())
    damage(content)
    with pytest.raises(InvalidPlanError, match=words):
        replay(graph, Plan.parse(content))
