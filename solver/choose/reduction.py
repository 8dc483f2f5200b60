"""Shrinks a network without losing its best labelling."""

import time
from typing import NamedTuple

import numpy as np

from meshplan.solver.choose.arcs import arcs_of
from meshplan.solver.choose.arrays import Ints, least_of
from meshplan.solver.choose.contraction import Contraction, contract
from meshplan.solver.choose.merging import merging
from meshplan.solver.choose.network import Network
from meshplan.solver.choose.pruning import forbid_dominated, forbid_unsupported

# Reducing ends with a round that leaves more than this share of the network.
STALLED = 0.99


class Reduced(NamedTuple):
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


def reduce(network: Network, deadline: float = np.inf) -> Reduced | None:
    """None if no labelling fits."""
    steps: tuple[Contraction, ...] = ()
    while True:
        size, memory, arcs = network.size, network.memory, arcs_of(network)
        costs, pair_costs = network.costs.copy(), network.pair_costs
        costs[memory.overflowing_labels()] = np.inf
        if steps:
            first_term = np.searchsorted(memory.nodes, np.arange(network.node_count + 1))
            forbid_dominated(
                network.first_label, costs, pair_costs, arcs,
                first_term, memory.first_usage, memory.usages,
            )  # fmt: skip
        nodes = np.arange(network.node_count)
        forbid_unsupported(network.first_label, costs, pair_costs, arcs, nodes, nodes >= 0)
        if np.isinf(least_of(costs, network.first_label)).any():
            return None
        network = network._replace(costs=costs)
        step = merging(network, arcs)
        network, steps = contract(network, step), (*steps, step)
        is_stalled = len(steps) > 1 and network.size >= STALLED * size
        if is_stalled or time.monotonic() > deadline:
            is_broken = network.constant == np.inf or network.memory.room.min(initial=0) < 0
            return None if is_broken else Reduced(network, steps)
