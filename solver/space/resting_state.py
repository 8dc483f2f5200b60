"""Which of the optimizer's state rests on the host, where nothing fits otherwise."""

from collections import defaultdict

from meshplan.schemas.graph import Tensor
from meshplan.simulator.cost.host import HostPrices
from meshplan.simulator.cost.layouts import local_bytes
from meshplan.solver.space.flow import OPTIMIZER, Flow
from meshplan.solver.space.groups import Groups, Port


def state_on_host(
    flow: Flow, grouping: Groups, host: HostPrices | None, share: float
) -> frozenset[str]:
    """The state of the first parameters, up to that share of it all or until the host is full."""
    if not (host and share):
        return frozenset()
    states = _movable(flow, grouping)
    left_bytes = share * sum(tensor.size_bytes for own in states for tensor, _ in own)
    room_bytes, chosen = host.memory_bytes, set[str]()
    for own in states:
        held_bytes = sum(
            host.held_bytes(min(local_bytes(tensor, at, grouping.mesh) for at in port.layouts))
            for tensor, port in own
        )
        if left_bytes > 0 and held_bytes <= room_bytes:
            chosen.update(tensor.name for tensor, _ in own)
            left_bytes -= sum(tensor.size_bytes for tensor, _ in own)
            room_bytes -= held_bytes
    return frozenset(chosen)


def _movable(flow: Flow, grouping: Groups) -> list[list[tuple[Tensor, Port]]]:
    """Each parameter's state of its own shape, if only the optimizer reads that, and as it lies."""
    tensors, needed_here = flow.graph.tensor_by_name, set[str | None]()
    for read in flow.reads:
        is_needed = read.node.op and read.node.op.attributes.get("needs_state")
        is_plain = read.node.phase == OPTIMIZER and not (read.views or is_needed)
        lies, wanted = grouping.rests[read.buffer], grouping.wants[read]
        if not (is_plain and (lies is wanted or len({*lies.layouts, *wanted.layouts}) == 1)):
            state = read.buffer.tensor
            if state.state_of and state.shape == tensors[state.state_of].shape:
                needed_here.add(state.state_of)
    states: defaultdict[str, list[tuple[Tensor, Port]]] = defaultdict(list)
    for buffer in flow.given:
        owner = buffer.tensor.state_of
        if owner and owner not in needed_here and buffer.tensor.shape == tensors[owner].shape:
            states[owner].append((buffer.tensor, grouping.rests[buffer]))
    return list(states.values())
