"""The request of one stage, and the pipelined plan that the stages' plans make together."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

from meshplan.schemas.degrees import Degrees
from meshplan.schemas.graph import MAX_BYTES, Graph, Tensor
from meshplan.schemas.layout import parse_layout
from meshplan.schemas.plan import Pipeline, Plan, Stage
from meshplan.schemas.request import Request
from meshplan.schemas.summary import PipelineFigures, Summary, other_warnings
from meshplan.simulator.cost.layouts import local_bytes
from meshplan.simulator.cost.throughput import throughput
from meshplan.simulator.pipeline.chain import Chain
from meshplan.simulator.pipeline.course import Tie, Timetable
from meshplan.simulator.pipeline.placement import devices_of_rank
from meshplan.simulator.pipeline.replay import figures_of, verify_pipeline
from meshplan.simulator.resolve import stage_options
from meshplan.simulator.verifier.replay import replay
from meshplan.solver.engines import OPTIMAL_GAP
from meshplan.solver.studies.rewriting import tied_layout
from meshplan.solver.studies.study import with_options
from meshplan.solver.studies.verdicts import refutation

Cuts = tuple[int, ...]
"""The first unit of each stage, and then the number of units."""

SEARCH_SPACE = "This set-up, with the cuts that were tried{}. Within a stage: {}"
SAME_SHARES = ", and as much of each stage's optimizer state on the host as this plan has there"


def unpipelined_request(whole: Request, degrees: Degrees, passes: int) -> Request:
    """The request of a step without a pipeline, or of one stage on its own devices."""
    options = stage_options(whole.options.model_copy(update={"mesh": None}), degrees, whole.devices)
    return whole.model_copy(update={"options": options.model_copy(update={"accumulate": passes})})


def stage_request(
    whole: Request,
    degrees: Degrees,
    micro_batches: int,
    in_flight: int,
    budget_bytes: int,
    like_stages: int = 1,
) -> Request:
    """The request of a stage, still without its graph's hash and the pins that need that graph."""
    devices = devices_of_rank(whole.devices, degrees.pp or 1)
    own = whole.model_copy(update={"devices": devices, "memory_budget_bytes": budget_bytes})
    own = unpipelined_request(own, degrees, micro_batches)
    return with_options(own, in_flight=in_flight, pipelined=True, like_stages=like_stages)


def with_hosts(request: Request, count: int) -> Request:
    """The request with so many times the host's memory."""
    if (host := request.devices.host) is None:
        return request
    host = host.model_copy(update={"memory_bytes": min(count * host.memory_bytes, MAX_BYTES)})
    return request.model_copy(update={"devices": request.devices.model_copy(update={"host": host})})


def under_request_of(like: Summary, stage: Summary) -> Summary | None:
    """What a pipeline reads of a stage's summary, were its plan for a like stage's request.

    None if that request's host has no room for it. `rewritten_for` makes the plan itself.
    """
    request, own, peak = like.request, stage.stage, stage.peak
    assert own and like.stage and peak
    host, options = request.devices.host, request.options
    host_bytes = own.host_standing_bytes + options.in_flight * own.host_kept_bytes
    if host_bytes > (host.memory_bytes if host else 0):
        return None
    by_kind = {
        kind: size_bytes // stage.request.options.state_copies * options.state_copies
        for kind, size_bytes in peak.bytes_by_kind.items()
    }
    changes = {
        "request": request,
        "stage": own.model_copy(update={"reserve_bytes": like.stage.reserve_bytes}),
        "peak": peak.model_copy(update={"bytes_by_kind": by_kind}),
        "warnings": tuple(other_warnings(stage)),
    }
    return stage.model_copy(update=changes)


def rewritten_for(request: Request, graph: Graph, plan: Plan) -> Plan:
    """A stage's steps under another request, whose budget grows to what they need there."""
    found = replay(graph, plan.with_summary(plan.summary.model_copy(update={"request": request})))
    budget_bytes = max(request.memory_budget_bytes, found.peak_bytes)
    changes = {
        "request": request.model_copy(update={"memory_budget_bytes": budget_bytes}),
        "memory_budget_bytes": budget_bytes,
        "status": "feasible",
        "warnings": tuple(other_warnings(plan.summary)),
        "baselines": (),
    }
    changes |= dict.fromkeys(("lower_bound_s", "gap", "proved_by"))
    changes |= {
        name: getattr(found, name)
        for name in ("peak_bytes", "arena_peak_bytes", "host_bytes", "peak", "stage")
    }
    plan = plan.model_copy(update={"memory_bytes": found.memory_bytes})
    return plan.with_summary(plan.summary.model_copy(update=changes))


def ties_of(tied: Mapping[Tensor, set[int]], cuts: Cuts, request: Request) -> list[Tie]:
    """The stages that hold each tied parameter, which comes with the units that read it."""
    ties = []
    for parameter, units in tied.items():
        stages = [at for at, ends in enumerate(pairwise(cuts)) if units & set(range(*ends))]
        layout = parse_layout(tied_layout(parameter, request), parameter.shape)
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
    request = _request_of(whole, table.ranks, own)
    blocks = [min(end, cuts[-1] - 1) - max(start, 1) for start, end in pairwise(cuts)]
    distinct = {stage.plan_id: stage for stage in stages}.values()
    shares = SAME_SHARES if whole.devices.host else ""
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
        search_space=SEARCH_SPACE.format(shares, stages[0].search_space),
        warnings=tuple(dict.fromkeys(warning for stage in distinct for warning in stage.warnings)),
        solve_time_s=math.fsum(stage.solve_time_s for stage in distinct),
        planner_version=stages[0].planner_version,
    )


def with_bound(summary: Summary, bound_s: float) -> Summary:
    """The summary with this bound; or, if its plan refutes that, with none and a warning."""
    time_s, warnings = summary.step_time_s or 0.0, summary.warnings
    if text := refutation(bound_s, time_s):
        bound_s, warnings = 0.0, (*warnings, text)
    bound_s = min(bound_s, time_s)  # They may differ by rounding.
    gap = 1 - bound_s / time_s if time_s else 0.0
    status = "optimal" if gap <= OPTIMAL_GAP else "feasible"
    changes = {"lower_bound_s": bound_s, "gap": gap, "status": status, "warnings": warnings}
    return summary.model_copy(update=changes)


def pipeline_refusal(whole: Request, degrees: Degrees, stage: Summary) -> Summary:
    """The summary of a pipeline that has no plan, from that of the stage that is in its way."""
    return Summary(
        graph_hash=whole.graph_hash,
        request=_request_of(whole, degrees.pp or 1, stage.request),
        status=stage.status,
        memory_budget_bytes=whole.memory_budget_bytes,
        min_memory_bytes=stage.min_memory_bytes,
        peak=stage.peak,
        search_space=SEARCH_SPACE.format("", stage.search_space),
        warnings=stage.warnings,
        planner_version=stage.planner_version,
    )


def _request_of(whole: Request, ranks: int, stage: Request) -> Request:
    return with_options(whole, mesh=(ranks, *stage.mesh), accumulate=stage.options.accumulate)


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
