"""Raises a bound by passing messages, while the multipliers follow the usage they lead to."""

import math
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from meshplan.solver.choose.arcs import PROHIBITIVE, Links, links_of
from meshplan.solver.choose.lanes import Lane, Report, Reports
from meshplan.solver.choose.multipliers import Dual, multipliers_of
from meshplan.solver.choose.network import EXACT, Network
from meshplan.solver.engines.arrays import Floats, Ints, least_of
from meshplan.solver.engines.kernels import entry

EPSILON = float(np.finfo(np.float64).eps)
# Costs are cut off at this many times the scale, lest huge ones drown the rest in rounding.
CAP = 100.0
WORK_PER_ENTRY = 1.5e-8
WORK_PER_ROUND = 5e-4
REPORT_EVERY = 0.02
# A term of a soft minimum is left out if it is this many temperatures above the least.
COLD = 12.0


class Core(NamedTuple):
    """A reduced network, with all that the searches share about it.

    `floor` is the sum of the least label costs, and `spread` a first guess at what the best
    labelling costs beyond it. `unit` is a size typical of the memory rows.
    """

    network: Network
    links: Links
    floor: float
    spread: float
    unit: float

    def scale(self, lane: Lane) -> float:
        """How much of the best cost is open to choice, roughly."""
        return max(min(max(lane.bound - self.floor, self.spread), lane.cost - self.floor), 1.0)


def core_of(network: Network) -> Core:
    links, costs = links_of(network), network.costs
    scratch = np.empty(2 * network.counts.max())
    floor = float(network.constant + least_of(costs, network.first_label).sum())
    messages, labels = np.zeros(links.first_slot[-1]), np.zeros(network.node_count, dtype=np.int64)
    capped, beliefs = np.minimum(costs, PROHIBITIVE), np.zeros(len(costs))
    for direction in (1, -1, 1, -1):
        total = sweep(
            links, scratch, capped, messages, direction, 0.0, 512.0 * EXACT, beliefs, labels
        )
    # Without the memory limit, the best labelling may well cost nothing.
    sample = np.concatenate([costs, network.pair_costs[::7]])
    sample = sample[(sample > 0) & (sample < np.inf)]
    usual = 0.01 * network.node_count * float(np.quantile(sample, 0.1)) if len(sample) else 0.0
    spread = max(network.constant + total - floor, usual)
    unit = float(network.memory.room.max(initial=1))
    return Core(network, links, floor, spread, unit)


class Ascent:
    """Dual ascent from a state of its own: its bound, and the labels and shares that it favours."""

    def __init__(self, core: Core, start: Dual | None = None) -> None:
        start = start or _first_dual(core)
        self.core, self.multipliers = core, start.multipliers
        self.messages = start.messages.copy()
        self.costs = core.network.costs.copy()
        self.labels = np.zeros(core.network.node_count, dtype=np.int64)
        self.shares = np.zeros(len(self.costs))
        self.bound = -np.inf
        self._beliefs = np.zeros(len(self.costs))
        self._scratch = np.empty(2 * core.network.counts.max())
        self._cap = np.inf
        self._rounds = 0
        self._gains = np.ones(2)
        self._last_excess = np.zeros(0)
        self.round_work = WORK_PER_ENTRY * core.network.size + WORK_PER_ROUND

    def cool(self, lane: Lane, hottest: float, coldest: float, rounds: int) -> Reports:
        """Passes messages at falling temperatures, in units of a node's mean cost."""
        work = 0.0
        for heat in np.geomspace(hottest, coldest, rounds):
            scale = max(self.core.scale(lane), min(self.bound, lane.cost) - self.core.floor)
            temperature = heat * scale / len(self.labels)
            self._cap = self.core.floor + CAP * (scale + self.multipliers.credit)
            self._sweep_both_ways(self.messages, temperature)
            self._follow_usage(temperature)
            work += self.round_work
            if work > REPORT_EVERY:
                yield Report(work)
                work = 0.0
        yield Report(work)

    def settle(self, sweeps: int) -> Generator[Report, None, Floats]:
        """Sets `bound` and `labels` from a copy of the messages, brought to temperature zero."""
        messages = self.messages.copy()
        for _ in range(0, sweeps, 2):
            self._sweep_both_ways(messages, 0.0)
            yield Report(0.4 * self.round_work)
        return messages

    def priced_costs(self) -> Floats:
        """The labels' costs, with what they pay for their memory."""
        charges = self.multipliers.memory.charges(self.multipliers.values, len(self.costs))
        return np.asarray(np.minimum(self.costs + charges, self._cap))

    def _sweep_both_ways(self, messages: Floats, temperature: float) -> None:
        core, costs, (_, multipliers, memory) = self.core, self.priced_costs(), self.multipliers
        for direction in (1, -1):
            total = sweep(
                core.links, self._scratch, costs, messages, direction, temperature, self._cap,
                self._beliefs, self.labels,
            )  # fmt: skip
        credit = self.multipliers.credit
        self.bound = core.network.constant + total - credit
        if not temperature:
            summed = np.abs(messages).sum() + costs.sum() + multipliers.sum() * memory.usages.sum()
            terms = np.diff(core.links.first).max() + len(multipliers) + 4
            self.bound -= 4 * EPSILON * (terms * (summed + credit) + len(costs) * abs(total))

    def _follow_usage(self, temperature: float) -> None:
        network = self.core.network
        weights = np.exp(np.maximum(self._beliefs / -temperature, -50))
        totals = np.add.reduceat(weights, network.first_label[:-1])
        self.shares = weights / np.repeat(totals, network.counts)
        if not len(self.multipliers.rows):
            return
        if self._rounds % 8 == 0:
            excess, margin = network.memory.mean_excess(self.shares), 1e-4 * self.core.unit
            self.multipliers = self.multipliers.with_violated(network, excess, margin)
        self._rounds += 1

        # The multipliers' total and spread each have a gain, which grows until they overshoot.
        excess = self.multipliers.memory.mean_excess(self.shares) / self.core.unit
        parts = self.multipliers.values / self.multipliers.values.sum()
        mean, last = parts @ excess, self._last_excess
        if len(last) == len(excess):
            last_mean = parts @ last
            trends = np.array([mean * last_mean, parts @ ((excess - mean) * (last - last_mean))])
            self._gains = np.clip(self._gains * np.where(trends > 0, 1.08, 0.5), 0.01, [30, 300])
        self._last_excess = excess
        total_step = np.clip(self._gains[0] * mean, -0.3, 0.3)
        self.multipliers = self.multipliers.times(
            total_step + np.clip(self._gains[1] * (excess - mean), -0.5, 0.5)
        )


def _first_dual(core: Core) -> Dual:
    """No messages yet, and a moderate multiplier on the tightest row."""
    room = core.network.memory.room
    rows = np.argsort(room, kind="stable")[:1]
    values = np.full(len(rows), 0.3 * max(core.spread, 1.0) / core.unit)
    return Dual(np.zeros(core.links.first_slot[-1]), multipliers_of(core.network, rows, values))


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
    """One pass of sequential tree-reweighted message passing. Returns a bound on the cost.

    It visits the nodes forwards (1) or backwards (-1).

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
