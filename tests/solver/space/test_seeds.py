"""An op that draws another's random numbers again must see the same shards."""

import json

import pytest

from meshplan import InputError, InvalidPlanError
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Plan, Run
from meshplan.simulator.seeds import redraws
from meshplan.simulator.verifier.replay import replay
from meshplan.solver.space.space import Space
from tests.simulator.test_released import FOLDER
from tests.solver.graphs import Builder, devices, request
from tests.solver.search.test_search import planned, steps

TWO = devices(2)
APART = [{"tensor": "y", "layout": ["S0"]}, {"tensor": "dx", "layout": ["S1"]}]


def attention(random=True, seed_dims="b h", seed_dtype="int64", is_copied=False):
    """Backward reads the forward's input and, where it has dropout, its seeds."""
    build, shape = Builder(), [4, 4, 8]
    x = build.tensor(shape, "input", "x", batch_dim=0)
    y, dx = build.tensor(shape, "output", "y"), build.tensor(shape, "output", "dx")
    seeds = build.tensor([4, 4] if seed_dims else [], name="seeds", dtype=seed_dtype)
    build.ops.append(
        {"name": "first", "kind": "attend", "inputs": [x], "outputs": [y, seeds], "flops": 1e6,
         "rule": f"b h _ -> b h _, {seed_dims}", "random": random}
    )  # fmt: skip
    if is_copied:
        seeds = build.op("clone", [seeds], [4, 4], "b h -> b h")
        build.tensors[seeds]["dtype"] = seed_dtype
    build.ops.append(
        {"name": "again", "kind": "attend_backward", "inputs": [x, seeds], "outputs": [dx],
         "rule": f"b h _, {seed_dims} -> b h _", "phase": "backward", "flops": 1e6}
    )  # fmt: skip
    return build.graph()


def result_layouts(plan):
    return {step.op: plan.values[step.outputs[0]].layout for step in steps(plan, Run)}


def moved_to(graph, plan):
    """The plan's steps, offered for a graph that differs only in what is random."""
    return Plan.from_bytes(
        plan.to_bytes().replace(*(h.encode() for h in (plan.request.graph_hash, graph.hash)))
    )


@pytest.mark.parametrize("is_copied", [False, True])
def test_neither_solver_nor_verifier_lets_backward_be_split_otherwise(is_copied):
    graph = attention(is_copied=is_copied)
    with pytest.raises(InputError, match="'again' must draw the random numbers of op 'first'"):
        planned(graph, TWO, pins=APART)
    without_dropout = planned(attention(random=False, is_copied=is_copied), TWO, pins=APART)
    with pytest.raises(InvalidPlanError, match="must be split as that op is"):
        replay(graph, moved_to(graph, without_dropout))


@pytest.mark.parametrize("pin", APART)
def test_a_pin_on_either_op_splits_both(pin):
    layouts = result_layouts(planned(attention(), TWO, pins=[pin]))
    assert layouts["first"] == layouts["again"] == tuple(pin["layout"])


def test_seeds_that_cannot_be_split_leave_both_ops_whole():
    assert set(result_layouts(planned(attention(seed_dims=""), TWO)).values()) == {("R",)}


def test_a_stored_mask_may_be_read_in_any_layout():
    layouts = result_layouts(planned(attention(seed_dtype="bool"), TWO, pins=APART))
    assert (layouts["first"], layouts["again"]) == (("S0",), ("S1",))


def test_a_random_op_is_recomputed_only_in_the_layouts_of_its_first_run():
    def graph_of(random):
        build = Builder()
        noisy = build.pointwise("noise", [build.input(4, 4)], random=random)
        build.tensors[build.pointwise("use", [noisy], "backward")]["role"] = "output"
        return build.graph()

    plain, graph = graph_of(False), graph_of(True)
    pins = [{"kind": "*", "layout": ["R"]}]
    content = json.loads(planned(plain, TWO, pins=pins).to_bytes())
    del content["summary"]["request"]["options"]["pins"], content["arena"]
    source, cut = content["given"]["t0"], len(content["values"])
    content["values"] += [{"tensor": t, "layout": ["S0"], "size_bytes": 32} for t in ("t0", "t1")]
    slicing = [{"kind": "slice", "axis": 0, "layout": ["S0"]}]
    content["phases"][1]["steps"] += [
        {"do": "start", "source": source, "target": cut, "collectives": slicing},
        {"do": "wait", "target": cut},
        {"do": "recompute", "op": "noise0", "inputs": [cut], "outputs": [cut + 1]},
    ]
    replay(plain, Plan.parse(content))
    with pytest.raises(InvalidPlanError, match="must repeat in its first layouts"):
        replay(graph, moved_to(graph, Plan.parse(content)))


def test_a_released_graph_of_attention_with_dropout_is_protected():
    graph = Graph.load(FOLDER / "dropout.graph.json.gz")
    found = redraws(graph)
    assert graph.hash.startswith("df67b8d636af")
    assert [redraw.again.kind for redraw in found] == [f"{r.first.kind}_backward" for r in found]
    assert len(found) == 2
    space = Space(graph, request(graph, devices(2, 2)))
    of = {node.op.name: space.grouping.assignment[node] for node in space.flow.nodes if node.op}
    for redraw in found:
        first, again = of[redraw.first.name], of[redraw.again.name]
        assert first.group is again.group
        assert len({strategy[0] for strategy in first.strategies}) >= 9
        assert all(map(redraw.agrees, first.strategies, again.strategies))
