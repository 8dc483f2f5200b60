"""A search over set-ups as a table, and what would fit as text."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice

from rich.console import Group, RenderableType

from meshplan.report.text import plain, table_of
from meshplan.schemas.studies import Setup, SetupSearch
from meshplan.schemas.summary import Remedy, RemedyKind
from meshplan.schemas.units import format_bytes, format_seconds

_UNSOLVED = {
    "slower": "cannot be faster, by their bounds",
    "too_large": "cannot fit",
    "untried": "might be faster but were not tried; allow more solves",
}


def render_setups(search: SetupSearch, most: int | None = None) -> RenderableType:
    """The solved set-ups, best first, and how many were left out for each reason.

    With `most`, only so many, and the gap over them all.
    """
    columns = ("", "Set-up", "Rows per pass", "Passes", "Step time", "Gap", "Peak")
    table, best = table_of(*columns, left=(1,)), search.best
    notes = []
    tried = (setup for setup in search.setups if setup.state in ("solved", "failed"))
    for place, setup in enumerate(islice(tried, most), 1):
        cells = (str(place), setup_name(setup), f"{setup.batch:,}", f"{setup.accumulate:,}")
        table.add_row(*cells, *_outcome(setup), style="bold green" if setup is best else None)
        if setup.error:
            notes.append(f"Failed: {setup.error}")
        elif setup is not best:
            notes.append(f"Set-up {place}: {setup.verdict}.")
    counts = Counter[str](setup.state for setup in search.setups)
    notes += [f"Set-ups that {why}: {counts[s]}." for s, why in _UNSOLVED.items() if counts[s]]
    if search.unlisted:
        notes.append(f"Less likely set-ups, which are not listed: {search.unlisted:,}.")
    if most:
        notes.clear()
    if search.gap is not None and search.lower_bound_s:
        least = format_seconds(search.lower_bound_s)
        notes.append(f"No set-up takes less than {least}: a gap of {search.gap:.1%} over them all.")
    rows = f"{search.global_batch:,} row{'s' * (search.global_batch > 1)}"
    heading = plain(f"Set-ups for {rows} per step, predicted", "bold")
    tables = [table] if table.row_count else []
    return Group(heading, *tables, *(plain(note, "dim") for note in dict.fromkeys(notes)))


def setup_name(setup: Setup) -> str:
    """Its degrees above 1, and its schedule; or its mesh, if the axes have no roles."""
    if not (setup.schedule or setup.estimate_s):
        return "mesh " + "x".join(map(str, setup.mesh)) if setup.mesh else "one device"
    degrees = {"dp": setup.batch // setup.micro_batch} | setup.degrees.model_dump()
    named = [f"{name}={degree}" for name, degree in degrees.items() if degree > 1 and name != "etp"]
    named += [f"etp={degrees['etp']}"] * (degrees["etp"] != degrees["tp"])
    return " ".join([*named, *filter(None, [setup.schedule, setup.recipe])]) or "one device"


def _outcome(setup: Setup) -> tuple[str, ...]:
    summary, time_s = setup.summary, setup.step_time_s
    if summary is None or time_s is None:
        return setup.state if summary is None else "no plan", "", ""
    gap, peak = f"{summary.gap or 0:.2%}", format_bytes(summary.peak_bytes or 0)
    return format_seconds(time_s) + " (cut short)" * summary.interrupted, gap, peak


_NAMES: dict[RemedyKind, str] = {
    "devices": "more devices",
    "batch": "a smaller batch",
    "pins": "fewer pins",
    "recipe": "no recipe",
}


def describe_remedies(
    found: Sequence[Remedy],
    unfinished: Sequence[RemedyKind],
    fruitless: Sequence[RemedyKind],
    check_s: float,
) -> str:
    lines = ["Each of these fits, as a solve has checked:"] if found else []
    for remedy in found:
        figures = f"{format_seconds(remedy.step_time_s)}, {format_bytes(remedy.peak_bytes)}"
        lines.append(f"  {remedy.kind:8} {remedy.change} ({figures}, predicted)")
    if fruitless:
        lines.append(f"No plan was found with {_either(fruitless)}.")
    if unfinished:
        lines.append(
            f"No time was left to search further with {_either(unfinished)}. Each check takes "
            f"up to {check_s:g} s; allow for them with --what-fits {10 * check_s:g}."
        )
    return "\n".join(lines)


def _either(kinds: Sequence[RemedyKind]) -> str:
    return " or ".join(_NAMES[kind] for kind in kinds)
