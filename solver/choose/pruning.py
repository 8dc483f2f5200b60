"""The kernels that reduce a network.

They forbid the labels that no best answer needs, and find the nodes whose label a neighbour's
decides.
"""

import numpy as np

from meshplan.solver.choose.arcs import Arcs, arcs_of
from meshplan.solver.choose.contraction import Contraction, dropping, following, has_empty_node
from meshplan.solver.choose.network import Network
from meshplan.solver.engines.arrays import Bools, Floats, Ints, ranges, starts_of
from meshplan.solver.engines.kernels import entry

# Comparing labels takes cubic time, so nodes with more than this are left as they are.
MOST_RIVALS = 80
# A follower's tables grow by its leader's number of labels over its own.
GROWTH = 4


def prune_and_merge(network: Network, is_contracted: bool) -> Contraction | None:
    """One step of reduction. Changes the costs in place, and a contracted network's tables too."""
    first_label, costs, pair_costs = network.first_label, network.costs, network.pair_costs
    arcs, nodes, memory = arcs_of(network), np.arange(network.node_count), network.memory
    if is_contracted:
        first_term = np.searchsorted(memory.nodes, np.arange(len(nodes) + 1))
        _forbid_dominated(
            first_label, costs, pair_costs, arcs, first_term, memory.first_usage, memory.usages
        )
    _forbid_unsupported(first_label, costs, pair_costs, arcs, nodes, nodes >= 0)
    return None if has_empty_node(network) else _merging(network, arcs)


@entry
def _forbid_unsupported(
    first_label: Ints, costs: Floats, pair_costs: Floats, arcs: Arcs, stack: Ints, waits: Bools
) -> None:
    """Arc consistency: forbids each label that no label of some neighbour allows.

    `stack` holds every node, and `waits` is true for each.
    """
    height = len(stack)
    while height:
        height -= 1
        node = stack[height]
        waits[node] = False
        for arc in range(arcs.first[node], arcs.first[node + 1]):
            other, stride = arcs.others[arc], arcs.strides[arc]
            for j in range(first_label[other], first_label[other + 1]):
                if costs[j] == np.inf:
                    continue
                pair = arcs.tables[arc] + (j - first_label[other]) * arcs.strides[arcs.twins[arc]]
                for i in range(first_label[node], first_label[node + 1]):
                    if costs[i] + pair_costs[pair] < np.inf:
                        break
                    pair += stride
                else:
                    costs[j] = np.inf
                    if not waits[other]:
                        waits[other] = True
                        stack[height] = other
                        height += 1


@entry
def _forbid_dominated(
    first_label: Ints,
    costs: Floats,
    pair_costs: Floats,
    arcs: Arcs,
    first_term: Ints,
    first_usage: Ints,
    usages: Floats,
) -> None:
    """Forbids a label if a rival needs no more memory, and costs no more beside any neighbours.

    A node with one neighbour is judged beside each of its labels apart, and loses pairs. No table
    may be shared.
    """
    for node in range(len(first_label) - 1):
        base, count = first_label[node], first_label[node + 1] - first_label[node]
        if count > MOST_RIVALS:
            continue
        is_leaf = arcs.first[node + 1] - arcs.first[node] == 1
        for label in range(count):
            for rival in range(count):
                if costs[base + label] == np.inf:
                    break
                loss = costs[base + rival] - costs[base + label]
                if rival == label or loss == np.inf:
                    continue
                for term in range(first_term[node], first_term[node + 1]):
                    if usages[first_usage[term] + rival] > usages[first_usage[term] + label]:
                        loss = np.inf
                        break
                for arc in range(arcs.first[node], arcs.first[node + 1]):
                    if loss == np.inf:
                        break
                    other, step = arcs.others[arc], arcs.strides[arcs.twins[arc]]
                    pair = arcs.tables[arc] + label * arcs.strides[arc]
                    shift = (rival - label) * arcs.strides[arc]
                    worst = -np.inf
                    for j in range(first_label[other], first_label[other + 1]):
                        if costs[j] + pair_costs[pair] < np.inf:
                            change = pair_costs[pair + shift] - pair_costs[pair]
                            if is_leaf and loss + change <= 0:
                                pair_costs[pair] = np.inf
                            elif change > worst:
                                worst = change
                        pair += step
                    loss += worst
                if loss <= 0:
                    costs[base + label] = np.inf


def _merging(network: Network, arcs: Arcs) -> Contraction:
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
