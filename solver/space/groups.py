"""Gathers ops into groups that share one layout decision.

A matmul, an attention or a parameter leads a group. An elementwise op joins the group of an
operand, and ops that play the same part in repeated blocks join each other's. An op that draws
another's random numbers again joins that op's.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import NamedTuple

from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Op, Tensor, Variant
from meshplan.schemas.layout import PARTIAL, REPLICATED, Layout, Placement
from meshplan.schemas.rule import Shape
from meshplan.simulator.cost.layouts import Mesh, nearest_resting, plainly
from meshplan.simulator.cost.strategies import Sharding, Strategy, allows, combine
from meshplan.simulator.seeds import Redraw, redraws
from meshplan.solver.space.blocks import Blocks
from meshplan.solver.space.flow import OPTIMIZER, Buffer, Flow, Node, Read, ViewChain
from meshplan.solver.space.labels import Label, Offers
from meshplan.solver.space.periods import Block


@dataclass(eq=False, repr=False)
class Group:
    """Ops or parameters that share one choice among `labels`, which their leader offers."""

    index: int
    labels: list[Label]
    leader: Node | Tensor | None


@dataclass(eq=False, repr=False)
class Port:
    """A layout for each label of a group. Equal ports are one object."""

    group: Group
    layouts: tuple[Layout, ...]

    @cached_property
    def may_be_partial(self) -> bool:
        return any(PARTIAL in layout for layout in self.layouts)


@dataclass(eq=False, repr=False)
class Assignment:
    """How a node runs under each label of its group."""

    group: Group
    strategies: tuple[Strategy, ...]


class Passage(NamedTuple):
    """How a reader gets its layout: from `base`, through views, to `viewed`, then by slicing."""

    base: Layout
    views: tuple[Strategy, ...]
    viewed: Layout


@dataclass(slots=True)
class _LightReads:
    """The ports of a buffer's first so many reads by light ops: by block, and under None all."""

    count: int = 0
    ports: defaultdict[Block | None, dict[Port, None]] = field(
        default_factory=lambda: defaultdict(dict)
    )


