"""Buffers over sections of time, as every packing method takes them."""

from functools import cached_property

import numpy as np

from meshplan.solver.engines.arrays import Ints, profile

SKY = 1 << 62
"""Above every offset."""


class Lifetimes:
    """Buffers over sections of time: buffer i is alive from `first[i]` through `last[i]`.

    A section is a moment at which a birth is followed by a death. What is alive at any other moment
    is also alive together in some section.
    """

    def __init__(self, first: Ints, last: Ints, size: Ints) -> None:
        moments = np.concatenate((first, last))
        order = np.argsort(moments, kind="stable")
        is_death = order >= len(first)
        sections = moments[order][1:][is_death[1:] & ~is_death[:-1]]
        self.first: Ints = np.searchsorted(sections, first)
        self.last: Ints = np.searchsorted(sections, last, side="right") - 1
        self.size = size
        self.sections = len(sections)

    @cached_property
    def spans(self) -> Ints:
        """Each buffer's half-open range of sections."""
        return np.column_stack((self.first, self.last + 1))

    @cached_property
    def load(self) -> Ints:
        """The total size alive in each section."""
        return profile(self.spans, self.size, self.sections)

    @property
    def peak(self) -> int:
        return int(self.load.max(initial=0))

    def height(self, offsets: Ints) -> int:
        return int((offsets + self.size).max(initial=0))
