"""Prices every label of every node, and names the choices that make a plan."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from meshplan.schemas.graph import Graph, Op, Tensor, Variant
from meshplan.schemas.layout import Layout, Placement, Shard
from meshplan.schemas.request import Request
from meshplan.schemas.rule import Shape
from meshplan.simulator.cost.collectives import Hop
from meshplan.simulator.cost.host import HostPrices, in_turns
from meshplan.simulator.cost.layouts import local_bytes
from meshplan.simulator.cost.parallel.states import last_updates
from meshplan.simulator.cost.prices import Prices
from meshplan.simulator.cost.reserve import reserve_bytes
from meshplan.simulator.cost.routes import Router
from meshplan.simulator.cost.strategies import Strategy
from meshplan.solver.space.blocks import Blocks
from meshplan.solver.space.flow import OPTIMIZER, Buffer, Flow, Node, Read, may_shard_state
from meshplan.solver.space.groups import Group, Groups, Port
from meshplan.solver.space.labels import Offers
from meshplan.solver.space.offloads import Offloads
from meshplan.solver.space.resting_state import state_on_host
from meshplan.solver.space.roles import RoleOffers
from meshplan.solver.space.tables import number_kinds, tabulate

Copy = tuple[Buffer, Layout]


class Decisions(NamedTuple):
    """One point of the search space. Reuse follows: it is free, so it is used where legal."""

    labels: tuple[int, ...]
    recomputed: frozenset[Node] = frozenset()
    repeated: frozenset[Copy] = frozenset()
    offloaded: frozenset[Buffer] = frozenset()


class RunCost(NamedTuple):
    """One run of a node. `slices` has the slot and size of operands cut after their views."""

    time_s: float
    workspace_bytes: int
    slices: tuple[tuple[int, int], ...]
    output_bytes: tuple[int, ...]
    donors: tuple[int, ...]
    pieces: int | None
    launches: int

    @property
    def sliced_bytes(self) -> int:
        return sum(size_bytes for _, size_bytes in self.slices)


@dataclass(eq=False, repr=False)
class Costs:
    """A `RunCost` per label. Like nodes share one object. `least_op_s` is the op's alone."""

    group: Group
    runs: tuple[RunCost, ...]
    read_count: int
    least_op_s: float

    @cached_property
    def least_output_bytes(self) -> list[int]:
        return [min(sizes) for sizes in zip(*(run.output_bytes for run in self.runs), strict=True)]


class EdgeKind(NamedTuple):
    """What like reads share: how their buffer lies, how they want it, and the ways between."""

    source: Port
    target: Port
    router: Router
    is_update: bool


class PortEdge(NamedTuple):
    """All reads between two ports. Buffers are counted by router, and by whether reshards hide."""

    has_update: bool
    buffers: Counter[tuple[Router, bool]]


class StandingTensors(NamedTuple):
    """So many tensors like this one, which no step makes or frees."""

    tensor: Tensor
    port: Port
    copies: int


