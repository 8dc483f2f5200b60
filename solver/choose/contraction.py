"""Shrinks a network: old nodes are fixed, or follow the label of a new node."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from meshplan.solver.choose.network import Network, memory_of
from meshplan.solver.engines.arrays import (
    Floats,
    Ints,
    best_of,
    chunks,
    least_of,
    owners_of,
    ranges,
    starts_of,
)
from meshplan.solver.engines.clock import Clock

# Reducing ends with a round that leaves more than this share of the network.
STALLED = 0.99


class Contraction(NamedTuple):
    """A map from a network to a smaller one.

    Old node `v` takes `labels[first[v] + i]` when the new node `leaders[v]` takes `i`. `counts` has
    the new nodes' numbers of labels. Its last entry is 1, for a node that leads the fixed ones and
    is left out of the new network.
    """

    counts: Ints
    leaders: Ints
    first: Ints
    labels: Ints

    def expand(self, labels: Ints) -> Ints:
        return np.asarray(self.labels[self.first[:-1] + np.append(labels, 0)[self.leaders]])

    def project(self, labels: Ints) -> Ints:
        """The new labels under which most old nodes keep theirs."""
        first_label = starts_of(self.counts)
        new_labels = ranges(first_label[self.leaders], self.counts[self.leaders])
        agrees = self.labels == labels[owners_of(self.first)]
        return best_of(np.bincount(new_labels, agrees, first_label[-1]), first_label)[:-1]


def dropping(network: Network) -> Contraction:
    """Drops forbidden labels and fixes the nodes that have one left. None may have none."""
    allowed = np.flatnonzero(np.isfinite(network.costs))
    first = np.searchsorted(allowed, network.first_label)
    labels = allowed - network.first_label[owners_of(first)]
    return following(np.arange(network.node_count), first, labels)


def following(leaders: Ints, first: Ints, labels: Ints) -> Contraction:
    """The contraction in which each node has this leader among the old nodes."""
    counts = np.diff(first)
    leads = (leaders == np.arange(len(counts))) & (counts > 1)
    numbers = np.where(leads, np.cumsum(leads) - 1, leads.sum())
    return Contraction(np.append(counts[leads], 1), numbers[leaders], first, labels)


def contract(network: Network, contraction: Contraction) -> Network:
    """The new network has no self-edges, repeated edges or shared tables."""
    counts, leaders, first, labels = contraction
    ground = len(counts) - 1
    first_label = starts_of(counts)
    old_labels = labels + network.first_label[owners_of(first)]
    new_labels = ranges(first_label[leaders], counts[leaders])
    own_costs = np.bincount(new_labels, network.costs[old_labels], first_label[-1])

    tails, heads = leaders[network.edges.T]
    low, high = np.minimum(tails, heads), np.maximum(tails, heads)
    is_pair = (low < high) & (high < ground)
    keys, merged = np.unique((low * len(counts) + high)[is_pair], return_inverse=True)
    edges = np.stack(np.divmod(keys, len(counts)), axis=1)
    first_pair = starts_of(counts[edges].prod(axis=1))

    # Label costs and tables lie in one array, so that one pass adds every old table to its place.
    costs = np.concatenate([own_costs, np.zeros(first_pair[-1])])
    places = first_label[low]
    places[is_pair] = first_label[-1] + first_pair[merged]
    _add_tables(network, contraction, places, costs)

    nodes, spans, first_usage, usages, _, room = network.memory
    lengths = counts[leaders[nodes]]
    held = np.repeat(first_usage[:-1], lengths) + labels[ranges(first[nodes], lengths)]
    return Network(
        first_label[:-1],
        costs[: first_label[ground]],
        edges,
        first_pair[:-1],
        costs[first_label[-1] :],
        memory_of(first_label, leaders[nodes], spans, usages[held], room, prune=True),
        network.constant + float(costs[first_label[ground]]),
    )


def _add_tables(network: Network, contraction: Contraction, places: Ints, costs: Floats) -> None:
    """Adds each edge's table, under the new labels, to `costs` from its place on."""
    counts, leaders, first, labels = contraction
    tails, heads = network.edges.T
    rows, columns = counts[leaders[network.edges.T]]
    is_turned, is_inside = leaders[tails] > leaders[heads], leaders[tails] == leaders[heads]
    # Where both ends follow one leader, only the diagonal is left.
    columns[is_inside] = 1
    row_steps, column_steps = np.where(is_turned, 1, columns), np.where(is_turned, rows, 1)
    old_widths = network.counts[heads]
    for group in chunks(rows * columns):
        edge = np.repeat(group, rows[group])
        row, widths = ranges(np.zeros_like(group), rows[group]), columns[edge]
        column = ranges(np.zeros_like(edge), widths)
        old_rows = network.first_pair[edge] + labels[first[tails[edge]] + row] * old_widths[edge]
        old_columns = labels[np.repeat(first[heads[edge]] + row * is_inside[edge], widths) + column]
        new = np.repeat(places[edge] + row * row_steps[edge], widths)
        new += column * np.repeat(column_steps[edge], widths)
        np.add.at(costs, new, network.pair_costs[np.repeat(old_rows, widths) + old_columns])


class Reduced(NamedTuple):
    """A smaller network with the same optimum, and the steps that led to it."""

    network: Network
    steps: tuple[Contraction, ...] = ()

    def expand(self, labels: Ints) -> Ints:
        """The same labelling, of the network before the first step."""
        for step in reversed(self.steps):
            labels = step.expand(labels)
        return labels

    def project(self, labels: Ints) -> Ints:
        for step in self.steps:
            labels = step.project(labels)
        return labels


ReductionStep = Callable[[Network, bool], Contraction | None]
"""Finds a contraction of a network that may have been contracted before. None if nothing fits."""


def reduce(network: Network, clock: Clock, step: ReductionStep | None = None) -> Reduced | None:
    """Contracts a network until that stalls, or returns None if no labelling fits.

    Without a `step`, it only drops what is plainly forbidden, and needs no kernel.
    """
    steps: tuple[Contraction, ...] = ()
    while True:
        size, network = network.size, network._replace(costs=network.costs.copy())
        network.costs[network.memory.overflowing_labels()] = np.inf
        if has_empty_node(network):
            return None
        contraction = step(network, bool(steps)) if step else dropping(network)
        if contraction is None:
            return None
        network, steps = contract(network, contraction), (*steps, contraction)
        is_stalled = network.size >= STALLED * size and (len(steps) > 1 or not step)
        if is_stalled or clock.left_s < 0:
            is_broken = network.constant == np.inf or network.memory.room.min(initial=0) < 0
            return None if is_broken or has_empty_node(network) else Reduced(network, steps)


def has_empty_node(network: Network) -> bool:
    return bool(np.isinf(least_of(network.costs, network.first_label)).any())
