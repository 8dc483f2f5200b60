"""The closing tables of a solve, for Rich. Users' words only ever enter through `plain`."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import TypeVar, get_args

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from meshplan.report.pipelines import StageRow, rank_rows, stage_rows
from meshplan.report.scopes import ScopeRow, layout_names, scope_rows
from meshplan.report.words import in_words
from meshplan.schemas.plan import Answer, LayoutText, Plan, explain_no_plan
from meshplan.schemas.runtime import OWN_RUNTIME
from meshplan.schemas.summary import MemoryKind, Peak, Progress, Summary, Throughput
from meshplan.schemas.units import format_bytes, format_seconds

RECIPES_SHOWN = 6
SCOPES_SHOWN = 24
RANKS_SHOWN = 16
STAGES_SHOWN = 12
TENSORS_SHOWN = 5
BAR_CELLS = 24
KINDS_ALWAYS_SHOWN = ("parameters", "gradients", "optimizer_state", "activations")
Row = TypeVar("Row")


def plain(text: str, style: str = "") -> Text:
    """Text in which neither Rich's markup nor a terminal's control codes take effect."""
    return Text("".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text), style)


def progress_line(progress: Progress) -> str:
    if progress.does_not_fit:
        least = progress.min_memory_bytes
        so_far = f", {format_bytes(least, round_up=True)} so far" if least else ""
        return f"it does not fit; seeking the least budget{so_far}"
    parts = []
    if progress.step_time_s is not None:
        parts.append(f"best {format_seconds(progress.step_time_s)}")
    if progress.lower_bound_s is not None:
        parts.append(f"bound {format_seconds(progress.lower_bound_s)}")
    if progress.gap is not None and progress.lower_bound_s is not None:
        parts.append(f"gap {progress.gap:.2%}")
    return ", ".join(parts) or "no plan yet"


def cost_of_pins(pinned: Summary, free: Summary) -> str:
    """Sets a solve with pins beside the same solve without them."""
    if free.step_time_s is None or free.peak_bytes is None:
        either = " either" if pinned.plan_id is None else ""
        return f"Without the pins no plan was found{either}."
    figures = f"{format_seconds(free.step_time_s)} and {format_bytes(free.peak_bytes)}, predicted"
    if pinned.step_time_s is None:
        return f"Without the pins there is a plan: {figures}."
    cost = against(pinned.step_time_s, free.step_time_s)
    return f"Without the pins: {figures}. With them the step {'is ' * cost.startswith('as')}{cost}."


def render(answer: Answer, title: str = "") -> RenderableType:
    """A plan's figures, recipes, peak and choices; or why there is no plan."""
    sections: list[RenderableType] = []
    for section in _sections(answer, title):
        sections += [section, Text()]
    return Group(*sections[:-1])


def _sections(answer: Answer, title: str) -> Iterator[RenderableType]:
    summary, plan = answer.summary, answer.plan
    yield _heading(summary, title)
    yield _figures(summary) if plan else plain(explain_no_plan(summary), "bold")
    if plan:
        words = in_words(plan)
        yield Group(plain(words.headline, "bold"), *map(plain, words.details))
    if summary.baselines:
        yield _recipes(summary)
    if plan and plan.pipeline:
        stages = stage_rows(plan)
        yield from (_stages(stages), _ranks(plan, stages))
    if summary.peak:
        lead = "Peak" if plan else "At the least memory found, the peak is"
        yield _peak(
            summary.peak, lead if summary.pipeline else f"{lead} at step {summary.peak.step},"
        )
        if not plan and summary.peak.largest:
            yield _largest(summary.peak)
    if plan and not plan.pipeline:
        yield _scopes(plan)
    if summary.warnings:
        yield Group(*(plain(f"Warning: {warning}", "yellow") for warning in summary.warnings))


def _heading(summary: Summary, title: str) -> Text:
    request = summary.request
    devices = request.devices.name or f"{request.devices.count} devices"
    parts = [f"{title or 'Graph ' + summary.graph_hash[:12]} on {devices}"]
    if summary.pipeline:
        parts.append(str(summary.pipeline.degrees))
    if len(request.mesh) > 1:
        parts.append("mesh " + "x".join(map(str, request.mesh)))
    parts.append(f"{format_bytes(summary.memory_budget_bytes)} per device")
    if request.options.recipe:
        parts.append(f"recipe {request.options.recipe}")
    if request.options.runtime != OWN_RUNTIME:
        parts.append(f"for {request.options.runtime}")
    if request.options.tf32:
        parts.append("TF32")
    if request.options.fused:
        parts.append("fused")
    if request.options.accumulate > 1:
        parts.append(f"{request.options.passes} passes per step")
    if request.options.in_flight > 1:
        parts.append(f"{request.options.in_flight} passes in flight")
    return plain(", ".join(parts), "bold")


