"""The request of one stage, and the pipelined plan that the stages' plans make together."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from meshplan.schemas.degrees import AxisRole, Degrees
from meshplan.schemas.graph import Graph, Tensor
from meshplan.schemas.layout import parse_layout
from meshplan.schemas.plan import Pipeline, Plan, Stage
from meshplan.schemas.request import Pin, Request
from meshplan.schemas.summary import PipelineFigures, Summary
from meshplan.simulator.cost.layouts import Mesh, can_rest, local_bytes
from meshplan.simulator.cost.throughput import throughput
from meshplan.simulator.pipeline.chain import Chain
from meshplan.simulator.pipeline.course import Tie, Timetable
from meshplan.simulator.pipeline.placement import devices_of_rank
from meshplan.simulator.pipeline.replay import figures_of, verify_pipeline
from meshplan.simulator.pipeline.stages import RECEIVE, SEND, batch_dim_of

Cuts = tuple[int, ...]
"""The first unit of each stage, and then the number of units."""

REPLICATING_RECIPES = ("ddp", "zero1")


def stage_request(
    whole: Request, degrees: Degrees, micro_batches: int, in_flight: int, budget_bytes: int
) -> Request:
    """The request of a stage, still without its graph's hash and the pins that need that graph."""
    devices = devices_of_rank(whole.devices, degrees.pp or 1, degrees.vpp or 1)
    changes = {"accumulate": micro_batches, "in_flight": in_flight, "pipelined": True}
    options = whole.options.model_copy(update=changes | {"mesh": degrees.mesh(devices.count)})
    return whole.model_copy(
        update={"devices": devices, "memory_budget_bytes": budget_bytes, "options": options}
    )


def shared_pins(
    stage: Graph, tied: Sequence[str], rows: int, request: Request, degrees: Degrees
) -> tuple[Pin, ...]:
    """Fixes the layouts on which stages must agree: of what they send, and of tied parameters."""
    mesh, tensors = request.mesh, stage.tensor_by_name
    if not mesh:
        return ()
    roles = [role.dense for role in degrees.roles(mesh)]
    pins = [
        Pin(op=op.name, layout=tuple(_travelling(tensors[op.outputs[0]], rows, mesh, roles)))
        for op in stage.ops
        if op.kind in (SEND, RECEIVE)
    ]
    pins += [
        Pin(tensor=name, layout=tied_layout(tensors[name], request, degrees))
        for name in tied
        if name in tensors
    ]
    return tuple(pins)


