"""A naive interpreter of a plan's steps. It shares no code with the solver."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from meshplan.schemas.graph import GIVEN_ROLES, PHASES, Graph, Op, PhaseName, Role, Tensor
from meshplan.schemas.layout import PARTIAL, Layout, parse_layout
from meshplan.schemas.plan import Deliver, Free, HostCopy, Plan, Run, Start, Step, Wait
from meshplan.schemas.request import NETWORK_KINDS
from meshplan.schemas.summary import MemoryKind
from meshplan.simulator.cost import layouts
from meshplan.simulator.cost.collectives import Hop, hop_between
from meshplan.simulator.cost.dense import is_dense
from meshplan.simulator.cost.parallel import experts
from meshplan.simulator.cost.parallel.states import first_states, last_updates, regathering
from meshplan.simulator.cost.prices import (
    OpPrice,
    Prices,
    ReshardPrice,
    phase_time_s,
    weight_tensors,
)
from meshplan.simulator.cost.reserve import reserve_bytes
from meshplan.simulator.cost.strategies import Strategy, allows, exchanging_axes, sharding_of
from meshplan.simulator.pins import Pinned
from meshplan.simulator.seeds import Redraw, redraws
from meshplan.simulator.verifier.host import Host
from meshplan.simulator.verifier.ledger import Allocation, Ledger
from meshplan.simulator.verifier.violations import Violation, require

KIND_OF_ROLE: dict[Role, MemoryKind] = {
    "input": "inputs",
    "parameter": "parameters",
    "buffer": "parameters",
    "state": "optimizer_state",
    "gradient": "gradients",
}


@dataclass
class PhaseTime:
    """The seconds that one pass through a phase spends."""

    traffic_s: list[float]
    compute_s: float = 0.0
    recompute_s: float = 0.0
    blocking_s: float = 0.0
    background_s: float = 0.0
    launches: int = 0

    @property
    def busy_s(self) -> float:
        return self.compute_s + self.recompute_s + self.blocking_s

    def device_s(self, prices: Prices) -> float:
        """The time until compute and the network are both done."""
        return phase_time_s(self.busy_s, prices.queues_s(self.traffic_s, self.background_s))

    def starved_s(self, prices: Prices) -> float:
        """How much longer than that the host takes to issue the kernels."""
        return max(0.0, self.launches * prices.dispatch_s - self.device_s(prices))


@dataclass
class StartedCopy:
    """A reshard from its start on, with its price and what it holds."""

    step: Start
    phase: PhaseName
    hops: list[Hop]
    price: ReshardPrice
    source: Allocation
    target: Allocation
    scratch: Allocation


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
        self.host = Host(plan.request, graph.target)
        self.clocks: dict[PhaseName, PhaseTime] = {}
        self.phase: PhaseName = "forward"
        self.computed: set[str] = set()
        self.recomputed: set[str] = set()
        self.partial_views: set[int] = set()
        self.delivered: set[str] = set()
        self.held_back: set[str] = set()
        self.transfers: dict[int, StartedCopy] = {}
        self.finished: dict[int, StartedCopy] = {}
        self.overwritten: list[tuple[Allocation, Allocation]] = []
        self.standing_count = 0
        self.pinned = Pinned(graph, plan.request)
        self.moved: set[tuple[str, Layout]] = set()
        self.blocked_on: int | None = None
        self.shardings = graph.per_op(sharding_of)
        self.dense = {name for name, is_so in graph.per_op(is_dense).items() if is_so}
        self.dense_left = len(self.dense)
        self.reductions: dict[Allocation, str] = {}
        self.effects = (op for op in graph.ordered_ops if op.random or op.impure or op.updates)
        self.versions: Counter[str] = Counter()
        self.origin: dict[int, tuple[str, int]] = {}
        self.due_versions = _versions_read(graph)
        self.decoded: dict[int, tuple[Tensor, Layout]] = {}
        self.drawn_in: dict[str, Strategy] = {}
        self.states, self.last_updates = first_states(graph), last_updates(graph)
        self.expert_axes = experts.expert_axes(plan.request.roles)
        self.dispatched_in: dict[str, Layout] = {}
        self.redraws: defaultdict[str, list[Redraw]] = defaultdict(list)
        for redraw in redraws(graph) if self.mesh else ():
            self.redraws[redraw.again.name].append(redraw)

    def receive_given(self) -> None:
        """Takes in the tensors that exist before the step."""
        self.ledger.hold("", "reserve", reserve_bytes(self.graph, self.plan.request))
        roles = GIVEN_ROLES | ({"gradient"} if self.passes > 1 else set())
        expected = {tensor.name for tensor in self.graph.tensors if tensor.role in roles}
        for name in sorted(expected ^ self.plan.given.keys()):
            raise Violation.given_mismatch.error(name)
        for name, value in self.plan.given.items():
            tensor, layout = self._value(value, name)
            require(self._may_rest(tensor, layout), Violation.resting_layout, name)
            on_host = tensor.role == "state" and self.plan.values[value].on_host
            self._make(value, KIND_OF_ROLE[tensor.role], on_host).is_protected = True
            self.origin[value] = (name, 0)
            if PARTIAL in layout:
                self.held_back.add(name)
            self._check_pinned_layout(value)
        self.standing_count = len(self.ledger.buffers)

    def begin(self, phase: PhaseName) -> None:
        self.phase = phase
        self.clocks[phase] = PhaseTime([0.0] * len(self.mesh))

    def execute(self, step: Step) -> None:
        if self.blocked_on is not None:
            is_its_wait = isinstance(step, Wait) and step.target == self.blocked_on
            require(is_its_wait, Violation.missing_wait)
        match step:
            case Run():
                self._run(step)
            case Start():
                self._start(step)
            case HostCopy():
                self._copy_with_host(step)
            case Wait() if step.target in self.host.transfers:
                clock = self.clocks[self.phase]
                clock.blocking_s += self.host.wait(step.target, clock.busy_s)
            case Wait():
                self._wait(step)
            case Deliver():
                self._deliver(step)
            case Free():
                for value in step.values:
                    buffer = self.ledger.release(value)
                    require(buffer.owner == value, Violation.view_freed)
                    self.host.release(buffer)
        self.ledger.step += 1

    def end_phase(self) -> None:
        require(not (self.transfers or self.host.transfers), Violation.still_running, self.phase)

    def share_latency(self, target: int) -> None:
        """Refunds the latency of a finished copy that rode in another's bucket."""
        transfer = self.finished[target]
        clock = self.clocks[transfer.phase]
        for axis, latency_s in enumerate(transfer.price.latency_s):
            clock.traffic_s[axis] -= latency_s
            clock.background_s -= latency_s * transfer.step.background

    def finish(self) -> None:
        for op in self.graph.ops:
            require(op.view or op.name in self.computed, Violation.never_runs, op.name)
        for tensor in self.graph.tensors:
            if tensor.role in ("gradient", "output"):
                require(tensor.name in self.delivered, Violation.never_delivered, tensor.name)
        for name in sorted(self.held_back):
            raise Violation.never_reduced.error(name)
        for name in self.reductions.values():
            raise Violation.background_activation.error(name)

    def _run(self, step: Run) -> None:
        op = self.ops.get(step.op)
        if op is None:
            raise Violation.unknown_op.error(step.op)
        self._check_turn(op, step)
        counts_match = (len(step.inputs), len(step.outputs)) == (len(op.inputs), len(op.outputs))
        require(counts_match, Violation.operand_count, op.name)
        operands = zip(step.inputs + step.outputs, op.inputs + op.outputs, strict=True)
        strategy = tuple([self._value(value, name)[1] for value, name in operands])
        if stepped := self._stepped(op):
            strategy = tuple(
                self._state_layout(stepped[slot]) if slot in stepped else layout
                for slot, layout in enumerate(strategy)
            )
        is_allowed = allows(self.shardings[op.name], strategy, self.mesh)
        require(is_allowed, Violation.illegal_strategy, op.name)
        sources = [self.ledger.read(value) for value in step.inputs]
        if op.view:
            require(step.overwrites is None, Violation.view_overwrites, op.name)
            self._require_on_device(sources[0])
            for value in step.outputs:
                seen, base = self._value(value)[0], self.graph.tensor_by_name[sources[0].tensor]
                if step.inputs[0] in self.partial_views or seen.size_bytes != base.size_bytes:
                    self.partial_views.add(value)
                self.ledger.define(value, sources[0])
                self._inherit_origin(value, step.inputs[0])
            return
        self._check_versions(op, step)
        self._check_draws(op, strategy)
        self._check_exchange(op, strategy)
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
        price = self._price(op, step, strategy, sources)
        if price.workspace_bytes:
            self.ledger.end_scratch(self.ledger.hold(op.name, "workspace", price.workspace_bytes))
        self.clocks[self.phase].launches += price.launches
        self.clocks[self.phase].blocking_s += price.wire_s
        if step.do == "recompute":
            self.clocks[self.phase].recompute_s += price.time_s - price.wire_s
        else:
            self.clocks[self.phase].compute_s += price.time_s - price.wire_s

    def _stepped(self, op: Op) -> dict[int, str]:
        """By slot, the parameters that an op of the optimizer updates on their state's shards."""
        slots = op.updates if op.phase == "optimizer" else ()
        return {slot: op.inputs[slot] for slot in slots if op.inputs[slot] in self.states}

    def _check_exchange(self, op: Op, strategy: Strategy) -> None:
        """Checks that rows come back from their experts by the way that they went."""
        if matrices := self.shardings[op.name].matrices:
            is_placed = set(exchanging_axes(strategy, matrices)) <= set(self.expert_axes)
            require(is_placed, Violation.exchange_axis, op.name)
        elif self.expert_axes and op.kind in (experts.DISPATCH, experts.COMBINE):
            name, layout = op.inputs[experts.CHOICES], strategy[experts.CHOICES]
            is_same = self.dispatched_in.setdefault(name, layout) == layout
            require(is_same, Violation.exchange_layout, op.name)

    def _price(self, op: Op, step: Run, strategy: Strategy, sources: list[Allocation]) -> OpPrice:
        """The optimizer's ops also fetch the state that rests on the host, and put it back."""
        variant = None
        if op.variants or step.pieces:
            variant = next((each for each in op.variants if each.pieces == step.pieces), None)
            require(variant, Violation.unknown_variant, op.name, step.pieces)
        price = self.prices.op(self.graph, op, strategy, variant)
        for slot, source in enumerate(sources if self.host.peak_bytes else ()):
            if source in self.host:
                is_staged = source.kind == "optimizer_state" and self.phase == "optimizer"
                require(is_staged, Violation.wrong_place, source.tensor)
                size_bytes = layouts.local_bytes(*self._value(step.inputs[slot]), self.mesh)
                staging_s = self.host.prices.staging_s(size_bytes, slot in op.updates)
                price = price.plus(OpPrice(staging_s, size_bytes, 0))
        for name in self._stepped(op).values():
            if self.last_updates[name] == op.name:
                ends = self._state_layout(name), self._resting(name)
                price = price.plus(self.prices.regathering(self.graph.tensor_by_name[name], *ends))
        return price

    def _check_turn(self, op: Op, step: Run) -> None:
        require(op.view == (step.do == "view"), Violation.view_mismatch, op.name, step.do)
        if step.do == "compute":
            require(op.name not in self.computed, Violation.computed_twice, op.name)
            require(op.phase == self.phase, Violation.wrong_phase, op.name)
            if op.random or op.impure or op.updates:
                require(op is next(self.effects), Violation.effect_order, op.name)
            self.computed.add(op.name)
            self.dense_left -= op.name in self.dense
        elif step.do == "recompute":
            require(op.name in self.computed, Violation.early_recompute, op.name)
            require(op.phase == "forward", Violation.recompute_not_forward, op.name)
            require(not (op.impure or op.updates), Violation.recompute_impure, op.name)
            may_repeat = op.name not in self.pinned.single_run
            require(may_repeat, Violation.recompute_forbidden, op.name)
            is_plain = op.name not in self.recomputed and self.phase == "backward"
            require(
                is_plain or self.options.deep or self.graph.mode == "infer",
                Violation.recompute_deep,
                op.name,
            )
            self.recomputed.add(op.name)

    def _check_draws(self, op: Op, strategy: Strategy) -> None:
        """Checks that random numbers are drawn again on the same shards, or they would differ."""
        if op.random:
            is_same = self.drawn_in.setdefault(op.name, strategy) == strategy
            require(is_same, Violation.random_layout, op.name)
        for redraw in self.redraws.get(op.name, ()):
            require(
                redraw.agrees(self.drawn_in[redraw.first.name], strategy),
                Violation.seed_layout,
                op.name,
                redraw.first.name,
            )

    def _use(self, buffer: Allocation, by_recompute: bool = False) -> None:
        """Notes a read, and holds a kept forward result against the pins."""
        buffer.users.append(self.ledger.step)
        writer, pinned = self.writer.get(buffer.tensor), self.pinned
        if self.phase != "backward" or not buffer.is_first_result or writer in pinned.single_run:
            return
        require(writer not in pinned.always, Violation.pinned_recompute, writer)
        if by_recompute and pinned.split_points is not None:
            is_allowed = buffer.tensor in pinned.split_points
            require(is_allowed, Violation.pinned_split_point, buffer.tensor)

    def _check_pinned_layout(self, value: int) -> None:
        tensor, layout = self.decoded[value]
        if pinned := self.pinned.layouts.get(tensor.name):
            is_kept = layouts.plainly(layout, tensor.shape, self.mesh) == pinned
            require(is_kept, Violation.pinned_layout, tensor.name)

    def _check_versions(self, op: Op, step: Run) -> None:
        """Checks that an op sees each given tensor as it would in the graph's own order."""
        for value in step.inputs:
            if value in self.origin:
                name, version = self._version(value)
                is_due = version == self.due_versions.get((op.name, name), 0)
                require(is_due, Violation.stale_read, op.name, name)
        for index in op.updates:
            name = op.inputs[index]
            is_original = step.inputs[index] == self.plan.given[name]
            require(is_original, Violation.updates_copy, op.name, name)
            self.versions[name] += 1

    def _version(self, value: int) -> tuple[str, int]:
        name, version = self.origin[value]
        is_original = self.ledger.buffer_of[value].owner == self.plan.given[name]
        return name, self.versions[name] if is_original else version

    def _inherit_origin(self, value: int, source: int) -> None:
        if source in self.origin:
            self.origin[value] = self._version(source)

    def _overwrite(self, op: Op, step: Run, index: int, sources: list[Allocation]) -> None:
        require(self.options.reuse, Violation.reuse_forbidden)
        require(index in op.overwrites, Violation.not_a_donor, op.name, index)
        donor = sources[index]
        require(sources.count(donor) == 1, Violation.donor_read_twice, op.name)
        tensor, layout = self._value(step.outputs[0])
        fits = (
            self._value(step.inputs[index])[1] == layout
            and donor.size_bytes == layouts.local_bytes(tensor, layout, self.mesh)
        )  # fmt: skip
        require(fits, Violation.donor_size, op.name)
        is_dense_donor = step.inputs[index] not in self.partial_views
        require(is_dense_donor, Violation.donor_not_dense, op.name)
        self.ledger.release(step.inputs[index])

    def _start(self, step: Start) -> None:
        tensor, layout = self._value(step.source)
        source = self.ledger.read(step.source)
        self._require_on_device(source)
        hops: list[Hop] = []
        for collective in step.collectives:
            hop = hop_between(layout, self._parse(collective.layout, tensor), self.mesh)
            if hop is None or (hop.kind, hop.axis) != (collective.kind, collective.axis):
                raise Violation.illegal_collective.error(collective.kind, tensor.name)
            hops.append(hop)
            layout = hop.after
        arrives = hops and layout == self._value(step.target, tensor.name)[1]
        require(arrives, Violation.wrong_arrival, tensor.name)
        self._use(source)
        self._check_collectives(tensor, hops)
        target = self._make(step.target, "copies")
        self._inherit_origin(step.target, step.source)
        price = self.prices.reshard(tensor, hops)
        if not step.background:
            price = self.prices.blocking(price, PHASES.index(self.phase))
        scratch = self.ledger.hold(tensor.name, "workspace", price.scratch_bytes)
        target.is_arriving = True
        source.transfers += 1
        self.transfers[step.target] = StartedCopy(
            step, self.phase, hops, price, source, target, scratch
        )
        clock = self.clocks[self.phase]
        clock.blocking_s += price.local_s if step.background else price.total_s
        clock.traffic_s = [sum(pair) for pair in zip(clock.traffic_s, price.wire_s, strict=True)]
        clock.launches += price.launches
        if not step.background:
            self.blocked_on = step.target
            return
        clock.background_s += sum(price.wire_s)
        require(self.options.overlap, Violation.overlap_forbidden)
        if tensor.name not in self.weights:
            require(self.dense_left, Violation.no_work_after, tensor.name)
            self.reductions[target] = tensor.name

    def _check_collectives(self, tensor: Tensor, hops: list[Hop]) -> None:
        kinds = {hop.kind for hop in hops}.intersection(NETWORK_KINDS)
        for kind in sorted(kinds.difference(self.options.collectives)):
            raise Violation.unavailable_collective.error(kind)
        if kinds and self.phase != "optimizer" and tensor.name in self.pinned.moved_once:
            copy = (tensor.name, hops[-1].after)
            require(copy not in self.moved, Violation.pinned_collective, tensor.name)
            self.moved.add(copy)

    def _wait(self, step: Wait) -> None:
        transfer = self.transfers.pop(step.target, None)
        if transfer is None:
            raise Violation.not_started.error(step.target)
        target = transfer.target
        self.finished[step.target] = transfer
        if transfer.step.background and target.tensor in self.weights:
            has_cover = self.dense_left < len(self.dense)
            require(has_cover, Violation.no_work_before, target.tensor)
        target.is_arriving = False
        transfer.source.transfers -= 1
        transfer.source.users.append(self.ledger.step)
        self.ledger.end_scratch(transfer.scratch)
        self.blocked_on = None

    def _copy_with_host(self, step: HostCopy) -> None:
        tensor, layout = self._value(step.source)
        source, leaves = self.ledger.read(step.source), step.do == "offload"
        is_result = source.owner == step.source and tensor.role not in GIVEN_ROLES
        require(is_result, Violation.not_offloadable, tensor.name)
        require((source in self.host) != leaves, Violation.wrong_place, tensor.name)
        is_same = self._value(step.target, tensor.name)[1] == layout
        require(is_same, Violation.offload_layout, tensor.name)
        source.users.append(self.ledger.step)
        target = self._make(step.target, "activations", on_host=leaves)
        target.is_first_result = source.is_first_result
        self._inherit_origin(step.target, step.source)
        clock = self.clocks[self.phase]
        clock.blocking_s += self.host.prices.local_s(source.size_bytes + target.size_bytes)
        clock.launches += 1
        self.host.send(source, target, clock.busy_s)

    def _require_on_device(self, buffer: Allocation) -> None:
        require(buffer not in self.host, Violation.wrong_place, buffer.tensor)

    def _deliver(self, step: Deliver) -> None:
        tensor, layout = self._value(step.value)
        buffer = self.ledger.read(step.value)
        self._require_on_device(buffer)
        self._use(buffer)
        name = tensor.name
        require(tensor.role in ("gradient", "output"), Violation.not_deliverable, name)
        if self.phase == "optimizer" and name in self.held_back:
            return self._deliver_sum(step.value, buffer)
        require(name not in self.delivered, Violation.delivered_twice, name)
        is_whole = PARTIAL not in layout or name in self.held_back
        require(is_whole, Violation.partial_delivery, name)
        self.delivered.add(name)
        if tensor.gradient_of is None:
            buffer.is_protected = True
            return
        require(self.phase == "backward", Violation.delivery_phase, name)
        require(step.value != self.plan.given.get(name), Violation.added_to_itself, name)
        if name in self.held_back:
            require(layout == self._resting(name), Violation.sum_layout, name)
        else:
            rests = layout == self._state_layout(tensor.gradient_of)
            require(rests, Violation.delivery_layout, name)
        self.reductions.pop(buffer, None)
        if self.passes > 1:
            self.clocks[self.phase].compute_s += self.prices.accumulation_s(tensor, layout)
            self.clocks[self.phase].launches += 1
        else:
            buffer.kind, buffer.is_protected = "gradients", True

    def _deliver_sum(self, value: int, buffer: Allocation) -> None:
        """Takes the one reduction of a gradient that was held back through the passes."""
        tensor, layout = self._value(value)
        name, transfer = tensor.name, self.finished.get(value)
        is_of_sum = (
            transfer is not None
            and transfer.phase == "optimizer"
            and transfer.step.source == self.plan.given[name]
        )
        require(is_of_sum, Violation.not_from_sum, name)
        rests = layout == self._state_layout(tensor.gradient_of or "")
        require(rests, Violation.delivery_layout, name)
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
            pairs = zip(layout, self._state_layout(tensor.gradient_of), strict=True)
            return all(placement in (resting, PARTIAL) for placement, resting in pairs)
        owner = tensor.state_of or tensor.gradient_of
        if owner and self.graph.tensor_by_name[owner].shape == tensor.shape:
            hops = regathering(layout, self._resting(owner), tensor.shape, self.mesh)
            may_gather = hops == [] or (hops and self.options.may_shard_state)
            return bool(may_gather) and layout == self._state_layout(owner)
        return layout == layouts.replicated(self.mesh)

    def _resting(self, name: str) -> Layout:
        return self._value(self.plan.given[name])[1]

    def _state_layout(self, parameter: str) -> Layout:
        """How its state and its reduced gradient lie: as it does itself, unless under ZeRO-1."""
        return self._resting(self.states.get(parameter, parameter))

    def _make(self, value: int, kind: MemoryKind, on_host: bool = False) -> Allocation:
        tensor, layout = self._value(value)
        entry, whole_bytes = self.plan.values[value], layouts.local_bytes(tensor, layout, self.mesh)
        size_bytes = 0 if on_host else whole_bytes
        require(entry.on_host == on_host, Violation.wrong_place, tensor.name)
        require(
            entry.size_bytes == size_bytes, Violation.value_size, value, tensor.name, size_bytes
        )
        buffer = self.ledger.hold(tensor.name, kind, size_bytes)
        self.ledger.define(value, buffer)
        if on_host:
            self.host.hold(
                buffer, whole_bytes, self.options.in_flight if kind == "activations" else 1
            )
        return buffer

    def _value(self, value: int, expected: str | None = None) -> tuple[Tensor, Layout]:
        known = self.decoded.get(value)
        if known and expected in (None, known[0].name):
            return known
        if value >= len(self.plan.values):
            raise Violation.unknown_value.error(value)
        entry = self.plan.values[value]
        tensor = self.graph.tensor_by_name.get(entry.tensor)
        if tensor is None or expected not in (None, entry.tensor):
            raise Violation.wrong_tensor.error(value, entry.tensor)
        known = self.decoded[value] = tensor, self._parse(entry.layout, tensor)
        return known

    def _parse(self, texts: tuple[str, ...], tensor: Tensor) -> Layout:
        try:
            layout = parse_layout(texts, tensor.shape)
        except ValueError as error:
            raise Violation.bad_layout.error(tensor.name, error) from None
        if not layouts.is_legal(layout, self.mesh):
            raise Violation.illegal_layout.error(tensor.name, list(texts))
        return layout


def _versions_read(graph: Graph) -> dict[tuple[str, str], int]:
    """How often a tensor has been updated when an op reads it or a view of it, if at all."""
    updates: Counter[str] = Counter()
    versions = {}
    for op in graph.ordered_ops:
        bases = [graph.base_of_view.get(name, name) for name in op.inputs] if updates else []
        for name in filter(updates.__contains__, bases):
            versions[op.name, name] = updates[name]
        for index in op.updates:
            updates[op.inputs[index]] += 1
    return versions
