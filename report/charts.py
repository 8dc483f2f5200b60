"""The geometry of the pages' charts. The templates turn it into SVG.

A chart is laid out at its greatest width. On a narrower screen its shapes are squeezed, while its
text keeps its size and stands at the same share of the width.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from meshplan.schemas.units import format_bytes, format_seconds

WIDTH, HEIGHT = 930, 300
LEFT, RIGHT, TOP, BOTTOM = 0, WIDTH, 22, HEIGHT - 28
MOST_TICKS = 6


class Tick(NamedTuple):
    """A mark on an axis, at a pixel."""

    at: float
    label: str


@dataclass(frozen=True)
class Axis:
    """Maps figures from `low` to `high` onto pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    @classmethod
    def across(cls, low: float, high: float) -> "Axis":
        return cls(low, high if high > low else low + 1, LEFT, RIGHT)

    @classmethod
    def upward(cls, low: float, high: float) -> "Axis":
        return cls(low, high if high > low else low + 1, BOTTOM, TOP)

    def __call__(self, figure: float) -> float:
        return round(self.start + self._share(figure) * (self.end - self.start), 1)

    def _share(self, figure: float) -> float:
        return (figure - self.low) / (self.high - self.low)

    def byte_ticks(self) -> list[Tick]:
        unit = 1024 ** int(math.log(max(self.high, 1), 1024))
        return self._ticks(unit, lambda size: format_bytes(round(size)))

    def time_ticks(self) -> list[Tick]:
        return self._ticks(1, format_seconds)

    def _ticks(self, unit: int, spell: Callable[[float], str]) -> list[Tick]:
        least = (self.high - self.low) / unit / MOST_TICKS
        power = 10.0 ** math.floor(math.log10(least))
        step = unit * next(power * times for times in (1, 2, 5, 10) if power * times >= least)
        counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        at_label = {_trimmed(spell(count * step)): self(count * step) for count in counts}
        return [Tick(at, label) for label, at in at_label.items()]


class DoublingAxis(Axis):
    """A logarithmic axis of sizes."""

    def _share(self, figure: float) -> float:
        return math.log(figure / self.low, self.high / self.low)

    def byte_ticks(self) -> list[Tick]:
        powers = range(math.ceil(math.log2(self.low)), math.floor(math.log2(self.high)) + 1)
        sizes = (2**power for power in powers[:: len(powers) // (2 * MOST_TICKS) + 1])
        return [Tick(self(size), _trimmed(format_bytes(size))) for size in sizes]


def padded(figures: Iterable[float]) -> tuple[float, float]:
    """A range with room around the figures, even if they are all one."""
    low, high = min(figures := list(figures)), max(figures)
    room = max((high - low) * 0.08, high * 0.005)
    return max(low - room, 0.0), high + room


def path(points: Iterable[tuple[float, float]]) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in points)


def stairs(xs: list[float], ys: list[float]) -> list[tuple[float, float]]:
    """Holds each y from its x to the next, so there is one more x. Level runs are one line."""
    points: list[tuple[float, float]] = []
    for place, y in enumerate(ys):
        if points and points[-1][1] == y:
            points.pop()
        else:
            points.append((xs[place], y))
        points.append((xs[place + 1], y))
    return points


def _trimmed(text: str) -> str:
    number, unit = text.split()
    return f"{number.rstrip('0').rstrip('.') if '.' in number else number} {unit}"