def _figures(summary: Summary) -> Table:
    grid = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    time_s, peak_bytes = summary.step_time_s or 0.0, summary.peak_bytes or 0
    grid.add_row("Step time", Text.assemble((format_seconds(time_s), "bold green"), " predicted"))
    if summary.time and time_s:
        split = summary.time
        parts = {
            "compute": split.compute_s,
            "recompute": split.recompute_s,
            "exposed communication": split.communication_s,
            "bubble": split.bubble_s,
            "optimizer": split.optimizer_s,
        }
        shares = (f"{name} {part_s / time_s:.1%}" for name, part_s in parts.items() if part_s > 0)
        grid.add_row("", Text(", ".join(shares), "dim"))
    if summary.throughput:
        grid.add_row("Throughput", throughput(summary.throughput, summary.request.devices.count))
    grid.add_row("Peak memory", Text.assemble((format_bytes(peak_bytes), "bold"), " predicted"))
    if summary.arena_peak_bytes is not None:
        grid.add_row("", Text(f"{format_bytes(summary.arena_peak_bytes)} in one arena", "dim"))
    if summary.host_bytes:
        grid.add_row("", Text(f"{format_bytes(summary.host_bytes)} more on the host", "dim"))
    proof = summary.outcome
    if summary.lower_bound_s is not None and summary.gap is not None:
        proof += f": lower bound {format_seconds(summary.lower_bound_s)}, gap {summary.gap:.2%}"
    grid.add_row("Status", f"{proof}, after {summary.solve_time_s:.1f} s of solving")
    if summary.found_by and summary.proved_by:
        stages = f"found by the stage {summary.found_by}, bounded by {summary.proved_by}"
        grid.add_row("", Text(stages, "dim"))
    return grid


def throughput(rates: Throughput, devices: int) -> Text:
    parts = []
    unit = "tokens/s" if rates.tokens_per_s else "samples/s"
    if rate := rates.tokens_per_s or rates.samples_per_s:
        each = f" ({rounded(rate / devices)} per device)" if devices > 1 else ""
        parts.append(f"{rounded(rate)} {unit}{each}")
    parts.append(f"{rates.model_flops_utilization:.1%} model FLOPs utilisation")
    return Text(", ".join(parts))


def rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def table_of(*columns: str, left: tuple[int, ...] = (0,)) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(columns):
        table.add_column(plain(name), justify="left" if index in left else "right", overflow="fold")
    return table


def _recipes(summary: Summary) -> Table:
    """The fastest that fit; then, of the rest, those that come closest."""
    fitting = sorted((b for b in summary.baselines if b.fits), key=lambda b: b.step_time_s)
    others = sorted((b for b in summary.baselines if not b.fits), key=lambda b: b.peak_bytes)
    shown = fitting[: RECIPES_SHOWN - min(len(others), 2)]
    shown += others[: RECIPES_SHOWN - len(shown)]
    table = table_of("Recipe", "Step time", "Peak", "", left=(0, 3))
    time_s = summary.step_time_s
    if time_s is not None:
        peak = format_bytes(summary.peak_bytes or 0)
        table.add_row("this plan", format_seconds(time_s), peak, style="bold green")
    for recipe in shown:
        table.add_row(
            plain(recipe.name),
            format_seconds(recipe.step_time_s),
            format_bytes(recipe.peak_bytes),
            against(recipe.step_time_s, time_s) if recipe.fits else "does not fit",
            style=None if recipe.fits else "dim",
        )
    if hidden := len(summary.baselines) - len(shown):
        table.add_row(f"{hidden} more in --json", style="dim")
    return table


def against(recipe_s: float, plan_s: float | None) -> str:
    if not plan_s:
        return "fits"
    excess = recipe_s / plan_s - 1
    if abs(excess) < 0.0005:
        return "as fast"
    return f"takes {abs(excess):.1%} {'longer' if excess > 0 else 'less'}"


def _stages(stages: list[StageRow]) -> Group:
    """Adjacent stages with one plan share a row."""
    columns = ("Stage", "Has", "Forward", "Backward", "At rest", "Kept", "Again")
    table = table_of(*columns, left=(0, 1))
    runs = [list(run) for _, run in groupby(stages, lambda stage: id(stage.plan))]
    for run in _ends_of(runs, STAGES_SHOWN, table):
        first, own = run[0], run[0].figures
        table.add_row(
            f"{first.number}-{run[-1].number}" if run[1:] else str(first.number),
            plain(first.content + ", and alike" * (len(run) > 1)),
            *map(format_seconds, (own.forward_s, own.backward_s)),
            *map(format_bytes, (own.standing_bytes, own.kept_bytes)),
            f"{len(first.plan.choices.recomputed):,}",
        )
    legend = "Times are per micro-batch. Kept: per pass in flight. Again: ops recomputed."
    return Group(table, Text(legend, "dim"))


