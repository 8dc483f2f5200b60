"""The graph as the solver sees it: nodes that read buffers, with the views folded into reads."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import filterfalse, pairwise
from typing import NamedTuple

from meshplan.schemas.graph import PHASES, Graph, Op, Tensor
from meshplan.schemas.request import Request
from meshplan.simulator.cost.dense import is_dense
from meshplan.simulator.cost.prices import weight_tensors
from meshplan.simulator.cost.strategies import Sharding, sharding_of
from meshplan.simulator.pins import Pinned

FORWARD, BACKWARD, OPTIMIZER = range(3)

# A background collective spans this many dense ops, or this many nodes where those are rare.
OVERLAP_DENSE_OPS = 2
OVERLAP_NODES = 48


class FoldedView(NamedTuple):
    """A view between a buffer and its reader: the op, and which of its results is taken."""

    op: Op
    output: int


ViewChain = tuple[tuple[Sharding, int], ...]
"""The views between a buffer and its reader, each with the operand that the next one takes."""


@dataclass(eq=False, repr=False, slots=True)
class OpKind:
    """What ops share that differ in names alone.

    `delivered` has the outputs that are handed over. `covers` says for each output whether it has
    the size and dtype of the first input, so that as a view it covers that.
    """

    phase: int
    sharding: Sharding
    dtypes: tuple[str, ...]
    is_view: bool
    is_dense: bool
    updates: tuple[int, ...]
    overwrites: tuple[int, ...]
    delivered: tuple[int, ...]
    covers: tuple[bool, ...]


def _kind_of(graph: Graph, op: Op) -> OpKind:
    operands = [graph.tensor_by_name[name] for name in op.inputs + op.outputs]
    results, sizes = operands[len(op.inputs) :], [(t.elements, t.dtype) for t in operands]
    return OpKind(
        phase=PHASES.index(op.phase),
        sharding=sharding_of(graph, op),
        dtypes=tuple(tensor.dtype for tensor in operands),
        is_view=op.view,
        is_dense=is_dense(graph, op),
        updates=op.updates,
        overwrites=op.overwrites,
        delivered=tuple(at for at, t in enumerate(results) if t.role in ("gradient", "output")),
        covers=tuple(size == sizes[0] for size in sizes[len(op.inputs) :]),
    )


@dataclass(eq=False, repr=False, slots=True)
class Buffer:
    """A tensor that owns memory, for as long as copies of it can be shared between its readers.

    An update, or the optimizer's phase, starts a new `Buffer` that is an alias of the old one.
    """

    index: int
    tensor: Tensor
    writer: Node | None = None
    output: int = 0
    alias_of: Buffer | Read | None = None
    reads: list[Read] = field(default_factory=list)
    is_weight: bool = False
    is_held: bool = False
    is_resharded_once: bool = False
    may_be_kept: bool = True
    may_be_split_point: bool = True
    reshards_early_in_background: bool = False
    reshards_late_in_background: bool = False

    @property
    def is_resident(self) -> bool:
        """Whether it exists before the step, and so is never freed or overwritten."""
        return self.writer is None


@dataclass(eq=False, repr=False, slots=True)
class Read:
    """One operand of a node.

    It `is_whole` if its views cover the buffer, and `is_late` in backward. It `holds` its buffer to
    the end of the step if it delivers it, and `leads` if it reads a weight whose gather may start
    early, at `issue_at`.
    """

    node: Node
    slot: int
    buffer: Buffer
    views: tuple[FoldedView, ...]
    chain: ViewChain
    is_whole: bool
    tensor: Tensor
    is_late: bool
    index: int = 0
    is_update: bool = False
    holds: bool = False
    leads: bool = False
    issue_at: int = 0


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """An op that is no view or, without `op`, the delivery of a gradient or an output."""

    op: Op | None
    phase: int
    name: str = ""
    kind: OpKind | None = None
    is_dense: bool = False
    index: int = 0
    at: int = 0
    reads: list[Read] = field(default_factory=list)
    writes: list[Buffer] = field(default_factory=list)
    is_weight: bool = False
    can_repeat: bool = False


_Path = tuple[Buffer, tuple[FoldedView, ...], ViewChain, bool]
"""How a tensor is reached: the fields of a `Read` from `buffer` through `is_whole`."""


def may_shard_state(graph: Graph, request: Request) -> bool:
    """Whether ZeRO-1 is on offer. With one pass per step, ZeRO-2 is no slower."""
    staged = ("zero1/", "zero2/") if request.runtime.zero2_replicates else ("zero1/",)
    is_asked = any(recipe.startswith(staged) for recipe in request.recipes)
    return (
        request.options.may_shard_state
        and bool(request.mesh)
        and (is_asked or graph.passes * request.options.passes > 1)
    )


class Flow:
    """Nodes in their order. A node's index is a position; `at` is where it first runs."""

    def __init__(self, graph: Graph, request: Request, order: Sequence[Op]) -> None:
        self.graph = graph
        self.passes = graph.passes * request.options.passes
        self.in_flight, self.is_stage = request.options.in_flight, request.options.pipelined
        self.overlaps = bool(request.mesh) and request.options.overlap
        self.may_hold = (
            self.passes > 1 and bool(request.mesh) and request.options.may_hold_gradients
        )
        self.may_shard_state = may_shard_state(graph, request)
        self.shardings, self._tensors = graph.per_op(sharding_of), graph.tensor_by_name
        self.pinned = Pinned(graph, request)
        self.has_recompute_pins = bool(self.pinned.always) or self.pinned.split_points is not None
        self.nodes: list[Node] = []
        self.buffers: list[Buffer] = []
        self._weights = weight_tensors(graph)
        self._paths: dict[str, _Path] = {}
        self._current: dict[Buffer, Buffer] = {}
        self._gradients: dict[str, Read] = {}
        self._optimizer_aliases: dict[Buffer | Read, Buffer] = {}
        given = list(filterfalse(graph.writer_of.__contains__, self._tensors))
        self.given = list(map(self._buffer, given))
        self._paths.update((n, (b, (), (), True)) for n, b in zip(given, self.given, strict=True))
        kinds = graph.per_op(_kind_of)
        for op in order:
            name = op.name
            self._add(op, name, kinds[name])
        if self.may_hold:
            self._deliver_sums()
        origins = self._delay_reductions()
        for index, node in enumerate(self.nodes):
            node.index = node.at = index
        self.reads = [read for node in self.nodes for read in node.reads]
        for index, read in enumerate(self.reads):
            read.index = index
        self.backward_start, self.optimizer_start = self._start(BACKWARD), self._start(OPTIMIZER)
        self.ahead = self._positions_ahead()
        self._mark_repeatable()
        self.repeatable = [node for node in self.nodes if node.can_repeat]
        if self.overlaps:
            self._prefetch_weights()
        for read in self.reads:
            if read.leads and self.reshards_in_background(read.buffer, read.is_late):
                read.issue_at = self.ahead[read.node.at]
            else:
                read.issue_at = read.node.at
        for delivery, origin in origins.items():
            delivery.reads[0].issue_at = origin.at

    @staticmethod
    def reshards_in_background(buffer: Buffer, is_late: bool) -> bool:
        return (
            buffer.reshards_late_in_background if is_late else buffer.reshards_early_in_background
        )

    def _start(self, phase: int) -> int:
        return bisect_left(self.nodes, phase, key=lambda node: node.phase)

    def _buffer(
        self,
        name: str,
        writer: Node | None = None,
        output: int = 0,
        alias_of: Buffer | Read | None = None,
    ) -> Buffer:
        pinned = self.pinned
        buffer = Buffer(
            len(self.buffers), self._tensors[name], writer, output, alias_of, [],
            name in self._weights, name in pinned.preserved, name in pinned.moved_once,
        )  # fmt: skip
        self.buffers.append(buffer)
        return buffer

    def _add(self, op: Op, name: str, kind: OpKind) -> None:
        inputs, outputs, paths = op.inputs, op.outputs, self._paths
        if kind.is_view:
            base, views, chain, is_whole = self._path(inputs[0], kind.phase)
            for output, result in enumerate(outputs):
                paths[result] = (
                    base,
                    (*views, FoldedView(op, output)),
                    (*chain, (kind.sharding, 1 + output)),
                    is_whole and kind.covers[output],
                )
        else:
            node = Node(op, kind.phase, name, kind, kind.is_dense)
            self.nodes.append(node)
            for operand in inputs:
                self._read(node, operand)
            for slot in kind.updates:
                node.reads[slot].is_update = True
                original = paths[inputs[slot]][0]
                self._current[original] = self._buffer(inputs[slot], alias_of=original)
            for output, result in enumerate(outputs):
                node.writes.append(buffer := self._buffer(result, node, output))
                paths[result] = (buffer, (), (), True)
            node.is_weight = bool(outputs) and node.writes[0].is_weight
        for output in kind.delivered:
            self.nodes.append(Node(None, kind.phase))
            read = self._read(self.nodes[-1], outputs[output])
            read.holds = read.tensor.role == "output" or self.passes == 1
            if read.tensor.role == "gradient":
                self._gradients[outputs[output]] = read

    def _deliver_sums(self) -> None:
        """Starts the optimizer's phase by handing over each sum, reduced if it was held back."""
        nodes = []
        for name in self._gradients:
            nodes.append(Node(None, OPTIMIZER))
            read = self._read(nodes[-1], name)
            read.holds = True
            read.buffer.reads.insert(0, read.buffer.reads.pop())
        first = self._start(OPTIMIZER)
        self.nodes[first:first] = nodes

    def _path(self, name: str, phase: int) -> _Path:
        if phase == OPTIMIZER and name in self._gradients:
            return self._optimizer_alias(self._gradients[name]), (), (), True
        return self._paths[name]

    def _optimizer_alias(self, original: Buffer | Read) -> Buffer:
        if original not in self._optimizer_aliases:
            alias = self._buffer(original.tensor.name, alias_of=original)
            self._optimizer_aliases[original] = self._optimizer_aliases[alias] = alias
        return self._optimizer_aliases[original]

    def _read(self, node: Node, name: str) -> Read:
        buffer, views, chain, is_whole = self._path(name, node.phase)
        if buffer.writer is None:
            buffer = self._current.get(buffer, buffer)
        if node.phase == OPTIMIZER and (buffer.writer is None or buffer.writer.phase != OPTIMIZER):
            buffer.is_held = True
            buffer = self._optimizer_alias(buffer)
        tensor, is_late = self._tensors[name], node.phase == BACKWARD
        read = Read(node, len(node.reads), buffer, views, chain, is_whole, tensor, is_late)
        node.reads.append(read)
        buffer.reads.append(read)
        return read

    def _delay_reductions(self) -> dict[Node, Node]:
        """Reshards each gradient's delivery behind some work. Returns the node that it followed."""
        origins: dict[Node, Node] = {}
        if not self.overlaps:
            return origins
        backward = [index for index, node in enumerate(self.nodes) if node.phase == BACKWARD]
        last_dense = max((i for i in backward if self.nodes[i].is_dense), default=-1)
        order: list[Node] = []
        pending: list[tuple[Node, int, int]] = []
        dense_seen = 0
        for index, node in enumerate(self.nodes):
            buffer = node.reads[0].buffer if node.op is None else None
            is_gradient = buffer and node.reads[0].tensor.role == "gradient"
            if buffer and is_gradient and index < last_dense and len(buffer.reads) == 1:
                writer = buffer.writer
                if writer and writer.phase == BACKWARD:
                    origins[node] = order[-1]
                    buffer.reshards_late_in_background = True
                    pending.append((node, dense_seen + OVERLAP_DENSE_OPS, index + OVERLAP_NODES))
                    continue
            order.append(node)
            dense_seen += node.is_dense
            while pending and (
                dense_seen >= pending[0][1] or index >= min(pending[0][2], last_dense)
            ):
                order.append(pending.pop(0)[0])
        self.nodes = order
        return origins

    def _positions_ahead(self) -> list[int]:
        """For each position, where a background gather for it starts. Never decreasing."""
        ahead: list[int] = []
        for start, end in pairwise((0, self.backward_start, self.optimizer_start, len(self.nodes))):
            covered, dense = start, list[int]()
            for index, node in enumerate(self.nodes[start:end], start):
                ahead.append(covered if index - covered < OVERLAP_NODES else index - OVERLAP_NODES)
                if node.is_dense:
                    dense.append(index)
                    if len(dense) >= OVERLAP_DENSE_OPS:
                        covered = max(start, dense[-OVERLAP_DENSE_OPS] - 1)
        return ahead

    def _mark_repeatable(self) -> None:
        pinned = self.pinned
        for node in reversed(self.nodes[: self.backward_start]):
            if node.op is None or node.name in pinned.single_run:
                continue
            node.can_repeat = any(
                [read.is_late or read.node.can_repeat for b in node.writes for read in b.reads]
            )
            for buffer in node.writes if node.can_repeat and self.has_recompute_pins else ():
                buffer.may_be_kept = node.name not in pinned.always
                buffer.may_be_split_point = buffer.may_be_kept and (
                    pinned.split_points is None or buffer.tensor.name in pinned.split_points
                )

    def _prefetch_weights(self) -> None:
        """Runs the casts of parameters early enough for their gathers to hide behind work."""
        updates = [read for read in self.reads if read.is_update]
        if any(read.node.phase != OPTIMIZER and read.buffer.is_weight for read in updates):
            return  # A parameter that changes during the pass must be read where the graph says.
        forward = self.nodes[: self.backward_start]
        first_dense = next((n.index for n in forward if n.is_dense and not n.is_weight), None)
        for buffer in self.buffers:
            if not buffer.is_weight or buffer.alias_of:
                continue
            for read in buffer.reads:
                read.leads = not read.node.is_weight
            if first_dense is not None and all(read.leads for read in buffer.reads):
                buffer.reshards_late_in_background = True
                buffer.reshards_early_in_background = all(
                    read.node.index > first_dense for read in buffer.reads
                )
        for node in reversed(forward):
            if node.is_weight:
                node.at = min(
                    (
                        self.ahead[read.node.at] if read.leads else read.node.at
                        for buffer in node.writes
                        for read in buffer.reads
                        if not read.is_late
                    ),
                    default=node.index,
                )
