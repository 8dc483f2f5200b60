"""What a bound says about each label and each pair."""

from typing import NamedTuple

import numpy as np

from meshplan.solver.choose.arcs import Columns, Links, Slots
from meshplan.solver.engines.arrays import Floats, chunks, least_of


class Slacks(NamedTuple):
    """A labelling that fits costs at least `bound` plus the slack of any of its labels or pairs."""

    bound: float
    labels: Floats
    pairs: Floats


def slacks_of(links: Links, costs: Floats, messages: Floats, bound: float) -> Slacks:
    """For the messages and the bound of a sweep at temperature zero."""
    slots, least = Slots.of(links), np.empty_like(messages)
    for group in chunks(slots.heights):
        starts, pairs, facing = Columns.of(links, slots, group)
        least[group] = least_of(links.pair_costs[pairs] - messages[facing], starts)
    left = costs + np.bincount(slots.labels, messages, len(costs))
    left -= np.repeat(least_of(left, links.first_label), np.diff(links.first_label))
    labels = left + np.bincount(slots.labels, least - messages, len(costs))

    beyond = labels[slots.labels] - least
    by_pair = np.empty(len(links.pair_costs) // 2)
    at_heads = np.flatnonzero(links.tables[slots.arcs] >= len(by_pair))
    for group in chunks(slots.heights[at_heads]):
        starts, pairs, facing = Columns.of(links, slots, at_heads[group])
        own = np.repeat(beyond[at_heads[group]], np.diff(starts))
        by_pair[pairs - len(by_pair)] = links.pair_costs[pairs] + own + beyond[facing]
    return Slacks(bound, labels, by_pair)
