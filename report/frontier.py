"""A frontier as a table for the terminal, as CSV and as a chart."""

import csv
import io
import math
from itertools import pairwise
from typing import NamedTuple

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from meshplan.report.charts import LEFT, WIDTH, Axis, DoublingAxis, Tick, padded, path, stairs
from meshplan.report.text import plain
from meshplan.schemas.studies import Frontier, Point
from meshplan.schemas.summary import Baseline
from meshplan.schemas.units import format_bytes, format_seconds, text_cell

BAR_CELLS = 20
# The chart leaves out recipes that are this many times beyond the frontier's own range.
FARTHEST_RECIPE = 1.6
WIDEST_LINEAR_RANGE = 6
LETTER_WIDTH, LINE_HEIGHT, DOT_RADIUS = 7.5, 14, 5
_CSV_COLUMNS = (
    "kind", "name", "memory_budget_bytes", "peak_bytes", "step_time_s", "lower_bound_s", "plan_id",
    "peak_at",
)  # fmt: skip


class Dot(NamedTuple):
    """A plan or a recipe on the chart, with the text that shows on hovering."""

    x: float
    y: float
    note: str


class ChartLabel(NamedTuple):
    """A recipe's name, placed on the chart."""

    text: str
    left: float
    top: float

    @property
    def right(self) -> float:
        return self.left + LETTER_WIDTH * len(self.text)

    def touches(self, left: float, right: float, top: float, height: float) -> bool:
        return left < self.right and self.left < right and -height < top - self.top < LINE_HEIGHT


class FrontierChart(NamedTuple):
    """What the template needs to draw a frontier, in pixels."""

    x_ticks: list[Tick]
    y_ticks: list[Tick]
    line: str
    points: list[Dot]
    recipes: list[Dot]
    labels: list[ChartLabel]
    device_x: float | None


def frontier_text(frontier: Frontier, title: str) -> RenderableType:
    """The plans, and among them the recipes that no other recipe beats in time and memory."""
    request, points = frontier.request, frontier.points
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in ("Memory", "Step time", "Bound"):
        table.add_column(name, justify="right", no_wrap=True)
    table.add_column("")
    table.add_column("", overflow="fold")
    listed = {point.recipe for point in points}
    others = [Point.of_recipe(r) for r in _leading(frontier.baselines) if r.name not in listed]
    slowest_s = max(point.step_time_s for point in (*points, *others))
    for point in sorted((*points, *others), key=lambda point: point.memory_budget_bytes):
        is_over = point.memory_budget_bytes > request.devices.memory_bytes
        table.add_row(
            format_bytes(point.memory_budget_bytes, round_up=True) + (" *" if is_over else "  "),
            format_seconds(point.step_time_s),
            format_seconds(point.lower_bound_s) if point.lower_bound_s else "",
            "█" * round(BAR_CELLS * point.step_time_s / (slowest_s or 1)),
            plain(point.recipe or "plan"),
            style="cyan" if point in points else "dim",
        )
    heading = plain(f"{title or 'The graph'} on {request.devices.name or 'the devices'}", "bold")
    device = format_bytes(request.devices.memory_bytes)
    note = f"Predicted, per device. A * marks more than the device's {device}."
    warnings = (plain(f"Warning: {warning}", "yellow") for warning in frontier.warnings)
    return Group(
        heading, Text(), table, Text(note, "dim"), Text(), plain(ends(frontier)), *warnings
    )


def ends(frontier: Frontier) -> str:
    if frontier.min_memory_bytes is None:
        return "No plan was found in time. Raise the time limit."
    least = format_bytes(frontier.min_memory_bytes, round_up=True)
    proof = "nothing fits in 1% less" if frontier.min_memory_proved else "less may be possible"
    if not frontier.points:
        cap = format_bytes(frontier.request.memory_budget_bytes)
        return f"No plan within {cap} was found. The step fits in {least} ({proof})."
    most = format_bytes(frontier.points[-1].memory_budget_bytes, round_up=True)
    more = "more" if most == least else f"more than {most}"
    return f"The step fits in {least} ({proof}). No solve gained from {more}."


