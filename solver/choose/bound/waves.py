"""The sweep of `messages.py` without a kernel: nodes that share no edge are visited at once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from meshplan.solver.choose.arcs import Columns, Links, Slots
from meshplan.solver.engines.arrays import Floats, Ints, best_of, least_of, ranges, starts_of

Sweep = Callable[[Floats, Floats, int, float, float, Floats, Ints], float]
"""From costs, messages, a direction, a temperature and a cap to beliefs, labels and a bound."""

# More waves carry news further in one sweep, but each takes a dozen calls.
WAVES = 4


class _Wave(NamedTuple):
    """`behind` and `ahead` are slots, and their `_places` say which of `labels` each is for.

    `table` has the columns of the slots behind, whose other nodes are `senders`.
    """

    nodes: Ints
    labels: Ints
    starts: Ints
    shares: Floats
    behind: Ints
    behind_places: Ints
    senders: Ints
    columns: Columns
    table: Floats
    ahead: Ints
    ahead_places: Ints


def plain_sweep(links: Links) -> Sweep:
    slots, ranks = Slots.of(links), _ranks(links)
    waves = {
        direction: [
            _wave(links, slots, direction * ranks, rank) for rank in np.unique(direction * ranks)
        ]
        for direction in (1, -1)
    }

    def sweep(
        costs: Floats,
        messages: Floats,
        direction: int,
        temperature: float,
        cap: float,
        beliefs: Floats,
        labels: Ints,
    ) -> float:
        bound = 0.0
        for wave in waves[direction]:
            size, columns = len(wave.labels), wave.columns
            belief = costs[wave.labels] + np.bincount(wave.ahead_places, messages[wave.ahead], size)
            beside = wave.table[columns.starts[:-1] + labels[wave.senders]]
            given = belief + np.bincount(wave.behind_places, beside, size)
            labels[wave.nodes] = best_of(-given, wave.starts)

            left = wave.table - messages[columns.facing]
            messages[wave.behind] = taken = _soft_least(left, columns.starts, temperature, cap)
            belief += np.bincount(wave.behind_places, taken, size)
            least = least_of(belief, wave.starts)
            bound += least.sum()
            belief = (belief - np.repeat(least, np.diff(wave.starts))) * wave.shares
            messages[wave.ahead] -= belief[wave.ahead_places]
            beliefs[wave.labels] = belief
        return float(bound)

    return sweep


def _soft_least(values: Floats, starts: Ints, temperature: float, cap: float) -> Floats:
    least: Floats = np.minimum(least_of(values, starts), cap)
    if temperature:
        below = (np.repeat(least, np.diff(starts)) - values) / temperature
        weights = np.exp(np.maximum(below, -30).astype(np.float32))
        least -= temperature * np.log(
            np.maximum(np.add.reduceat(weights, starts[:-1]), 1), dtype=float
        )
    return least


def _ranks(links: Links) -> Ints:
    """A wave for each node that none of its neighbours has."""
    first, others = links.first.tolist(), links.others.tolist()
    ranks: list[int] = []
    for node in range(len(first) - 1):
        taken = {ranks[other] for other in others[first[node] : first[node + 1]] if other < node}
        choices = [(node + step) % WAVES for step in range(WAVES)]
        choices += range(WAVES, len(taken) + 1)
        ranks.append(next(rank for rank in choices if rank not in taken))
    return np.array(ranks)


def _wave(links: Links, slots: Slots, ranks: Ints, rank: int) -> _Wave:
    nodes = np.flatnonzero(ranks == rank)
    counts = np.diff(links.first_label)[nodes]
    labels = ranges(links.first_label[nodes], counts)
    own = np.flatnonzero(ranks[slots.nodes] == rank)
    others, places = links.others[slots.arcs[own]], np.searchsorted(labels, slots.labels[own])
    is_ahead = ranks[others] > rank
    degrees = [np.bincount(places[side], minlength=len(labels)) for side in (is_ahead, ~is_ahead)]
    columns = Columns.of(links, slots, own[~is_ahead])
    return _Wave(
        nodes,
        labels,
        starts_of(counts),
        1 / np.max(degrees, axis=0, initial=1),
        own[~is_ahead],
        places[~is_ahead],
        others[~is_ahead],
        columns,
        links.pair_costs[columns.pairs],
        own[is_ahead],
        places[is_ahead],
    )
