"""Lays a plan's steps out in time, at the prices that the verifier charges for them.

The cost model says how long a phase takes, but not when in it a background collective runs. So
each begins at its start or when its queues are free, and earlier if it would outlast the phase.
A pipeline has a lane for each rank, with its passes and its bubbles.
"""

from collections.abc import Iterator
from typing import NamedTuple

from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import (
    Deliver,
    HostCopy,
    PhaseSteps,
    Plan,
    Run,
    Span,
    Start,
    Step,
    Timeline,
)
from meshplan.simulator.pipeline.chain import Chain
from meshplan.simulator.pipeline.course import Course, course
from meshplan.simulator.pipeline.replay import timetable_of, verify
from meshplan.simulator.pipeline.stages import own_plan
from meshplan.simulator.verifier.machine import Machine

PHASES, COMPUTE, HOST_LINK = "phases", "compute", "link to the host"
ROUNDING = 1e-12


class _Queued(NamedTuple):
    """A collective's span, and the queue of its link."""

    span: Span
    link: int


def timeline(graph: Graph, plan: Plan) -> Timeline:
    """The predicted timeline of a plan. Raises `InvalidPlanError` as `verify` does."""
    verify(graph, plan)
    if (schedule := schedule_of(plan)) is None:
        return _steps_in_time(graph, plan)
    steps = sorted(_first_micro_batch(Chain(graph), plan), key=lambda pair: pair[0])
    lanes = dict.fromkeys(span.lane for _, span in steps)
    spans = sorted((span for _, span in steps), key=lambda span: span.start_s)
    return Timeline((*schedule.lanes, *lanes), (*schedule.spans, *spans), ())


def schedule_of(plan: Plan) -> Timeline | None:
    """A pipeline's passes, bubbles and transfers, from its plan alone. Lane r is rank r's."""
    if plan.pipeline is None:
        return None
    ran, spans = _course(plan), list[Span]()
    lanes = [f"rank {rank}" for rank in range(len(ran.timed))]
    figures = [plan.pipeline.plans[stage.plan].summary.stage for stage in plan.pipeline.stages]
    # A plan does not say what is tied, but its step has no other part.
    stepping_s = (plan.summary.step_time_s or 0.0) - ran.optimizer_s
    for rank, (lane, timed) in enumerate(zip(lanes, ran.timed, strict=True)):
        free_s = 0.0
        for (phase, stage, micro_batch), start_s, end_s, arrives_s in timed:
            name = f"{phase} {micro_batch}, stage {stage}"
            spans += _unless_empty(Span(lane, "bubble", "bubble", free_s, start_s - free_s))
            spans.append(Span(lane, name, phase, start_s, end_s - start_s))
            spans += _unless_empty(
                Span(f"{lane} sends", name, "transfer", end_s, arrives_s - end_s)
            )
            free_s = end_s
        optimizer_s = sum(own.optimizer_s for own in figures[rank :: len(lanes)] if own)
        for name, category, start_s, end_s in (
            ("bubble", "bubble", free_s, ran.passes_s),
            ("sum of tied gradients", "communication", ran.passes_s, stepping_s),
            ("optimizer", "optimizer", stepping_s, stepping_s + optimizer_s),
        ):
            spans += _unless_empty(Span(lane, name, category, start_s, end_s - start_s))
    return Timeline((*lanes, *(f"{lane} sends" for lane in lanes)), tuple(spans), ())


def _unless_empty(span: Span) -> list[Span]:
    return [span] if span.duration_s > ROUNDING * span.start_s else []


def _course(plan: Plan) -> Course:
    assert plan.pipeline is not None
    summaries = (plan.pipeline.plans[stage.plan].summary for stage in plan.pipeline.stages)
    return course(timetable_of(plan), [own.stage for own in summaries if own.stage])


def _first_micro_batch(chain: Chain, plan: Plan) -> Iterator[tuple[int, Span]]:
    """Its ops and collectives on each stage, with their rank. The others only repeat them."""
    assert plan.pipeline is not None
    timed = _course(plan).timed
    for stage in range(len(plan.pipeline.stages)):
        rank, own = stage % len(timed), _steps_in_time(*own_plan(chain, plan.pipeline, stage))
        starts_s: dict[str, float] = {
            each.action.phase: each.start_s for each in timed[rank] if each.action[1:] == (stage, 0)
        }
        within: list[Span] = []
        for span in own.spans:  # A phase's span follows those within it.
            if span.lane != PHASES:
                within.append(span._replace(lane=f"rank {rank}, micro-batch 0: {span.lane}"))
                continue
            if (start_s := starts_s.get(span.name.partition(",")[0])) is not None:
                for each in within:
                    yield rank, each._replace(start_s=each.start_s - span.start_s + start_s)
            within.clear()


