"""Bounds that hold on any mesh: each op and tensor is split evenly, and nothing is sent."""

from typing import NamedTuple

from meshplan.schemas.graph import GIVEN_ROLES, Graph, Op
from meshplan.schemas.request import Request
from meshplan.simulator.cost.prices import Prices
from meshplan.solver.engines import STATE_STEPS


class SetupBounds(NamedTuple):
    """No plan takes less time, or less memory."""

    step_time_s: float
    peak_bytes: float


def bounds(graph: Graph, request: Request) -> SetupBounds:
    count, passes = request.devices.count, graph.passes * request.options.passes
    prices = Prices(_as_one_device(request))
    base, ops = graph.base_of_view, [op for op in graph.ops if not op.view]
    time_s: dict[str, float] = {}
    for op in ops:
        if op.time_s is None:
            time_s[op.name] = prices.op(graph, op, ((),) * len(op.inputs + op.outputs)).time_s
        else:
            time_s[op.name] = op.time_s * request.devices.timed_op_factor / count
    in_passes = [op for op in ops if op.phase != "optimizer"]
    gradients = [tensor for tensor in graph.tensors if tensor.role == "gradient"]
    gradient_bytes = sum(tensor.size_bytes for tensor in gradients)
    standing_bytes = sum(t.size_bytes for t in graph.tensors if t.role in GIVEN_ROLES)
    pass_s = sum(time_s[op.name] for op in in_passes)
    if passes > 1:
        standing_bytes, gradient_bytes = standing_bytes + gradient_bytes, 0
        pass_s += sum(prices.accumulation_s(tensor, ()) for tensor in gradients)

    reserve_bytes = request.devices.reserve_bytes
    room_bytes = (request.memory_budget_bytes - reserve_bytes) * count - standing_bytes
    saved = {base.get(name, name) for op in ops if op.phase == "backward" for name in op.inputs}
    kept = [
        _Kept(time_s[op.name], sum(_size(graph, name) for name in op.outputs if name in saved))
        for op in ops
        if op.phase == "forward"
    ]
    optimizer_s = sum(time_s[op.name] for op in ops if op.phase == "optimizer")
    host, in_flight = (
        request.devices.host if request.may_offload else None,
        request.options.in_flight,
    )

    def step_s(room_bytes: float) -> float:
        again_s = _least_recompute_s(kept, room_bytes / in_flight)
        if host:  # A pass that is any faster has less time than this for a copy out and back.
            sent_bytes = count * host.bandwidth_bytes_per_s * (pass_s + again_s) / 2
            again_s = _least_recompute_s(kept, room_bytes / in_flight + sent_bytes)
        return passes * (pass_s + again_s) + optimizer_s

    least_s = step_s(room_bytes)
    if host and request.options.deep and not request.recipes:
        state_bytes = sum(tensor.size_bytes for tensor in graph.tensors if tensor.role == "state")
        resting_bytes = min(state_bytes, count * host.memory_bytes)
        staging_s = resting_bytes / STATE_STEPS / count / host.bandwidth_bytes_per_s
        least_s = min(least_s, step_s(room_bytes + resting_bytes) + staging_s)
        standing_bytes -= resting_bytes
    busiest_bytes = max([gradient_bytes, *(_operand_bytes(graph, op, base) for op in in_passes)])
    peak_bytes = reserve_bytes + (standing_bytes + busiest_bytes) / count
    return SetupBounds(least_s, peak_bytes)


class _Kept(NamedTuple):
    """A forward op, and the bytes of its results that backward reads."""

    time_s: float
    size_bytes: int


def _least_recompute_s(kept: list[_Kept], room_bytes: float) -> float:
    """The time to make again the cheapest bytes among those that do not fit."""
    excess_bytes, total_s = sum(each.size_bytes for each in kept) - room_bytes, 0.0
    for s_per_byte, size_bytes in sorted((time_s / size, size) for time_s, size in kept if size):
        total_s += s_per_byte * min(size_bytes, max(excess_bytes, 0))
        excess_bytes -= size_bytes
    return total_s


def _operand_bytes(graph: Graph, op: Op, base: dict[str, str]) -> int:
    """What must be in memory while the op runs, beside the given tensors."""
    read = {base.get(name, name): name for name in op.inputs}
    made = op.outputs[1:] if op.overwrites else op.outputs
    return sum(_size(graph, name) for name in made) + sum(
        min(_size(graph, owner), _size(graph, name))
        for owner, name in read.items()
        if graph.tensor_by_name[owner].role not in GIVEN_ROLES
    )


def _size(graph: Graph, name: str) -> int:
    return graph.tensor_by_name[name].size_bytes


def _as_one_device(request: Request) -> Request:
    """The request for one device that has the rates of all together."""
    devices, count = request.devices, request.devices.count
    together = {
        "levels": (),
        "flops_per_s": {dtype: rate * count for dtype, rate in devices.flops_per_s.items()},
        "tf32_flops_per_s": devices.tf32_flops_per_s and devices.tf32_flops_per_s * count,
        "memory_bandwidth_bytes_per_s": devices.memory_bandwidth_bytes_per_s * count,
    }
    options = request.options.model_copy(update={"mesh": ()})
    return request.model_copy(
        update={"devices": devices.model_copy(update=together), "options": options}
    )
