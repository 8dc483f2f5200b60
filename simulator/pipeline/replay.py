"""Verifies any plan. That of a pipeline is replayed stage by stage, and then by its schedule."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import NamedTuple

from meshplan.schemas.errors import InvalidPlanError
from meshplan.schemas.graph import PHASES, Graph
from meshplan.schemas.layout import parse_layout
from meshplan.schemas.pipeline import objection
from meshplan.schemas.plan import Pipeline, Plan, Run, Stage
from meshplan.schemas.request import Request
from meshplan.schemas.summary import MemoryKind, Peak, RankFigures, StageFigures, Summary, TimeSplit
from meshplan.simulator.cost.layouts import plainly
from meshplan.simulator.pipeline.chain import Chain
from meshplan.simulator.pipeline.course import (
    Tie,
    Timetable,
    buffer_bytes,
    course,
    rank_figures,
    rank_peak,
    rank_reserve_bytes,
)
from meshplan.simulator.pipeline.placement import devices_of_rank
from meshplan.simulator.pipeline.stages import RECEIVE, SEND, StageParts, stage_graph, stage_parts
from meshplan.simulator.verifier import replay as steps
from meshplan.simulator.verifier.replay import TIME_TOLERANCE, Replay
from meshplan.simulator.verifier.violations import Violation, require

# What a stage's request need not share with that of the whole.
OWN_FIELDS = {"graph_hash", "devices", "memory_budget_bytes", "time_limit_s", "options"}
OWN_OPTIONS = {
    "mesh",
    "degrees",
    "in_flight",
    "pipelined",
    "like_stages",
    "pins",
    "recipe",
    "work_limit",
}


class PipelineReplay(NamedTuple):
    """The figures of the whole step, and those of each rank."""

    whole: Replay
    ranks: tuple[RankFigures, ...]


def verify(graph: Graph, plan: Plan) -> Replay:
    """Replays a plan, or each stage of a pipeline and its schedule. Raises `InvalidPlanError`."""
    if plan.pipeline is None:
        return steps.verify(graph, plan)
    return verify_pipeline(Chain(graph), plan).whole


def verify_pipeline(chain: Chain, plan: Plan) -> PipelineReplay:
    graph, pipeline, request, claimed = chain.graph, plan.pipeline, plan.request, plan.summary
    assert pipeline is not None and claimed.pipeline is not None
    is_its_graph = request.graph_hash == claimed.graph_hash == graph.hash
    require(is_its_graph, Violation.other_graph, request.graph_hash[:12], graph.hash[:12])
    require(plan.target == graph.target, Violation.other_target, graph.target)
    table = timetable_of(plan)
    check_cuts(chain, pipeline.stages)
    parts_of = cache(lambda start, end: stage_parts(chain, start, end))
    _verify_stages(chain, pipeline, request, table, parts_of)
    check_crossings(pipeline, parts_of)
    ties = _ties(chain, pipeline, parts_of)
    found = figures_of(table, [pipeline.plans[s.plan].summary for s in pipeline.stages], ties)
    host = request.devices.host
    require(found.whole.host_bytes <= (host.memory_bytes if host else 0), Violation.host_full, "")
    steps.check_claims(plan, found.whole)
    stated = [(*rank.model_dump().values(),) for rank in claimed.pipeline.ranks]
    true = [(*rank.model_dump().values(),) for rank in found.ranks]
    margin_s = TIME_TOLERANCE * found.whole.step_time_s
    is_true = len(stated) == len(true) and all(
        math.isclose(a, b, rel_tol=0, abs_tol=margin_s)
        for pair in zip(stated, true, strict=True)
        for a, b in zip(*pair, strict=True)
    )
    require(is_true, Violation.false_ranks)
    return found


def timetable_of(plan: Plan) -> Timetable:
    """The schedule of a pipelined plan. Raises `InvalidPlanError` unless it can run."""
    figures, request = plan.summary.pipeline, plan.request
    assert figures is not None and plan.pipeline is not None
    ranks, stages = figures.degrees.pp or 1, len(plan.pipeline.stages)
    cause = objection(figures.schedule, ranks, stages, figures.micro_batches)
    require(cause is None, Violation.illegal_schedule, cause)
    is_whole = math.prod(request.mesh) == request.devices.count and request.mesh[:1] == (ranks,)
    require(is_whole and stages == ranks * (figures.degrees.vpp or 1), Violation.mesh_mismatch)
    return Timetable(request.devices, figures.schedule, ranks, stages, figures.micro_batches)


def figures_of(table: Timetable, stages: Sequence[Summary], ties: Sequence[Tie]) -> PipelineReplay:
    """What a schedule comes to, with a plan of this summary on each stage."""
    figures = [stage.stage for stage in stages if stage.stage]
    ran, count = course(table, figures, ties), table.ranks
    ranks = tuple(rank_figures(table, r, figures[r::count], ran.passes_s) for r in range(count))
    busiest = max(range(count), key=lambda rank: ranks[rank].busy_s)
    fullest = max(range(count), key=lambda rank: ranks[rank].peak_bytes)
    splits = [stage.time for stage in stages[busiest::count] if stage.time]
    time = TimeSplit(
        compute_s=sum(split.compute_s for split in splits),
        recompute_s=sum(split.recompute_s for split in splits),
        communication_s=sum(split.communication_s for split in splits) + ran.tied_s,
        optimizer_s=ran.optimizer_s,
        bubble_s=ranks[busiest].idle_s,
    )
    peak = _peak(table, fullest, stages, figures[fullest::count])
    host_bytes = max(rank.host_bytes for rank in ranks)
    whole = Replay(ran.step_time_s, ranks[fullest].peak_bytes, (), peak, time, None, host_bytes)
    return PipelineReplay(whole, ranks)


def _peak(
    table: Timetable, rank: int, stages: Sequence[Summary], own: Sequence[StageFigures]
) -> Peak:
    """A rank's peak. All that its passes and its optimizer make counts as activations."""
    found, by_kind = rank_peak(table, rank, own), Counter[MemoryKind]()
    standing: tuple[MemoryKind, ...] = ("parameters", "optimizer_state")
    for stage in stages[rank :: table.ranks]:
        held, copies = (
            stage.peak.bytes_by_kind if stage.peak else {},
            stage.request.options.state_copies,
        )
        by_kind.update({kind: held.get(kind, 0) // copies for kind in standing})
    by_kind["gradients"] = sum(stage.standing_bytes for stage in own) - by_kind.total()
    by_kind.update(
        {"workspace": buffer_bytes(table, rank, own), "reserve": rank_reserve_bytes(table, own)}
    )
    by_kind["activations"] = found.size_bytes - by_kind.total()
    within = stages[found.stage].peak
    assert within is not None
    at = f"stage {found.stage}" if found.phase != "optimizer" else f"rank {rank}"
    return within.model_copy(update={"phase": found.phase, "at": at, "bytes_by_kind": +by_kind})


PartsOf = Callable[[int, int], StageParts]


def check_cuts(chain: Chain, stages: Sequence[Stage]) -> None:
    ends, reached = {0, *chain.cuts, len(chain)}, 0
    for index, stage in enumerate(stages):
        is_next = reached == stage.start < stage.end
        is_legal = {stage.end, *_written(stage)} <= ends
        blocks = tuple(filter(None, chain.scopes[stage.start : stage.end]))
        require(is_next and is_legal and stage.blocks == blocks, Violation.illegal_cut, index)
        reached = stage.end
    require(reached == len(chain), Violation.illegal_cut, len(stages) - 1)


def _written(stage: Stage) -> tuple[int, int]:
    return stage.written_for, stage.written_for + stage.end - stage.start


def _verify_stages(
    chain: Chain, pipeline: Pipeline, whole: Request, table: Timetable, parts_of: PartsOf
) -> None:
    @cache
    def likeness(start: int, end: int) -> Hashable:
        return parts_of(start, end).likeness(chain.graph)

    graph_of = cache(lambda start, end: stage_graph(chain, start, end))
    devices = devices_of_rank(whole.devices, table.ranks)
    verified: set[tuple[int, tuple[int, int]]] = set()
    for index, stage in enumerate(pipeline.stages):
        plan = pipeline.plans[stage.plan]
        request, options = plan.request, plan.request.options
        is_its_own = (
            likeness(stage.start, stage.end) == likeness(*_written(stage))
            and request.devices == devices
            and request.model_dump(exclude=OWN_FIELDS) == whole.model_dump(exclude=OWN_FIELDS)
            and request.mesh == whole.mesh[1:]
            and options.pipelined
            and chain.graph.passes * options.accumulate == table.micro_batches
            and options.model_dump(exclude=OWN_OPTIONS)
            == whole.options.model_dump(exclude=OWN_OPTIONS)
        )
        require(is_its_own, Violation.other_stage, index)
        if (stage.plan, _written(stage)) not in verified:
            verified.add((stage.plan, _written(stage)))
            try:
                found = steps.verify(graph_of(*_written(stage)), plan)
                require(_is_close(found.stage, plan.summary.stage), Violation.false_ranks)
            except InvalidPlanError as error:
                raise InvalidPlanError(f"stage {index}: {error}", error.code) from None


def _is_close(true: StageFigures | None, stated: StageFigures | None) -> bool:
    pairs = zip(true or (), stated or (), strict=True)
    return all(math.isclose(a, b, rel_tol=TIME_TOLERANCE) for (_, a), (_, b) in pairs)


def check_crossings(pipeline: Pipeline, parts_of: PartsOf) -> None:
    @cache
    def layouts(index: int) -> dict[str, Hashable]:
        plan = pipeline.plans[index]
        return {
            step.op: _plain(plan, step.outputs[0])
            for step in plan.steps
            if isinstance(step, Run) and step.op.startswith((f"{SEND}/", f"{RECEIVE}/"))
        }

    for pair in zip(pipeline.stages, pipeline.stages[1:], strict=False):
        for phase, (source, target) in zip(PHASES[:2], (pair, pair[::-1]), strict=True):
            sent = parts_of(*_written(source)).sent[phase]
            received = parts_of(*_written(target)).received[phase]
            for leaving, entering in zip(sent, received, strict=True):
                layout = layouts(source.plan)[f"{SEND}/{leaving}"]
                is_same = layout == layouts(target.plan)[f"{RECEIVE}/{entering}"]
                require(is_same, Violation.crossing_layout, leaving)


def _ties(chain: Chain, pipeline: Pipeline, parts_of: PartsOf) -> list[Tie]:
    ties = []
    for name in chain.sums:
        holders, values = [], set()
        for index, stage in enumerate(pipeline.stages):
            if any(stage.start <= unit < stage.end for unit in chain.units_of_parameter[name]):
                at = [t.name for t in parts_of(stage.start, stage.end).tensors].index(name)
                plan = pipeline.plans[stage.plan]
                value = plan.given[parts_of(*_written(stage)).tensors[at].name]
                holders.append(index)
                values.add((_plain(plan, value), plan.values[value].size_bytes))
        require(len(values) == 1, Violation.tied_layout, name)
        ties.append(Tie(tuple(holders), values.pop()[1]))
    return ties


def _plain(plan: Plan, value: int) -> Hashable:
    entry = plan.values[value]
    shape = plan.tensors[entry.tensor].shape
    return plainly(parse_layout(entry.layout, shape), shape, plan.request.mesh)
