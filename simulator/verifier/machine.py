"""A naive interpreter of a plan's steps. It shares no code with the solver."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from meshplan.schemas.errors import InvalidPlanError
from meshplan.schemas.graph import GIVEN_ROLES, Graph, Op, PhaseName, Role, Tensor
from meshplan.schemas.layout import PARTIAL, Layout, parse_layout
from meshplan.schemas.plan import Deliver, Free, Plan, Run, Start, Step, Wait
from meshplan.schemas.request import NETWORK_KINDS
from meshplan.schemas.summary import MemoryKind
from meshplan.simulator.cost import layouts
from meshplan.simulator.cost.collectives import Hop, hop_between
from meshplan.simulator.cost.dense import is_dense
from meshplan.simulator.cost.prices import Prices, ReshardPrice, weight_tensors
from meshplan.simulator.cost.strategies import Strategy, allows, sharding_of
from meshplan.simulator.pins import Pinned
from meshplan.simulator.seeds import Redraw, redraws
from meshplan.simulator.verifier.ledger import Buffer, Ledger

KIND_OF_ROLE: dict[Role, MemoryKind] = {
    "input": "inputs",
    "parameter": "parameters",
    "buffer": "parameters",
    "state": "optimizer_state",
    "gradient": "gradients",
}


@dataclass
class Clock:
    """The seconds that one pass through a phase spends."""

    traffic_s: list[float]
    compute_s: float = 0.0
    recompute_s: float = 0.0
    blocking_s: float = 0.0


@dataclass
class Transfer:
    step: Start
    phase: PhaseName
    hops: list[Hop]
    price: ReshardPrice
    source: Buffer
    target: Buffer
    scratch: Buffer


def require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidPlanError(problem)


class Machine:
    """Runs steps one by one, and raises `InvalidPlanError` at the first illegal one."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        self.graph, self.plan = graph, plan
        self.options = plan.request.options
        self.passes = graph.passes * self.options.passes
        self.prices = Prices(plan.request)
        self.mesh = self.prices.mesh
        self.ops = {op.name: op for op in graph.ops}
        self.writer = {name: op.name for op in graph.ops for name in op.outputs}
        self.weights = weight_tensors(graph)
        self.ledger = Ledger()
        self.clocks: dict[PhaseName, Clock] = {}
        self.phase: PhaseName = "forward"
        self.computed: set[str] = set()
        self.recomputed: set[str] = set()
        self.partial_views: set[int] = set()
        self.delivered: set[str] = set()
        self.held_back: set[str] = set()
        self.transfers: dict[int, Transfer] = {}
        self.finished: dict[int, Transfer] = {}
        self.overwritten: list[tuple[Buffer, Buffer]] = []
        self.standing_count = 0
        self.pinned = Pinned(graph, plan.request)
        self.moved: set[tuple[str, Layout]] = set()
        self.blocked_on: int | None = None
        self.dense = {op.name for op in graph.ops if is_dense(graph, op)}
        self.dense_left = len(self.dense)
        self.reductions: dict[Buffer, str] = {}
        self.effects = (op for op in graph.ordered_ops if op.random or op.impure or op.updates)
        self.versions: Counter[str] = Counter()
        self.origin: dict[int, tuple[str, int]] = {}
        self.due_versions = _versions_read(graph)
        self.decoded: dict[int, tuple[Tensor, Layout]] = {}
        self.drawn_in: dict[str, Strategy] = {}
        self.redraws: defaultdict[str, list[Redraw]] = defaultdict(list)
        for redraw in redraws(graph) if self.mesh else ():
            self.redraws[redraw.again.name].append(redraw)

    def receive_given(self) -> None:
        """Takes in the tensors that exist before the step."""
        self.ledger.hold("", "reserve", self.plan.request.devices.reserve_bytes)
        roles = GIVEN_ROLES | ({"gradient"} if self.passes > 1 else set())
        expected = {tensor.name for tensor in self.graph.tensors if tensor.role in roles}
        for name in sorted(expected ^ self.plan.given.keys()):
            raise InvalidPlanError(f"{name!r} is missing from 'given', or does not belong there")
        for name, value in self.plan.given.items():
            tensor, layout = self._value(value, name)
            require(self._may_rest(tensor, layout), f"{name!r} may not rest in its layout")
            self._make(value, KIND_OF_ROLE[tensor.role]).is_protected = True
            self.origin[value] = (name, 0)
            if PARTIAL in layout:
                self.held_back.add(name)
            self._check_pinned_layout(value)
        self.standing_count = len(self.ledger.buffers)

    def begin(self, phase: PhaseName) -> None:
        self.phase = phase
        self.clocks[phase] = Clock([0.0] * len(self.mesh))

    def execute(self, step: Step) -> None:
        if self.blocked_on is not None:
            is_its_wait = isinstance(step, Wait) and step.target == self.blocked_on
            require(is_its_wait, "a blocking collective is not followed by its wait")
        match step:
            case Run():
                self._run(step)
            case Start():
                self._start(step)
            case Wait():
                self._wait(step)
            case Deliver():
                self._deliver(step)
            case Free():
                for value in step.values:
                    require(self.ledger.release(value).owner == value, "a view is freed")
        self.ledger.step += 1

    def end_phase(self) -> None:
        require(not self.transfers, f"a collective is still running when {self.phase} ends")

    def finish(self) -> None:
        for op in self.graph.ops:
            require(op.view or op.name in self.computed, f"op {op.name!r} never runs")
        for tensor in self.graph.tensors:
            if tensor.role in ("gradient", "output"):
                require(tensor.name in self.delivered, f"{tensor.name!r} is never delivered")
        for name in sorted(self.held_back):
            raise InvalidPlanError(f"{name!r} is held back and never reduced")
        for name in self.reductions.values():
            raise InvalidPlanError(f"{name!r} moves in the background but is no weight or gradient")

    def _run(self, step: Run) -> None:
        op = self.ops.get(step.op)
        if op is None:
            raise InvalidPlanError(f"the graph has no op {step.op!r}")
        self._check_turn(op, step)
        counts_match = (len(step.inputs), len(step.outputs)) == (len(op.inputs), len(op.outputs))
        require(counts_match, f"op {op.name!r} has another number of operands")
        operands = zip(step.inputs + step.outputs, op.inputs + op.outputs, strict=True)
        strategy = tuple([self._value(value, name)[1] for value, name in operands])
        is_allowed = allows(sharding_of(self.graph, op), strategy, self.mesh)
        require(is_allowed, f"the rule of op {op.name!r} does not allow these layouts")
        sources = [self.ledger.read(value) for value in step.inputs]
        if op.view:
            require(step.overwrites is None, f"the view {op.name!r} overwrites its input")
            for value in step.outputs:
                seen, base = self._value(value)[0], self.graph.tensor_by_name[sources[0].tensor]
                if step.inputs[0] in self.partial_views or seen.size_bytes != base.size_bytes:
                    self.partial_views.add(value)
                self.ledger.define(value, sources[0])
                self._inherit_origin(value, step.inputs[0])
            return
        self._check_versions(op, step)
        self._check_draws(op, strategy)
        for source in sources:
            self._use(source, by_recompute=step.do == "recompute")
        if step.overwrites is not None:
            self._overwrite(op, step, step.overwrites, sources)
        for value in step.outputs:
            result = self._make(value, "activations")
            result.is_first_result = step.do == "compute"
            result.is_protected = result.tensor in self.pinned.preserved
            self._check_pinned_layout(value)
        if step.overwrites is not None:
            receiver = self.ledger.buffer_of[step.outputs[0]]
            self.overwritten.append((sources[step.overwrites], receiver))
        price = self.prices.op(self.graph, op, strategy)
        if price.workspace_bytes:
            self.ledger.end_scratch(self.ledger.hold(op.name, "workspace", price.workspace_bytes))
        if step.do == "recompute":
            self.clocks[self.phase].recompute_s += price.time_s
        else:
            self.clocks[self.phase].compute_s += price.time_s

    def _check_turn(self, op: Op, step: Run) -> None:
        require(op.view == (step.do == "view"), f"op {op.name!r} may not run as a {step.do}")
        if step.do == "compute":
            require(op.name not in self.computed, f"op {op.name!r} is computed twice")
            require(op.phase == self.phase, f"op {op.name!r} runs outside its phase")
            if op.random or op.impure or op.updates:
                require(op is next(self.effects), f"op {op.name!r} has effects and is out of order")
            self.computed.add(op.name)
            self.dense_left -= op.name in self.dense
        elif step.do == "recompute":
            require(op.name in self.computed, f"op {op.name!r} is recomputed before it has run")
            require(op.phase == "forward", f"op {op.name!r} is no forward op and cannot repeat")
            require(not (op.impure or op.updates), f"op {op.name!r} is impure and cannot repeat")
            may_repeat = op.name not in self.pinned.single_run
            require(
                may_repeat, f"op {op.name!r} is pinned, or its result lasts, so it cannot repeat"
            )
            is_plain = op.name not in self.recomputed and self.phase == "backward"
            require(
                is_plain or self.options.deep or self.graph.mode == "infer",
                f"without deep recomputation, op {op.name!r} repeats only once, in backward",
            )
            self.recomputed.add(op.name)

    def _check_draws(self, op: Op, strategy: Strategy) -> None:
        """A generator's state, or seeds, give the same numbers only on the same shards."""
        if op.random:
            is_same = self.drawn_in.setdefault(op.name, strategy) == strategy
            require(is_same, f"op {op.name!r} is random, so it must repeat in its first layouts")
        for redraw in self.redraws.get(op.name, ()):
            require(
                redraw.agrees(self.drawn_in[redraw.first.name], strategy),
                f"op {op.name!r} draws the random numbers of {redraw.first.name!r} again, so it "
                "must be split as that op is",
            )

    def _use(self, buffer: Buffer, by_recompute: bool = False) -> None:
        """Notes a read, and holds a kept forward result against the pins."""
        buffer.users.append(self.ledger.step)
        writer, pinned = self.writer.get(buffer.tensor), self.pinned
        if self.phase != "backward" or not buffer.is_first_result or writer in pinned.single_run:
            return
        require(writer not in pinned.always, f"op {writer!r} is pinned to be recomputed")
        if by_recompute and pinned.split_points is not None:
            is_allowed = buffer.tensor in pinned.split_points
            require(is_allowed, f"{buffer.tensor!r} is not among the pinned split points")

    def _check_pinned_layout(self, value: int) -> None:
        tensor, layout = self.decoded[value]
        if pinned := self.pinned.layouts.get(tensor.name):
            is_kept = layouts.plainly(layout, tensor.shape, self.mesh) == pinned
            require(is_kept, f"{tensor.name!r} is not in its pinned layout")

    def _check_versions(self, op: Op, step: Run) -> None:
        """An op sees each parameter, buffer and state as it would in the graph's own order."""
        for value in step.inputs:
            if value in self.origin:
                name, version = self._version(value)
                is_due = version == self.due_versions.get((op.name, name), 0)
                require(is_due, f"op {op.name!r} reads {name!r} on the wrong side of an update")
        for index in op.updates:
            name = op.inputs[index]
            is_original = step.inputs[index] == self.plan.given[name]
            require(is_original, f"op {op.name!r} updates a copy of {name!r}")
            self.versions[name] += 1

    def _version(self, value: int) -> tuple[str, int]:
        name, version = self.origin[value]
        is_original = self.ledger.buffer_of[value].owner == self.plan.given[name]
        return name, self.versions[name] if is_original else version

    def _inherit_origin(self, value: int, source: int) -> None:
        if source in self.origin:
            self.origin[value] = self._version(source)

    def _overwrite(self, op: Op, step: Run, index: int, sources: list[Buffer]) -> None:
        require(self.options.reuse, "the request forbids reuse")
        require(index in op.overwrites, f"op {op.name!r} may not overwrite input {index}")
        donor = sources[index]
        require(sources.count(donor) == 1, f"op {op.name!r} overwrites what it reads twice")
        tensor, layout = self._value(step.outputs[0])
        fits = (
            self._value(step.inputs[index])[1] == layout
            and donor.size_bytes == layouts.local_bytes(tensor, layout, self.mesh)
        )  # fmt: skip
        require(fits, f"op {op.name!r} overwrites a buffer of another size or layout")
        is_dense_donor = step.inputs[index] not in self.partial_views
        require(is_dense_donor, f"op {op.name!r} overwrites a view that skips or repeats elements")
        self.ledger.release(step.inputs[index])

    def _start(self, step: Start) -> None:
        tensor, layout = self._value(step.source)
        source = self.ledger.read(step.source)
        hops: list[Hop] = []
        for collective in step.collectives:
            hop = hop_between(layout, self._parse(collective.layout, tensor), self.mesh)
            if hop is None or (hop.kind, hop.axis) != (collective.kind, collective.axis):
                raise InvalidPlanError(f"{collective.kind} cannot give {tensor.name!r} that layout")
            hops.append(hop)
            layout = hop.after
        arrives = hops and layout == self._value(step.target, tensor.name)[1]
        require(arrives, f"the collectives do not bring {tensor.name!r} to its target's layout")
        self._use(source)
        self._check_collectives(tensor, hops)
        target = self._make(step.target, "copies")
        self._inherit_origin(step.target, step.source)
        price = self.prices.reshard(tensor, hops)
        scratch = self.ledger.hold(tensor.name, "workspace", price.scratch_bytes)
        target.is_arriving = True
        source.transfers += 1
        self.transfers[step.target] = Transfer(
            step, self.phase, hops, price, source, target, scratch
        )
        clock = self.clocks[self.phase]
        clock.blocking_s += price.local_s if step.background else price.total_s
        clock.traffic_s = [sum(pair) for pair in zip(clock.traffic_s, price.wire_s, strict=True)]
        if not step.background:
            self.blocked_on = step.target
            return
        require(self.options.overlap, "the request forbids background collectives")
        if tensor.name not in self.weights:
            require(self.dense_left, f"no work is left to hide the reduction of {tensor.name!r}")
            self.reductions[target] = tensor.name

    def _check_collectives(self, tensor: Tensor, hops: list[Hop]) -> None:
        kinds = {hop.kind for hop in hops}.intersection(NETWORK_KINDS)
        for kind in sorted(kinds.difference(self.options.collectives)):
            raise InvalidPlanError(f"the request's runtime has no {kind}")
        if kinds and self.phase != "optimizer" and tensor.name in self.pinned.moved_once:
            copy = (tensor.name, hops[-1].after)
            require(copy not in self.moved, f"a pin forbids moving {tensor.name!r} twice")
            self.moved.add(copy)

    def _wait(self, step: Wait) -> None:
        transfer = self.transfers.pop(step.target, None)
        if transfer is None:
            raise InvalidPlanError(f"value {step.target} is waited for but is not on its way")
        target = transfer.target
        self.finished[step.target] = transfer
        if transfer.step.background and target.tensor in self.weights:
            has_cover = self.dense_left < len(self.dense)
            require(has_cover, f"no work has run yet to hide the gather of {target.tensor!r}")
        target.is_arriving = False
        transfer.source.transfers -= 1
        transfer.source.users.append(self.ledger.step)
        self.ledger.end_scratch(transfer.scratch)
        self.blocked_on = None

    def _deliver(self, step: Deliver) -> None:
        tensor, layout = self._value(step.value)
        buffer = self.ledger.read(step.value)
        self._use(buffer)
        name = tensor.name
        require(tensor.role in ("gradient", "output"), f"{name!r} is no gradient or output")
        if self.phase == "optimizer" and name in self.held_back:
            return self._deliver_sum(step.value, buffer)
        require(name not in self.delivered, f"{name!r} is delivered twice")
        is_whole = PARTIAL not in layout or name in self.held_back
        require(is_whole, f"{name!r} is delivered as a partial sum")
        self.delivered.add(name)
        if tensor.gradient_of is None:
            buffer.is_protected = True
            return
        require(self.phase == "backward", f"{name!r} is delivered outside the backward pass")
        require(step.value != self.plan.given.get(name), f"{name!r} is added to itself")
        if name in self.held_back:
            require(layout == self._resting(name), f"{name!r} is not delivered in its sum's layout")
        else:
            rests = layout == self._resting(tensor.gradient_of)
            require(rests, f"{name!r} is not delivered in its parameter's layout")
        self.reductions.pop(buffer, None)
        if self.passes > 1:
            self.clocks[self.phase].compute_s += self.prices.accumulation_s(tensor, layout)
        else:
            buffer.kind, buffer.is_protected = "gradients", True

    def _deliver_sum(self, value: int, buffer: Buffer) -> None:
        """Takes the one reduction of a gradient that was held back through the passes."""
        tensor, layout = self._value(value)
        name, transfer = tensor.name, self.finished.get(value)
        is_of_sum = (
            transfer is not None
            and transfer.phase == "optimizer"
            and transfer.step.source == self.plan.given[name]
        )
        require(is_of_sum, f"{name!r} is not reduced from its sum, after the last pass")
        rests = layout == self._resting(tensor.gradient_of or "")
        require(rests, f"{name!r} is not delivered in its parameter's layout")
        self.held_back.remove(name)
        buffer.kind, buffer.is_protected = "gradients", True

    def _may_rest(self, tensor: Tensor, layout: Layout) -> bool:
        if tensor.role == "parameter":
            return layouts.can_rest(layout, tensor.shape, self.mesh)
        if (
            tensor.role == "input"
            and self.options.inputs == "local"
            and tensor.batch_dim is not None
        ):
            return layouts.holds_own_rows(layout, tensor, self.mesh)
        if tensor.gradient_of and self.options.may_hold_gradients:
            pairs = zip(layout, self._resting(tensor.gradient_of), strict=True)
            return all(placement in (resting, PARTIAL) for placement, resting in pairs)
        owner = tensor.state_of or tensor.gradient_of
        if owner and self.graph.tensor_by_name[owner].shape == tensor.shape:
            return layout == self._resting(owner)
        return layout == layouts.replicated(self.mesh)

    def _resting(self, name: str) -> Layout:
        return self._value(self.plan.given[name])[1]

    def _make(self, value: int, kind: MemoryKind) -> Buffer:
        tensor, layout = self._value(value)
        size_bytes = layouts.local_bytes(tensor, layout, self.mesh)
        is_right = self.plan.values[value].size_bytes == size_bytes
        require(is_right, f"value {value} of {tensor.name!r} takes {size_bytes} bytes")
        buffer = self.ledger.hold(tensor.name, kind, size_bytes)
        self.ledger.define(value, buffer)
        return buffer

    def _value(self, value: int, expected: str | None = None) -> tuple[Tensor, Layout]:
        known = self.decoded.get(value)
        if known and expected in (None, known[0].name):
            return known
        if value >= len(self.plan.values):
            raise InvalidPlanError(f"the plan has no value {value}")
        entry = self.plan.values[value]
        tensor = self.graph.tensor_by_name.get(entry.tensor)
        if tensor is None or expected not in (None, entry.tensor):
            raise InvalidPlanError(f"value {value} is {entry.tensor!r}, the wrong tensor here")
        known = self.decoded[value] = tensor, self._parse(entry.layout, tensor)
        return known

    def _parse(self, texts: tuple[str, ...], tensor: Tensor) -> Layout:
        try:
            layout = parse_layout(texts, tensor.shape)
        except ValueError as error:
            raise InvalidPlanError(f"{tensor.name!r} has a bad layout: {error}") from None
        if not layouts.is_legal(layout, self.mesh):
            raise InvalidPlanError(f"{tensor.name!r} cannot lie on this mesh as {list(texts)}")
        return layout


def _versions_read(graph: Graph) -> dict[tuple[str, str], int]:
    """How often a tensor has been updated when an op reads it or a view of it, if at all."""
    base: dict[str, str] = {}
    updates: Counter[str] = Counter()
    versions = {}
    for op in graph.ordered_ops:
        bases = [base.get(name, name) for name in op.inputs]
        if op.view:
            base.update(dict.fromkeys(op.outputs, bases[0]))
        for name in filter(updates.__contains__, bases):
            versions[op.name, name] = updates[name]
        for index in op.updates:
            updates[op.inputs[index]] += 1
    return versions
