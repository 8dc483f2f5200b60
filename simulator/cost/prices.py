"""The cost model: the time and the scratch memory of an op and of a reshard."""

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

from meshplan.schemas.graph import DType, Graph, Op, Tensor, Variant
from meshplan.schemas.layout import Layout
from meshplan.schemas.request import Request
from meshplan.simulator.cost.collectives import Hop
from meshplan.simulator.cost.dense import (
    attention_of,
    diagonal_flops,
    is_dense,
    matmul_of,
    matmul_padding,
)
from meshplan.simulator.cost.fusion import Touched, touched_operands
from meshplan.simulator.cost.layouts import Mesh, local_bytes, local_shape
from meshplan.simulator.cost.network import link_of
from meshplan.simulator.cost.strategies import Strategy, work_share

# A bucket is full when its bytes take this many times its latency: more would gain under 5%.
BUCKET_LATENCIES = 20


class OpPrice(NamedTuple):
    """What one run of an op costs the busiest rank."""

    time_s: float
    workspace_bytes: int


class ReshardPrice(NamedTuple):
    """What a change of layout costs. `local_s` is packing and launching, which nothing hides.

    `wire_s` is per mesh axis, and `latency_s` is the part of it that a bucket pays only once.
    """

    local_s: float
    wire_s: tuple[float, ...]
    scratch_bytes: int
    latency_s: tuple[float, ...]
    payload_bytes: int

    @property
    def total_s(self) -> float:
        return self.local_s + sum(self.wire_s)


