"""A plan's predicted course in time, as the simulator hands it to an exporter."""

from typing import NamedTuple


class Span(NamedTuple):
    lane: str
    name: str
    category: str
    start_s: float
    duration_s: float
    step: int | None = None


class Timeline(NamedTuple):
    """One pass through each phase."""

    lanes: tuple[str, ...]
    spans: tuple[Span, ...]
    step_starts_s: tuple[float, ...]
