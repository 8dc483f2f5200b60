"""Raises a bound by passing messages, while memory prices follow the usage that they lead to."""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from meshplan.solver.choose.bound.prices import Prices, prices_of
from meshplan.solver.choose.bound.slacks import Slacks, slacks_of
from meshplan.solver.choose.core import Core
from meshplan.solver.choose.lanes import Lane, Report, Search
from meshplan.solver.engines.arrays import Floats

EPSILON = float(np.finfo(np.float64).eps)
# Costs are cut off at this many times the scale, lest huge ones drown the rest in rounding.
CAP = 100.0
WORK_PER_ENTRY = 1.5e-8
WORK_PER_ROUND = 5e-4
PLAIN_SLOWNESS = 2.5
REPORT_EVERY = 0.02


class Dual(NamedTuple):
    """A state from which an ascent can go on."""

    messages: Floats
    prices: Prices


class Ascent:
    def __init__(self, core: Core, start: Dual) -> None:
        self.core, self.prices = core, start.prices
        self.messages = start.messages.copy()
        self.costs = core.network.costs.copy()
        self.labels = np.zeros(core.network.node_count, dtype=np.int64)
        self.shares = np.zeros(len(self.costs))
        self.bound = -np.inf
        self._beliefs = np.zeros(len(self.costs))
        self._cap = np.inf
        self._rounds = 0
        self._gains = np.ones(2)
        self._last_excess = np.zeros(0)
        self.round_work = WORK_PER_ENTRY * core.network.size + WORK_PER_ROUND
        self.round_work *= 1 if core.compiles else PLAIN_SLOWNESS

    def cool(self, lane: Lane, hottest: float, coldest: float, rounds: int) -> Search:
        """Temperatures are in units of a node's mean cost."""
        work = 0.0
        for heat in np.geomspace(hottest, coldest, rounds):
            scale = max(self.core.scale(lane), min(self.bound, lane.cost) - self.core.floor)
            temperature = heat * scale / len(self.labels)
            self._cap = self.core.floor + CAP * (
                scale + float(self.prices.values @ self.prices.memory.room)
            )
            self._sweeps(self.messages, temperature, 2)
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
            self._sweeps(messages, 0.0, 2)
            yield Report(0.4 * self.round_work)
        return messages

    def slacks(self, messages: Floats) -> Slacks:
        """For the messages that were settled last."""
        return slacks_of(self.core.links, self._priced(), messages, self.bound)

    def _priced(self) -> Floats:
        charges = self.prices.memory.charges(self.prices.values, len(self.costs))
        return np.asarray(np.minimum(self.costs + charges, self._cap))

    def _sweeps(self, messages: Floats, temperature: float, count: int) -> None:
        core, costs, (_, prices, memory) = self.core, self._priced(), self.prices
        for index in range(count):
            direction = 1 - index % 2 * 2
            total = core.sweep(
                costs, messages, direction, temperature, self._cap, self._beliefs, self.labels
            )
        credit = float(prices @ memory.room)
        self.bound = core.network.constant + total - credit
        if not temperature:
            summed = np.abs(messages).sum() + costs.sum() + prices.sum() * memory.usages.sum()
            terms = np.diff(core.links.first).max() + len(prices) + 4
            self.bound -= 4 * EPSILON * (terms * (summed + credit) + len(costs) * abs(total))

    def _follow_usage(self, temperature: float) -> None:
        network = self.core.network
        weights = np.exp(np.maximum(self._beliefs / -temperature, -50))
        totals = np.add.reduceat(weights, network.first_label[:-1])
        self.shares = weights / np.repeat(totals, network.counts)
        if not len(self.prices.rows):
            return
        if self._rounds % 8 == 0:
            excess = network.memory.mean_excess(self.shares)
            self.prices = self.prices.watching(network, excess, 1e-4 * self.core.unit)
        self._rounds += 1

        # The prices' total and their spread each have a gain, which grows until they overshoot.
        excess = self.prices.memory.mean_excess(self.shares) / self.core.unit
        parts = self.prices.values / self.prices.values.sum()
        mean, last = parts @ excess, self._last_excess
        if len(last) == len(excess):
            last_mean = parts @ last
            trends = np.array([mean * last_mean, parts @ ((excess - mean) * (last - last_mean))])
            self._gains = np.clip(self._gains * np.where(trends > 0, 1.08, 0.5), 0.01, [30, 300])
        self._last_excess = excess
        total_step = np.clip(self._gains[0] * mean, -0.3, 0.3)
        self.prices = self.prices.times(
            total_step + np.clip(self._gains[1] * (excess - mean), -0.5, 0.5)
        )


def first_dual(core: Core) -> Dual:
    """No messages yet, and a moderate price on the tightest row."""
    room = core.network.memory.room
    rows = np.argsort(room, kind="stable")[:1]
    values = np.full(len(rows), 0.3 * max(core.spread, 1.0) / core.unit)
    return Dual(np.zeros(core.links.first_slot[-1]), prices_of(core.network, rows, values))