class Space:
    """Every choice that a plan for a request can make, with its price.

    The ops run in `order`, or else in the graph's. With `ties_blocks`, the repeated blocks of a
    large graph share their layouts. About `state_share` of the optimizer's state rests on the host.
    """

    def __init__(
        self,
        graph: Graph,
        request: Request,
        order: Sequence[Op] | None = None,
        ties_blocks: bool = True,
        state_share: float = 0.0,
    ) -> None:
        self.graph, self.request, self.mesh = graph, request, request.mesh
        self.prices = Prices(request)
        self.is_reordered, self.roles = order is not None, request.roles
        self._group(ops := order or graph.ordered_ops, ties_blocks)
        self.host = HostPrices(request.devices, graph.target) if request.may_offload else None
        self.host_state = state_on_host(self.flow, self.grouping, self.host, state_share)
        if (stepped := in_turns(graph, ops, self.host_state)) is not ops:
            self._group(stepped, ties_blocks)
        self._last_updates = last_updates(graph) if self.flow.may_shard_state else {}
        self.groups = self.grouping.groups
        self.rests, self.wants = self.grouping.rests, self.grouping.wants
        self.buffers = [buffer for buffer in self.flow.buffers if buffer in self.rests]
        self.passage = self.grouping.passage
        self._op_kinds = self.prices.kinds(graph)
        self._like_costs: dict[Hashable, Costs] = {}
        self._like_routers: dict[Hashable, Router] = {}
        self.costs = {node: self._costs(node) for node in self.flow.nodes}
        self.routers = {buffer: self._router(buffer) for buffer in self.buffers}
        self.standing = self._standing()
        copies = request.options.state_copies
        self.standing_kinds = _alike(
            StandingTensors(tensor, port, self.flow.in_flight if tensor.role == "input" else copies)
            for tensor, port in self.standing
            if tensor.name not in self.host_state
        )
        self.host_state_kinds = _alike(
            StandingTensors(tensor, port, 1)
            for tensor, port in self.standing
            if tensor.name in self.host_state
        )
        self.offloads = Offloads(
            self.flow, self.blocks, self.host, lambda n: self.costs[n].least_op_s, self._least_bytes
        )
        # Autograd sums the gradients of one backward call apart from those of earlier calls.
        self.second_sums = _alike(
            StandingTensors(tensor, port, 1)
            for tensor, port in self.standing
            if tensor.role == "gradient" and 1 < self.flow.in_flight < self.flow.passes
            if not request.options.pipelined
        )
        self.tables = tabulate(self.flow)
        self.cost_kinds, self.cost_kind_of = number_kinds(self.costs.values())
        edges, self.edge_kind_of = number_kinds(
            [
                (self.rests[read.buffer], wanted, self.routers[read.buffer], read.is_update)
                for read, wanted in self.wants.items()
            ]
        )
        self.edge_kinds = [EdgeKind(*edge) for edge in edges]
        self.op_counts = Counter([(costs, node.phase) for node, costs in self.costs.items()])
        # What solves have found that holds at any budget. Spaces that serve others share it.
        self.memo: dict[Hashable, Any] = {}

    def _group(self, order: Sequence[Op], ties_blocks: bool) -> None:
        flow = self.flow = Flow(self.graph, self.request, order)
        self.blocks = Blocks(flow, ties_blocks)
        self.offers = (
            RoleOffers(flow, self.mesh, self.roles) if self.roles else Offers(flow, self.mesh)
        )
        has_own_rows = self.request.options.inputs == "local"
        self.grouping = Groups(flow, self.blocks, self.offers, local_inputs=has_own_rows)

    def serving(self, request: Request) -> Self | None:
        """This space under another request, if that differs only in its budget and its effort."""
        has_same_offers = may_shard_state(self.graph, request) == self.flow.may_shard_state
        if not has_same_offers or _terms_of(request) != _terms_of(self.request):
            return None
        other = copy(self)
        other.request = request
        return other

    def strategy(self, node: Node, labels: tuple[int, ...]) -> Strategy:
        assignment = self.grouping.assignment[node]
        return assignment.strategies[labels[assignment.group.index]]

    @cached_property
    def label_times(self) -> list[list[float]]:
        """For each group and label, the time per step of the group's ops, each run once."""
        times = [[0.0] * len(group.labels) for group in self.groups]
        for (costs, phase), count in self.op_counts.items():
            runs = count * (1 if phase == OPTIMIZER else self.flow.passes)
            for label, run in enumerate(costs.runs):
                times[costs.group.index][label] += runs * run.time_s
        return times

    @cached_property
    def edges(self) -> dict[tuple[Port, Port], PortEdge]:
        _, reads, buffers = self.tables
        pairs, pair_of = number_kinds((kind.source, kind.target) for kind in self.edge_kinds)
        updated = {(kind.source, kind.target) for kind in self.edge_kinds if kind.is_update}
        edges = {ports: PortEdge(ports in updated, Counter()) for ports in pairs}
        keys = pair_of[self.edge_kind_of] * len(buffers.writer) + reads.buffer
        first = np.sort(np.unique(keys, return_index=True)[1])
        hides = buffers.reshards_early_in_background | buffers.reshards_late_in_background
        ways = zip(
            self.edge_kind_of[first].tolist(), hides[reads.buffer[first]].tolist(), strict=True
        )
        for (kind, is_hidden), count in Counter(ways).items():
            source, target, router, _ = self.edge_kinds[kind]
            edges[source, target].buffers[router, is_hidden] += count
        return edges

    def least_compute_s(self) -> float:
        """A first lower bound: every op at its fastest, with no traffic and no recompute."""
        return sum(map(min, self.label_times))

    @cached_property
    def reserve_bytes(self) -> int:
        return reserve_bytes(self.graph, self.request)

    @cached_property
    def least_standing_bytes(self) -> int:
        """The reserve, and the parameters, state and inputs, each group at its leanest."""
        sizes = self.bytes_by_label(self.standing_kinds).values()
        return self.reserve_bytes + sum(min(row.values()) for row in sizes)

    def bytes_by_label(self, tensors: list[StandingTensors]) -> dict[Group, Counter[int]]:
        """What each group's share of these tensors takes on a device, under each of its labels."""
        sizes: defaultdict[Group, Counter[int]] = defaultdict(Counter)
        for tensor, port, count in tensors:
            for label, layout in enumerate(port.layouts):
                sizes[port.group][label] += count * local_bytes(tensor, layout, self.mesh)
        return sizes

    def slices(self, read: Read, wanted: Layout) -> list[Hop]:
        """The cuts that a reader makes for itself, since they cannot pass through its views."""
        layout = self.passage(read.chain, wanted).viewed
        hops = []
        for axis, placement in enumerate(wanted):
            if layout[axis] != placement:
                after = (*layout[:axis], placement, *layout[axis + 1 :])
                hops.append(Hop("slice", axis, layout, after))
                layout = after
        return hops

    def _standing(self) -> list[tuple[Tensor, Port]]:
        """The tensors that take memory during the whole step."""
        standing = [(buffer.tensor, self.rests[buffer]) for buffer in self.flow.given]
        if self.flow.passes > 1:
            gradients = (tensor for tensor in self.graph.tensors if tensor.role == "gradient")
            standing += [(tensor, self.grouping.gradient_port(tensor)) for tensor in gradients]
        return standing

    def _costs(self, node: Node) -> Costs:
        assignment, reads, donors = self.grouping.assignment[node], node.reads, self._donors(node)
        kind: Hashable = self._op_kinds.get(node.name)
        if node.op is None:
            kind = (reads[0].tensor.shape, reads[0].tensor.dtype, reads[0].holds)
        staged, gathered = self._of_optimizer(node) if node.phase == OPTIMIZER else ((), ())
        key = (assignment, donors, staged, gathered, kind, *[read.chain for read in reads])
        if (costs := self._like_costs.get(key)) is None:
            op = node.op
            ways = list(zip(assignment.strategies, self.grouping.variants(node), strict=True))
            runs = tuple(self._run_cost(node, *way, donors) for way in ways)
            for slot, port in gathered:
                runs = self._with_gather(runs, reads[slot].tensor, port)
            least_s = min(self.prices.op(self.graph, op, *way).time_s for way in ways) if op else 0
            costs = self._like_costs[key] = Costs(assignment.group, runs, len(reads), least_s)
        return costs

    def _of_optimizer(self, node: Node) -> tuple[Hashable, tuple[tuple[int, Port], ...]]:
        """The slots of the state that it fetches from the host, and of parameters it gathers."""
        staged = tuple(
            (read.slot, read.is_update)
            for read in (node.reads if self.host_state else ())
            if read.tensor.name in self.host_state
        )
        gathered = tuple(
            (read.slot, self.rests[read.buffer])
            for read in (node.reads if self._last_updates else ())
            if self.grouping.steps_parameter(read)
            and self._last_updates[read.tensor.name] == node.name
        )
        return staged, gathered

    def _with_gather(
        self, runs: Sequence[RunCost], parameter: Tensor, port: Port
    ) -> tuple[RunCost, ...]:
        """Under ZeRO-1, the op that updates a parameter last also gathers it."""
        states = self.grouping.state_port(parameter.name).layouts
        gathers = map(partial(self.prices.regathering, parameter), states, port.layouts)
        return tuple(
            run._replace(
                time_s=run.time_s + gather.time_s,
                workspace_bytes=run.workspace_bytes + gather.workspace_bytes,
                launches=run.launches + gather.launches,
            )
            for run, gather in zip(runs, gathers, strict=True)
        )

    def _least_bytes(self, buffer: Buffer) -> int:
        assert buffer.writer is not None
        return self.costs[buffer.writer].least_output_bytes[buffer.output]

    def _run_cost(
        self, node: Node, strategy: Strategy, variant: Variant | None, donors: tuple[int, ...]
    ) -> RunCost:
        time_s, workspace_bytes, launches = 0.0, 0, 0
        if node.op:
            price = self.prices.op(self.graph, node.op, strategy, variant)
            time_s, workspace_bytes, launches = price.time_s, price.workspace_bytes, price.launches
        elif not node.reads[0].holds:
            time_s, launches = self.prices.accumulation_s(node.reads[0].tensor, strategy[0]), 1
        slices = []
        outputs = strategy[len(node.reads) :]
        for read, wanted in zip(node.reads, strategy, strict=False):
            if hops := self.slices(read, wanted):
                cut = self.prices.reshard(read.tensor, hops)
                time_s, launches = time_s + cut.total_s, launches + cut.launches
                slices.append((read.slot, local_bytes(read.tensor, wanted, self.mesh)))
            if self.host and read.tensor.name in self.host_state:
                size_bytes = local_bytes(read.tensor, wanted, self.mesh)
                time_s += self.host.staging_s(size_bytes, read.is_update)
                workspace_bytes += size_bytes
            if read.slot in donors and (hops or wanted != outputs[0]):
                donors = tuple(slot for slot in donors if slot != read.slot)
        output_bytes = tuple(
            local_bytes(buffer.tensor, layout, self.mesh)
            for buffer, layout in zip(node.writes, outputs, strict=True)
        )
        pieces = variant.pieces if variant else None
        return RunCost(
            time_s, workspace_bytes, tuple(slices), output_bytes, donors, pieces, launches
        )

    def _donors(self, node: Node) -> tuple[int, ...]:
        """The inputs that cover a whole buffer, which no other input of the op shares."""
        if not (node.kind and node.kind.overwrites and self.request.options.reuse):
            return ()
        reads, buffers = node.reads, [read.buffer for read in node.reads]
        return tuple(
            [
                s
                for s in node.kind.overwrites
                if reads[s].is_whole and buffers.count(buffers[s]) == 1
            ]
        )

    def _router(self, buffer: Buffer) -> Router:
        tensor, writer = buffer.tensor, buffer.writer
        ports = (self.rests[buffer], *map(self.wants.__getitem__, buffer.reads))
        # Like writers have results of one shape and dtype.
        like = (self.costs[writer], buffer.output) if writer else (tensor.shape, tensor.dtype)
        key = (like, ports)
        if key not in self._like_routers:
            layouts = {layout for port in set(ports) for layout in port.layouts}
            shards = [_shards(along) for along in zip(*layouts, strict=True)]
            if not self.roles:  # A route may then pass through any cut on any axis.
                shards = [_shards(p for layout in layouts for p in layout)] * len(self.mesh)
            wider = (tensor.shape, tensor.dtype, *shards)
            if wider not in self._like_routers:
                self._like_routers[wider] = Router(
                    self.prices, tensor, shards, self.request.options.collectives
                )
            self._like_routers[key] = self._like_routers[wider]
        return self._like_routers[key]


def _shards(placements: Iterable[Placement]) -> tuple[Shard, ...]:
    return tuple(sorted({p for p in placements if isinstance(p, Shard)}))


def _terms_of(request: Request) -> object:
    effort = {"seed", "work_limit", "objective", "recipe", "deep"}
    return request.model_dump(
        exclude={"memory_budget_bytes": True, "time_limit_s": True, "options": effort}
    )


def _alike(tensors: Iterable[StandingTensors]) -> list[StandingTensors]:
    """Counts those of one shape, dtype and port together."""
    first: dict[Hashable, Tensor] = {}
    counts: Counter[tuple[Shape, str, Port]] = Counter()
    for tensor, port, copies in tensors:
        key = (tensor.shape, tensor.dtype, port)
        first.setdefault(key, tensor)
        counts[key] += copies
    return [StandingTensors(first[key], key[2], count) for key, count in counts.items()]
