"""A plan in the field's words, such as FSDP and tensor parallel, derived from its steps."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from meshplan.report.scopes import split_at_block
from meshplan.report.weights import Use, forward_uses, parameters_behind, scope_of_parameter
from meshplan.schemas.layout import Shard, parse_placement
from meshplan.schemas.plan import Plan, Run, Start, Value
from meshplan.schemas.request import Request
from meshplan.schemas.summary import Summary
from meshplan.schemas.units import format_bytes, format_seconds

# A way of sharding is named if it covers this share of the parameters.
NOTABLE_SHARE = 0.05
NEGLIGIBLE_SHARE = 0.005
PARTS_NAMED = 3
_PART_NAMES = {
    "norm": re.compile(r"norm|^ln(_|\d|$)", re.IGNORECASE),
    "MLP": re.compile(r"mlp|ffn|feed_?forward", re.IGNORECASE),
    "attention": re.compile(r"attn|attention", re.IGNORECASE),
}
TENSOR_PARALLEL = "tensor parallel"


class Words(NamedTuple):
    """A plan in a sentence, and a few more on what it costs."""

    headline: str
    details: tuple[str, ...]


def in_words(plan: Plan) -> Words:
    words, gain = _pipeline(plan) if plan.pipeline else _steps(plan), own_runtime_gain(plan.summary)
    return words._replace(details=(*words.details, gain)) if gain else words


def _steps(plan: Plan) -> Words:
    behind = parameters_behind(plan)
    uses = list(forward_uses(plan, behind))
    steps = plan.steps
    repeats = [step for step in steps if isinstance(step, Run) and step.do == "recompute"]
    halves = (_parallelism(plan, uses), _recomputed(plan, repeats, behind))
    headline = "; ".join(filter(None, map(", ".join, (*halves, _elsewhere(plan)))))
    details = (_gathers(plan, behind), _cost_of_repeats(plan, repeats, uses))
    return Words(f"{headline[0].upper()}{headline[1:]}.", tuple(filter(None, details)))


def prediction(summary: Summary) -> str:
    """A plan's figures in a line, with what meshplan's own runtime would gain over another."""
    runtime, size = summary.request.options.runtime, format_bytes(summary.peak_bytes or 0)
    line = (
        f"Predicted for {runtime}: {format_seconds(summary.step_time_s or 0)} a step, and a peak "
        f"of {size} in {format_bytes(summary.memory_budget_bytes)}."
    )
    return " ".join(filter(None, (line, own_runtime_gain(summary))))


def own_runtime_gain(summary: Summary) -> str:
    """Empty unless a search for another framework has planned its winner for ours too."""
    own, time_s = summary.own_runtime, summary.step_time_s
    if not (own and time_s):
        return ""
    saved = 1 - own.step_time_s / time_s
    change = f"{abs(saved):.1%} {'less' if saved > 0 else 'more'}"
    return (
        f"In that set-up meshplan's own runtime{', compiled,' * own.is_compiled} would take "
        f"{format_seconds(own.step_time_s)}, {'as long' if abs(saved) < 5e-4 else change}, "
        f"with a peak of {format_bytes(own.peak_bytes)}."
    )


def _pipeline(plan: Plan) -> Words:
    """The stage with the most blocks speaks for the layouts of all."""
    pipeline, figures, summary = plan.pipeline, plan.summary.pipeline, plan.summary
    assert pipeline and figures
    stages, ranks = pipeline.stages, len(figures.ranks)
    largest = pipeline.plans[max(stages, key=lambda stage: len(stage.blocks)).plan]
    within = _parallelism(largest, list(forward_uses(largest, parameters_behind(largest))))
    headline = (
        f"A pipeline of {len(stages)} stages{f' on {ranks} ranks' * (ranks < len(stages))} runs "
        f"{figures.micro_batches:,} micro-batches under {figures.schedule}; "
        f"within a stage, {', '.join(within)}."
    )
    details = []
    if summary.time and summary.step_time_s:
        share = summary.time.bubble_s / summary.step_time_s
        details.append(f"The busiest rank waits in bubbles for {share:.1%} of the step.")
    choices = [pipeline.plans[stage.plan].choices for stage in stages]
    for verb, count in (
        ("recompute", sum(bool(own.recomputed) for own in choices)),
        ("keep results on the host", sum(bool(own.offloaded) for own in choices)),
    ):
        if count:
            details.append(f"Stages that {verb}: {count} of {len(stages)}.")
    return Words(headline, tuple(details))


def _elsewhere(plan: Plan) -> Iterator[str]:
    """What is done in pieces, and what is kept on the host."""
    for step in plan.steps:
        if isinstance(step, Run) and step.do == "compute" and (step.pieces or 1) > 1:
            yield f"{step.op} in {step.pieces} chunks"
    if offloaded := plan.choices.offloaded:
        yield f"{len(offloaded):,} result{'s wait' if offloaded[1:] else ' waits'} on the host"
    states = [name for name in plan.given if plan.tensors[name].role == "state"]
    if resting := [name for name in states if plan.values[plan.given[name]].on_host]:
        own, every = (sum(math.prod(plan.tensors[n].shape) for n in of) for of in (resting, states))
        yield f"{own / every:.0%} of the optimizer's state rests on the host"


def where(request: Request, axes: Sequence[int]) -> str:
    """The place of some adjacent mesh axes in the network."""
    mesh, levels = request.mesh, [level for level in request.devices.levels if level.size > 1]
    ranks, inner = math.prod(mesh[axis] for axis in axes), math.prod(mesh[axes[-1] + 1 :])
    if len(axes) == len(mesh):
        return f"across {ranks} devices"
    if len(levels) == 2 and inner * ranks <= levels[-1].size:
        return f"{ranks}-way within a host"
    if len(levels) == 2 and inner >= levels[-1].size:
        return f"across {ranks} hosts"
    return f"{ranks}-way on mesh {'axes' if axes[1:] else 'axis'} {_listed(map(str, axes))}"


def _parallelism(plan: Plan, uses: list[Use]) -> Iterator[str]:
    mesh = plan.request.mesh
    if not mesh:
        yield "one device"
    styles = [_axis_styles(plan, uses, axis) for axis in range(len(mesh))]
    for (style, exceptions), axes in groupby(range(len(mesh)), key=styles.__getitem__):
        yield f"{style} {where(plan.request, list(axes))}{exceptions}"


def _axis_styles(plan: Plan, uses: list[Use], axis: int) -> tuple[str, str]:
    """The style of most parameters along an axis, and any others in brackets."""
    parts: dict[str, Counter[str]] = defaultdict(Counter)
    for use in uses:
        part = _part(scope_of_parameter(plan, use.parameter))
        parts[_style(plan, use, axis)][part] += math.prod(plan.tensors[use.parameter].shape)
    if not parts:
        is_split = any(value.layout[axis] != "R" for value in plan.values)
        return "tensors sharded" if is_split else "the same work repeated", ""
    total = max(sum(elements.total() for elements in parts.values()), 1)
    main, *others = sorted(parts, key=lambda style: -parts[style].total())
    exceptions = []
    for style in others:
        if (share := parts[style].total() / total) >= NOTABLE_SHARE:
            names = _listed(name for name, _ in parts[style].most_common(PARTS_NAMED) if name)
            place = f", in {names}" if names else ""
            exceptions.append(f"{style} for {share:.0%} of the parameters{place}")
    if main == TENSOR_PARALLEL and _splits_norms_by_position(plan, uses, axis):
        main = "tensor and sequence parallel"
    return main, f" ({'; '.join(exceptions)})" if exceptions else ""


def _style(plan: Plan, use: Use, axis: int) -> str:
    rests_whole = _shard(plan, plan.values[plan.given[use.parameter]], axis) is None
    if shard := _shard(plan, use.value, axis):
        is_stack = len(plan.tensors[use.value.tensor].shape) == 3 and shard.dim == 0
        return "expert parallel" if is_stack and "expert" in use.parameter else TENSOR_PARALLEL
    cut = _cut_of_results(plan, use, axis)
    if cut is None:
        return "the same work repeated" if rests_whole else "the same work on gathered parameters"
    if _is_sequence(plan, cut):
        return "sequence parallel" if rests_whole else "FSDP with the sequence split"
    return "data parallel" if rests_whole else "FSDP"


def _shard(plan: Plan, value: Value, axis: int) -> Shard | None:
    placement = parse_placement(value.layout[axis], plan.tensors[value.tensor].shape)
    return placement if isinstance(placement, Shard) else None


def _cut_of_results(plan: Plan, use: Use, axis: int) -> Shard | None:
    results = (plan.values[index] for index in use.run.outputs)
    return next(filter(None, (_shard(plan, value, axis) for value in results)), None)


def _is_sequence(plan: Plan, cut: Shard) -> bool:
    """Whether a cut splits the sequence, which is taken to be the inputs' second dim."""
    for name in plan.given:
        role, shape = plan.tensors[name].role, plan.tensors[name].shape
        if role == "input" and len(shape) > 1:
            is_first = (cut.dim, cut.outer) == (0, 1) and shape[0] > 1
            return not is_first and cut.size == shape[1]
    return False


