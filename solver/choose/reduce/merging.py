"""Finds the nodes whose label is decided by a neighbour's."""

import numpy as np

from meshplan.solver.choose.arcs import Arcs
from meshplan.solver.choose.network import Network
from meshplan.solver.choose.reduce.contraction import Contraction, dropping, following
from meshplan.solver.engines.arrays import Floats, Ints, ranges, starts_of
from meshplan.solver.engines.kernels import entry

# A follower's tables grow by its leader's number of labels over its own.
GROWTH = 4


def merging(network: Network, arcs: Arcs) -> Contraction:
    """Drops forbidden labels, fixes nodes with one left, and lets nodes follow what decides them.

    The network must be arc consistent.
    """
    _, _, first_allowed, allowed = dropping(network)
    counts = np.diff(first_allowed)

    # Larger nodes lead, because a node can only decide one that has no more labels.
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts > 1)]
    leaders = np.arange(len(counts))
    capacity = np.where(np.diff(arcs.first) == 1, 0, GROWTH * counts)
    begins = first_allowed[:-1].copy()
    leaves = np.flatnonzero(capacity == 0)
    capacity[leaves] = GROWTH * counts[arcs.others[arcs.first[leaves]]]
    capacity[counts == 1] = 0
    labels = np.concatenate([allowed, np.empty(capacity.sum(), dtype=np.int64)])
    _follow(
        network.first_label, network.costs, network.pair_costs, arcs, order, counts,
        capacity, len(allowed), leaders, begins, labels, np.empty_like(order),
    )  # fmt: skip

    lengths = counts[leaders]
    return following(leaders, starts_of(lengths), labels[ranges(begins, lengths)])


@entry
def _follow(
    first_label: Ints,
    costs: Floats,
    pair_costs: Floats,
    arcs: Arcs,
    order: Ints,
    counts: Ints,
    capacity: Ints,
    end: int,
    leaders: Ints,
    begins: Ints,
    labels: Ints,
    stack: Ints,
) -> None:
    """Each follower gets a run of `labels`, with its label under each of its leader's."""
    for leader in order:
        if leaders[leader] != leader:
            continue
        count = counts[leader]
        capacity[leader] = 0
        stack[0], height = leader, 1
        while height:
            height -= 1
            node = stack[height]
            for arc in range(arcs.first[node], arcs.first[node + 1]):
                other, step = arcs.others[arc], arcs.strides[arcs.twins[arc]]
                if capacity[other] < count:
                    continue
                for i in range(count):
                    row = arcs.tables[arc] + labels[begins[node] + i] * arcs.strides[arc]
                    found = 0
                    for j in range(first_label[other + 1] - first_label[other]):
                        if costs[first_label[other] + j] + pair_costs[row + j * step] < np.inf:
                            labels[end + i] = j
                            found += 1
                    if found != 1:
                        break
                else:
                    leaders[other], begins[other], capacity[other] = leader, end, 0
                    end += count
                    stack[height] = other
                    height += 1