def _leading(recipes: tuple[Baseline, ...]) -> list[Baseline]:
    found: list[Baseline] = []
    for recipe in sorted(recipes, key=lambda recipe: (recipe.peak_bytes, recipe.step_time_s)):
        if not found or recipe.step_time_s < found[-1].step_time_s:
            found.append(recipe)
    return found


def frontier_csv(frontier: Frontier) -> bytes:
    sheet = io.StringIO()
    writer = csv.DictWriter(sheet, _CSV_COLUMNS, extrasaction="ignore")
    writer.writeheader()
    recipes = tuple(map(Point.of_recipe, frontier.baselines))
    for kind, points in (("frontier", frontier.points), ("recipe", recipes)):
        for point in points:
            texts = {"name": text_cell(point.recipe or ""), "peak_at": text_cell(point.peak_at)}
            writer.writerow(point.model_dump() | texts | {"kind": kind})
    return sheet.getvalue().encode(errors="backslashreplace")


def frontier_chart(frontier: Frontier) -> FrontierChart:
    points = frontier.points
    most_bytes = FARTHEST_RECIPE * points[-1].memory_budget_bytes
    most_s = FARTHEST_RECIPE * points[0].step_time_s
    near = (r for r in frontier.baselines if r.peak_bytes <= most_bytes and r.step_time_s <= most_s)
    recipes = [Point.of_recipe(recipe) for recipe in sorted(near, key=lambda r: r.step_time_s)]
    sizes = sorted(point.memory_budget_bytes for point in (*points, *recipes))
    x = Axis.across(*padded(sizes))
    if sizes[-1] > WIDEST_LINEAR_RANGE * sizes[0] > 0:
        x = DoublingAxis.across(sizes[0] / 1.1, sizes[-1] * 1.1)
    y = Axis.upward(*padded(point.step_time_s for point in (*points, *recipes)))

    def dot(point: Point) -> Dot:
        figures = f"{format_seconds(point.step_time_s)}, {format_bytes(point.memory_budget_bytes)}"
        note = f"{point.recipe or 'plan'}: {figures}"
        return Dot(x(point.memory_budget_bytes), y(point.step_time_s), note)

    dots, marks = list(map(dot, points)), list(map(dot, recipes))
    labels: list[ChartLabel] = []
    for place, (recipe, mark) in enumerate(zip(recipes, marks, strict=True)):
        if all(math.dist(mark[:2], earlier[:2]) > DOT_RADIUS for earlier in marks[:place]):
            labels += _free_places(recipe.recipe or "", mark, dots, marks, labels)[:1]
    line = path(stairs([*(dot.x for dot in dots), x.end], [dot.y for dot in dots]))
    device_bytes = frontier.request.devices.memory_bytes
    device_x = x(device_bytes) if x.low < device_bytes < x.high else None
    return FrontierChart(x.byte_ticks(), y.time_ticks(), line, dots, marks, labels, device_x)


def _free_places(
    text: str, mark: Dot, dots: list[Dot], marks: list[Dot], labels: list[ChartLabel]
) -> list[ChartLabel]:
    """The places beside a dot where a label covers nothing, and is near no other dot."""
    lefts = (mark.x + DOT_RADIUS + 2, mark.x - DOT_RADIUS - 2 - LETTER_WIDTH * len(text))
    tops = (mark.y - LINE_HEIGHT - 1, mark.y + 2)
    reach = DOT_RADIUS + 2
    others = (dot for dot in dots + marks if math.dist(dot[:2], mark[:2]) > DOT_RADIUS)
    taken = [(dot.x - reach, dot.x + reach, dot.y - reach, 2 * reach) for dot in others]
    taken += [(dot.x, after.x, dot.y, 0) for dot, after in pairwise(dots)]
    taken += [(label.left, label.right, label.top, LINE_HEIGHT) for label in labels]
    return [
        label
        for label in (ChartLabel(text, left, top) for top in tops for left in lefts)
        if label.left > LEFT and label.right < WIDTH and not any(label.touches(*t) for t in taken)
    ]
