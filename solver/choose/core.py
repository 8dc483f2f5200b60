"""What is left of a problem after reducing it, with all that the searches share about it."""

from typing import NamedTuple

import numpy as np

from meshplan.solver.choose.arcs import PROHIBITIVE, Links, links_of
from meshplan.solver.choose.bound.waves import Sweep, plain_sweep
from meshplan.solver.choose.lanes import Lane
from meshplan.solver.choose.network import EXACT, Network
from meshplan.solver.engines.arrays import least_of


class Core(NamedTuple):
    """`floor` is the sum of the least label costs, and `spread` a first guess at what the best
    labelling costs beyond it. `unit` is a size typical of the memory rows.
    """

    network: Network
    links: Links
    compiles: bool
    sweep: Sweep
    floor: float
    spread: float
    unit: float

    def scale(self, lane: Lane) -> float:
        """How much of the best cost is open to choice, roughly."""
        return max(min(max(lane.bound - self.floor, self.spread), lane.cost - self.floor), 1.0)


def core_of(network: Network, *, compiles: bool = True) -> Core:
    links, costs = links_of(network), network.costs
    if compiles:
        from meshplan.solver.choose.bound.messages import compiled_sweep

        sweep = compiled_sweep(links)
    else:
        sweep = plain_sweep(links)
    floor = float(network.constant + least_of(costs, network.first_label).sum())
    messages, labels = np.zeros(links.first_slot[-1]), np.zeros(network.node_count, dtype=np.int64)
    capped, beliefs = np.minimum(costs, PROHIBITIVE), np.zeros(len(costs))
    for direction in (1, -1, 1, -1):
        total = sweep(capped, messages, direction, 0.0, 512.0 * EXACT, beliefs, labels)
    # Without the memory limit, the best labelling may well cost nothing.
    sample = np.concatenate([costs, network.pair_costs[::7]])
    sample = sample[(sample > 0) & (sample < np.inf)]
    usual = 0.01 * network.node_count * float(np.quantile(sample, 0.1)) if len(sample) else 0.0
    spread = max(network.constant + total - floor, usual)
    unit = float(network.memory.room.max(initial=1))
    return Core(network, links, compiles, sweep, floor, spread, unit)
