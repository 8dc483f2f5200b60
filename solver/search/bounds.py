"""What has been proved of one objective, and the check that can refute it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from meshplan.solver.engines.arrays import Floats
from meshplan.solver.model.subspace import Domains


@dataclass(frozen=True)
class Bounds:
    """No schedule is below `value`, which `stage` proved. Nothing here is clamped to a plan.

    Nor is a schedule that beats the best below `by_label` for any of its labels.
    """

    value: float = 0.0
    stage: str | None = None
    by_label: Sequence[Floats] | None = None

    def raised(self, value: float, stage: str, by_label: Sequence[Floats] | None) -> Self:
        if by_label is not None and self.by_label is not None:
            by_label = list(map(np.maximum, by_label, self.by_label))
        known = self if by_label is None else replace(self, by_label=by_label)
        return replace(known, value=value, stage=stage) if value > self.value else known

    def claim_for(self, labels: Sequence[int]) -> float:
        """The highest bound on a schedule with these labels."""
        rows = zip(self.by_label or (), labels, strict=False)
        return max([self.value, *(float(row[label]) for row, label in rows)])

    def outside(self, domains: Domains, label_counts: Sequence[int]) -> float:
        """The bound on the schedules that take some label beyond the domains."""
        narrowed = [at for at, count in enumerate(label_counts) if len(domains[at]) < count]
        if self.by_label is None:
            return self.value if narrowed else math.inf
        others = (np.delete(self.by_label[at], domains[at]).min() for at in narrowed)
        return max(self.value, float(min(others, default=math.inf)))

    def core(self, level: float, labels: Sequence[int]) -> Domains:
        """The labels whose bounds are below a level, and the given ones."""
        assert self.by_label is not None
        return [
            sorted({own, *np.flatnonzero(row < level).tolist()})
            for row, own in zip(self.by_label, labels, strict=True)
        ]