def _splits_norms_by_position(plan: Plan, uses: list[Use], axis: int) -> bool:
    norms = [use for use in uses if _part(scope_of_parameter(plan, use.parameter)) == "norm"]
    cuts = filter(None, (_cut_of_results(plan, use, axis) for use in norms))
    return 2 * sum(_is_sequence(plan, cut) for cut in cuts) > len(norms)


def _part(scope: str) -> str:
    """The field's name for a block's child; outside blocks, the module's own."""
    block, inside = split_at_block(scope)
    if not block:
        return inside.rpartition(".")[2]
    child = inside.partition(".")[0]
    return next((name for name, words in _PART_NAMES.items() if words.search(child)), child)


def _recomputed(plan: Plan, repeats: list[Run], behind: dict[str, str]) -> Iterator[str]:
    blocks: dict[str, set[str]] = defaultdict(set)
    for scope in {tensor.scope for tensor in plan.tensors.values()}:
        blocks[_part(scope)].add(split_at_block(scope)[0])
    again: dict[str, set[str]] = defaultdict(set)
    sizes: Counter[str] = Counter()
    for value in (plan.values[index] for run in repeats for index in run.outputs):
        if value.tensor not in behind:
            scope = plan.tensors[value.tensor].scope
            again[_part(scope)].add(split_at_block(scope)[0])
            sizes[_part(scope)] += value.size_bytes
    if not again:
        yield "no activations recomputed"
    if len(sizes) > 1:
        del sizes[""]  # A block's own ops, such as its residual sums, go with its parts.
    by_extent: dict[str, list[str]] = defaultdict(list)
    for part, _ in sizes.most_common(PARTS_NAMED):
        count, total = len(again[part] - {""}), len(blocks[part] - {""})
        extent = f" in {count} of {total} blocks" if count < total else f" in all {total} blocks"
        by_extent[extent if count and total > 1 else ""].append(part)
    for place, (extent, parts) in enumerate(by_extent.items()):
        verb = "" if place and extent else " activations recomputed"
        yield f"{_listed(parts)}{verb}{extent}".lstrip()
    if len(sizes) > PARTS_NAMED:
        yield "among others"