class Groups:
    """The groups of a flow, with the port in which each buffer rests and each read wants it."""

    def __init__(self, flow: Flow, blocks: Blocks, offers: Offers, local_inputs: bool) -> None:
        self.flow, self.blocks, self.offers, self.mesh = flow, blocks, offers, offers.mesh
        self.groups: list[Group] = []
        self.assignment: dict[Node, Assignment] = {}
        self.rests: dict[Buffer, Port] = {}
        self.wants: dict[Read, Port] = {}
        self._port = cache(Port)
        self._following = cache(self._follow)
        self._operand_ports = cache(self._ports)
        self.passage = cache(partial(passage, mesh=self.mesh))
        self._delivering = cache(_delivery)
        self._summing = cache(self._sum_port)
        self._adding = cache(_addition)
        self._fixed = self._group([Label((), (None,) * len(self.mesh))], None)
        self._by_part: dict[Hashable, Assignment] = {}
        self._parameters: dict[str, Port] = {}
        self._stating = cache(self._state_port)
        self._updating = cache(self._update_port)
        self._redraws: defaultdict[str, list[Redraw]] = defaultdict(list)
        for redraw in redraws(flow.graph) if self.mesh else ():
            self._redraws[redraw.first.name].append(redraw)
        self._redrawing: dict[str, Assignment] = {}
        self._with_redraws: dict[Hashable, list[Assignment]] = {}
        self._light_reads: defaultdict[Buffer, _LightReads] = defaultdict(_LightReads)
        self._rest_given(local_inputs)
        rests, wants = self.rests, self.wants
        for node in flow.nodes:
            chains = []
            for read in node.reads:
                chains.append(read.chain)
                if read.buffer.alias_of:
                    self._rest_alias(read.buffer)
            assignment = self.assignment[node] = self._assign(node)
            wanted, written = self._operand_ports(assignment, *chains)
            for read in node.reads:
                wants[read] = wanted[read.slot]
                if read.is_update and self.steps_parameter(read):
                    wants[read] = self._updating(wants[read], rests[read.buffer])
            for buffer in node.writes:
                rests[buffer] = written[buffer.output]

    def gradient_port(self, gradient: Tensor) -> Port:
        """How a pass delivers a gradient: as the state lies, or partial if it is held back."""
        assert gradient.gradient_of is not None
        return self._summing(self._parameters[gradient.gradient_of].group)

    def state_port(self, parameter: str) -> Port:
        """How a parameter's state lies, and its gradient once that is reduced."""
        return self._stating(self._parameters[parameter].group)

    def steps_parameter(self, read: Read) -> bool:
        """Whether the optimizer updates a parameter here, on the shards of its state."""
        is_step = read.is_update and read.node.phase == OPTIMIZER
        return is_step and read.tensor.role == "parameter"

    def variants(self, node: Node) -> list[Variant | None]:
        """The node's variant under each label. One that does not lead its group has its first."""
        own = node.op.variants if node.op else ()
        labels = self.assignment[node].group.labels
        return [
            label.variant if label.variant in own else next(iter(own), None) for label in labels
        ]

    def _group(self, labels: list[Label], leader: Node | Tensor | None) -> Group:
        self.groups.append(Group(len(self.groups), labels, leader))
        return self.groups[-1]

    def _rest_given(self, local_inputs: bool) -> None:
        tied: dict[Hashable, Port] = {}
        for buffer in self.flow.given:
            tensor = buffer.tensor
            if tensor.role == "parameter":
                first = buffer.reads[0] if buffer.reads else None
                part = self.blocks.part_of.get(first.node) if first else None
                pin = self.flow.pinned.layouts.get(tensor.name)
                key = (
                    (part, first.slot, tensor.shape, pin, tensor.name in self.offers.stateful)
                    if first and part is not None
                    else buffer
                )
                if key not in tied:
                    group = self._group(self.offers.for_parameter(tensor), tensor)
                    tied[key] = self._port(group, tuple(s[0] for s, *_ in group.labels))
                self._parameters[tensor.name] = tied[key]
        tensors = self.flow.graph.tensor_by_name
        for buffer in self.flow.given:
            tensor = buffer.tensor
            if tensor.role == "parameter":
                self.rests[buffer] = self._parameters[tensor.name]
            elif tensor.state_of and tensors[tensor.state_of].shape == tensor.shape:
                self.rests[buffer] = self.state_port(tensor.state_of)
            else:
                layout = self.offers.for_input(tensor, local_inputs and tensor.role == "input")
                self.rests[buffer] = self._port(self._fixed, (layout,))

    def _rest_alias(self, buffer: Buffer) -> Port:
        if buffer not in self.rests:
            original = buffer.alias_of
            assert original is not None
            self.rests[buffer] = (
                self._rest_alias(original)
                if isinstance(original, Buffer)
                else self.gradient_port(buffer.tensor)
            )
        return self.rests[buffer]

    def _assign(self, node: Node) -> Assignment:
        if node.op is None:
            read = node.reads[0]
            if parameter := read.tensor.gradient_of:
                if node.phase == OPTIMIZER:
                    return self._adding(self.state_port(parameter))
                return self._adding(self.gradient_port(read.tensor))
            shape = read.tensor.shape if self._is_shown(read) else None
            return self._delivering(self.rests[read.buffer], read.chain, shape, self.mesh)
        if node.name in self._redrawing:
            return self._redrawing[node.name]
        if node.name in self._redraws:
            return self._as_first_draw(node, node.op)
        part = self.blocks.part_of.get(node)
        if part in self._by_part:
            return self._by_part[part]
        assignment = self._as_follower(node, node.op)
        if assignment is None:
            group = self._group(self.offers.for_op(node, node.op), node)
            assignment = Assignment(group, tuple(label.strategy for label in group.labels))
        if part is not None:
            self._by_part[part] = assignment
        return assignment

    def _is_shown(self, output: Read) -> bool:
        """Whether an output must become a DTensor, which the stripes of a sequence cannot.

        The operands of a loss in chunks only stand for its logits, and are kept as they lie.
        """
        readers = (read.node.op for read in output.buffer.reads)
        return self.offers.has_roles and not any(op and op.variants for op in readers)

    def _as_first_draw(self, node: Node, op: Op) -> Assignment:
        """Assigns a random op together with those that read its seeds, which it alone leads."""
        later, flow = self._redraws[op.name], self.flow
        key = (
            self.blocks.part_of.get(node, node),
            *((flow.shardings[r.again.name], r.shared, self._pins(r.again)) for r in later),
        )
        if key not in self._with_redraws:
            labels, rows = [], []
            for label in self.offers.for_op(node, op):
                matches = [match for r in later if (match := self._alike(r, label.strategy))]
                if len(matches) == len(later):
                    labels.append(label)
                    rows.append((label.strategy, *matches))
            if not labels:
                names = " and ".join(repr(redraw.again.name) for redraw in later)
                raise InputError(
                    f"{names} must draw the random numbers of op {op.name!r} again, and so be "
                    "split as it is, but the pins forbid that. Pin them alike, or only one of them."
                )
            group = self._group(labels, node)
            self._with_redraws[key] = [Assignment(group, each) for each in zip(*rows, strict=True)]
        own, *others = self._with_redraws[key]
        self._redrawing |= {r.again.name: other for r, other in zip(later, others, strict=True)}
        return own

    def _pins(self, op: Op) -> tuple[Layout | None, ...]:
        return tuple(map(self.flow.pinned.layouts.get, op.outputs))

    def _alike(self, redraw: Redraw, first: Strategy) -> Strategy | None:
        """The strategy that draws the same numbers as `first`, if rules and pins allow one."""
        sharding, per_axis = self.flow.shardings[redraw.again.name], []
        for along in zip(*first, strict=True):
            ways = [sharding.placing(there, along[here]) for here, there in redraw.shared]
            ways += [sharding.whole, *sharding.table]
            way = next((way for way in ways if way and redraw.agrees_on_axis(along, way)), None)
            if way is None:
                return None
            per_axis.append(way)
        strategy = combine(sharding, tuple(per_axis))
        obeys_pins = all(
            pin in (None, plainly(strategy[place], sharding.shapes[place], self.mesh))
            for place, pin in enumerate(self._pins(redraw.again), sharding.input_count)
        )
        return strategy if obeys_pins and allows(sharding, strategy, self.mesh) else None

    def _as_follower(self, node: Node, op: Op) -> Assignment | None:
        sharding = self.flow.shardings[op.name]
        if op.variants or self.offers.must_lead(op):
            return None
        if not self.mesh:
            return self._following(sharding, 0, self._port(self._fixed, ((),)), (), True)
        if any(name in self.flow.pinned.layouts for name in op.outputs):
            return None
        if op.updates:
            read = max((node.reads[slot] for slot in op.updates), key=lambda r: r.tensor.elements)
            is_step = self.steps_parameter(read)
            port = self.state_port(read.tensor.name) if is_step else self.rests[read.buffer]
            return self._following(sharding, read.slot, port, (), True)
        if node.is_dense or not _may_follow(sharding):
            return None
        for read, port in self._operands_to_follow(node, sharding):
            if found := self._following(sharding, read.slot, port, read.chain, False):
                return found
        return None

    def _operands_to_follow(self, node: Node, sharding: Sharding) -> Iterator[tuple[Read, Port]]:
        """The full-size operands, each as it was written and as earlier light ops read it."""
        assert sharding.rule is not None
        block = self.blocks.block_of.get(node) if node in self.blocks.part_of else None
        for read, operand in zip(node.reads, sharding.rule.inputs, strict=True):
            has_all = {factor for dim in operand for factor in dim} >= sharding.factors.keys()
            if not has_all or read.buffer.tensor.elements < read.tensor.elements:
                continue
            writer = read.buffer.writer
            is_near = block is None or writer is None or self.blocks.block_of.get(writer) == block
            as_written = [self.rests[read.buffer]] if is_near else []
            for port in (*as_written, *self._as_read_before(read, block)):
                # Where to resolve a partial sum is a real choice, unless there is one operand.
                if self._leads(port.group) and (len(node.reads) == 1 or not port.may_be_partial):
                    yield read, port

    def _as_read_before(self, read: Read, block: Block | None) -> Iterable[Port]:
        """The ports in which earlier light ops read the buffer: within a block, or anywhere."""
        known, reads = self._light_reads[read.buffer], read.buffer.reads
        while (earlier := reads[known.count]).node is not read.node:
            known.count += 1
            if earlier.node.op and not earlier.node.is_dense:
                for where in (None, self.blocks.block_of.get(earlier.node)):
                    known.ports[where][self.wants[earlier]] = None
        return known.ports[block]

    def _leads(self, group: Group) -> bool:
        """A group with one label is not worth following, unless the axes' roles chose that one."""
        return len(group.labels) > 1 or (self.offers.has_roles and group is not self._fixed)

    def _follow(
        self, sharding: Sharding, slot: int, port: Port, chain: ViewChain, is_forced: bool
    ) -> Assignment | None:
        """The strategies that read an operand as it lies, if there is one for every label."""
        strategies = []
        for layout in port.layouts:
            placements = [_through(chain, placement) for placement in layout]
            per_axis = [p and sharding.placing(slot, p) for p in placements]
            strategy = combine(sharding, tuple(s or sharding.whole for s in per_axis))
            if not (all(per_axis) and allows(sharding, strategy, self.mesh)):
                if not is_forced:
                    return None
                strategy = combine(sharding, (sharding.whole,) * len(self.mesh))
            strategies.append(strategy)
        return Assignment(port.group, tuple(strategies))

    def _ports(self, assignment: Assignment, *chains: ViewChain) -> tuple[list[Port], list[Port]]:
        """The port of each read, through its views, and of each result."""
        group, operands = assignment.group, list(zip(*assignment.strategies, strict=True))
        wanted = [
            self._port(group, tuple([self.passage(chain, layout).base for layout in layouts]))
            for chain, layouts in zip(chains, operands, strict=False)
        ]
        return wanted, [self._port(group, layouts) for layouts in operands[len(chains) :]]

    def _sum_port(self, group: Group) -> Port:
        return self._port(group, tuple(label.strategy[-1] for label in group.labels))

    def _state_port(self, group: Group) -> Port:
        return self._port(group, tuple(label.strategy[1] for label in group.labels))

    def _update_port(self, wanted: Port, parameter: Port) -> Port:
        """An op that runs as the state lies takes the parameter as it rests. No other can."""
        if wanted.group is not parameter.group:
            return wanted
        trios = zip(
            wanted.layouts, self._stating(wanted.group).layouts, parameter.layouts, strict=True
        )
        return self._port(
            wanted.group,
            tuple(
                rest if own == state else state if own == rest else own
                for own, state, rest in trios
            ),
        )


