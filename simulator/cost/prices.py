"""The cost model: the time and the scratch memory of an op and of a reshard."""

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

from meshplan.schemas.graph import DTYPE_BYTES, PHASES, Graph, Op, Tensor, Variant, once_per_graph
from meshplan.schemas.layout import Layout
from meshplan.schemas.request import Request
from meshplan.simulator.cost.collectives import Hop
from meshplan.simulator.cost.dense import Attention, attention_of, diagonal_flops
from meshplan.simulator.cost.fusion import Touched, touched_operands
from meshplan.simulator.cost.kernels import MATMULS, KernelRates
from meshplan.simulator.cost.layouts import Mesh, local_bytes, local_shape
from meshplan.simulator.cost.network import axes_by_level, link_of
from meshplan.simulator.cost.parallel import experts
from meshplan.simulator.cost.parallel.context import SEQUENCE_DIM, pieces_by_rank, sequence_cuts
from meshplan.simulator.cost.parallel.states import regathering
from meshplan.simulator.cost.strategies import (
    Strategy,
    exchanging_axes,
    sharding_of,
    sharing_axes,
    work_share,
)

# A bucket is full when its bytes take this many times its latency: more would gain under 5%.
BUCKET_LATENCIES = 20
# The kernels that run one piece of a split attention, and merge it with the others.
MERGE_KERNELS = 6


class OpPrice(NamedTuple):
    """What one run of an op costs the busiest rank, and the kernels that its host issues.

    `wire_s` is the part of the time for which it waits for an exchange of its own.
    """

    time_s: float
    workspace_bytes: int
    launches: int = 1
    wire_s: float = 0.0

    def plus(self, other: "OpPrice") -> "OpPrice":
        return OpPrice._make(mine + theirs for mine, theirs in zip(self, other, strict=True))


