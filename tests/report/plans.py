"""Solved plans that several tests of reports read."""

from functools import cache

from meshplan.schemas.graph import Graph
from meshplan.solver import solve
from tests.schemas.examples import mlp_json
from tests.solver.graphs import devices, mlp, request

HOSTILE_NAMES = ("<script>alert(1)</script>", "=1+1", "[red]x")


def planned(graph, on=None, **options):
    summary, plan = solve(graph, request(graph, on, time_limit_s=5, **options), workers=1)
    assert plan is not None, summary
    return plan


@cache
def by_recipe(recipe, *mesh, **options):
    graph = mlp(blocks=4, cast=True)
    return graph, planned(graph, devices(*mesh), recipe=recipe, **options)


def named(name):
    """The example MLP, with this name for its title, an op, a scope and its largest tensor."""
    content = mlp_json() | {"title": name}
    content["ops"][0] |= {"name": name, "scope": name}
    for tensor in content["tensors"]:
        tensor["name"] = name if tensor["name"] == "h" else tensor["name"]
    for op in content["ops"]:
        for side in {"inputs", "outputs"} & op.keys():
            op[side] = [name if tensor == "h" else tensor for tensor in op[side]]
    return Graph.parse(content)
