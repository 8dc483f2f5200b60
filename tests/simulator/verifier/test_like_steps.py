"""The verifier judges like steps once, and still finds a fault in any one of them."""

import json
from functools import cache

import pytest

from meshplan.schemas.errors import InvalidPlanError
from meshplan.schemas.plan import Plan
from meshplan.simulator import verify
from meshplan.solver import solve
from tests.solver.graphs import devices, mlp, request

BLOCKS = 4


@cache
def sharded():
    graph = mlp(blocks=BLOCKS)
    return graph, solve(graph, request(graph, devices(2), recipe="fsdp/none")).plan.to_bytes()


def steps_in(graph, content, block, kind):
    """The block's first forward op of that kind, and all steps of forward."""
    steps = content["phases"][0]["steps"]
    name = next(op.name for op in graph.ops if (op.scope, op.kind) == (f"layers.{block}", kind))
    return next(step for step in steps if step.get("op") == name), steps


def other_layout(graph, content, block):
    run, _ = steps_in(graph, content, block, "act")
    content["values"][run["outputs"][0]]["layout"] = ["S1"]


def other_size(graph, content, block):
    run, _ = steps_in(graph, content, block, "act")
    content["values"][run["outputs"][0]]["size_bytes"] -= 4


def other_tensor(graph, content, block):
    run, _ = steps_in(graph, content, block, "act")
    twin, _ = steps_in(graph, content, (block + 1) % BLOCKS, "act")
    content["values"][run["outputs"][0]] = content["values"][twin["outputs"][0]]


def other_variant(graph, content, block):
    steps_in(graph, content, block, "mm")[0]["pieces"] = 2


def other_collective(graph, content, block):
    run, steps = steps_in(graph, content, block, "mm")
    gather = next(s for s in steps if s["do"] == "start" and s["target"] == run["inputs"][1])
    gather["collectives"][0]["kind"] = "all_reduce"


@pytest.mark.parametrize("block", [0, BLOCKS - 1])
@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (other_layout, "illegal_strategy"),
        (other_size, "value_size"),
        (other_tensor, "wrong_tensor"),
        (other_variant, "unknown_variant"),
        (other_collective, "illegal_collective"),
    ],
)
def test_a_fault_in_one_block_is_found_whether_or_not_its_like_has_passed(damage, code, block):
    graph, plan_json = sharded()
    content = json.loads(plan_json)
    damage(graph, content, block)
    with pytest.raises(InvalidPlanError) as raised:
        verify(graph, Plan.parse(content))
    assert raised.value.code == code
