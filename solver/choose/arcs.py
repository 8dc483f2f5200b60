"""The edges of a network as each of their two nodes sees them."""

from typing import NamedTuple

import numpy as np

from meshplan.solver.choose.network import Network
from meshplan.solver.engines.arrays import Floats, Ints, owners_of, starts_of

PROHIBITIVE = 1e27
"""Above any total, yet finite: a search can tell one forbidden pair from two, and repair both."""


class Arcs(NamedTuple):
    """The edges by node: node `v` owns the arcs from `first[v]` to `first[v + 1]`.

    Arc `a` leads to `others[a]`, and `twins[a]` leads back. With the label `i` here and `j` there,
    it costs `pair_costs[tables[a] + i * strides[a] + j * strides[twins[a]]]`.
    """

    first: Ints
    others: Ints
    twins: Ints
    tables: Ints
    strides: Ints


def arcs_of(network: Network) -> Arcs:
    owners = network.edges.ravel()
    order = np.argsort(owners, kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    strides = np.ones_like(owners)
    strides[::2] = network.counts[owners[1::2]]
    return Arcs(
        starts_of(np.bincount(owners, minlength=network.node_count)),
        owners[order ^ 1],
        places[order ^ 1],
        network.first_pair[order // 2],
        strides[order],
    )


class Links(NamedTuple):
    """Arcs laid out for speed: each has its own table, with a row per label of its other node.

    Arc `a` also has a slot per label of its own node, from `first_slot[a]`, for messages.
    """

    first_label: Ints
    first: Ints
    others: Ints
    twins: Ints
    tables: Ints
    first_slot: Ints
    pair_costs: Floats


def links_of(network: Network) -> Links:
    """The links of a network that has been contracted."""
    arcs, counts, pair_costs = arcs_of(network), network.counts, network.pair_costs
    pair_costs = np.minimum(pair_costs, PROHIBITIVE)
    both = np.concatenate([pair_costs, pair_costs])
    shapes = counts[network.edges]
    for rows, columns in np.unique(shapes, axis=0).tolist():
        starts = network.first_pair[(shapes == (rows, columns)).all(axis=1), None]
        order = np.arange(rows * columns)
        both[starts + order] = pair_costs[starts + order.reshape(rows, columns).T.ravel()]
    owners = owners_of(arcs.first)
    tables = arcs.tables + len(pair_costs) * (owners > arcs.others)
    first_slot = starts_of(counts[owners])
    return Links(network.first_label, arcs.first, arcs.others, arcs.twins, tables, first_slot, both)
