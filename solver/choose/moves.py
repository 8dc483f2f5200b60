"""Local search. A move gives a random tree of nodes its best labels, by dynamic programming."""

import math
from typing import NamedTuple

import numpy as np

from meshplan.solver.choose.arcs import Links
from meshplan.solver.engines.arrays import Floats, Ints
from meshplan.solver.engines.kernels import entry, inner

# Beyond this many widths over its limit, a row's price stops growing.
STEEPEST = 8.0
LARGEST_TREE = 200.0


class Terms(NamedTuple):
    """The terms of `Memory`, of which node `v` owns those from `first[v]` to `first[v + 1]`."""

    first: Ints
    begins: Ints
    ends: Ints
    first_usage: Ints
    usages: Floats


class WalkState(NamedTuple):
    """Where the search stands, and the best labels that it has passed which fit every row.

    `totals` holds the cost of each. A row that is over its limit by `e` is charged
    `price * width * exp(e / width)`, so that memory can be traded between distant nodes.
    """

    labels: Ints
    best_labels: Ints
    totals: Floats
    excess: Floats
    multipliers: Floats


class Scratch(NamedTuple):
    tree: Ints
    parent_arcs: Ints
    touches: Ints
    frontier: Ints
    proposal: Ints
    values: Floats
    least: Floats
    change: Floats
    rates: Floats


@entry
def walk(
    links: Links,
    costs: Floats,
    terms: Terms,
    state: WalkState,
    scratch: Scratch,
    draws: Floats,
    width: float,
    temperature: float,
) -> int:
    """Tries a move per row of `draws`, which are uniform in (0, 1]. Returns the steps taken."""
    first_label, first, others, _, tables, _, pair_costs = links
    labels, best_labels, totals, excess, multipliers = state
    tree, proposal, change, rates = scratch.tree, scratch.proposal, scratch.change, scratch.rates
    steps, is_stale = 0, True
    for move in range(len(draws)):
        if is_stale:
            for row in range(len(excess)):
                over = min(excess[row] / width, STEEPEST)
                rates[row + 1] = rates[row] + multipliers[row] * math.exp(over)
            is_stale = False
        root = int((1 - draws[move, 0]) * len(labels))
        limit = int(math.exp(draws[move, 1] * math.log(LARGEST_TREE)))
        noise, markup = int(draws[move, 2] * 2**31), math.exp(draws[move, 3] - 0.5)
        size = _grow(links, scratch, root, limit, noise)
        steps += _label(links, costs, terms, labels, scratch, size, markup, temperature, noise)

        rise, changed = 0.0, 0
        for place in range(size):
            node = tree[place]
            old, new = labels[node], proposal[node]
            if old == new:
                continue
            tree[changed] = node
            changed += 1
            count = first_label[node + 1] - first_label[node]
            rise += costs[first_label[node] + new] - costs[first_label[node] + old]
            for arc in range(first[node], first[node + 1]):
                other = others[arc]
                if other > node or labels[other] == proposal[other]:
                    rise += (
                        pair_costs[tables[arc] + proposal[other] * count + new]
                        - pair_costs[tables[arc] + labels[other] * count + old]
                    )
            for term in range(terms.first[node], terms.first[node + 1]):
                start = terms.first_usage[term]
                more = terms.usages[start + new] - terms.usages[start + old]
                change[terms.begins[term]] += more
                change[terms.ends[term]] -= more
        if not changed:
            continue

        charge, more, fits = 0.0, 0.0, True
        for row in range(len(excess)):
            more += change[row]
            fits &= excess[row] + more <= 0
            if more:
                climb = _ramp((excess[row] + more) / width) - _ramp(excess[row] / width)
                charge += multipliers[row] * width * climb
        steps += 40 * len(excess)
        if fits and totals[0] + rise < totals[1]:
            totals[1] = totals[0] + rise
            for node in range(len(labels)):
                best_labels[node] = proposal[node]
            steps += len(labels)
        is_stale = rise + charge <= -temperature * math.log(draws[move, 4])
        more = 0.0
        for row in range(len(excess)):
            more += change[row]
            change[row] = 0.0
            excess[row] += more * is_stale
        totals[0] += rise * is_stale
        for place in range(changed):
            node = tree[place]
            labels[node] = proposal[node] = proposal[node] if is_stale else labels[node]
    return steps


