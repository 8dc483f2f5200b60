"""For a sum of costs on nodes and edges, a lower bound on the labellings that use each label."""

import random
from collections.abc import Mapping, Sequence

import numpy as np

from meshplan.solver.engines.arrays import Floats

Tables = Mapping[tuple[int, int], Floats]
"""For two different nodes, the cost of each pair of their labels."""


def min_marginals(costs: Sequence[Floats], tables: Tables, forests: int) -> list[Floats]:
    """The best of the bounds from some random spanning forests. They are exact on a forest."""
    rng, edges = random.Random(0), list(tables)
    best = _on_forest(costs, tables, edges)
    for _ in range(forests - 1):
        rng.shuffle(edges)
        best = list(map(np.maximum, best, _on_forest(costs, tables, edges)))
    return best


def _on_forest(
    costs: Sequence[Floats], tables: Tables, edges: list[tuple[int, int]]
) -> list[Floats]:
    """Dynamic programming, up each tree and down. An edge outside it costs its least at one end."""
    own = list(costs)
    neighbours: list[list[tuple[int, Floats]]] = [[] for _ in costs]
    tree_of = np.arange(len(costs))
    for first, second in edges:
        table = tables[first, second]
        if tree_of[first] == tree_of[second]:
            own[first] = own[first] + table.min(axis=1)
        else:
            tree_of[tree_of == tree_of[first]] = tree_of[second]
            neighbours[first].append((second, table))
            neighbours[second].append((first, table.T))

    reached = np.unique(tree_of).tolist()
    seen, links = set(reached), []
    for parent in reached:
        for child, table in neighbours[parent]:
            if child not in seen:
                seen.add(child)
                reached.append(child)
                links.append((parent, child, table))
    upward = {}
    for parent, child, table in reversed(links):
        upward[child] = (table + own[child]).min(axis=1)
        own[parent] = own[parent] + upward[child]
    for parent, child, table in links:
        # Where the message was infinite, so is the sum that it went into.
        rest = own[parent] - np.nan_to_num(upward[child], posinf=0.0)
        own[child] = own[child] + (rest[:, None] + table).min(axis=0)
    return own
