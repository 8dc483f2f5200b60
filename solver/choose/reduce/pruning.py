"""Forbids labels that no best answer needs."""

import numpy as np

from meshplan.solver.choose.arcs import Arcs
from meshplan.solver.choose.network import Network
from meshplan.solver.engines.arrays import Bools, Floats, Ints
from meshplan.solver.engines.kernels import entry

# Comparing labels takes cubic time, so nodes with more than this are left as they are.
MOST_RIVALS = 80


def prune(network: Network, arcs: Arcs, is_contracted: bool) -> None:
    """Changes the costs in place, and the tables too if the network has been contracted."""
    first_label, costs, pair_costs = network.first_label, network.costs, network.pair_costs
    nodes, memory = np.arange(network.node_count), network.memory
    if is_contracted:
        first_term = np.searchsorted(memory.nodes, np.arange(len(nodes) + 1))
        _forbid_dominated(
            first_label, costs, pair_costs, arcs, first_term, memory.first_usage, memory.usages
        )
    _forbid_unsupported(first_label, costs, pair_costs, arcs, nodes, nodes >= 0)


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
