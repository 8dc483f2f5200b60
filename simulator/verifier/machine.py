"""A naive interpreter of a plan's steps. It shares no code with the solver."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from meshplan.schemas.graph import GIVEN_ROLES, Graph, Op, PhaseName, Role
from meshplan.schemas.layout import PARTIAL
from meshplan.schemas.plan import Deliver, Free, HostCopy, Plan, Run, Start, Step, Wait
from meshplan.schemas.summary import MemoryKind
from meshplan.simulator.cost.collectives import Hop
from meshplan.simulator.cost.prices import OpPrice, Prices, ReshardPrice, weight_tensors
from meshplan.simulator.cost.reserve import reserve_bytes
from meshplan.simulator.pins import Pinned
from meshplan.simulator.verifier.clocks import PhaseTime
from meshplan.simulator.verifier.host import Host
from meshplan.simulator.verifier.ledger import Allocation, Ledger
from meshplan.simulator.verifier.pin_checks import PinChecks
from meshplan.simulator.verifier.resting import Resting
from meshplan.simulator.verifier.turns import Turns
from meshplan.simulator.verifier.values import Form, Values
from meshplan.simulator.verifier.verdicts import Traits, Verdicts, traits_of
from meshplan.simulator.verifier.versions import Versions
from meshplan.simulator.verifier.violations import Violation, require

KIND_OF_ROLE: dict[Role, MemoryKind] = {
    "input": "inputs",
    "parameter": "parameters",
    "buffer": "parameters",
    "state": "optimizer_state",
    "gradient": "gradients",
}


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
        self.partial_views: set[int] = set()
        self.delivered: set[str] = set()
        self.held_back: set[str] = set()
        self.transfers: dict[int, StartedCopy] = {}
        self.finished: dict[int, StartedCopy] = {}
        self.overwritten: list[tuple[Allocation, Allocation]] = []
        self.standing_count = 0
        self.pinned = Pinned(graph, plan.request)
        self.pins = PinChecks(graph, self.pinned, self.mesh)
        self.blocked_on: int | None = None
        self.reductions: dict[Allocation, str] = {}
        self.versions = Versions(graph, plan, self.values, self.ledger)
        self.resting = Resting(graph, plan, self.prices, self.values)
        self.turns = Turns(graph, plan, self.pinned)

    def receive_given(self) -> None:
        """Takes in the tensors that exist before the step."""
        self.ledger.hold("", "reserve", reserve_bytes(self.graph, self.plan.request))
        roles = GIVEN_ROLES | ({"gradient"} if self.passes > 1 else set())
        expected = {tensor.name for tensor in self.graph.tensors if tensor.role in roles}
        for name in sorted(expected ^ self.plan.given.keys()):
            raise Violation.given_mismatch.error(name)
        for name, value in self.plan.given.items():
            tensor, layout = self.values.decode(value, name)
            require(self.resting.allows(tensor, layout), Violation.resting_layout, name)
            form, role = self.values.form(value), tensor.role
            on_host = role == "state" and form.on_host
            self._make(value, form, KIND_OF_ROLE[role], on_host).is_protected = True
            self.versions.origin[value] = (name, 0)
            if PARTIAL in layout:
                self.held_back.add(name)
            self.pins.check_layout(name, layout)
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
        self.turns.finish()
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
        self.turns.take(name, traits, do, self.phase)
        operands, expected = inputs + outputs, op.inputs + op.outputs
        if len(inputs) != traits.input_count or len(operands) != len(expected):
            raise Violation.operand_count.error(name)
        forms = self.values.forms(operands, expected)
        stepped = self.resting.stepped(op) if traits.updates else None
        if stepped:
            forms = tuple(
                self.values.form(self.plan.given[self.resting.states[stepped[slot]]])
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
        if traits.updates or not self.versions.origin.keys().isdisjoint(inputs):
            self.versions.check(name, traits, inputs)
        if traits.is_random or name in self.turns.redraws:
            self.turns.check_draws(op, strategy)
        if traits.may_exchange:
            self.turns.check_exchange(op, strategy)
        for source in sources:
            self._use(source, do == "recompute")
        if (slot := step.overwrites) is not None:
            self._overwrite(op, inputs, slot, forms, sources)
        for value, form in zip(outputs, forms[len(inputs) :], strict=True):
            result = self._make(value, form, "activations")
            result.is_first_result = do == "compute"
            result.is_protected = result.tensor in self.pinned.preserved
            if self.pinned.layouts:
                self.pins.check_layout(result.tensor, form.layout)
        if slot is not None:
            self.overwritten.append((sources[slot], self.ledger.buffer_of[outputs[0]]))
        if self.host.peak_bytes and not self.host.holds_none_of(sources):
            price = self._with_staging(price, traits, inputs, sources)
        if stepped:
            price = self.resting.with_gathers(price, name, stepped)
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
            self.versions.inherit(value, viewed)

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

    def _use(self, buffer: Allocation, by_recompute: bool = False) -> None:
        """Notes a read, and holds a kept forward result against the pins."""
        buffer.users.append(self.ledger.step)
        if self.pins.binds_recomputes and self.phase == "backward" and buffer.is_first_result:
            self.pins.check_kept(buffer.tensor, by_recompute)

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
        if uses_network and self.phase != "optimizer":
            self.pins.check_move(tensor.name, hops[-1].after)
        target = self._make(step.target, self.values.form(step.target), "copies")
        self.versions.inherit(step.target, step.source)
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
            require(self.turns.dense_left, Violation.no_work_after, tensor.name)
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
            has_cover = self.turns.dense_left < self.turns.dense_count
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
        self.versions.inherit(step.target, step.source)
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
            require(layout == self.resting.layout(name), Violation.sum_layout, name)
        else:
            rests = layout == self.resting.state_layout(tensor.gradient_of)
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
        rests = layout == self.resting.state_layout(tensor.gradient_of or "")
        require(rests, Violation.delivery_layout, name)
        self.held_back.remove(name)
        buffer.kind, buffer.is_protected = "gradients", True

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
