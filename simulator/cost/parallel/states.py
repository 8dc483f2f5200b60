"""ZeRO-1: a parameter whose optimizer state is sharded further than it is itself.

Its gradient is delivered as the state lies. The optimizer's ops update each rank's own shard of the
parameter in place, and the last of them gathers the shards again.
"""

from collections.abc import Mapping

from meshplan.schemas.graph import Graph, once_per_graph
from meshplan.schemas.layout import REPLICATED, Layout
from meshplan.schemas.rule import Shape
from meshplan.simulator.cost.collectives import Hop, hop_between
from meshplan.simulator.cost.layouts import Mesh, can_rest


@once_per_graph
def first_states(graph: Graph) -> Mapping[str, str]:
    """For each parameter that has state of its own shape, the first such state."""
    tensors = graph.tensor_by_name
    return {
        state.state_of: state.name
        for state in reversed(graph.tensors)
        if state.state_of and state.shape == tensors[state.state_of].shape
    }


@once_per_graph
def last_updates(graph: Graph) -> Mapping[str, str]:
    """For each tensor that the optimizer updates, the last op that does."""
    ops = (op for op in graph.ordered_ops if op.phase == "optimizer")
    return {op.inputs[slot]: op.name for op in ops for slot in op.updates}


def regathering(state: Layout, parameter: Layout, shape: Shape, mesh: Mesh) -> list[Hop] | None:
    """The gathers from the state's layout to the parameter's; None if the state may not lie so."""
    if not can_rest(state, shape, mesh):
        return None
    hops, layout = [], state
    for axis in reversed(range(len(mesh))):
        if layout[axis] != parameter[axis]:
            hop = hop_between(layout, (*layout[:axis], REPLICATED, *layout[axis + 1 :]), mesh)
            if hop is None or parameter[axis] != REPLICATED:
                return None
            hops.append(hop)
            layout = hop.after
    return hops