@inner
def _ramp(over: float) -> float:
    return math.exp(over) if over < STEEPEST else math.exp(STEEPEST) * (1 + over - STEEPEST)


@inner
def _grow(links: Links, scratch: Scratch, root: int, limit: int, noise: int) -> int:
    """Fills `tree`, parents first, with nodes that no edge joins but those to their parents."""
    first, others = links.first, links.others
    tree, parent_arcs = scratch.tree, scratch.parent_arcs
    touches, frontier = scratch.touches, scratch.frontier
    frontier[0], touches[root], parent_arcs[root] = root, 1, -1
    size, begin, end = 0, 0, 1
    reach = 1 << (noise % 4 * 3)
    while begin < end and size < limit:
        noise = (noise * 1103515245 + 12345) % 2**31
        pick = begin + (noise >> 8) % min(end - begin, 4 * reach)
        node = frontier[pick]
        frontier[pick], frontier[begin] = frontier[begin], node
        begin += 1
        if touches[node] > 1:
            continue
        tree[size] = node
        size += 1
        for arc in range(first[node], first[node + 1]):
            other = others[arc]
            touches[other] += 1
            if touches[other] == 1:
                frontier[end], parent_arcs[other] = other, arc
                end += 1
    for place in range(end):
        touches[frontier[place]] = 0
    return size


@inner
def _label(
    links: Links,
    costs: Floats,
    terms: Terms,
    labels: Ints,
    scratch: Scratch,
    size: int,
    markup: float,
    temperature: float,
    noise: int,
) -> int:
    """Writes the tree's best labels, at the rows' present multipliers, to `proposal`."""
    first_label, first, others, twins, tables, _, pair_costs = links
    tree, parent_arcs, inside, _, proposal, values, least, _, rates = scratch
    steps = 0
    for place in range(size):
        inside[tree[place]] = 1
    for place in range(size):
        node = tree[place]
        base = np.uint64(first_label[node])
        count = np.uint64(first_label[node + 1] - first_label[node])
        for i in range(count):
            noise = (noise * 1103515245 + 12345) & (2**31 - 1)
            values[base + i] = costs[base + i] + noise * (temperature / 2**31)
        for term in range(terms.first[node], terms.first[node + 1]):
            rate = markup * (rates[terms.ends[term]] - rates[terms.begins[term]])
            start = np.uint64(terms.first_usage[term])
            for i in range(count):
                values[base + i] += rate * terms.usages[start + i]
        for arc in range(first[node], first[node + 1]):
            if not inside[others[arc]]:
                start = np.uint64(tables[arc]) + np.uint64(labels[others[arc]]) * count
                for i in range(count):
                    values[base + i] += pair_costs[start + i]
        passes = first[node + 1] - first[node] + terms.first[node + 1] - terms.first[node] + 4
        steps += passes * (int(count) + 16)

    for place in range(size - 1, 0, -1):
        node = tree[place]
        arc = parent_arcs[node]
        parent = others[twins[arc]]
        base = np.uint64(first_label[parent])
        count = np.uint64(first_label[parent + 1] - first_label[parent])
        own, rows = first_label[node], first_label[node + 1] - first_label[node]
        best = 0
        for j in range(rows):
            best = j if values[own + j] < values[own + best] else best
        start, worst = np.uint64(tables[arc]) + np.uint64(best) * count, 0.0
        for i in range(count):
            least[i] = values[own + best] + pair_costs[start + i]
            worst = least[i] if least[i] > worst else worst
        for j in range(rows):
            value = values[own + j]
            if value < worst:
                start = np.uint64(tables[arc]) + np.uint64(j) * count
                for i in range(count):
                    cost = value + pair_costs[start + i]
                    least[i] = cost if cost < least[i] else least[i]
                steps += int(count) + 8
        for i in range(count):
            values[base + i] += least[i]

    for place in range(size):
        node = tree[place]
        own, rows = first_label[node], first_label[node + 1] - first_label[node]
        if place:
            arc = twins[parent_arcs[node]]
            row = tables[arc] + proposal[others[arc]] * rows
            for j in range(rows):
                values[own + j] += pair_costs[row + j]
        best = 0
        for j in range(rows):
            best = j if values[own + j] < values[own + best] else best
        proposal[node], inside[node] = best, 0
    return steps
