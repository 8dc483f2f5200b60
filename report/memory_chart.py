"""Memory over the step, stacked by kind."""

from itertools import pairwise
from typing import NamedTuple

from meshplan.report.charts import Axis, Tick, path, stairs
from meshplan.report.memory import Life, bytes_by_kind
from meshplan.schemas.plan import Plan
from meshplan.schemas.summary import MemoryKind

MOST_COLUMNS = 170
# A budget this many times the peak would flatten the chart, and is left off it.
FARTHEST_BUDGET = 2.5
# From the bottom: what never changes, and then what changes ever faster.
STACK: tuple[MemoryKind, ...] = (
    "reserve", "parameters", "optimizer_state", "inputs", "gradients", "activations", "copies",
    "workspace",
)  # fmt: skip


class Band(NamedTuple):
    kind: MemoryKind
    points: str


class PhaseSpan(NamedTuple):
    label: str
    start: float
    end: float


class MemoryChart(NamedTuple):
    bands: list[Band]
    ticks: list[Tick]
    phases: list[PhaseSpan]
    peak: tuple[float, float]
    budget_y: float | None
    hidden_reserve_bytes: int


def memory_chart(plan: Plan, held: list[Life]) -> MemoryChart:
    """Each column shows the fullest of its steps, so no peak is lost."""
    totals, series = plan.memory_bytes, bytes_by_kind(plan, held)
    count, peak_bytes = len(totals), max(totals)
    reserve_bytes = plan.request.devices.reserve_bytes
    hidden = reserve_bytes if 2 * reserve_bytes > peak_bytes else 0
    peak, budget = peak_bytes - hidden, plan.request.memory_budget_bytes - hidden
    shows_budget = budget <= FARTHEST_BUDGET * peak
    x = Axis.across(0, count)
    y = Axis.upward(0, 1.03 * max(peak, budget if shows_budget else 0))

    columns = min(count, MOST_COLUMNS)
    edges = [column * count // columns for column in range(columns + 1)]
    shown = [max(range(*span), key=totals.__getitem__) for span in pairwise(edges)]
    xs, below, bands = [x(edge) for edge in edges], [0] * columns, []
    for kind in STACK[1:] if hidden else STACK:
        above = [size + series[kind][step] for size, step in zip(below, shown, strict=True)]
        if above != below:
            top, bottom = (stairs(xs, [y(size) for size in edge]) for edge in (above, below))
            bands.append(Band(kind, path(top + bottom[::-1])))
        below = above

    phases, first = [], 0
    for phase in (phase for phase in plan.phases if phase.steps):
        label = phase.name + (f", {phase.repeat} times" if phase.repeat > 1 else "")
        phases.append(PhaseSpan(label, x(first), x(first := first + len(phase.steps))))
    at_peak = (x(totals.index(peak_bytes) + 0.5), y(peak))
    budget_y = y(budget) if shows_budget else None
    return MemoryChart(bands, y.byte_ticks(), phases, at_peak, budget_y, hidden)