class ReshardPrice(NamedTuple):
    """What a change of layout costs. `local_s` is packing and launching, which nothing hides.

    `wire_s` is per mesh axis, and `latency_s` is the part of it that a bucket pays only once.
    """

    local_s: float
    wire_s: tuple[float, ...]
    scratch_bytes: int
    latency_s: tuple[float, ...]
    payload_bytes: int
    launches: int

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
        own_s = self.devices.dispatch_s
        self.dispatch_s = request.runtime.kernels.dispatch_s if own_s is None else own_s
        self._rates, self._roles = KernelRates(request), request.roles
        queues = request.runtime.queues
        own_axes = [[axis] for axis in range(len(self.mesh))]
        self._sharers = own_axes if queues == "axis" else axes_by_level(self.devices, self.mesh)
        # With one link, its queue already holds all that the stream's would.
        self._has_stream = queues == "stream" and len(self._sharers) > 1
        self._bucketed = {"slice", *request.options.bucketed}
        self._like_ops: dict[Hashable, OpPrice] = {}
        self._is_fused = request.options.fused
        self._fusions: dict[str, dict[str, Touched]] = {}
        self._sums_in_matmul = request.runtime.kernels.sums_in_matmul
        self._traffic = traffic = request.runtime.traffic
        by_role = {"tensor": traffic.hidden_tensor, "context": traffic.hidden_context}
        none = [0.0] * len(self.mesh)
        in_passes = [by_role.get(role.dense, 0.0) for role in self._roles] or none
        in_step = [traffic.hidden_state] * len(self.mesh)
        # By phase and axis, the share of a blocking collective's bytes that other work hides.
        self.hidden = [in_passes, in_passes, in_step] if request.options.overlap else [none] * 3
        # By phase, the share of its latency that it pays: none, if all state lies in one buffer.
        self.waited = [1.0, 1.0, float(traffic.is_staged)]

    def blocking(self, price: ReshardPrice, phase: int) -> ReshardPrice:
        """What is left of a reshard's price if it blocks in the phase of this number."""
        axes = zip(price.wire_s, price.latency_s, self.hidden[phase], strict=True)
        wire_s = [
            own_s - share * (own_s - latency_s) - (1 - self.waited[phase]) * latency_s
            for own_s, latency_s, share in axes
        ]
        return price._replace(wire_s=tuple(wire_s))

    def queues_s(self, traffic_s: Sequence[float], background_s: float) -> list[float]:
        """The load of each queue that collectives wait in: the links, then a shared stream.

        `traffic_s` is all traffic by axis, and `background_s` the part of it that does not block.
        """
        links_s = [sum([traffic_s[axis] for axis in axes]) for axes in self._sharers]
        return links_s + [background_s] * self._has_stream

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
        alike, row_dims = graph.first_alike[op.name].name, self._rates.row_dims(graph, op)
        return alike, attention_of(op), self._touched(graph, op), row_dims

    def kinds(self, graph: Graph) -> Mapping[str, int]:
        """A number for each op, by name. Those of one `likeness` have one number."""
        known, setting = _known_kinds(graph), (self._is_fused, self._rates.counts_alignment)
        if setting not in known:
            known[setting] = self._kinds(graph)
        return known[setting]

    def _kinds(self, graph: Graph) -> dict[str, int]:
        varies = graph.per_op(_likeness_varies)
        numbers: dict[Hashable, int] = {}
        return {
            name: numbers.setdefault(
                self.likeness(graph, graph.op_by_name[name])
                if self._is_fused or varies[name]
                else id(first),
                len(numbers),
            )
            for name, first in graph.first_alike.items()
        }

    def op(
        self, graph: Graph, op: Op, strategy: Strategy, variant: Variant | None = None
    ) -> OpPrice:
        if op.view:
            return OpPrice(0.0, 0, 0)
        if variant:
            return self._in_pieces(graph, op, strategy, variant)
        key = (graph.hash, self.likeness(graph, op), strategy)
        if (price := self._like_ops.get(key)) is None:
            price = self._op(graph, op, strategy)
            if (attention := attention_of(op)) and sequence_cuts(strategy[0]):
                price = self._on_own_queries(graph, op, strategy, attention, price)
            elif op.kind in (experts.DISPATCH, experts.COMBINE, *experts.MATRICES):
                price = self._with_exchange(graph, op, strategy, price)
            self._like_ops[key] = price
        return price

    def regathering(self, parameter: Tensor, state: Layout, resting: Layout) -> OpPrice:
        """What ZeRO-1 adds to a step: to move a parameter's shard aside and back, and to gather."""
        if not (hops := regathering(state, resting, parameter.shape, self.mesh)):
            return OpPrice(0.0, 0, 0)
        gather, size_bytes = self.reshard(parameter, hops), local_bytes(parameter, state, self.mesh)
        gather = self.blocking(gather, PHASES.index("optimizer"))
        if not self._traffic.is_staged:
            return OpPrice(gather.total_s, gather.scratch_bytes, gather.launches)
        moving_s = 3 * (self.devices.launch_s + self._stream_s(2 * size_bytes))
        return OpPrice(
            moving_s + gather.total_s, size_bytes + gather.scratch_bytes, 3 + gather.launches
        )

    def _on_own_queries(
        self, graph: Graph, op: Op, strategy: Strategy, attention: Attention, even: OpPrice
    ) -> OpPrice:
        """Attention split by its queries. If it is causal, it runs in pieces that are merged."""
        names = op.inputs + op.outputs
        tensors = [graph.tensor_by_name[name] for name in names]
        first = tensors[0]
        rows, length = local_shape(first.shape, strategy[0], self.mesh), first.shape[SEQUENCE_DIM]
        own_share = rows[SEQUENCE_DIM] / length
        if not attention.is_causal:
            return even._replace(workspace_bytes=math.ceil(even.workspace_bytes / own_share))
        by_rank = pieces_by_rank(length, strategy[0], self.mesh)
        pieces = max(by_rank, key=lambda own: sum(piece.scores for piece in own))
        passes = sum(len(piece.queries) for piece in pieces) / rows[SEQUENCE_DIM]
        squares = sum(len(p.queries) for p in pieces if p.is_causal) / rows[SEQUENCE_DIM]
        work = sum(piece.scores for piece in pieces) / (own_share * length**2 / 2)
        diagonals = (squares - 1) * diagonal_flops(attention, rows, self.devices.matmul_tile)
        work += diagonals / (op.flops * work_share(strategy, self.mesh))
        longest = max(len(side) for own in by_rank for piece in own for side in piece[:2]) / length
        results = [
            local_bytes(tensor, layout, self.mesh)
            for tensor, layout in list(zip(tensors, strategy, strict=True))[len(op.inputs) :]
        ]
        # Terms are summed in float32. Backward also has the keys' terms, and copies two operands.
        width = DTYPE_BYTES[first.dtype]
        wide_bytes = results[0] * max(4, width) // width
        log_sum_bytes = 8 * 4 * math.prod(rows[:-1])
        extra_bytes = results[0] + 2 * wide_bytes * (width < 4) + log_sum_bytes
        if op.phase == "backward":
            extra_bytes += 2 * results[0] + math.ceil(longest * sum(results[1:3]))
        launches = len(pieces) * MERGE_KERNELS
        time_s = even.time_s * work + launches * self.devices.launch_s
        time_s += self._stream_s(passes * (2 * results[0] + 2 * wide_bytes))
        workspace_bytes = math.ceil(even.workspace_bytes * longest / own_share) + extra_bytes
        return OpPrice(time_s, workspace_bytes, launches)

    def _with_exchange(self, graph: Graph, op: Op, strategy: Strategy, local: OpPrice) -> OpPrice:
        """A dispatch or a combine sends all its rows. A routed op only asks who has guests."""
        is_routed = op.kind in experts.MATRICES
        if is_routed:
            axes = exchanging_axes(strategy, sharding_of(graph, op).matrices)
        else:
            axes = (
                experts.dealing_axes(strategy[experts.CHOICES], self._roles) if self._roles else ()
            )
        if not axes:
            return local
        tensors = [graph.tensor_by_name[name] for name in op.inputs + op.outputs]
        sizes = [local_bytes(t, at, self.mesh) for t, at in zip(tensors, strategy, strict=True)]
        choices = tensors[experts.CHOICES].shape
        slots = math.prod(local_shape(choices, strategy[experts.CHOICES], self.mesh))
        mesh = experts.merged(self.mesh, axes)
        ranks, link = mesh[1], link_of(self.devices, mesh, 1)
        sent_bytes = 0 if is_routed else max(sizes[0], sizes[-1])
        piece_bytes = sent_bytes / ranks * (1 - self._traffic.hidden_expert)
        if self._traffic.dispatches_by_host:
            piece_bytes *= experts.distinct_share(mesh, self.devices.levels[-1].size, choices[-1])
        wire_s = (ranks - 1) * (link.latency_s + piece_bytes / link.all_to_all_bytes_per_s)
        scratch_bytes = sent_bytes + 8 * (experts.INDEX_ARRAYS * (slots + ranks) + 2 * ranks**2)
        if is_routed:
            # A round takes at least a row from each rank. Its outer products are a second sum.
            scratch_bytes += 2 * ranks * sum(sizes[-3:]) // slots
            scratch_bytes += sizes[3] * (experts.MATRICES[op.kind] == 3)
        time_s = local.time_s + wire_s + experts.INDEX_KERNELS * self.devices.launch_s
        launches = local.launches + experts.INDEX_KERNELS
        return OpPrice(time_s, local.workspace_bytes + scratch_bytes, launches, wire_s)

    def _in_pieces(self, graph: Graph, op: Op, strategy: Strategy, variant: Variant) -> OpPrice:
        share, names = work_share(strategy, self.mesh), op.inputs + op.outputs
        reread_bytes = sum(
            local_bytes(graph.tensor_by_name[names[index]], strategy[index], self.mesh)
            for index in variant.rereads
        )
        launches = variant.pieces * variant.kernels
        time_s = launches * self.devices.launch_s
        time_s += variant.flops * share / self._rates.of_pieces(graph, op, strategy, variant)
        time_s += self._stream_s(variant.moved_bytes * share + (variant.pieces - 1) * reread_bytes)
        workspace_bytes = variant.workspace_bytes * share + variant.fixed_workspace_bytes
        piece_bytes = variant.exchanged_bytes * work_share(strategy[:1], self.mesh) / variant.pieces
        for axis in sharing_axes(strategy) if variant.exchanged_bytes else ():
            ranks, link = self.mesh[axis], self.links[axis]
            ring_s = (ranks - 1) * (link.latency_s + piece_bytes / link.bandwidth_bytes_per_s)
            time_s += variant.pieces * (self.devices.launch_s + ring_s)
            launches += variant.pieces
            # What is gathered, a temporary like it, and a piece's rows rounded up.
            workspace_bytes += (2 + self.devices.collective_workspace) * ranks * (piece_bytes + 8)
        return OpPrice(time_s, math.ceil(workspace_bytes), launches)

    def _op(self, graph: Graph, op: Op, strategy: Strategy) -> OpPrice:
        tensors = [graph.tensor_by_name[name] for name in op.inputs + op.outputs]
        share = work_share(strategy, self.mesh)
        workspace_bytes = math.ceil(op.workspace_bytes * share)
        if op.time_s is not None:
            return OpPrice(op.time_s * share * self.devices.timed_op_factor, workspace_bytes)
        sizes = [local_bytes(t, at, self.mesh) for t, at in zip(tensors, strategy, strict=True)]
        if op.moved_bytes is None:
            moved_bytes = float(sum(sizes) + sum(sizes[index] for index in op.updates))
        else:
            moved_bytes = op.moved_bytes * share
        launches = 1
        if (touched := self._touched(graph, op)) is not None:
            moved_bytes = min(moved_bytes, sum(compress(sizes, touched)))
            launches = int(any(touched[len(op.inputs) :]))
        rates = self._rates.of(graph, op, strategy, op.flops * share, touched is not None)
        shorter_s, longer_s = sorted((rates.compute_s, moved_bytes / rates.bytes_per_s))
        busy_s = longer_s + self.devices.unhidden_share * shorter_s
        busy_s += self._stream_s(2 * rates.copies * moved_bytes)
        return OpPrice(launches * self.devices.launch_s + busy_s, workspace_bytes, launches)

    def _touched(self, graph: Graph, op: Op) -> Touched | None:
        if not self._is_fused:
            return None
        if graph.hash not in self._fusions:
            self._fusions[graph.hash] = touched_operands(graph)
        return self._fusions[graph.hash].get(op.name)

    def accumulation_s(self, gradient: Tensor, layout: Layout) -> float:
        """The time to add one pass's gradient to the standing sum."""
        size_bytes = local_bytes(gradient, layout, self.mesh)
        if self._sums_in_matmul:
            return self.devices.unhidden_share * self._stream_s(size_bytes)
        return self.devices.launch_s + self._stream_s(3 * size_bytes)

    def reshard(self, tensor: Tensor, hops: Sequence[Hop]) -> ReshardPrice:
        """The price of a change of layout. Scratch is what its worst hop holds beside both ends."""
        local_s, wire_s, scratch_bytes = 0.0, [0.0] * len(self.mesh), 0
        latency_s, largest, previous, launches = [0.0] * len(self.mesh), 0, 0, 0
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
            copies = max(stagings, 1)
            if rounds and not is_direct and not self._traffic.is_staged:
                copies = stagings = 0
            local_s += self.devices.launch_s + self._stream_s(2 * payload * copies)
            launches += 1
            held = previous + stagings * payload + (0 if is_last else after)
            previous = after
            # The other two work in the buffers that they are given.
            is_staged = hop.kind in ("all_gather", "reduce_scatter")
            library = math.ceil(self.devices.collective_workspace * payload) if is_staged else 0
            scratch_bytes = max(scratch_bytes, held + library)
        return ReshardPrice(
            local_s, tuple(wire_s), scratch_bytes, tuple(latency_s), largest, launches
        )

    def _padded_bytes(self, tensor: Tensor, hop: Hop) -> int:
        """An all-to-all's buffer: a piece per rank, cut by both the old and the new shard."""
        ranks = self.mesh[hop.axis]
        both = (*hop.before, hop.after[hop.axis])
        return local_bytes(tensor, both, (*self.mesh, ranks)) * ranks

    def _stream_s(self, size_bytes: float) -> float:
        return size_bytes / self.devices.memory_bandwidth_bytes_per_s


@once_per_graph
def _known_kinds(graph: Graph) -> dict[tuple[bool, bool], Mapping[str, int]]:
    """The kinds of its ops so far, by all that they depend on in a request."""
    return {}


def _likeness_varies(graph: Graph, op: Op) -> bool:
    """Whether like ops may differ in price without fusion: by their masks, or by their rows."""
    return bool(attention_of(op)) or op.kind in MATMULS


def phase_time_s(busy_s: float, queues_s: Sequence[float]) -> float:
    """A phase's time: that of its compute and blocking collectives, or of its busiest queue."""
    return max([busy_s, *queues_s])


@once_per_graph
def weight_tensors(graph: Graph) -> frozenset[str]:
    """The parameters, and what the forward pass makes of parameters alone, such as casts."""
    weights = {tensor.name for tensor in graph.tensors if tensor.role == "parameter"}
    for op in graph.ordered_ops:
        if weights.issuperset(op.inputs) and op.inputs:
            is_plain = op.phase == "forward" and not (op.random or op.impure or op.updates)
            weights.update(op.outputs if is_plain or op.view else ())
    return frozenset(weights)
