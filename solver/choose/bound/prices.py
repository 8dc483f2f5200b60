"""The few memory rows that a search is watching, and the price that it puts on each."""

from typing import NamedTuple

import numpy as np

from meshplan.solver.choose.memory import Memory
from meshplan.solver.choose.network import Network
from meshplan.solver.engines.arrays import Floats, Ints, best_of, most_of

ROWS_AT_ONCE = 4
# Prices change by factors, so none may fall to zero. These are shares of their total.
LEAST_SHARE = 1e-5
FIRST_SHARE = 0.02


class Prices(NamedTuple):
    """`memory` has only the network's `rows`."""

    rows: Ints
    values: Floats
    memory: Memory

    def times(self, logarithms: Floats) -> "Prices":
        values = np.clip(self.values * np.exp(logarithms), 1e-30, 1e30)
        return self._replace(values=np.maximum(values, LEAST_SHARE * values.sum()))

    def watching(self, network: Network, excess: Floats, margin: float = 0.0) -> "Prices":
        """Also with the worst rows of those that are broken by `margin` more than any watched."""
        new = worst_rows(excess, self.rows, excess[self.rows].max(initial=0) + margin)
        if not len(new):
            return self
        values = np.append(self.values, np.full(len(new), FIRST_SHARE * self.values.sum()))
        rows = np.append(self.rows, new)
        order = np.argsort(rows)
        return prices_of(network, rows[order], values[order])

    def dearest(self, network: Network, share: float) -> "Prices":
        """Without the rows that have less than this share of the highest price."""
        is_kept = self.values >= share * self.values.max(initial=0)
        if is_kept.all():
            return self
        return prices_of(network, self.rows[is_kept], self.values[is_kept])


def prices_of(network: Network, rows: Ints, values: Floats) -> Prices:
    return Prices(rows, values, network.with_rows(rows).memory)


def worst_rows(excess: Floats, known: Ints, above: float) -> Ints:
    """A few rows whose excess is `above` a level, and at most one between two `known` rows."""
    if excess.max(initial=above) <= above:
        return known[:0]
    starts = np.union1d(known, [0, len(excess)])
    peaks = most_of(excess, starts)
    worst = np.argsort(-peaks, kind="stable")[:ROWS_AT_ONCE]
    return np.asarray((starts[:-1] + best_of(excess, starts))[worst[peaks[worst] > above]])
