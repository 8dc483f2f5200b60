"""Ops that draw a forward op's random numbers again from its seeds, as attention's backward does.

Seeds give the same numbers only on the same shard, so both ops must split their work alike.
"""

from collections.abc import Sequence
from itertools import dropwhile
from typing import NamedTuple

from meshplan.schemas.graph import Graph, Op, once_per_graph
from meshplan.schemas.layout import REPLICATED
from meshplan.simulator.cost.strategies import AxisStrategy, Strategy


class Redraw(NamedTuple):
    """An op, `again`, that reads the seeds of `first`. `shared` pairs their common operands.

    Without shared operands nothing says that two splits are alike, so neither op may be split.
    """

    first: Op
    again: Op
    shared: tuple[tuple[int, int], ...]

    def agrees(self, first: Strategy, again: Strategy) -> bool:
        axes = zip(zip(*first, strict=True), zip(*again, strict=True), strict=True)
        return all(self.agrees_on_axis(*pair) for pair in axes)

    def agrees_on_axis(self, first: AxisStrategy, again: AxisStrategy) -> bool:
        if all(placement == REPLICATED for placement in first + again):
            return True
        is_alike = all(first[here] == again[there] for here, there in self.shared)
        return is_alike and any(first[here] != REPLICATED for here, _ in self.shared)


@once_per_graph
def redraws(graph: Graph) -> Sequence[Redraw]:
    """The ops that read seeds: a random op's integer results smaller than its first, a float."""
    tensors = graph.tensor_by_name
    origins: dict[str, tuple[Op, str]] = {}
    found = []
    for op in dropwhile(lambda op: not op.random, graph.ordered_ops):
        read = {name: origins[name] for name in op.inputs if name in origins}
        if read and len(op.inputs) == 1 and all(_is_integer(graph, name) for name in op.outputs):
            origins |= dict.fromkeys(op.outputs, read[op.inputs[0]])  # A view or a copy of seeds.
        elif read and op.phase == "backward":
            firsts = {first.name: first for first, _ in read.values()}.values()
            seeds = {name: seed for name, (_, seed) in read.items()}
            for first in firsts:
                shared = _shared(graph, first, op, seeds) if len(firsts) == 1 else ()
                found.append(Redraw(first, op, shared))
        if op.random and op.phase == "forward" and op.outputs:
            result = tensors[op.outputs[0]]
            for name in op.outputs[1:] if "float" in result.dtype else ():
                if _is_integer(graph, name) and tensors[name].elements < result.elements:
                    origins[name] = (op, name)
    return found


def _is_integer(graph: Graph, name: str) -> bool:
    return "int" in graph.tensor_by_name[name].dtype


def _shared(
    graph: Graph, first: Op, again: Op, seeds: dict[str, str]
) -> tuple[tuple[int, int], ...]:
    """The places of the operands that two ops share. `seeds` names the origin of each seed."""
    if graph.shapes(tuple(seeds)) != graph.shapes(tuple(seeds.values())):
        return ()
    places = {name: place for place, name in enumerate(first.inputs + first.outputs)}
    names = (seeds.get(name, name) for name in again.inputs)
    return tuple((places[name], place) for place, name in enumerate(names) if name in places)