class Prices:
    """The cost model for one request's devices and mesh."""

    def __init__(self, request: Request) -> None:
        self.devices = request.devices
        self.mesh: Mesh = request.mesh
        self.links = [link_of(self.devices, self.mesh, axis) for axis in range(len(self.mesh))]
        self.full_bucket_bytes = max(
            (
                int(BUCKET_LATENCIES * ranks * link.latency_s * link.bandwidth_bytes_per_s)
                for ranks, link in zip(self.mesh, self.links, strict=True)
            ),
            default=0,
        )
        self._bucketed = {"slice", *request.options.bucketed}
        self._like_ops: dict[Hashable, OpPrice] = {}
        self._is_fused = request.options.fused
        self._fusions: dict[str, dict[str, Touched]] = {}

    def may_share_bucket(self, hops: Sequence[Hop]) -> bool:
        kinds = {hop.kind for hop in hops}
        return kinds <= self._bucketed and kinds != {"slice"}

    def least_wire_s(self, hops: Sequence[Hop], price: ReshardPrice) -> tuple[float, ...]:
        """A background copy's traffic if it pays only its share of a full bucket's latency."""
        if not self.may_share_bucket(hops) or price.payload_bytes >= self.full_bucket_bytes:
            return price.wire_s
        saved = 1 - price.payload_bytes / self.full_bucket_bytes
        return tuple(w - saved * s for w, s in zip(price.wire_s, price.latency_s, strict=True))

    def likeness(self, graph: Graph, op: Op) -> Hashable:
        """All that an op's price depends on, beside its strategy."""
        return graph.first_alike[op.name].name, attention_of(op), self._touched(graph, op)

    def op(
        self, graph: Graph, op: Op, strategy: Strategy, variant: Variant | None = None
    ) -> OpPrice:
        if op.view:
            return OpPrice(0.0, 0)
        if variant:
            return self._in_pieces(graph, op, strategy, variant)
        key = (graph.hash, self.likeness(graph, op), strategy)
        if (price := self._like_ops.get(key)) is None:
            price = self._like_ops[key] = self._op(graph, op, strategy)
        return price

    def _in_pieces(self, graph: Graph, op: Op, strategy: Strategy, variant: Variant) -> OpPrice:
        share, names = work_share(strategy, self.mesh), op.inputs + op.outputs
        reread_bytes = sum(
            local_bytes(graph.tensor_by_name[names[index]], strategy[index], self.mesh)
            for index in variant.rereads
        )
        time_s = variant.pieces * variant.kernels * self.devices.launch_s
        time_s += variant.flops * share / rate_of(self.devices.flops_per_s, graph, op)
        time_s += self._stream_s(variant.moved_bytes * share + (variant.pieces - 1) * reread_bytes)
        return OpPrice(time_s, math.ceil(variant.workspace_bytes * share))

    def _op(self, graph: Graph, op: Op, strategy: Strategy) -> OpPrice:
        tensors = [graph.tensor_by_name[name] for name in op.inputs + op.outputs]
        share = work_share(strategy, self.mesh)
        workspace_bytes = math.ceil(op.workspace_bytes * share)
        if op.time_s is not None:
            return OpPrice(op.time_s * share, workspace_bytes)
        sizes = [local_bytes(t, at, self.mesh) for t, at in zip(tensors, strategy, strict=True)]
        if op.moved_bytes is None:
            moved_bytes = float(sum(sizes) + sum(sizes[index] for index in op.updates))
        else:
            moved_bytes = op.moved_bytes * share
        launch_s = self.devices.launch_s
        if (touched := self._touched(graph, op)) is not None:
            moved_bytes = min(moved_bytes, sum(compress(sizes, touched)))
            launch_s *= any(touched[len(op.inputs) :])
        flops = self._issued_flops(graph, op, strategy, share)
        compute_s = flops / rate_of(self.devices.flops_per_s, graph, op)
        shorter_s, longer_s = sorted((compute_s, self._stream_s(moved_bytes)))
        busy_s = longer_s + self.devices.unhidden_share * shorter_s
        return OpPrice(launch_s + busy_s, workspace_bytes)

    def _issued_flops(self, graph: Graph, op: Op, strategy: Strategy, share: float) -> float:
        """The FLOPs of a large matmul that would keep the busiest rank's units busy as long."""
        flops, tile = op.flops * share, self.devices.matmul_tile
        if attention := attention_of(op):
            query = local_shape(graph.tensor_by_name[op.inputs[0]].shape, strategy[0], self.mesh)
            flops += diagonal_flops(attention, query, tile)
            return flops / self.devices.attention_efficiency
        # A product with a vector is streamed, not tiled.
        if tile > 1 and is_dense(graph, op) and (matmul := matmul_of(graph.rule_of(op))):
            result = local_shape(graph.tensor_by_name[op.outputs[0]].shape, strategy[-1], self.mesh)
            return flops * matmul_padding(matmul, result, tile)
        return flops

    def _touched(self, graph: Graph, op: Op) -> Touched | None:
        if not self._is_fused:
            return None
        if graph.hash not in self._fusions:
            self._fusions[graph.hash] = touched_operands(graph)
        return self._fusions[graph.hash].get(op.name)

    def accumulation_s(self, gradient: Tensor, layout: Layout) -> float:
        """The time to add one pass's gradient to the standing sum."""
        return self.devices.launch_s + self._stream_s(3 * local_bytes(gradient, layout, self.mesh))

    def reshard(self, tensor: Tensor, hops: Sequence[Hop]) -> ReshardPrice:
        """The price of a change of layout. Scratch is what its worst hop holds beside both ends."""
        local_s, wire_s, scratch_bytes = 0.0, [0.0] * len(self.mesh), 0
        latency_s, largest, previous = [0.0] * len(self.mesh), 0, 0
        for index, hop in enumerate(hops):
            is_last = index == len(hops) - 1
            if hop.kind == "slice" and not is_last and hops[index + 1].kind == "slice":
                continue  # Slices in a row are one copy.
            before = local_bytes(tensor, hop.before, self.mesh)
            after = local_bytes(tensor, hop.after, self.mesh)
            ranks = self.mesh[hop.axis]
            # Ranks exchange equal, contiguous pieces, so the data passes through a staging buffer.
            match hop.kind:
                case "all_gather":
                    payload, rounds, stagings = before * ranks, 1, 1
                case "reduce_scatter":
                    payload, rounds, stagings = after * ranks, 1, 1
                case "all_to_all":
                    payload, rounds, stagings = self._padded_bytes(tensor, hop), 1, 2
                case "all_reduce":
                    payload, rounds, stagings = after, 2, 0
                case _:
                    payload, rounds, stagings = after, 0, 0
            link = self.links[hop.axis]
            is_direct = hop.kind == "all_to_all"
            bandwidth = link.all_to_all_bytes_per_s if is_direct else link.bandwidth_bytes_per_s
            ring_step_s = link.latency_s + payload / ranks / bandwidth
            wire_s[hop.axis] += rounds * (ranks - 1) * ring_step_s
            latency_s[hop.axis] += rounds * (ranks - 1) * link.latency_s
            largest = max(largest, payload)
            local_s += self.devices.launch_s + self._stream_s(2 * payload * max(stagings, 1))
            held = previous + stagings * payload + (0 if is_last else after)
            previous = after
            # The other two work in the buffers that they are given.
            is_staged = hop.kind in ("all_gather", "reduce_scatter")
            library = math.ceil(self.devices.collective_workspace * payload) if is_staged else 0
            scratch_bytes = max(scratch_bytes, held + library)
        return ReshardPrice(local_s, tuple(wire_s), scratch_bytes, tuple(latency_s), largest)

    def _padded_bytes(self, tensor: Tensor, hop: Hop) -> int:
        """An all-to-all's buffer: a piece per rank, cut by both the old and the new shard."""
        ranks = self.mesh[hop.axis]
        both = (*hop.before, hop.after[hop.axis])
        return local_bytes(tensor, both, (*self.mesh, ranks)) * ranks

    def _stream_s(self, size_bytes: float) -> float:
        return size_bytes / self.devices.memory_bandwidth_bytes_per_s


def phase_time_s(busy_s: float, traffic_s: Sequence[float]) -> float:
    """A phase's time: that of its compute and blocking collectives, or of its busiest axis."""
    return max([busy_s, *traffic_s])


def rate_of(flops_per_s: Mapping[DType, float], graph: Graph, op: Op) -> float:
    """The rate for the dtype of the op's first operand; the lowest, if that is not listed."""
    operands = op.inputs + op.outputs
    rate = flops_per_s.get(graph.tensor_by_name[operands[0]].dtype) if operands else None
    return rate or min(flops_per_s.values())


def weight_tensors(graph: Graph) -> set[str]:
    """The parameters, and what the forward pass makes of parameters alone, such as casts."""
    weights = {tensor.name for tensor in graph.tensors if tensor.role == "parameter"}
    for op in graph.ordered_ops:
        is_plain = op.phase == "forward" and not (op.random or op.impure or op.updates)
        if op.inputs and (is_plain or op.view) and weights.issuperset(op.inputs):
            weights.update(op.outputs)
    return weights
