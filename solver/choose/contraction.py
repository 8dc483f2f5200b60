"""Builds a smaller network in which old nodes are fixed, or follow the label of a new node."""

from typing import NamedTuple

import numpy as np

from meshplan.solver.choose.arrays import Floats, Ints, best_of, owners_of, ranges, starts_of
from meshplan.solver.choose.memory import memory_of
from meshplan.solver.choose.network import Network
from meshplan.solver.kernels import entry


class Contraction(NamedTuple):
    """Old node `v` takes `labels[first[v] + i]` when the new node `leaders[v]` takes `i`.

    `counts` has the new nodes' numbers of labels. Its last entry is 1, for a node that leads the
    fixed ones and is left out of the new network.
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

    # Label costs and tables lie in one array, so that one loop adds every old table to its place.
    costs = np.concatenate([own_costs, np.zeros(first_pair[-1])])
    places = first_label[low]
    places[is_pair] = first_label[-1] + first_pair[merged]
    _add_tables(
        network.edges, network.first_pair, network.pair_costs, network.counts,
        contraction, places, costs,
    )  # fmt: skip

    memory = network.memory
    lengths = counts[leaders[memory.nodes]]
    held = (
        np.repeat(memory.first_usage[:-1], lengths) + labels[ranges(first[memory.nodes], lengths)]
    )
    return Network(
        first_label[:-1],
        costs[: first_label[ground]],
        edges,
        first_pair[:-1],
        costs[first_label[-1] :],
        memory_of(
            first_label,
            leaders[memory.nodes],
            memory.spans,
            memory.usages[held],
            memory.room,
            prune=True,
        ),
        network.constant + float(costs[first_label[ground]]),
    )


@entry
def _add_tables(
    edges: Ints,
    first_pair: Ints,
    pair_costs: Floats,
    old_counts: Ints,
    contraction: Contraction,
    places: Ints,
    costs: Floats,
) -> None:
    counts, leaders, first, labels = contraction
    for edge in range(len(edges)):
        tail, head = edges[edge, 0], edges[edge, 1]
        rows, columns = counts[leaders[tail]], counts[leaders[head]]
        row_step, column_step = (columns, 1) if leaders[tail] < leaders[head] else (1, rows)
        for i in range(rows):
            row = first_pair[edge] + labels[first[tail] + i] * old_counts[head]
            if leaders[tail] == leaders[head]:
                costs[places[edge] + i] += pair_costs[row + labels[first[head] + i]]
                continue
            for j in range(columns):
                cost = pair_costs[row + labels[first[head] + j]]
                costs[places[edge] + i * row_step + j * column_step] += cost