def passage(chain: ViewChain, wanted: Layout, mesh: Mesh) -> Passage:
    """Pulls a layout back through views. A cut that cannot pass is made after them."""
    if not chain:
        return Passage(wanted, (), wanted)
    viewed = tuple(p if _back(chain, p) else REPLICATED for p in wanted)
    per_view = zip(*(_back(chain, placement) or () for placement in viewed), strict=True)
    along = list(per_view) if mesh else [()] * len(chain)
    views = tuple(
        combine(sharding, per_axis) for (sharding, _), per_axis in zip(chain, along, strict=True)
    )
    if all(allows(sharding, s, mesh) for (sharding, _), s in zip(chain, views, strict=True)):
        return Passage(views[0][0], views, viewed)
    return passage(chain, tuple(p if p == PARTIAL else REPLICATED for p in wanted), mesh)


def _back(chain: ViewChain, placement: Placement) -> list[tuple[Placement, ...]] | None:
    strategies = []
    for sharding, operand in reversed(chain):
        strategy = sharding.placing(operand, placement)
        if strategy is None:
            return None
        strategies.append(strategy)
        placement = strategy[0]
    return strategies[::-1]


def _through(chain: ViewChain, placement: Placement) -> Placement | None:
    for sharding, operand in chain:
        strategy = sharding.placing(0, placement)
        if strategy is None:
            return None
        placement = strategy[operand]
    return placement


def _delivery(port: Port, chain: ViewChain, shown: Shape | None, mesh: Mesh) -> Assignment:
    """A tensor is delivered as it lies, except that partial sums are resolved.

    One that is `shown`, of that shape, also loses the cuts that a DTensor cannot express.
    """
    strategies = []
    for layout in port.layouts:
        placements = (_through(chain, placement) for placement in layout)
        cuts = tuple(p if p and p != PARTIAL else REPLICATED for p in placements)
        strategies.append((cuts if shown is None else nearest_resting(cuts, shown, mesh),))
    return Assignment(port.group, tuple(strategies))


def _addition(port: Port) -> Assignment:
    """A gradient is delivered exactly as the port says."""
    return Assignment(port.group, tuple((layout,) for layout in port.layouts))


def _may_follow(sharding: Sharding) -> bool:
    """Elementwise ops and plain reductions: those that accept any cut of a full-size operand."""
    rule = sharding.rule
    if rule is None or any(rule.sizes[factor] > 1 for factor in rule.never_split):
        return False
    kept = [{factor for dim in output for factor in dim} for output in rule.outputs]
    return sharding.input_count == 1 or all(f >= sharding.factors.keys() for f in kept)
