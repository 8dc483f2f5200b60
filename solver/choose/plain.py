"""The search that needs no kernel, which keeps the time limit while they are being compiled."""

import numpy as np

from meshplan.solver.choose.arcs import Arcs, arcs_of
from meshplan.solver.choose.lanes import Lane, Report, Reports
from meshplan.solver.choose.network import Network
from meshplan.solver.engines.arrays import Floats, Ints

# CP-SAT gets a network of up to so many labels and pairs, at first for so much work.
MOST_SIZE, FIRST_WORK = 100_000, 0.2


def search_plainly(network: Network, lane: Lane) -> Reports:
    """Greedy labels at ever dearer memory until some fit; then CP-SAT, for ever longer."""
    from meshplan.solver.choose.exact import solve_exactly  # It imports OR-Tools.

    arcs, memory = arcs_of(network), network.memory
    usages = memory.charges(np.ones(len(memory.room)), len(network.costs))
    even_price = (network.costs[np.isfinite(network.costs)].sum() + 1) / (usages.sum() + 1)
    for price in (0, *(even_price * 10.0 ** np.arange(-2, 10))):
        labels = _greedy(network, arcs, network.costs + price * usages, lane)
        if labels is None:
            return
        yield Report(0.0, labels)
        if memory.excess(labels).max(initial=0) <= 0 and network.cost_of(labels) < np.inf:
            break
    rows, work = np.argsort(memory.room)[:1], FIRST_WORK
    while network.size <= MOST_SIZE and lane.clock.left_s > 0:
        exact = yield from solve_exactly(network, rows, lane, work, None)
        yield Report(0.0, bound=exact.bound, is_final=exact.is_finished)
        rows, work = exact.rows, 2 * work


def _greedy(network: Network, arcs: Arcs, costs: Floats, lane: Lane) -> Ints | None:
    """Gives the node with the fewest labels left its cheapest, in turn. None if time runs out."""
    first, left = network.first_label.tolist(), network.counts.astype(float)
    labels = np.zeros(network.node_count, np.int64)
    for _ in range(network.node_count):
        if lane.clock.left_s <= 0:
            return None
        node = int(left.argmin())
        labels[node], left[node] = costs[first[node] : first[node + 1]].argmin(), np.inf
        for arc in range(arcs.first[node], arcs.first[node + 1]):
            if left[other := arcs.others[arc]] < np.inf:
                theirs = costs[first[other] : first[other + 1]]
                row = network.pair_costs[arcs.tables[arc] + labels[node] * arcs.strides[arc] :]
                theirs += row[:: arcs.strides[arcs.twins[arc]]][: len(theirs)]
                left[other] = np.isfinite(theirs).sum()
    return labels
