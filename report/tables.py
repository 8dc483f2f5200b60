"""The rows of the page's tables: the recipes, the scopes and the collectives."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from meshplan.report.memory import STACK, Life
from meshplan.report.scopes import (
    ScopeRow,
    fold,
    layout_names,
    scope_of,
    scope_rows,
    split_at_block,
)
from meshplan.report.weights import parameters_behind
from meshplan.report.words import where
from meshplan.schemas.gradients import gradient_terms
from meshplan.schemas.graph import DTYPE_BYTES
from meshplan.schemas.plan import Plan, Start
from meshplan.schemas.request import CHECKPOINT_RECIPES, NETWORK_KINDS, SHARDING_RECIPES
from meshplan.schemas.summary import Baseline, MemoryKind, Summary


class ScopeTableRow(NamedTuple):
    """One row of the page's table of scopes."""

    block: str
    """The pattern of the repeated block that it lies in, if any."""
    inside: str
    blocks: int
    parameters: int
    resting: list[str]
    used: list[str]
    results: list[str]
    collectives: list[tuple[str, int]]
    kept_bytes: int
    recomputed: list[bool]
    """Per block, in the order of their numbers."""


class Held(NamedTuple):
    """A tensor, or its like in several blocks."""

    name: str
    kind: MemoryKind
    blocks: int
    size_bytes: int


@dataclass
class Traffic:
    """The collectives of one kind on one axis in one pass. A size is that of a group's tensor."""

    axis: int
    place: str
    kind: str
    cargo: str
    count: int = 0
    background: int = 0
    size_bytes: int = 0


def time_split(summary: Summary) -> list[tuple[str, str, float]]:
    """The parts of a step that take any time: each one's style, name and seconds."""
    if (time := summary.time) is None:
        return []
    parts = (
        ("compute", "compute", time.compute_s),
        ("recompute", "recompute", time.recompute_s),
        ("communication", "exposed communication", time.communication_s),
        ("bubble", "bubble", time.bubble_s),
        ("optimizer", "optimizer", time.optimizer_s),
    )
    return [part for part in parts if part[2] > 0]


def memory_split(summary: Summary) -> list[tuple[str, str, int]]:
    """The kinds of memory at the peak, as `time_split` gives the parts of a step."""
    sizes = summary.peak.bytes_by_kind if summary.peak else {}
    return [(kind, kind, sizes[kind]) for kind in STACK if sizes.get(kind)]


def recipe_grid(baselines: Sequence[Baseline]) -> dict[str, list[Baseline | None]]:
    """A row per way of sharding, and a column per way of checkpointing."""
    named = {baseline.name: baseline for baseline in baselines}
    rows = {
        sharding: [named.get(f"{sharding}/{policy}") for policy in CHECKPOINT_RECIPES]
        for sharding in SHARDING_RECIPES
    }
    return {sharding: row for sharding, row in rows.items() if any(row)}


def scope_table(plan: Plan, held: list[Life]) -> list[ScopeTableRow]:
    behind = parameters_behind(plan)
    collectives: dict[str, Counter[str]] = defaultdict(Counter)
    for step in _starts(plan):
        pattern = fold(scope_of(plan, plan.values[step.source].tensor, behind))
        collectives[pattern].update(c.kind for c in step.collectives if c.kind in NETWORK_KINDS)
    kept: Counter[str] = Counter()
    if len(plan.phases) > 1 and plan.phases[1].steps:
        turn = len(plan.phases[0].steps)
        for life in held:
            if life.kind in ("activations", "copies") and life.first < turn < life.end:
                kept[fold(scope_of(plan, life.tensor, behind))] += life.size_bytes
    return [_scope(row, collectives[row.pattern], kept[row.pattern]) for row in scope_rows(plan)]


def largest_at_peak(plan: Plan, held: list[Life]) -> list[Held]:
    step = plan.memory_bytes.index(max(plan.memory_bytes))
    alike: dict[tuple[str, MemoryKind], list[Life]] = defaultdict(list)
    for life in (life for life in held if life.first <= step < life.end):
        alike[fold(life.tensor), life.shown_kind].append(life)
    rows = []
    for (pattern, kind), found in alike.items():
        blocks, size_bytes = len({v.tensor for v in found}), sum(v.size_bytes for v in found)
        rows.append(Held(pattern if blocks > 1 else found[0].tensor, kind, blocks, size_bytes))
    return sorted(rows, key=lambda row: -row.size_bytes)


def traffic_table(plan: Plan) -> list[Traffic]:
    behind, mesh = parameters_behind(plan), plan.request.mesh
    terms = gradient_terms(plan)
    rows: dict[tuple[int, str, str], Traffic] = {}
    for step in _starts(plan):
        name = plan.values[step.source].tensor
        tensor = plan.tensors[name]
        # Only parameters and their gradients ever move in the background.
        is_gradient = step.background or name in terms
        cargo = "parameters" if name in behind else "gradients" if is_gradient else "activations"
        whole_bytes = math.prod(tensor.shape) * DTYPE_BYTES[tensor.dtype]
        for hop in (hop for hop in step.collectives if hop.kind in NETWORK_KINDS):
            key = (hop.axis, cargo, hop.kind)
            if key not in rows:
                rows[key] = Traffic(hop.axis, where(plan.request, [hop.axis]), hop.kind, cargo)
            rows[key].count += 1
            rows[key].background += step.background
            cuts = (
                n for axis, n in enumerate(mesh) if axis != hop.axis and hop.layout[axis][0] == "S"
            )
            rows[key].size_bytes += whole_bytes // math.prod(cuts)
    return sorted(rows.values(), key=lambda row: (row.axis, -row.size_bytes))


def _starts(plan: Plan) -> Iterator[Start]:
    return (step for step in plan.steps if isinstance(step, Start))


def _scope(row: ScopeRow, collectives: Counter[str], kept_bytes: int) -> ScopeTableRow:
    scopes = sorted(row.scopes, key=lambda scope: [n.zfill(20) for n in re.findall(r"\d+", scope)])
    block, inside = split_at_block(scopes[0])
    return ScopeTableRow(
        block=fold(block),
        inside=fold(inside),
        blocks=len(scopes),
        parameters=row.resting_layouts.total(),
        resting=layout_names(row.resting_layouts),
        used=layout_names(row.used_layouts),
        results=layout_names(row.result_layouts),
        collectives=sorted(collectives.items()),
        kept_bytes=kept_bytes,
        recomputed=[scope in row.recomputed for scope in scopes],
    )
