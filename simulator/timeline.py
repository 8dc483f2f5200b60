"""Lays a plan's steps out in time, at the prices that the verifier charges for them.

The cost model says how long a phase takes, but not when in it a background collective runs. So
each begins at its start or when its axis is free, and earlier if it would outlast the phase.
"""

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
from meshplan.simulator.cost.prices import phase_time_s
from meshplan.simulator.verifier.machine import Machine
from meshplan.simulator.verifier.replay import verify

PHASES, COMPUTE, HOST_LINK = "phases", "compute", "link to the host"


def timeline(graph: Graph, plan: Plan) -> Timeline:
    """The predicted timeline of a plan. Raises `InvalidPlanError` as `verify` does."""
    verify(graph, plan)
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

    def run(self, phase: PhaseSteps) -> None:
        self._machine.begin(phase.name)
        clock, began_s = self._machine.clocks[phase.name], self._now_s
        traffic: list[list[Span]] = [[] for _ in self.axis_lanes]
        for step in phase.steps:
            self.step_starts_s.append(self._now_s)
            self._machine.execute(step)
            if isinstance(step, Start):
                self._send(step, traffic)
            elif isinstance(step, HostCopy):
                self._copy_with_host(step, began_s)
            self._work(*self._describe(step), began_s + clock.busy_s)
        traffic_s = [sum(span.duration_s for span in spans) for spans in traffic]
        duration_s = phase_time_s(clock.busy_s, traffic_s)
        self._work("waiting for the network", "communication", began_s + duration_s)
        for spans in traffic:
            self.spans += _ending_by(self._now_s, spans)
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

    def _send(self, step: Start, traffic: list[list[Span]]) -> None:
        price = self._machine.transfers[step.target].price
        start_s, tensor = self._now_s + price.local_s, self._plan.values[step.target].tensor
        for axis in dict.fromkeys(hop.axis for hop in step.collectives if price.wire_s[hop.axis]):
            wire_s = price.wire_s[axis] - price.latency_s[axis] * (step.target in self._riders)
            kinds = ", ".join(hop.kind for hop in step.collectives if hop.axis == axis)
            if traffic[axis]:
                last = traffic[axis][-1]
                start_s = max(start_s, last.start_s + last.duration_s)
            category = "background" if step.background else "blocking"
            lane, at = self.axis_lanes[axis], len(self.step_starts_s) - 1
            traffic[axis].append(Span(lane, f"{kinds} {tensor}", category, start_s, wire_s, at))
            start_s += wire_s


def _ending_by(end_s: float, spans: list[Span]) -> list[Span]:
    moved = []
    for span in reversed(spans):
        end_s = min(span.start_s, end_s - span.duration_s)
        moved.append(span._replace(start_s=end_s))
    return moved[::-1]
