"""What a device holds beside a plan's tensors: its libraries, and its allocator's waste.

With expandable segments, PyTorch's allocator fails only if the pages that live tensors touch leave
no room. What is lost is the pages that are partly filled, at the ends of each run of tensors. How
many there are depends on the order of every allocation, so the allowance is one for all plans of a
graph. `benchmarks/allocator.py` holds it against a model of that allocator.
"""

from meshplan.schemas.devices import Allocator
from meshplan.schemas.graph import Graph, once_per_graph
from meshplan.schemas.request import Request
from meshplan.simulator.cost.frameworks import framework_bytes
from meshplan.simulator.cost.parallel.experts import expert_axes

MIB = 2**20
LOST_SHARE = 1 / 6
"""Of a page for each tensor that lasts, or of the tensor itself if that is smaller."""
MOST_LOST_SHARE = 1 / 32
"""Of the device's memory. A graph with more tensors than that cannot keep them all."""
_LARGEST_SMALL_BYTES, _SEGMENT_GRAIN_BYTES = MIB, 2 * MIB


def reserve_bytes(graph: Graph, request: Request) -> int:
    """The devices' reserve, and what allocator, communicators and framework need beyond it."""
    allocator = request.devices.allocator
    fixed_bytes = request.devices.reserve_bytes + framework_bytes(graph, request)
    if allocator is None:
        return fixed_bytes
    needed_bytes = allocator_bytes(graph, request, allocator)
    groups = len(request.mesh) + request.options.pipelined + (len(expert_axes(request.roles)) > 1)
    needed_bytes += allocator.communicator_bytes * groups
    return fixed_bytes + max(needed_bytes - allocator.included_bytes, 0)


def allocator_bytes(graph: Graph, request: Request, allocator: Allocator) -> int:
    """What the allocator holds beyond the tensors when its cache is empty, in whole MiB."""
    count, page_bytes = request.devices.count, allocator.page_bytes
    parameters = _parameter_sizes(graph)
    lasting = parameters + kept_sizes(graph) * request.options.in_flight
    lost_bytes = LOST_SHARE * sum(min(size / count, page_bytes) for size in lasting)
    lost_bytes = min(lost_bytes, MOST_LOST_SHARE * request.devices.memory_bytes)
    lost_bytes += sum(_stranded_bytes(size, page_bytes) for size in parameters) / count
    return allocator.workspace_bytes + int(-(-lost_bytes // MIB)) * MIB


@once_per_graph
def _parameter_sizes(graph: Graph) -> list[int]:
    return [tensor.size_bytes for tensor in graph.tensors if tensor.role == "parameter"]


@once_per_graph
def kept_sizes(graph: Graph) -> list[int]:
    """Of the forward results that backward reads."""
    base, writers, tensors = graph.base_of_view, graph.writer_of, graph.tensor_by_name
    read = {base.get(n, n) for op in graph.ops if op.phase == "backward" for n in op.inputs}
    kept = (name for name in read if name in writers and writers[name].phase == "forward")
    return sorted(tensors[name].size_bytes for name in kept)


def _stranded_bytes(size_bytes: int, page_bytes: int) -> int:
    """A parameter reaches the device before segments expand, so it lies in one of a fixed size."""
    if size_bytes <= _LARGEST_SMALL_BYTES:
        return 0
    if 2 * size_bytes < page_bytes:
        return page_bytes % size_bytes // (page_bytes // size_bytes)
    return -size_bytes % _SEGMENT_GRAIN_BYTES
