"""The answer to a search on one screen: whether it fits, how fast, and with which set-up."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Column, Table

from meshplan.report.studies import setup_name
from meshplan.report.text import against, plain, rounded, throughput
from meshplan.report.words import in_words, own_runtime_gain
from meshplan.schemas.plan import Plan
from meshplan.schemas.runtime import OWN_RUNTIME
from meshplan.schemas.studies import Largest, SetupSearch, TrainingRun
from meshplan.schemas.summary import Summary
from meshplan.schemas.units import format_bytes, format_seconds

KINDS_NAMED = 4


def render_answer(search: SetupSearch, plan: Plan, title: str) -> RenderableType:
    summary = plan.summary
    heading = f"{_subject(title, summary, plan)} fits on {_devices(summary)}. Predicted:"
    return Group(plain(heading, "bold green"), _grid(_rows(search, plan)), *_warnings(summary))


def render_refusal(
    search: SetupSearch, refusal: Summary, title: str, cures: Sequence[str]
) -> RenderableType:
    subject, devices = _subject(title, refusal), _devices(refusal)
    heading = f"{subject} does not fit on {devices}, in any set-up."
    if not search.is_refused:
        heading = f"No plan was found for {subject} on {devices}, though one may exist."
    rows = [("Budget", f"{format_bytes(refusal.memory_budget_bytes)} per device")]
    if search.largest and search.largest.refused:
        rows.append(("Tried", f"down to {_size(search.largest, search.largest.refused)}"))
    if refusal.min_memory_bytes:
        least = format_bytes(refusal.min_memory_bytes, round_up=True)
        rows.append(("Fits in", f"{least} per device{_largest_kinds(refusal)}"))
    elif search.state_bytes:
        state = "of parameters, gradients and optimizer state, over all devices"
        rows.append(("Holds", f"{format_bytes(search.state_bytes)} {state}"))
    rows += [("" if at else "Try", cure) for at, cure in enumerate(cures)]
    return Group(plain(heading, "bold"), _grid(iter(rows)))


def describe_run(run: TrainingRun) -> str:
    lengths = ((run.days, "days", 2), (run.days * 24, "hours", 2), (run.days * 1440, "minutes", 0))
    time = next(f"{rounded(count)} {unit}" for count, unit, least in lengths if count >= least)
    cost = "" if run.cost is None else f", which cost {run.cost:,.{2 * (run.cost < 1000)}f}"
    return (
        f"{_tokens(run.tokens)} tokens take {time}: {rounded(run.device_hours)} device hours{cost}"
    )


def describe_largest(largest: Largest) -> str:
    size = _size(largest, largest.size or 0) + " in one pass" * (largest.kind == "batch")
    if largest.limit == "model":
        return f"{size}, the model's own limit."
    if largest.limit == "asked":
        return f"{size}, the most that was tried."
    if largest.limit is None:
        return f"{size} so far; the search was cut short."
    if largest.is_proved:
        return f"{size}; {largest.refused:,} cannot fit."
    return f"{size}; for {largest.refused:,} no plan was found in time."


def _rows(search: SetupSearch, plan: Plan) -> Iterator[tuple[str, str]]:
    summary, best = plan.summary, search.best
    assert best
    if search.largest:
        label = "Longest" if search.largest.kind == "seq" else "Largest"
        beyond = " To look beyond it, give a longer --seq." * (search.largest.limit == "model")
        yield label, describe_largest(search.largest) + beyond
    speed = f"{format_seconds(summary.step_time_s or 0.0)} per step"
    if summary.throughput:
        speed += f", {throughput(summary.throughput, summary.request.devices.count)}"
    yield "Speed", speed + " (cut short)" * summary.interrupted
    peak, budget = map(format_bytes, (summary.peak_bytes or 0, summary.memory_budget_bytes))
    host = f", and {format_bytes(summary.host_bytes)} on the host" * bool(summary.host_bytes)
    yield "Memory", f"{peak} of {budget} per device{host}"
    passes = f"{best.accumulate:,} passes of {best.batch:,}" if best.accumulate > 1 else "one pass"
    rows = f"{search.global_batch:,} row{'s' * (search.global_batch > 1)}"
    yield "Set-up", f"{setup_name(best)}; {rows} per step, in {passes}"
    yield "Plan", in_words(plan).headline
    if summary.baselines and summary.request.options.runtime == OWN_RUNTIME:
        fitting = (recipe for recipe in summary.baselines if recipe.fits)
        if rival := min(fitting, key=lambda recipe: recipe.step_time_s, default=None):
            gain = against(rival.step_time_s, summary.step_time_s).replace("as fast", "is as fast")
            yield "Recipes", f"the best standard one that fits, {rival.name}, {gain}"
        else:
            yield "Recipes", "no standard one fits"
    if gain := own_runtime_gain(summary):
        yield "Compare", gain
    if search.run:
        yield "Run", describe_run(search.run)


def _grid(rows: Iterator[tuple[str, str]]) -> Table:
    grid = Table.grid(Column(no_wrap=True, style="bold"), Column(overflow="fold"), padding=(0, 2))
    for label, text in rows:
        grid.add_row(label, plain(text))
    return grid


def _warnings(summary: Summary) -> Iterator[RenderableType]:
    return (plain(f"Note: {warning}", "yellow") for warning in summary.warnings)


def _subject(title: str, summary: Summary, plan: Plan | None = None) -> str:
    """A capture's title ends in its inputs' shape, of which the batch is the set-up's to say."""
    name, _, shape = title.rpartition(", ")
    traits = []
    if plan and plan.capture and (plan.capture.source or "").startswith("hf:") and name:
        title, sizes = name, shape.split(" x ")
        traits += [f"{int(sizes[1]):,} tokens"] if len(sizes) == 2 and sizes[1].isdigit() else []
    if plan and plan.capture:
        traits += [f"LoRA rank {plan.capture.lora}"] * bool(plan.capture.lora)
        traits += filter(None, [plan.capture.quantize])
    runtime = summary.request.options.runtime
    traits += [f"in {runtime}"] * (runtime != OWN_RUNTIME)
    return (title or "The step") + f" ({', '.join(traits)})" * bool(traits)


def _devices(summary: Summary) -> str:
    devices = summary.request.devices
    return devices.name or f"{devices.count} devices"


def _largest_kinds(summary: Summary) -> str:
    kinds = summary.peak.bytes_by_kind if summary.peak else {}
    largest = sorted(kinds, key=kinds.__getitem__, reverse=True)[:KINDS_NAMED]
    named = (f"{kind.replace('_', ' ')} {format_bytes(kinds[kind])}" for kind in largest)
    return f" ({', '.join(named)})" if kinds else ""


def _size(largest: Largest, size: int) -> str:
    return f"{size:,} {'token' if largest.kind == 'seq' else 'row'}{'s' * (size != 1)}"


def _tokens(count: int) -> str:
    scales = ((10**12, "T"), (10**9, "B"), (10**6, "M"))
    return next((f"{count / n:,.4g}{unit}" for n, unit in scales if count >= n), f"{count:,}")
