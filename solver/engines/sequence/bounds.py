"""Lower bounds on the peak and on the cost, from what must happen around one node's first run.

That run holds its own inputs and results. A value that is made by one of the node's ancestors and
read by one of its descendants is in memory too, unless its maker runs again.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from meshplan.solver.engines.arrays import Ints
from meshplan.solver.engines.sequence.problem import SequencingProblem

# The nodes that are looked at are the fullest in the given order: at most so many, times values.
MOST_CELLS = 2_000_000
NODES_TO_COVER, MOST_COVERS = 16, 20_000


class _Cut(NamedTuple):
    held: int
    droppable: Ints


class CutBounds:
    """Lower bounds on a problem's peak, and on its cost within a budget."""

    def __init__(self, problem: SequencingProblem) -> None:
        self._problem = problem
        self._cuts = list(_cuts(problem))
        own = problem.made_size.copy()
        np.add.at(own, problem.reader, problem.size[problem.read])
        self.peak = max(int(own.max()), *(cut.held for cut in self._cuts))

    def cost(self, budget: int) -> float:
        """A bound on the cost, for a budget of at least `peak`."""
        problem = self._problem
        needs = [cut.held + int(problem.size[cut.droppable].sum()) - budget for cut in self._cuts]
        neediest = sorted(range(len(needs)), key=needs.__getitem__)[-NODES_TO_COVER:]
        extras = [
            _cheapest_cover(problem, self._cuts[index].droppable, needs[index])
            for index in neediest
            if needs[index] > 0
        ]
        return math.fsum(problem.cost) + max(extras, default=0.0)


def _cuts(problem: SequencingProblem) -> Iterator[_Cut]:
    count = len(problem.cost)
    fullest = np.argsort(-problem.loads(np.arange(count)), kind="stable")
    chosen = fullest[: max(MOST_CELLS // max(len(problem.size), count), 1)]
    # Bit k of `precedes[v]` says that v is the k-th chosen node or one of its ancestors.
    precedes = [0] * count
    for bit, node in enumerate(chosen.tolist()):
        precedes[node] = 1 << bit
    follows = precedes.copy()
    edges = list(zip(problem.maker[problem.read].tolist(), problem.reader.tolist(), strict=True))
    edges = sorted(
        [(node, node + 1) for node in range(count - 1)] if problem.keeps_order else edges
    )
    for before, after in edges:
        follows[after] |= follows[before]
    for before, after in reversed(edges):
        precedes[before] |= precedes[after]
    wanted = [0] * len(problem.size)
    for value, reader in zip(problem.read.tolist(), problem.reader.tolist(), strict=True):
        wanted[value] |= follows[reader]
    width = len(chosen) // 8 + 1
    rows = b"".join(
        (bits & precedes[maker]).to_bytes(width, "little")
        for bits, maker in zip(wanted, problem.maker.tolist(), strict=True)
    )
    crosses = np.unpackbits(np.frombuffer(rows, np.uint8).reshape(-1, width).T, 0, None, "little")
    runs_once = problem.most_runs[problem.maker] == 1
    for node, is_crossing in zip(chosen.tolist(), crosses.astype(bool), strict=False):
        is_held = is_crossing & runs_once
        is_held[problem.makes.at(node)] = is_held[problem.reads.at(node)] = True
        yield _Cut(int(problem.size[is_held].sum()), np.flatnonzero(is_crossing & ~is_held))


def _cheapest_cover(problem: SequencingProblem, values: Ints, need: int) -> float:
    """The least cost of makers whose values among these add up to `need`: a knapsack."""
    makers, maker_of = np.unique(problem.maker[values], return_inverse=True)
    sizes = np.zeros(len(makers), np.int64)
    np.add.at(sizes, maker_of, problem.size[values])
    costs, freed = np.zeros(1), np.zeros(1, np.int64)
    for cost, size in zip(problem.cost[makers], sizes, strict=True):
        costs = np.concatenate((costs, costs + cost))
        freed = np.concatenate((freed, np.minimum(freed + size, need)))
        order = np.lexsort((-freed, costs))
        costs, freed = costs[order], freed[order]
        is_useful = np.append(True, freed[1:] > np.maximum.accumulate(freed)[:-1])
        costs, freed = costs[is_useful], freed[is_useful]
        if len(costs) > MOST_COVERS:  # Merges neighbours into the better half of each.
            costs, freed = costs[::2], np.append(freed[1::2], freed[-1])[: len(costs[::2])]
    return float(costs[-1])
