"""The Lagrange multipliers of the few memory rows that a search has found binding."""

from typing import NamedTuple

import numpy as np

from meshplan.solver.choose.network import Memory, Network
from meshplan.solver.engines.arrays import Floats, Ints, best_of, most_of

ROWS_AT_ONCE = 4
# Multipliers change by factors, so none may fall to zero. These are shares of their total.
LEAST_SHARE = 1e-5
FIRST_SHARE = 0.02


class Multipliers(NamedTuple):
    """A multiplier for each of some `rows` of a network. `memory` has only those."""

    rows: Ints
    values: Floats
    memory: Memory

    @property
    def credit(self) -> float:
        """What the room in these rows is worth."""
        return float(self.values @ self.memory.room)

    def times(self, logarithms: Floats) -> "Multipliers":
        values = np.clip(self.values * np.exp(logarithms), 1e-30, 1e30)
        return self._replace(values=np.maximum(values, LEAST_SHARE * values.sum()))

    def with_violated(self, network: Network, excess: Floats, margin: float) -> "Multipliers":
        """These and the worst of the rows that are broken by `margin` more than any of these."""
        new = worst_rows(excess, self.rows, excess[self.rows].max(initial=0) + margin)
        if not len(new):
            return self
        values = np.append(self.values, np.full(len(new), FIRST_SHARE * self.values.sum()))
        rows = np.append(self.rows, new)
        order = np.argsort(rows)
        return multipliers_of(network, rows[order], values[order])

    def dearest(self, network: Network, share: float) -> "Multipliers":
        """The multipliers that have at least this share of the highest."""
        is_kept = self.values >= share * self.values.max(initial=0)
        if is_kept.all():
            return self
        return multipliers_of(network, self.rows[is_kept], self.values[is_kept])


def multipliers_of(network: Network, rows: Ints, values: Floats) -> Multipliers:
    return Multipliers(rows, values, network.with_rows(rows).memory)


def worst_rows(excess: Floats, known: Ints, above: float) -> Ints:
    """A few rows whose excess is `above` a level, and at most one between two `known` rows."""
    if excess.max(initial=above) <= above:
        return known[:0]
    starts = np.union1d(known, [0, len(excess)])
    peaks = most_of(excess, starts)
    worst = np.argsort(-peaks, kind="stable")[:ROWS_AT_ONCE]
    return np.asarray((starts[:-1] + best_of(excess, starts))[worst[peaks[worst] > above]])


class Dual(NamedTuple):
    """A state from which an ascent can go on."""

    messages: Floats
    multipliers: Multipliers
