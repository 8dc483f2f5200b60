"""Writes a schedule as a plan document."""

from collections.abc import Mapping
from itertools import pairwise

from pydantic import TypeAdapter

from meshplan.schemas.document import canonical_json, sorted_json
from meshplan.schemas.graph import PHASES, Graph, once_per_graph
from meshplan.schemas.layout import format_layout
from meshplan.schemas.plan import Choices, Plan, RepeatedCopy, TensorInfo, tensor_infos
from meshplan.schemas.summary import Summary
from meshplan.solver.emit.ordering import ordering_edges
from meshplan.solver.emit.steps import JsonObject, StepWriter, collectives_of, without_empty
from meshplan.solver.schedule.schedule import Schedule, Timed
from meshplan.solver.space.flow import OPTIMIZER


def draft_plan(schedule: Schedule, summary: Summary, merged: Timed | None = None) -> Plan:
    """The plan's steps, under a summary that does not have their figures yet.

    `merged` is the schedule with buckets. The parts are validated in one call, for speed.
    """
    graph, timed = schedule.space.graph, merged or schedule
    writer, targets = StepWriter(timed), timed.events.reshards.target.tolist()
    places = without_empty({"offsets": writer.offsets, "workspaces": writer.workspaces})
    optional = {
        "edges": _edges(schedule),
        "split_points": _split_points(schedule),
        "reuses": writer.reuses,
        "buckets": [
            {"targets": [writer.value_of[targets[reshard]] for reshard in bucket]}
            for bucket in timed.events.buckets
        ],
        "ordering": ordering_edges(graph, writer),
    }
    large = {
        "values": writer.values,
        "phases": _phases(writer, schedule.space.flow.passes),
        "arena": dict(sorted({"size_bytes": timed.placed.size_bytes, **places}.items())),
        **without_empty(optional),
    }
    plan = Plan.model_validate(
        {
            "summary": summary,
            "target": graph.target,
            "capture": graph.capture,
            "tensors": tensor_infos(graph),
            "given": writer.given,
            "memory_bytes": (),
            "choices": choices_of(schedule),
            **large,
        }
    )
    plan.known_json.update({name: sorted_json(content) for name, content in large.items()})
    plan.known_json["tensors"] = tensors_json(graph)
    return plan


def _phases(writer: StepWriter, passes: int) -> list[JsonObject]:
    phases = []
    for phase, (start, end) in enumerate(pairwise([0, *writer.phase_ends])):
        repeat = {"repeat": passes} if passes > 1 and phase != OPTIMIZER else {}
        if start < end:
            phases.append({"name": PHASES[phase], **repeat, "steps": writer.steps[start:end]})
    return phases


@once_per_graph
def tensors_json(graph: Graph) -> bytes:
    """The canonical JSON of the `tensors` of every plan for the graph."""
    infos = TypeAdapter(Mapping[str, TensorInfo]).dump_python(
        tensor_infos(graph), exclude_defaults=True
    )
    return canonical_json(infos)


def choices_of(schedule: Schedule) -> Choices:
    labels, recomputed, copies, offloaded = schedule.decisions
    repeated = sorted(
        (b.tensor.name, format_layout(layout, b.tensor.shape)) for b, layout in copies
    )
    return Choices(
        labels=labels,
        recomputed=tuple(n.op.name for n in sorted(recomputed, key=lambda n: n.index) if n.op),
        repeated=tuple(RepeatedCopy(tensor=name, layout=layout) for name, layout in repeated),
        offloaded=tuple(b.tensor.name for b in sorted(offloaded, key=lambda b: b.index)),
    )


def _edges(schedule: Schedule) -> list[JsonObject]:
    edges = []
    for read, target in schedule.layouts.copied.items():
        tensor, source = read.buffer.tensor, schedule.layouts.rest(read.buffer)
        hops = schedule.space.routers[read.buffer].route(source, target).hops
        edges.append(
            {
                "collectives": collectives_of(tensor, hops),
                "reader": read.node.op.name if read.node.op else "",
                "source": format_layout(source, tensor.shape),
                "target": format_layout(target, tensor.shape),
                "tensor": tensor.name,
            }
        )
    return edges


def _split_points(schedule: Schedule) -> list[str]:
    runs, nodes = schedule.events.runs, schedule.space.flow.nodes
    names = (
        read.buffer.tensor.name
        for index in runs.node[runs.is_repeat].tolist()
        for read in nodes[index].reads
        if read.buffer.writer and read.buffer.writer not in schedule.due
    )
    return list(dict.fromkeys(names))
