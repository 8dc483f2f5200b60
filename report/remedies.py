"""What would fit, as text."""

from collections.abc import Sequence

from meshplan.schemas.summary import Remedy, RemedyKind
from meshplan.schemas.units import format_bytes, format_seconds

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