def _travelling(tensor: Tensor, rows: int, mesh: Mesh, roles: list[AxisRole]) -> Iterator[str]:
    """Data axes cut the batch, and the others the sequence, so that no byte is sent twice."""
    dim = batch_dim_of(tensor, rows)
    if dim is None:
        yield from ["R"] * len(mesh)
        return
    at, outer, length = dim, rows, tensor.shape[dim] // rows
    others = [other for other in range(len(tensor.shape) - 1) if other != dim]
    if length == 1 and others:
        at = max(others, key=tensor.shape.__getitem__)
        outer, length = 1, tensor.shape[at]
    # The context's ranks take the tokens in turn, as they do within a stage.
    turn = math.prod(ranks for ranks, role in zip(mesh, roles, strict=True) if role == "context")
    turn = turn if length % turn == 0 else 1
    left = {"data": rows, "context": turn, "tensor": length // turn}
    cuts = {
        "data": f"S{dim}:1x{rows}",
        "context": f"S{at}:{outer * length // turn}x{turn}",
        "tensor": f"S{at}:{outer}x{length // turn}",
    }
    for ranks, role in zip(mesh, roles, strict=True):
        factor = "tensor" if role == "context" and turn == 1 else role
        is_even = left[factor] % ranks == 0
        left[factor] //= ranks if is_even else 1
        yield cuts[factor] if is_even else "R"


def tied_layout(parameter: Tensor, request: Request, degrees: Degrees) -> tuple[str, ...]:
    """Cut along its rows on every axis that the recipe allows, as far as they go round."""
    mesh, sharding = request.mesh, (request.options.recipe or "").partition("/")[0]
    layout = ["R"] * len(mesh)
    for axis, role in reversed(list(enumerate(degrees.roles(mesh) if parameter.shape else ()))):
        if role.dense == "tensor" or sharding not in REPLICATING_RECIPES:
            tried = (*layout[:axis], "S0", *layout[axis + 1 :])
            if can_rest(parse_layout(tried, parameter.shape), parameter.shape, mesh):
                layout[axis] = "S0"
    return tuple(layout)


def ties_of(
    tied: Mapping[Tensor, set[int]], cuts: Cuts, request: Request, degrees: Degrees
) -> list[Tie]:
    """The stages that hold each tied parameter, which comes with the units that read it."""
    ties = []
    for parameter, units in tied.items():
        stages = [at for at, ends in enumerate(pairwise(cuts)) if units & set(range(*ends))]
        layout = parse_layout(tied_layout(parameter, request, degrees), parameter.shape)
        ties.append(Tie(tuple(stages), local_bytes(parameter, layout, request.mesh)))
    return ties


def tied_parameters(chain: Chain) -> dict[Tensor, set[int]]:
    tensors = chain.graph.tensor_by_name
    return {tensors[name]: chain.units_of_parameter[name] for name in chain.sums}


def pipeline_summary(
    whole: Request,
    table: Timetable,
    degrees: Degrees,
    cuts: Cuts,
    stages: Sequence[Summary],
    ties: Sequence[Tie],
) -> Summary:
    """The summary of a pipeline with a plan of these summaries on each stage, without a bound."""
    found, ranks = figures_of(table, stages, ties)
    own = stages[0].request
    changes = {"mesh": (table.ranks, *own.mesh), "accumulate": own.options.accumulate}
    request = whole.model_copy(update={"options": whole.options.model_copy(update=changes)})
    blocks = [min(end, cuts[-1] - 1) - max(start, 1) for start, end in pairwise(cuts)]
    distinct = {stage.plan_id: stage for stage in stages}.values()
    return Summary(
        graph_hash=request.graph_hash,
        request=request,
        status="feasible",
        step_time_s=found.step_time_s,
        peak_bytes=found.peak_bytes,
        host_bytes=found.host_bytes,
        memory_budget_bytes=request.memory_budget_bytes,
        peak=found.peak,
        time=found.time,
        pipeline=PipelineFigures(
            degrees=degrees,
            schedule=table.schedule,
            micro_batches=table.micro_batches,
            blocks=tuple(blocks),
            ranks=ranks,
        ),
        interrupted=any(stage.interrupted for stage in distinct),
        warnings=tuple(dict.fromkeys(warning for stage in distinct for warning in stage.warnings)),
        solve_time_s=math.fsum(stage.solve_time_s for stage in distinct),
        planner_version=stages[0].planner_version,
    )


def pipeline_plan(
    chain: Chain, summary: Summary, cuts: Cuts, written_for: Sequence[int], plans: Sequence[Plan]
) -> Plan:
    """The verified plan for the chain's graph, from each stage's plan and the unit it names."""
    graph, distinct = chain.graph, {plan.summary.plan_id: plan for plan in plans}
    stages = tuple(
        Stage(
            start=start,
            end=end,
            blocks=tuple(filter(None, chain.scopes[start:end])),
            plan=list(distinct).index(plan.summary.plan_id),
            written_for=like,
        )
        for (start, end), like, plan in zip(pairwise(cuts), written_for, plans, strict=True)
    )
    request = summary.request.model_copy(update={"graph_hash": graph.hash})
    rates = throughput(graph, request, summary.step_time_s or 0.0)
    changes = {"graph_hash": graph.hash, "request": request, "throughput": rates}
    plan = Plan(
        summary=summary.model_copy(update=changes),
        target=graph.target,
        tensors={},
        values=(),
        given={},
        phases=(),
        memory_bytes=(),
        pipeline=Pipeline(stages=stages, plans=tuple(distinct.values())),
        capture=graph.capture,
    )
    verify_pipeline(chain, plan)
    return plan.with_summary(plan.summary)