def _steps_in_time(graph: Graph, plan: Plan) -> Timeline:
    recorder = _Recorder(graph, plan)
    for phase in plan.phases:
        recorder.run(phase)
    has_host = any(span.lane == HOST_LINK for span in recorder.spans)
    lanes = (PHASES, COMPUTE, *recorder.axis_lanes, *[HOST_LINK] * has_host)
    return Timeline(lanes, tuple(recorder.spans), tuple(recorder.step_starts_s))


class _Recorder:
    """Replays the steps, and notes a span whenever one takes time."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        self._plan, self._machine = plan, Machine(graph, plan)
        self._machine.receive_given()
        self._riders = {target for bucket in plan.buckets for target in bucket.targets[1:]}
        mesh = plan.request.mesh
        self.axis_lanes = [f"mesh axis {axis}, {ranks} ranks" for axis, ranks in enumerate(mesh)]
        self.spans: list[Span] = []
        self.step_starts_s: list[float] = []
        self._now_s = 0.0
        self._free_s: dict[int, float] = {}

    def run(self, phase: PhaseSteps) -> None:
        self._machine.begin(phase.name)
        clock, began_s = self._machine.clocks[phase.name], self._now_s
        traffic: list[_Queued] = []
        self._free_s.clear()
        for step in phase.steps:
            self.step_starts_s.append(self._now_s)
            self._machine.execute(step)
            if isinstance(step, Start):
                self._send(step, traffic)
            elif isinstance(step, HostCopy):
                self._copy_with_host(step, began_s)
            self._work(*self._describe(step), began_s + clock.busy_s)
        for step in phase.steps:
            if isinstance(step, Start) and step.target in self._riders:
                self._machine.share_latency(step.target)
        prices = self._machine.prices
        self._work("waiting for the network", "communication", began_s + clock.device_s(prices))
        duration_s = clock.device_s(prices) + clock.starved_s(prices)
        self._work("waiting for the host to issue kernels", "compute", began_s + duration_s)
        self.spans += _ending_by(self._now_s, traffic)
        if phase.steps:
            name = phase.name + (f", one of {phase.repeat} passes" if phase.repeat > 1 else "")
            self.spans.append(Span(PHASES, name, "phase", began_s, duration_s))

    def _work(self, name: str, category: str, until_s: float) -> None:
        if until_s > self._now_s:
            step, duration_s = len(self.step_starts_s) - 1, until_s - self._now_s
            self.spans.append(Span(COMPUTE, name, category, self._now_s, duration_s, step))
            self._now_s = until_s

    def _describe(self, step: Step) -> tuple[str, str]:
        if isinstance(step, Run):
            return step.op + " (again)" * (step.do == "recompute"), step.do
        if isinstance(step, Start):
            verb = "pack" if step.background else "move"
            return f"{verb} {self._plan.values[step.target].tensor}", "communication"
        if isinstance(step, Deliver):
            return f"accumulate {self._plan.values[step.value].tensor}", "compute"
        if isinstance(step, HostCopy):
            return f"{step.do} {self._plan.values[step.target].tensor}", "communication"
        return step.do, "communication"

    def _copy_with_host(self, step: HostCopy, began_s: float) -> None:
        _, _, begins_s, ends_s = self._machine.host.transfers[step.target]
        name, at = self._describe(step)[0], len(self.step_starts_s) - 1
        self.spans.append(
            Span(HOST_LINK, name, "background", began_s + begins_s, ends_s - begins_s, at)
        )

    def _send(self, step: Start, traffic: list[_Queued]) -> None:
        price = self._machine.transfers[step.target].price
        start_s, tensor = self._now_s + price.local_s, self._plan.values[step.target].tensor
        for axis in dict.fromkeys(hop.axis for hop in step.collectives if price.wire_s[hop.axis]):
            wire_s = price.wire_s[axis] - price.latency_s[axis] * (step.target in self._riders)
            kinds = ", ".join(hop.kind for hop in step.collectives if hop.axis == axis)
            own = [float(each == axis) for each in range(len(price.wire_s))]
            loads = self._machine.prices.queues_s(own, step.background)
            queues = tuple(queue for queue, load in enumerate(loads) if load)
            start_s = max(start_s, *(self._free_s.get(queue, 0.0) for queue in queues))
            category = "background" if step.background else "blocking"
            lane, at = self.axis_lanes[axis], len(self.step_starts_s) - 1
            span = Span(lane, f"{kinds} {tensor}", category, start_s, wire_s, at)
            traffic.append(_Queued(span, queues[0]))
            start_s += wire_s
            self._free_s |= dict.fromkeys(queues, start_s)


def _ending_by(end_s: float, traffic: list[_Queued]) -> list[Span]:
    moved: list[Span] = []
    taken_s: dict[int, float] = {}
    for span, link in reversed(traffic):
        taken_s[link] = min(span.start_s, taken_s.get(link, end_s) - span.duration_s)
        moved.append(span._replace(start_s=taken_s[link]))
    return moved[::-1]
