"""The prices of the host's memory, and of copies over the link to it."""

from collections.abc import Iterable, Sequence

from meshplan.schemas.devices import Devices
from meshplan.schemas.graph import Graph, Op
from meshplan.schemas.plan import Plan


class HostPrices:
    """The host as one device sees it. `target` is a graph's."""

    def __init__(self, devices: Devices, target: str) -> None:
        assert devices.host is not None
        self._devices, self._is_pinned = devices, target == "cuda"
        self.memory_bytes = devices.host.memory_bytes
        self.bytes_per_s = devices.host.bandwidth_bytes_per_s

    def link_s(self, size_bytes: int) -> float:
        return size_bytes / self.bytes_per_s

    def local_s(self, size_bytes: int) -> float:
        """What a background copy takes from compute: its launch, and its use of the memory bus."""
        return self._devices.launch_s + size_bytes / self._devices.memory_bandwidth_bytes_per_s

    def staging_s(self, size_bytes: int, is_updated: bool) -> float:
        """The time to fetch a tensor that rests on the host for one op, and to put it back."""
        return (1 + is_updated) * (self._devices.launch_s + self.link_s(size_bytes))

    def held_bytes(self, size_bytes: int) -> int:
        """What a tensor takes there. PyTorch rounds pinned memory up to a power of two."""
        return 1 << (size_bytes - 1).bit_length() if self._is_pinned and size_bytes else size_bytes


def lone_updates(graph: Graph, on_host: Iterable[str]) -> dict[str, str]:
    """The optimizer's ops on the parameters with this state, each with its parameter.

    Such a parameter is stepped alone, so a foreach kernel's temporaries for it last no longer.
    """
    tensors = graph.tensor_by_name
    owners = {tensors[name].state_of for name in on_host if name in tensors}
    updates = (op for op in (graph.ops if owners else ()) if op.phase == "optimizer" and op.updates)
    return {op.name: own for op in updates if (own := op.inputs[op.updates[0]]) in owners}


def in_turns(graph: Graph, order: Sequence[Op], on_host: Iterable[str]) -> Sequence[Op]:
    """The order, with the `lone_updates` of each parameter together at the first of them."""
    if not (parameters := lone_updates(graph, on_host)):
        return order
    turns: dict[str | int, list[Op]] = {}
    for place, op in enumerate(order):
        turns.setdefault(parameters.get(op.name, place), []).append(op)
    found = [op for turn in turns.values() for op in turn]
    return order if all(new is old for new, old in zip(found, order, strict=True)) else found


def given_on_host(plan: Plan) -> list[str]:
    """The tensors that rest on the host. The plan need not have been verified."""
    values = plan.values
    return [name for name, at in plan.given.items() if at < len(values) and values[at].on_host]
