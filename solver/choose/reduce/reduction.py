"""Prunes and contracts in turn, and keeps the way back to the first network."""

import time
from typing import NamedTuple

import numpy as np

from meshplan.solver.choose.arcs import arcs_of
from meshplan.solver.choose.network import Network
from meshplan.solver.choose.reduce.contraction import Contraction, contract, dropping
from meshplan.solver.engines.arrays import Ints, least_of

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


def reduce(network: Network, deadline: float = np.inf, *, compiles: bool = True) -> Reduced | None:
    """None if no labelling fits. Without kernels, it only drops what is plainly forbidden."""
    steps: tuple[Contraction, ...] = ()
    while True:
        size, network = network.size, network._replace(costs=network.costs.copy())
        network.costs[network.memory.overflowing_labels()] = np.inf
        step = _strong_step(network, bool(steps)) if compiles else _plain_step(network)
        if step is None:
            return None
        network, steps = contract(network, step), (*steps, step)
        is_stalled = network.size >= STALLED * size and (len(steps) > 1 or not compiles)
        if is_stalled or time.monotonic() > deadline:
            is_broken = network.constant == np.inf or network.memory.room.min(initial=0) < 0
            return None if is_broken or _has_empty_node(network) else Reduced(network, steps)


def _plain_step(network: Network) -> Contraction | None:
    return None if _has_empty_node(network) else dropping(network)


def _strong_step(network: Network, is_contracted: bool) -> Contraction | None:
    from meshplan.solver.choose.reduce.merging import merging
    from meshplan.solver.choose.reduce.pruning import prune

    arcs = arcs_of(network)
    prune(network, arcs, is_contracted)
    return None if _has_empty_node(network) else merging(network, arcs)


def _has_empty_node(network: Network) -> bool:
    return bool(np.isinf(least_of(network.costs, network.first_label)).any())
