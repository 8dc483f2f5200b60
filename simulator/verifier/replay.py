"""Replays a plan, and holds what it claims against what the replay finds."""

import math
from collections import Counter
from itertools import product
from operator import itemgetter
from typing import NamedTuple

from meshplan.schemas.errors import InvalidPlanError
from meshplan.schemas.gradients import gradient_terms_among
from meshplan.schemas.graph import PHASES, Graph, PhaseName
from meshplan.schemas.plan import Deliver, Free, Plan, Run, Step
from meshplan.schemas.summary import HeldTensor, MemoryKind, Peak, StageFigures, TimeSplit
from meshplan.simulator.verifier.arena_checks import check_arena
from meshplan.simulator.verifier.bucket_checks import check_buckets
from meshplan.simulator.verifier.in_flight import OtherPasses, other_passes
from meshplan.simulator.verifier.ledger import Allocation
from meshplan.simulator.verifier.machine import Machine
from meshplan.simulator.verifier.stage import stage_figures
from meshplan.simulator.verifier.violations import Violation, require

LARGEST_SHOWN = 10
TIME_TOLERANCE = 1e-9


class Replay(NamedTuple):
    """What a plan's steps cost under the cost model.

    Attributes:
        step_time_s: The time of one optimizer step.
        peak_bytes: The most that a device holds at once.
        memory_bytes: What a device holds at each step.
        peak: Where the peak is, and what is held there.
        time: What the step time is made of.
        arena_peak_bytes: The peak with every value at its offset; None without an arena.
        host_bytes: The most that a device keeps in its host's memory.
        stage: For a stage of a pipeline, the figures of one pass.
    """

    step_time_s: float
    peak_bytes: int
    memory_bytes: tuple[int, ...]
    peak: Peak
    time: TimeSplit
    arena_peak_bytes: int | None
    host_bytes: int
    stage: StageFigures | None = None


def verify(graph: Graph, plan: Plan) -> Replay:
    """Checks that a plan is legal, fits its budget and states its true figures.

    It replays the steps with code that the solver does not share, and needs no extra.

    Args:
        graph: The graph that the plan was made for.
        plan: The plan, from any source.

    Returns:
        The step time and the memory that the replay found.

    Raises:
        InvalidPlanError: At the first rule that the plan breaks, which its `code` names.
    """
    found = replay(graph, plan)
    check_claims(plan, found)
    return found


def replay(graph: Graph, plan: Plan) -> Replay:
    """Checks that the steps are legal and prices them, whatever the budget."""
    _check_subject(graph, plan)
    machine = Machine(graph, plan)
    machine.receive_given()
    for phase in plan.phases:
        repeat = 1 if phase.name == "optimizer" else machine.passes
        require(phase.repeat == repeat, Violation.phase_repeat, phase.name, repeat)
        machine.begin(phase.name)
        for step in phase.steps:
            try:
                machine.execute(step)
            except InvalidPlanError as error:
                raise InvalidPlanError(f"step {machine.ledger.step}: {error}", error.code) from None
        machine.end_phase()
    machine.finish()
    check_buckets(graph, plan, machine)
    others = other_passes(machine)
    arena_peak_bytes = check_arena(plan, machine, others)
    machine.ledger.step = max(machine.ledger.step, 1)
    memory_bytes = others.added_to(machine.ledger.bytes_by_step())
    peak_bytes = max(memory_bytes)
    time = _time_split(machine)
    step_time_s = time.compute_s + time.recompute_s + time.communication_s + time.optimizer_s
    peak = _peak(machine, others, memory_bytes.index(peak_bytes))
    stage = stage_figures(machine) if machine.options.pipelined else None
    host_bytes = machine.host.peak_bytes
    return Replay(
        step_time_s, peak_bytes, memory_bytes, peak, time, arena_peak_bytes, host_bytes, stage
    )