def _ranks(plan: Plan, stages: list[StageRow]) -> Table:
    summary = plan.summary
    table = table_of("Rank", "Stages", "In flight", "Idle", "Peak", "", left=(0, 1, 5))
    for number, own, figures, _ in _ends_of(rank_rows(plan, stages), RANKS_SHOWN, table):
        bar = "█" * round(BAR_CELLS * figures.peak_bytes / max(summary.peak_bytes or 0, 1))
        table.add_row(
            str(number),
            ", ".join(map(str, own if len(own) < 5 else [*own[:2], "…", own[-1]])),
            str(figures.in_flight),
            f"{figures.idle_s / (summary.step_time_s or 1):.1%}",
            format_bytes(figures.peak_bytes),
            Text(bar, "cyan"),
        )
    return table


def _ends_of(rows: list[Row], most: int, table: Table) -> Iterator[Row]:
    """The first and the last rows. In between, it tells the table how many it leaves out."""
    if len(rows) > most + 1:
        yield from rows[: most // 2]
        table.add_row("…", f"{len(rows) - most} more rows", style="dim")
        rows = rows[-(most // 2) :]
    yield from rows


def _peak(peak: Peak, lead: str) -> Group:
    total_bytes = sum(peak.bytes_by_kind.values())
    table = table_of("Held on one device", "Size", "", left=(0, 2))
    for kind in get_args(MemoryKind):
        size_bytes = peak.bytes_by_kind.get(kind, 0)
        if size_bytes or kind in KINDS_ALWAYS_SHOWN:
            bar = "█" * round(BAR_CELLS * size_bytes / max(total_bytes, 1))
            table.add_row(kind.replace("_", " "), format_bytes(size_bytes), Text(bar, "cyan"))
    table.add_row("total", format_bytes(total_bytes), style="bold")
    return Group(plain(f"{lead} in {peak.phase}: {peak.at}"), table)


def _largest(peak: Peak) -> Table:
    table = table_of("Largest there", "Scope", "Kind", "Size", left=(0, 1, 2))
    for tensor in peak.largest[:TENSORS_SHOWN]:
        kind, size = tensor.kind.replace("_", " "), format_bytes(tensor.size_bytes)
        table.add_row(plain(tensor.name), plain(tensor.scope), kind, size)
    return table


def _scopes(plan: Plan) -> RenderableType:
    sharded = bool(plan.request.mesh)
    # A scope with no parameters and nothing done twice mostly follows its neighbours.
    rows = [
        row
        for row in scope_rows(plan)
        if row.recomputed or row.resent or (sharded and row.resting_layouts)
    ]
    counts = Text(
        f"Ops run again in backward: {len(plan.choices.recomputed):,}. "
        f"Results that overwrite a dead input: {len(plan.reuses):,}."
    )
    repeats = sum(step.do == "recompute" for step in plan.steps)
    if repeats > len(plan.choices.recomputed):
        counts.append(f" Checkpoints are nested: {repeats:,} recomputes in all.")
    if plan.choices.offloaded:
        counts.append(f" Results that wait on the host: {len(plan.choices.offloaded):,}.")
    if plan.buckets:
        members = sum(len(bucket.targets) for bucket in plan.buckets)
        counts.append(f" Collectives merged: {members:,}, into {len(plan.buckets):,} buckets.")
    if not rows:
        return counts
    layouts = ("Parameters", "Results", "Resent") if sharded else ()
    table = table_of("Scope", *layouts, "Recomputed", left=(0, 1, 2) if sharded else (0,))
    shown = rows[:SCOPES_SHOWN]
    for row, name in zip(shown, _short_names(shown), strict=True):
        cells = [_parameters(row), _layouts(row.result_layouts), _share(row.resent, row)]
        table.add_row(plain(name), *map(plain, cells[: len(layouts)]), _share(row.recomputed, row))
    if hidden := len(rows) - len(shown):
        table.add_row(f"{hidden} more scopes", style="dim")
    legend = Text(
        "Per mesh axis: R replicated, S0 sharded on dim 0, P partial sum. S0 → R rests sharded "
        "and is gathered for use. Resent: gathered or resharded again in backward.",
        "dim",
    )
    return Group(table, legend, counts) if sharded else Group(table, counts)


def _short_names(rows: list[ScopeRow]) -> Iterator[str]:
    """Indents the rows of one repeated block in place of its name, after the first."""
    previous = ""
    for row in rows:
        block, star, rest = row.pattern.rpartition("*")
        same_block = star and rest and previous.startswith(block + star)
        yield f"  *{rest}" if same_block else row.pattern or "(top level)"
        previous = row.pattern


def _parameters(row: ScopeRow) -> str:
    resting, used = _layouts(row.resting_layouts), _layouts(row.used_layouts)
    return f"{resting} → {used}" if used and used != resting else resting


def _layouts(elements_by_layout: Counter[LayoutText]) -> str:
    return " | ".join(layout_names(elements_by_layout)).replace("| …", "…")


def _share(scopes: set[str], row: ScopeRow) -> str:
    if not scopes:
        return ""
    return "yes" if len(row.scopes) == 1 else f"{len(scopes)} of {len(row.scopes)}"
