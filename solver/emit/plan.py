"""Writes a schedule as a plan document."""

from meshplan.schemas.graph import PHASES
from meshplan.schemas.layout import format_layout
from meshplan.schemas.plan import Choices, Plan, RepeatedCopy, tensor_infos
from meshplan.schemas.summary import Summary
from meshplan.solver.emit.ordering import ordering_edges
from meshplan.solver.emit.steps import JsonObject, StepWriter, collectives_of
from meshplan.solver.schedule.schedule import Schedule, Timed
from meshplan.solver.space.flow import OPTIMIZER


def draft_plan(schedule: Schedule, summary: Summary, merged: Timed | None = None) -> Plan:
    """The plan's steps, under a summary that does not have their figures yet.

    `merged` is the schedule with buckets. The parts are validated in one call, for speed.
    """
    space, timed = schedule.space, merged or schedule
    writer, targets = StepWriter(timed), timed.events.reshards.target.tolist()
    phases = [
        {"name": name, "repeat": 1 if phase == OPTIMIZER else space.flow.passes, "steps": steps}
        for phase, (name, steps) in enumerate(zip(PHASES, writer.steps, strict=True))
        if steps
    ]
    plan = Plan.model_validate(
        {
            "summary": summary,
            "target": space.graph.target,
            "capture": space.graph.capture,
            "tensors": tensor_infos(space.graph),
            "values": writer.values,
            "given": writer.given,
            "phases": phases,
            "memory_bytes": (),
            "choices": choices_of(schedule),
            "edges": _edges(schedule),
            "split_points": _split_points(schedule),
            "reuses": writer.reuses,
            "buckets": [
                {"targets": [writer.value_of[targets[reshard]] for reshard in bucket]}
                for bucket in timed.events.buckets
            ],
            "arena": {
                "size_bytes": timed.placed.size_bytes,
                "offsets": writer.offsets,
                "workspaces": writer.workspaces,
            },
        }
    )
    return plan.model_copy(update={"ordering": ordering_edges(space.graph, plan)})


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
                "tensor": tensor.name,
                "reader": read.node.op.name if read.node.op else "",
                "source": format_layout(source, tensor.shape),
                "target": format_layout(target, tensor.shape),
                "collectives": collectives_of(tensor, hops),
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
