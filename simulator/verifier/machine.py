"""A naive interpreter of a plan's steps. It shares no code with the solver."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import dropwhile, filterfalse
from typing import Any

from meshplan.schemas.graph import GIVEN_ROLES, Graph, Op, PhaseName, Role, Tensor, once_per_graph
from meshplan.schemas.layout import PARTIAL, Layout
from meshplan.schemas.plan import Deliver, Free, HostCopy, Plan, Run, Start, Step, Wait
from meshplan.schemas.summary import MemoryKind
from meshplan.simulator.cost import layouts
from meshplan.simulator.cost.collectives import Hop
from meshplan.simulator.cost.host import given_on_host, lone_updates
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
from meshplan.simulator.cost.strategies import Strategy, exchanging_axes
from meshplan.simulator.pins import Pinned
from meshplan.simulator.seeds import Redraw, redraws
from meshplan.simulator.verifier.host import Host
from meshplan.simulator.verifier.ledger import Allocation, Ledger
from meshplan.simulator.verifier.values import Form, Values
from meshplan.simulator.verifier.verdicts import Traits, Verdicts, traits_of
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
    """Runs steps one by one, and raises `InvalidPlanError` at the first illegal one.

    What every run must pass is spelt `if ...: raise`, as `require` would double its time.
    """

    def __init__(self, graph: Graph, plan: Plan) -> None:
        self.graph, self.plan = graph, plan
        self.options = plan.request.options
        self.passes = graph.passes * self.options.passes
        self.prices = Prices(plan.request)
        self.mesh = self.prices.mesh
        self.ops, self.traits = graph.op_by_name, graph.per_op(traits_of)
        self.values = Values(graph, plan)
        self.verdicts = Verdicts(graph, plan.request, self.prices, self.values)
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
        self.dense_count = self.dense_left = sum([own.is_dense for own in self.traits.values()])
        self.reductions: dict[Allocation, str] = {}
        self.lone_updates = lone_updates(graph, given_on_host(plan))
        """They keep their order only for their own parameter, which its versions check."""
        self.effects = filterfalse(self.lone_updates.__contains__, _effects(graph))
        self.versions: defaultdict[str, int] = defaultdict(int)
        self.origin: dict[int, tuple[str, int]] = {}
        self.due_versions = versions_read(graph)
        self.drawn_in: dict[str, Strategy] = {}
        self.states, self.last_updates = first_states(graph), last_updates(graph)
        self.expert_axes = experts.expert_axes(plan.request.roles)
        self.dispatched_in: dict[str, Layout] = {}
        self.redraws: defaultdict[str, list[Redraw]] = defaultdict(list)
        for redraw in redraws(graph) if self.mesh else ():
            self.redraws[redraw.again.name].append(redraw)
        self._has_recompute_pins = bool(self.pinned.always) or self.pinned.split_points is not None
        self._regathering = cache(regathering)

    def receive_given(self) -> None:
        """Takes in the tensors that exist before the step."""
        self.ledger.hold("", "reserve", reserve_bytes(self.graph, self.plan.request))
        roles = GIVEN_ROLES | ({"gradient"} if self.passes > 1 else set())
        expected = {tensor.name for tensor in self.graph.tensors if tensor.role in roles}
        for name in sorted(expected ^ self.plan.given.keys()):
            raise Violation.given_mismatch.error(name)
        for name, value in self.plan.given.items():
            tensor, layout = self.values.decode(value, name)
            require(self._may_rest(tensor, layout), Violation.resting_layout, name)
            form, role = self.values.form(value), tensor.role
            on_host = role == "state" and form.on_host
            self._make(value, form, KIND_OF_ROLE[role], on_host).is_protected = True
            self.origin[value] = (name, 0)
            if PARTIAL in layout:
                self.held_back.add(name)
            self._check_pinned_layout(name, layout)
        self.standing_count = len(self.ledger.buffers)

    def begin(self, phase: PhaseName) -> None:
        self.phase = phase
        self.clocks[phase] = PhaseTime([0.0] * len(self.mesh))

    def execute(self, step: Step) -> None:
        if self.blocked_on is not None:
            is_its_wait = isinstance(step, Wait) and step.target == self.blocked_on
            require(is_its_wait, Violation.missing_wait)
        _ACTIONS[type(step)](self, step)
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
        for name, traits in self.traits.items():
            if not (traits.is_view or name in self.computed):
                raise Violation.never_runs.error(name)
        for tensor in self.graph.tensors:
            if tensor.role in ("gradient", "output"):
                require(tensor.name in self.delivered, Violation.never_delivered, tensor.name)
        for name in sorted(self.held_back):
            raise Violation.never_reduced.error(name)
        for name in self.reductions.values():
            raise Violation.background_activation.error(name)

    def _run(self, step: Run) -> None:
        name, do, inputs, outputs = step.op, step.do, step.inputs, step.outputs
        op, traits = self.ops.get(name), self.traits.get(name)
        if op is None or traits is None:
            raise Violation.unknown_op.error(name)
        self._check_turn(name, traits, do)
        operands, expected = inputs + outputs, op.inputs + op.outputs
        if len(inputs) != traits.input_count or len(operands) != len(expected):
            raise Violation.operand_count.error(name)
        forms = self.values.forms(operands, expected)
        stepped = self._stepped(op) if traits.updates else None
        if stepped:
            forms = tuple(
                self.values.form(self.plan.given[self.states[stepped[slot]]])
                if slot in stepped
                else form
                for slot, form in enumerate(forms)
            )
        strategy, price = self.verdicts.on_run(name, forms, step.pieces)
        sources = list(map(self.ledger.read, inputs))
        if traits.is_view:
            if step.overwrites is not None:
                raise Violation.view_overwrites.error(name)
            return self._view(inputs[0], sources[0], outputs, forms[1:])
        if traits.updates or not self.origin.keys().isdisjoint(inputs):
            self._check_versions(name, traits, inputs)
        if traits.is_random or name in self.redraws:
            self._check_draws(op, strategy)
        if traits.may_exchange:
            self._check_exchange(op, strategy)
        for source in sources:
            self._use(source, do == "recompute")
        if (slot := step.overwrites) is not None:
            self._overwrite(op, inputs, slot, forms, sources)
        for value, form in zip(outputs, forms[len(inputs) :], strict=True):
            result = self._make(value, form, "activations")
            result.is_first_result = do == "compute"
            result.is_protected = result.tensor in self.pinned.preserved
            if self.pinned.layouts:
                self._check_pinned_layout(result.tensor, form.layout)
        if slot is not None:
            self.overwritten.append((sources[slot], self.ledger.buffer_of[outputs[0]]))
        if self.host.peak_bytes and not self.host.holds_none_of(sources):
            price = self._with_staging(price, traits, inputs, sources)
        if stepped:
            price = self._with_gathers(price, name, stepped)
        self._charge(name, price, do == "recompute")

    def _view(
        self, viewed: int, source: Allocation, outputs: tuple[int, ...], forms: tuple[Form, ...]
    ) -> None:
        self._require_on_device(source)
        assert source.owner is not None
        base_bytes = self.values.form(source.owner).whole_bytes
        for value, form in zip(outputs, forms, strict=True):
            if viewed in self.partial_views or form.whole_bytes != base_bytes:
                self.partial_views.add(value)
            self.ledger.define(value, source)
            self._inherit_origin(value, viewed)

    def _charge(self, name: str, price: OpPrice, is_repeat: bool) -> None:
        time_s, workspace_bytes, launches, wire_s = price
        if workspace_bytes:
            self.ledger.end_scratch(self.ledger.hold(name, "workspace", workspace_bytes))
        clock = self.clocks[self.phase]
        clock.launches += launches
        clock.blocking_s += wire_s
        if is_repeat:
            clock.recompute_s += time_s - wire_s
        else:
            clock.compute_s += time_s - wire_s

    def _stepped(self, op: Op) -> dict[int, str]:
        """By slot, the parameters that an op of the optimizer updates on their state's shards."""
        slots, names = op.updates if op.phase == "optimizer" else (), op.inputs
        return {slot: names[slot] for slot in slots if names[slot] in self.states}

    def _check_exchange(self, op: Op, strategy: Strategy) -> None:
        """Checks that rows come back from their experts by the way that they went."""
        if matrices := self.traits[op.name].sharding.matrices:
            is_placed = set(exchanging_axes(strategy, matrices)) <= set(self.expert_axes)
            require(is_placed, Violation.exchange_axis, op.name)
        elif self.expert_axes:
            name, layout = op.inputs[experts.CHOICES], strategy[experts.CHOICES]
            is_same = self.dispatched_in.setdefault(name, layout) == layout
            require(is_same, Violation.exchange_layout, op.name)

    def _with_staging(
        self, price: OpPrice, traits: Traits, inputs: tuple[int, ...], sources: list[Allocation]
    ) -> OpPrice:
        """The optimizer's ops also fetch the state that rests on the host, and put it back."""
        for slot, source in enumerate(sources):
            if source in self.host:
                is_staged = source.kind == "optimizer_state" and self.phase == "optimizer"
                require(is_staged, Violation.wrong_place, source.tensor)
                size_bytes = self.values.form(inputs[slot]).local_bytes
                staging_s = self.host.prices.staging_s(size_bytes, slot in traits.updates)
                price = price.plus(OpPrice(staging_s, size_bytes, 0))
        return price

    def _with_gathers(self, price: OpPrice, name: str, stepped: dict[int, str]) -> OpPrice:
        """Under ZeRO-1, the op that updates a parameter last also gathers it."""
        for parameter in stepped.values():
            state, resting = self._state_layout(parameter), self._resting(parameter)
            if state != resting and self.last_updates[parameter] == name:
                tensor = self.graph.tensor_by_name[parameter]
                price = price.plus(self.prices.regathering(tensor, state, resting))
        return price

    def _check_turn(self, name: str, traits: Traits, do: str) -> None:
        if traits.is_view != (do == "view"):
            raise Violation.view_mismatch.error(name, do)
        if do == "compute":
            if name in self.computed:
                raise Violation.computed_twice.error(name)
            if traits.phase != self.phase:
                raise Violation.wrong_phase.error(name)
            if traits.has_effects and name not in self.lone_updates and name != next(self.effects):
                raise Violation.effect_order.error(name)
            self.computed.add(name)
            self.dense_left -= traits.is_dense
        elif do == "recompute":
            require(name in self.computed, Violation.early_recompute, name)
            require(traits.phase == "forward", Violation.recompute_not_forward, name)
            require(not (self.ops[name].impure or traits.updates), Violation.recompute_impure, name)
            require(name not in self.pinned.single_run, Violation.recompute_forbidden, name)
            is_plain = name not in self.recomputed and self.phase == "backward"
            may_repeat = is_plain or self.options.deep or self.graph.mode == "infer"
            require(may_repeat, Violation.recompute_deep, name)
            self.recomputed.add(name)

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
        if not (self._has_recompute_pins and self.phase == "backward" and buffer.is_first_result):
            return
        writer, pinned = self.graph.writer_of[buffer.tensor].name, self.pinned
        if writer in pinned.single_run:
            return
        require(writer not in pinned.always, Violation.pinned_recompute, writer)
        if by_recompute and pinned.split_points is not None:
            is_allowed = buffer.tensor in pinned.split_points
            require(is_allowed, Violation.pinned_split_point, buffer.tensor)

    def _check_pinned_layout(self, name: str, layout: Layout) -> None:
        if pinned := self.pinned.layouts.get(name):
            shape = self.graph.tensor_by_name[name].shape
            is_kept = layouts.plainly(layout, shape, self.mesh) == pinned
            require(is_kept, Violation.pinned_layout, name)

    def _check_versions(self, op: str, traits: Traits, inputs: tuple[int, ...]) -> None:
        """Checks that an op sees each given tensor as it would in the graph's own order."""
        for value in filter(self.origin.__contains__, inputs):
            name, version = self._version(value)
            if version != self.due_versions.get((op, name), 0):
                raise Violation.stale_read.error(op, name)
        for slot in traits.updates:
            name = self.values.names[inputs[slot]]
            require(inputs[slot] == self.plan.given[name], Violation.updates_copy, op, name)
            self.versions[name] += 1

    def _version(self, value: int) -> tuple[str, int]:
        name, version = self.origin[value]
        is_original = self.ledger.buffer_of[value].owner == self.plan.given[name]
        return name, self.versions[name] if is_original else version

    def _inherit_origin(self, value: int, source: int) -> None:
        if source in self.origin:
            self.origin[value] = self._version(source)

    def _overwrite(
        self,
        op: Op,
        inputs: tuple[int, ...],
        slot: int,
        forms: tuple[Form, ...],
        sources: list[Allocation],
    ) -> None:
        if not self.options.reuse:
            raise Violation.reuse_forbidden.error()
        if slot not in op.overwrites:
            raise Violation.not_a_donor.error(op.name, slot)
        donor, result = sources[slot], forms[len(inputs)]
        if sources.count(donor) != 1:
            raise Violation.donor_read_twice.error(op.name)
        given_up = self.values.form(inputs[slot])
        if given_up.layout != result.layout or donor.size_bytes != result.local_bytes:
            raise Violation.donor_size.error(op.name)
        if inputs[slot] in self.partial_views:
            raise Violation.donor_not_dense.error(op.name)
        self.ledger.release(inputs[slot])

    def _free(self, step: Free) -> None:
        for value in step.values:
            buffer = self.ledger.release(value)
            if buffer.owner != value:
                raise Violation.view_freed.error()
            self.host.release(buffer)

    def _start(self, step: Start) -> None:
        tensor, _ = self.values.decode(step.source)
        source = self.ledger.read(step.source)
        self._require_on_device(source)
        hops, price, uses_network = self.verdicts.on_copy(step, self.phase)
        self._use(source)
        if uses_network and self.phase != "optimizer" and tensor.name in self.pinned.moved_once:
            copy = (tensor.name, hops[-1].after)
            require(copy not in self.moved, Violation.pinned_collective, tensor.name)
            self.moved.add(copy)
        target = self._make(step.target, self.values.form(step.target), "copies")
        self._inherit_origin(step.target, step.source)
        if source in self.reductions:  # A gradient's view may need a second copy to be delivered.
            self.reductions[target] = self.reductions.pop(source)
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

    def _wait(self, step: Wait) -> None:
        if step.target in self.host.transfers:
            clock = self.clocks[self.phase]
            clock.blocking_s += self.host.wait(step.target, clock.busy_s)
            return
        transfer = self.transfers.pop(step.target, None)
        if transfer is None:
            raise Violation.not_started.error(step.target)
        target = transfer.target
        self.finished[step.target] = transfer
        if transfer.step.background and target.tensor in self.weights:
            has_cover = self.dense_left < self.dense_count
            require(has_cover, Violation.no_work_before, target.tensor)
        target.is_arriving = False
        transfer.source.transfers -= 1
        transfer.source.users.append(self.ledger.step)
        self.ledger.end_scratch(transfer.scratch)
        self.blocked_on = None

    def _copy_with_host(self, step: HostCopy) -> None:
        tensor, layout = self.values.decode(step.source)
        source, leaves = self.ledger.read(step.source), step.do == "offload"
        is_result = source.owner == step.source and tensor.role not in GIVEN_ROLES
        require(is_result, Violation.not_offloadable, tensor.name)
        require((source in self.host) != leaves, Violation.wrong_place, tensor.name)
        is_same = self.values.form(step.target, tensor.name).layout == layout
        require(is_same, Violation.offload_layout, tensor.name)
        source.users.append(self.ledger.step)
        target = self._make(
            step.target, self.values.form(step.target), "activations", on_host=leaves
        )
        target.is_first_result = source.is_first_result
        self._inherit_origin(step.target, step.source)
        clock = self.clocks[self.phase]
        clock.blocking_s += self.host.prices.local_s(source.size_bytes + target.size_bytes)
        clock.launches += 1
        self.host.send(source, target, clock.busy_s)

    def _require_on_device(self, buffer: Allocation) -> None:
        if buffer in self.host:
            raise Violation.wrong_place.error(buffer.tensor)

    def _deliver(self, step: Deliver) -> None:
        tensor, layout = self.values.decode(step.value)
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
        tensor, layout = self.values.decode(value)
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
            hops = self._regathering(layout, self._resting(owner), tensor.shape, self.mesh)
            may_gather = hops == [] or (hops and self.options.may_shard_state)
            return bool(may_gather) and layout == self._state_layout(owner)
        return layout == layouts.replicated(self.mesh)

    def _resting(self, name: str) -> Layout:
        return self.values.form(self.plan.given[name]).layout

    def _state_layout(self, parameter: str) -> Layout:
        """How its state and its reduced gradient lie: as it does itself, unless under ZeRO-1."""
        return self._resting(self.states.get(parameter, parameter))

    def _make(self, value: int, form: Form, kind: MemoryKind, on_host: bool = False) -> Allocation:
        name, size_bytes = self.values.names[value], 0 if on_host else form.local_bytes
        if form.on_host != on_host:
            raise Violation.wrong_place.error(name)
        if form.stated_bytes != size_bytes:
            raise Violation.value_size.error(value, name, size_bytes)
        buffer = self.ledger.hold(name, kind, size_bytes)
        self.ledger.define(value, buffer)
        if on_host:
            copies = self.options.in_flight if kind == "activations" else 1
            self.host.hold(buffer, form.local_bytes, copies)
        return buffer


# A table, since `isinstance` is slow for pydantic's classes.
_ACTIONS: dict[type[Step], Callable[[Machine, Any], None]] = {
    Run: Machine._run,
    Start: Machine._start,
    HostCopy: Machine._copy_with_host,
    Wait: Machine._wait,
    Deliver: Machine._deliver,
    Free: Machine._free,
}


@once_per_graph
def _effects(graph: Graph) -> list[str]:
    """The ops that must keep their order."""
    traits = graph.per_op(traits_of)
    return [op.name for op in graph.ordered_ops if traits[op.name].has_effects]


@once_per_graph
def versions_read(graph: Graph) -> Mapping[tuple[str, str], int]:
    """How often a tensor has been updated when an op reads it or a view of it, if at all."""
    updates: Counter[str] = Counter()
    versions = {}
    for op in dropwhile(lambda op: not op.updates, graph.ordered_ops):
        bases = [graph.base_of_view.get(name, name) for name in op.inputs]
        for name in filter(updates.__contains__, bases):
            versions[op.name, name] = updates[name]
        for index in op.updates:
            updates[op.inputs[index]] += 1
    return versions