def _gathers(plan: Plan, behind: dict[str, str]) -> str:
    gathered: dict[str, set[str]] = defaultdict(set)
    for phase in plan.phases:
        for step in phase.steps:
            if isinstance(step, Start) and any(c.kind == "all_gather" for c in step.collectives):
                gathered[phase.name].add(behind.get(plan.values[step.source].tensor, ""))

    def elements(names: set[str]) -> int:
        return sum(math.prod(plan.tensors[name].shape) for name in names - {""})

    forward = elements(gathered["forward"])
    if not forward or all(phase.name != "backward" for phase in plan.phases):
        return ""
    share = elements(gathered["forward"] & gathered["backward"]) / forward
    if share < NEGLIGIBLE_SHARE:
        return "Gathered parameters are kept for backward, as in ZeRO-2."
    if share > 1 - NEGLIGIBLE_SHARE:
        return "Parameters are gathered again in backward, as in ZeRO-3."
    return (
        f"{share:.0%} of the gathered parameters are gathered again in backward, as in ZeRO-3, "
        "and the rest are kept."
    )


def _cost_of_repeats(plan: Plan, repeats: list[Run], uses: list[Use]) -> str:
    summary = plan.summary
    if not (repeats and summary.time and summary.step_time_s):
        return ""
    sentence = (
        f"Recomputation takes {summary.time.recompute_s / summary.step_time_s:.1%} of the step"
    )
    again = {run.op for run in repeats}
    matrices = (use for use in uses if len(plan.tensors[use.parameter].shape) > 1)
    parts = {use.run.op: _part(scope_of_parameter(plan, use.parameter)) for use in matrices}
    repeated = Counter(part for op, part in parts.items() if op in again)
    if parts:
        count = repeated.total() or "none"
        sentence += f" and repeats {count} of the {len(parts):,} ops that read a weight matrix"
    named = (
        (part, n if len(repeated) > 1 else "all") for part, n in repeated.most_common(PARTS_NAMED)
    )
    if places := [f"{n} in {part}" for part, n in named if part]:
        sentence += f" ({', '.join(places)})"
    return sentence + ("; checkpoints are nested." if len(repeats) > len(again) else ".")


def _listed(names: Iterable[str]) -> str:
    *first, last = list(names) or [""]
    return f"{', '.join(first)} and {last}" if first else last