def check_claims(plan: Plan, found: Replay) -> None:
    summary = plan.summary
    budget = plan.request.memory_budget_bytes
    require(
        found.peak_bytes <= budget, Violation.over_budget, found.peak_bytes, found.peak.at, budget
    )
    arena_bytes = found.arena_peak_bytes
    is_bound = plan.request.options.arena
    require(not is_bound or (arena_bytes or 0) <= budget, Violation.arena_over_budget, arena_bytes)
    require(summary.arena_peak_bytes == arena_bytes, Violation.false_arena_peak, arena_bytes)
    require(summary.memory_budget_bytes == budget, Violation.false_budget)
    require(summary.peak_bytes == found.peak_bytes, Violation.false_peak, found.peak_bytes)
    require(summary.host_bytes == found.host_bytes, Violation.false_host_bytes, found.host_bytes)
    require(plan.memory_bytes == found.memory_bytes, Violation.false_memory)
    claimed_s = summary.step_time_s
    require(
        claimed_s is not None
        and math.isclose(claimed_s, found.step_time_s, rel_tol=TIME_TOLERANCE),
        Violation.false_time,
        found.step_time_s,
    )
    require(
        (summary.lower_bound_s or 0.0) <= found.step_time_s * (1 + TIME_TOLERANCE),
        Violation.false_bound,
    )


def _check_subject(graph: Graph, plan: Plan) -> None:
    request = plan.request
    require(
        request.graph_hash == plan.summary.graph_hash == graph.hash,
        Violation.other_graph,
        request.graph_hash[:12],
        graph.hash[:12],
    )
    require(math.prod(request.mesh) == request.devices.count, Violation.mesh_mismatch)
    require(plan.target == graph.target, Violation.other_target, graph.target)
    names = [phase.name for phase in plan.phases]
    require(names == [name for name in PHASES if name in names], Violation.phase_order)
    infos, type_of = plan.tensors, itemgetter("shape", "dtype")
    for name, tensor in graph.tensor_by_name.items():
        if name not in infos or type_of(infos[name].__dict__) != type_of(tensor.__dict__):
            raise Violation.tensor_mismatch.error(name)


def _time_split(machine: Machine) -> TimeSplit:
    """A wait for the host to issue kernels counts as compute."""
    compute_s = recompute_s = communication_s = optimizer_s = 0.0
    for phase, clock in machine.clocks.items():
        device_s, starved_s = clock.device_s(machine.prices), clock.starved_s(machine.prices)
        if phase == "optimizer":
            optimizer_s += device_s + starved_s
        else:
            compute_s += machine.passes * (clock.compute_s + starved_s)
            recompute_s += machine.passes * clock.recompute_s
            communication_s += machine.passes * (device_s - (clock.compute_s + clock.recompute_s))
    return TimeSplit(
        compute_s=compute_s,
        recompute_s=recompute_s,
        communication_s=communication_s,
        optimizer_s=optimizer_s,
    )


def _peak(machine: Machine, others: OtherPasses, step: int) -> Peak:
    plan = machine.plan
    held = machine.ledger.held_at(step)
    by_kind: Counter[MemoryKind] = Counter()
    terms = gradient_terms_among(plan, {b.tensor for b in held if b.kind == "activations"})

    def kind_of(buffer: Allocation) -> MemoryKind:
        is_term = buffer.kind == "activations" and buffer.tensor in terms
        return "gradients" if is_term else buffer.kind

    for buffer in held:
        by_kind[kind_of(buffer)] += buffer.size_bytes
    by_kind.update(others.held_at(step))
    tensors = [buffer for buffer in held if buffer.kind not in ("reserve", "workspace")]
    largest = sorted(tensors, key=lambda buffer: -buffer.size_bytes)[:LARGEST_SHOWN]
    steps: list[tuple[PhaseName, Step]] = []
    for phase in plan.phases:
        steps += product([phase.name], phase.steps)
    return Peak(
        step=step,
        phase=steps[step][0] if steps else "forward",
        at=_subject_of(plan, steps[step][1]) if steps else "",
        bytes_by_kind=dict(by_kind),
        largest=tuple(
            HeldTensor(
                name=b.tensor, scope=plan.tensors[b.tensor].scope, kind=kind_of(b),
                size_bytes=b.size_bytes,
            )
            for b in largest
        ),
    )  # fmt: skip


def _subject_of(plan: Plan, step: Step) -> str:
    if isinstance(step, Run):
        return step.op
    if isinstance(step, Free):
        return ""
    value = step.value if isinstance(step, Deliver) else step.target
    return plan.values[value].tensor
