"""Sequential tree-reweighted message passing: a bound, and labels that come close to it."""

import math

import numpy as np

from meshplan.solver.choose.arcs import Links
from meshplan.solver.engines.arrays import Floats, Ints
from meshplan.solver.engines.kernels import entry

# A term of a soft minimum is left out if it is this many temperatures above the least.
COLD = 12.0


@entry
def sweep(
    links: Links,
    scratch: Floats,
    costs: Floats,
    messages: Floats,
    direction: int,
    temperature: float,
    cap: float,
    beliefs: Floats,
    labels: Ints,
) -> float:
    """Visits the nodes forwards (1) or backwards (-1). Returns a bound on the cost.

    A message is cost moved from an edge's table to a label. Each node collects all it can from the
    edges behind it, and hands equal shares of its `beliefs` to the edges ahead. Above temperature
    zero it collects soft minima, which avoids the corners where plain minima get stuck.
    """
    first_label, first, others, twins, tables, first_slot, pair_costs = links
    node_count = len(first) - 1
    bound = 0.0
    for visit in range(node_count):
        node = visit if direction > 0 else node_count - 1 - visit
        count = first_label[node + 1] - first_label[node]
        own, belief = costs[first_label[node] :], beliefs[first_label[node] :]
        given, sums = scratch, scratch[count:]
        for i in range(count):
            belief[i] = given[i] = own[i]
        ahead = 0
        for arc in range(first[node], first[node + 1]):
            other, message = others[arc], messages[first_slot[arc] :]
            if (other - node) * direction > 0:
                ahead += 1
                for i in range(count):
                    belief[i] += message[i]
                    given[i] += message[i]
                continue
            rows, sent = first_label[other + 1] - first_label[other], first_slot[twins[arc]]
            table = pair_costs[tables[arc] :]
            for i in range(count):
                message[i] = cap
                given[i] += table[labels[other] * count + i]
            for j in range(rows):
                taken, row = messages[sent + j], np.uint64(j * count)
                for k in range(np.uint64(count)):
                    cost = table[row + k] - taken
                    message[k] = cost if cost < message[k] else message[k]
            if temperature > 0:
                for i in range(count):
                    sums[i] = 0.0
                for j in range(rows):
                    taken, row = messages[sent + j], np.uint64(j * count)
                    for k in range(np.uint64(count)):
                        above = table[row + k] - taken - message[k]
                        if above < COLD * temperature:
                            sums[k] += math.exp(-above / temperature) if above > 0 else 1.0
                for i in range(count):
                    if sums[i] > 1:
                        message[i] -= temperature * math.log(sums[i])
            for i in range(count):
                belief[i] += message[i]

        least, best = np.inf, 0
        for i in range(count):
            least = belief[i] if belief[i] < least else least
            best = i if given[i] < given[best] else best
        labels[node] = best
        behind = first[node + 1] - first[node] - ahead
        share = 1.0 / (ahead if ahead > behind else behind if behind else 1)
        bound += least
        for i in range(count):
            belief[i] = (belief[i] - least) * share
        for arc in range(first[node], first[node + 1]):
            if (others[arc] - node) * direction > 0:
                message = messages[first_slot[arc] :]
                for i in range(count):
                    message[i] -= belief[i]
    return bound
