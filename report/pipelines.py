"""A pipelined plan's stages, its schedule and its ranks' memory, as rows and as a chart."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from meshplan.report.charts import LEFT, RIGHT, Axis, Tick
from meshplan.schemas.pipeline import Action, actions, in_flight_by_stage
from meshplan.schemas.plan import Plan, Span, Timeline
from meshplan.schemas.summary import RankFigures, StageFigures

PASSES = ("forward", "backward")
ROWS_HEIGHT, TALLEST_ROW, LOWEST_ROW = 420, 34, 3
LABEL_HEIGHT, DIGIT_WIDTH = 15, 7.5
# Beyond so many passes, those that touch are drawn as one, since each would be under a pixel.
MOST_BOXES = 8192


class StageRow(NamedTuple):
    """One stage, on one of its devices."""

    number: int
    rank: int
    content: str
    plan: Plan
    figures: StageFigures
    in_flight: int
    parameters: int


class RankRow(NamedTuple):
    """One rank of the pipeline. `by_kind` sums to its peak."""

    number: int
    stages: list[int]
    figures: RankFigures
    by_kind: dict[str, int]


class Label(NamedTuple):
    x: float
    y: float
    text: str


class ScheduleChart(NamedTuple):
    """What the template needs to draw the schedule, in pixels."""

    height: float
    paths: dict[str, str]
    """The boxes of each style."""
    rank_labels: list[Label]
    micro_batches: list[Label]
    ticks: list[Tick]


def actions_of(plan: Plan, rank: int) -> list[Action]:
    figures = plan.summary.pipeline
    assert figures and plan.pipeline
    stages = len(plan.pipeline.stages)
    return actions(figures.schedule, len(figures.ranks), stages, figures.micro_batches, rank)


def stage_rows(plan: Plan) -> list[StageRow]:
    assert plan.pipeline and plan.summary.pipeline
    stages, ranks = plan.pipeline.stages, len(plan.summary.pipeline.ranks)
    in_flight = sum((in_flight_by_stage(actions_of(plan, r)) for r in range(ranks)), Counter[int]())
    rows = []
    for number, stage in enumerate(stages):
        own = plan.pipeline.plans[stage.plan]
        assert own.summary.stage
        parts = [
            "embedding" * (number == 0),
            _range_of(stage.blocks),
            "loss" * (stage is stages[-1]),
        ]
        parameters = sum(math.prod(t.shape) for t in own.tensors.values() if t.role == "parameter")
        content = ", ".join(filter(None, parts))
        figures = own.summary.stage, in_flight[number], parameters
        rows.append(StageRow(number, number % ranks, content, own, *figures))
    return rows


def rank_rows(plan: Plan, stages: list[StageRow]) -> list[RankRow]:
    assert plan.summary.pipeline
    rows = []
    for number, figures in enumerate(plan.summary.pipeline.ranks):
        own = [stage for stage in stages if stage.rank == number]
        shared_bytes = plan.request.devices.reserve_bytes
        more_bytes = sum(stage.plan.reserve_bytes - shared_bytes for stage in own)
        by_kind = Counter({"reserve": shared_bytes + more_bytes})
        for peak in filter(None, (stage.plan.summary.peak for stage in own)):
            resting = ("parameters", "optimizer_state")
            by_kind.update({k: size for k, size in peak.bytes_by_kind.items() if k in resting})
        standing_bytes = shared_bytes + sum(stage.figures.standing_bytes for stage in own)
        by_kind["gradients"] = standing_bytes - by_kind.total()
        by_kind["activations"] = figures.peak_bytes - standing_bytes
        rows.append(RankRow(number, [stage.number for stage in own], figures, +by_kind))
    return rows


def timed_actions(plan: Plan, timeline: Timeline, rank: int) -> Iterator[tuple[Action, Span]]:
    lane = timeline.lanes[rank]
    spans = (span for span in timeline.spans if span.lane == lane and span.category in PASSES)
    return zip(actions_of(plan, rank), spans, strict=True)


def rank_memory(plan: Plan, timeline: Timeline) -> Iterator[dict[float, int]]:
    """For each rank, what it holds from each moment on. A pass counts at its own peak."""
    stages = stage_rows(plan)
    for rank in rank_rows(plan, stages):
        held, added, end_s = 0, {0.0: 0}, 0.0
        for (phase, number, _), span in timed_actions(plan, timeline, rank.number):
            own, end_s = stages[number].figures, span.start_s + span.duration_s
            if phase == "forward":
                added[span.start_s], held = held + own.forward_bytes, held + own.kept_bytes
            else:
                held -= own.kept_bytes
                added[span.start_s] = held + own.backward_bytes
            added[end_s] = held
        lane = timeline.lanes[rank.number]
        for span in (s for s in timeline.spans if (s.lane, s.category) == (lane, "optimizer")):
            added[span.start_s] = sum(stages[n].figures.optimizer_bytes for n in rank.stages)
        resting_bytes = rank.figures.peak_bytes - max(added.values())
        yield {at_s: resting_bytes + size for at_s, size in added.items()}


def schedule_chart(plan: Plan, timeline: Timeline) -> ScheduleChart:
    """A row for each rank. The stages of one rank alternate in shade."""
    assert plan.summary.pipeline
    ranks, x = len(plan.summary.pipeline.ranks), Axis.across(0, plan.summary.step_time_s or 0)
    pitch = max(LOWEST_ROW, min(TALLEST_ROW, ROWS_HEIGHT // ranks))
    height, is_dense = round(0.85 * pitch, 1), len(timeline.spans) > MOST_BOXES
    boxes, numbers = defaultdict[str, list[str]](list), []

    def draw(style: str, y: int, start: float, end: float) -> None:
        boxes[style].append(f"M{start:g} {y}H{end:g}v{height:g}H{start:g}z")

    for rank in range(ranks):
        y, timed = rank * pitch, list(timed_actions(plan, timeline, rank))
        draw("bubble", y, LEFT, RIGHT)
        for span in timeline.spans:
            if span.lane == timeline.lanes[rank] and span.category not in (*PASSES, "bubble"):
                draw(span.category, y, *_ends(span, x))
        if is_dense:
            for start, end in _joined(_ends(span, x) for _, span in timed):
                draw("passes", y, start, end)
            continue
        for (phase, stage, micro_batch), span in timed:
            start, end = _ends(span, x)
            is_wide = end - start >= 4
            draw(phase + " later" * (stage // ranks % 2), y, start, end - 0.75 * is_wide)
            if height >= LABEL_HEIGHT and end - start > DIGIT_WIDTH * len(str(micro_batch)) + 2:
                numbers.append(Label(round((start + end) / 2, 1), y + height / 2, str(micro_batch)))
    every = math.ceil(LABEL_HEIGHT / pitch)
    names = [Label(LEFT - 8, r * pitch + height / 2, f"rank {r}") for r in range(0, ranks, every)]
    paths = {style: "".join(own) for style, own in boxes.items()}
    return ScheduleChart(ranks * pitch, paths, names, numbers, x.time_ticks())


def _ends(span: Span, x: Axis) -> tuple[float, float]:
    return x(span.start_s), x(span.start_s + span.duration_s)


def _joined(boxes: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    joined: list[tuple[float, float]] = []
    for start, end in boxes:
        touches = joined and start <= joined[-1][1]
        joined.append((joined.pop()[0] if touches else start, end))
    return joined


def _range_of(blocks: tuple[str, ...]) -> str:
    """Such as `model.layers.4-7`."""
    if len(blocks) < 2:
        return "".join(blocks)
    (first, _, _), (last, _, number) = blocks[0].rpartition("."), blocks[-1].rpartition(".")
    return f"{blocks[0]}-{number}" if first == last else f"{blocks[0]} to {blocks[-1]}"
