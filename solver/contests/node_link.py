"""Reads recomputation problems: NetworkX node-link graphs, as Checkmate and Moccasin save them."""

import heapq
from graphlib import CycleError, TopologicalSorter
from typing import Any

from meshplan.schemas.errors import InputError
from meshplan.solver.contests.problems import RematGraph, RematNode
from meshplan.solver.engines import MOST_TOTAL_BYTES

COST_KEYS, SIZE_KEYS = ("cost_cpu", "duration"), ("cost_ram", "out_cost")
SOURCE_KEYS, TARGET_KEYS = ("source", "0"), ("target", "1")
MOST_COST = 1e30

NodeId = int | str


def is_node_link(content: object) -> bool:
    """Whether decoded JSON is meant to be such a graph, well formed or not."""
    return isinstance(content, dict) and "nodes" in content and "ops" not in content


def read_node_link(content: dict[str, Any]) -> RematGraph:
    if content.get("directed") is False:
        raise _bad("it is not directed", "Save a DiGraph, with links from inputs to their readers")
    nodes: dict[NodeId, dict[str, Any]] = {}
    for index, node in enumerate(_objects(content, "nodes")):
        name = node.get("id", index)
        if type(name) not in (int, str):
            raise _bad(f"nodes[{index}] has the id {name!r:.40}", "Use a whole number or a string")
        if nodes.setdefault(name, node) is not node:
            raise _bad(f"two nodes have the id {name!r:.40}", "Give each its own")
    if not nodes:
        raise _bad("it has no nodes", "Add at least one")

    inputs: dict[NodeId, dict[NodeId, None]] = {name: {} for name in nodes}
    key = "edges" if "edges" in content and "links" not in content else "links"
    for index, link in enumerate(_objects(content, key)):
        source, target = (_field(link, k, f"{key}[{index}]") for k in (SOURCE_KEYS, TARGET_KEYS))
        for name in (source, target):
            if type(name) not in (int, str) or name not in nodes:
                raise _bad(f"{key}[{index}] names {name!r:.40}", "Use the id of a node")
        inputs[target][source] = None

    place = {name: index for index, name in enumerate(_order(content.get("graph"), inputs))}
    graph = RematGraph(
        tuple(_node(name, nodes[name], tuple(place[n] for n in inputs[name])) for name in place)
    )
    if sum(node.size for node in graph.nodes) > MOST_TOTAL_BYTES:
        raise _bad("the sizes add up to over 2**60", "Use a larger unit")
    return graph


def _bad(cause: str, cure: str) -> InputError:
    return InputError(f"Bad node-link graph: {cause}. {cure}.")


def _objects(content: dict[str, Any], key: str) -> list[dict[str, Any]]:
    items = content.get(key)
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise _bad(f"{key!r} is not a list of objects", "Save it with networkx.node_link_data")
    return items


def _field(item: dict[str, Any], keys: tuple[str, str], place: str) -> Any:
    for key in keys:
        if key in item:
            return item[key]
    raise _bad(f"{place} has neither {keys[0]!r} nor {keys[1]!r}", "Give it one of them")


def _node(name: NodeId, fields: dict[str, Any], inputs: tuple[int, ...]) -> RematNode:
    place = f"node {name!r:.40}"
    cost, size = _field(fields, COST_KEYS, place), _field(fields, SIZE_KEYS, place)
    if type(cost) not in (int, float) or not 0 <= cost <= MOST_COST:
        raise _bad(f"{place} has the cost {cost!r:.40}", f"Write a number from 0 to {MOST_COST}")
    if type(size) not in (int, float) or not 0 <= size <= MOST_TOTAL_BYTES or size % 1:
        raise _bad(f"{place} has the size {size!r:.40}", "Write a whole number from 0 to 2**60")
    return RematNode(name, cost, int(size), inputs)


def _order(attributes: object, inputs: dict[NodeId, dict[NodeId, None]]) -> list[NodeId]:
    """The order that the file states, or else that of its nodes; but inputs come first."""
    listed = attributes.get("order") if isinstance(attributes, dict) else None
    if listed is None:
        listed = list(inputs)
    is_flat = isinstance(listed, list) and all(type(name) in (int, str) for name in listed)
    if not is_flat or len(listed) != len(inputs) or set(listed) != set(inputs):
        raise _bad("graph.order does not list each node's id once", "Mend it, or leave it out")

    sorter, place = TopologicalSorter(inputs), {name: index for index, name in enumerate(listed)}
    try:
        sorter.prepare()
    except CycleError as error:
        cause = f"node {error.args[1][0]!r:.40} depends on itself"
        raise _bad(cause, "Remove a link of that cycle") from None
    ready, order = list[int](), []
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, place[name])
        order.append(listed[heapq.heappop(ready)])
        sorter.done(order[-1])
    return order
