"""One annealing chain: lays runs out on a tape, and steers the temperature and the price."""

import math
from typing import NamedTuple

import numpy as np

from meshplan.solver.engines.arrays import Ints, ranges
from meshplan.solver.engines.rounds import ROUND_WORK
from meshplan.solver.engines.sequence import moves
from meshplan.solver.engines.sequence.problem import Found, SequencingProblem

SLOTS_PER_RUN = 3
# The kernel takes this many steps between two fresh tapes.
STEPS_PER_NODE, FEWEST_STEPS, MOST_STEPS = 800, 200_000, 4_000_000
STEP_WORK = 6e-9
PRICE_FALL, PRICE_RANGE = 1.1, 1e6


class Cooling(NamedTuple):
    """A cooling cycle. Temperatures are in a node's mean cost, and prices in that per mean size."""

    hottest: float
    coldest: float
    first_price: float
    price_rise: float  # Its logarithm, over a whole cycle in which nothing fits.


COOLINGS = (
    Cooling(hottest=0.03, coldest=0.003, first_price=0.003, price_rise=40),
    Cooling(hottest=0.03, coldest=0.01, first_price=0.0003, price_rise=20),
    Cooling(hottest=0.15, coldest=0.005, first_price=0.003, price_rise=20),
    Cooling(hottest=0.01, coldest=0.003, first_price=0.0001, price_rise=20),
)


class AnnealingChain:
    def __init__(self, problem: SequencingProblem, rng: np.random.Generator) -> None:
        self._problem, count = problem, len(problem.cost)
        makes, reads, readers = problem.makes, problem.reads, problem.readers
        self._links = np.concatenate((makes.items, reads.items, readers.items))
        self._nodes = nodes = np.zeros(count, moves.NODE)
        self._values = values = np.zeros(len(problem.size), moves.VALUE)
        nodes["cost"], nodes["most_runs"] = problem.cost, problem.most_runs
        values["maker"], values["size"] = problem.maker, problem.size
        for records, name, start in (
            (nodes, "makes", makes.start),
            (nodes, "reads", reads.start + len(makes.items)),
            (values, "readers", readers.start + len(makes.items) + len(reads.items)),
        ):
            records[f"{name}_from"], records[f"{name}_to"] = start[:-1], start[1:]
        self._states = np.zeros(1, moves.STATE)
        self._states["random"] = rng.integers(1 << 62)
        self._states["keeps_order"] = problem.keeps_order
        self._states["may_repeat"] = problem.most_runs.max() > 1
        self._steps = min(max(STEPS_PER_NODE * count, FEWEST_STEPS), MOST_STEPS)
        self._cost_unit = float(problem.cost.mean()) or 1.0
        self._price_unit = self._cost_unit / float(problem.size[problem.size > 0].mean())
        self._progress = 1.0

    @property
    def is_cold(self) -> bool:
        return self._progress >= 1

    def reheat(self, runs: Ints, cycle: int, work: float) -> None:
        cooling = COOLINGS[cycle % len(COOLINGS)]
        self._runs, self._cooling, self._price = runs, cooling, cooling.first_price
        self._progress, self._pace = 0.0, self._steps * STEP_WORK / max(work, ROUND_WORK)

    def advance(self, budget: int, cost_to_beat: float) -> Found:
        """One round. Returns the cheapest fit below that cost, or else where the chain is now."""
        state, cooling, best = self._states[0], self._cooling, None
        state["best_cost"] = cost_to_beat
        for _ in range(round(ROUND_WORK / (self._steps * STEP_WORK))):
            tape = self._lay_out(budget)
            cooled = (cooling.coldest / cooling.hottest) ** self._progress
            state["temperature"] = self._cost_unit * cooling.hottest * cooled
            state["price"], state["fits"] = self._price_unit * self._price, 0
            moves.anneal(tape, self._states, self._steps)
            self._runs = tape.node_at[tape.node_at != moves.EMPTY]
            if state["best_cost"] < cost_to_beat:
                best, cost_to_beat = tape.best[tape.best != moves.EMPTY], state["best_cost"]
            # The chain does best on the edge of the budget.
            factor = 1 / PRICE_FALL if state["fits"] else math.exp(cooling.price_rise * self._pace)
            self._price = min(max(self._price * factor, 1 / PRICE_RANGE), PRICE_RANGE)
            self._progress += self._pace
        return Found.of(self._problem, self._runs if best is None else best)

    def _lay_out(self, budget: int) -> moves.RunTape:
        """Spreads the runs evenly, since moves fill the empty slots where they are wanted most."""
        problem, runs = self._problem, self._runs
        at = np.arange(1, len(runs) + 1) * SLOTS_PER_RUN - 1
        node_at = np.full((len(runs) + 1) * SLOTS_PER_RUN, moves.EMPTY)
        node_at[at] = runs
        over = problem.loads(runs) - budget
        excess = np.repeat(np.append(over - problem.made_size[runs], -budget), SLOTS_PER_RUN)
        excess -= moves.VACANCY
        excess[at] = over
        self._nodes["runs"] = counts = np.bincount(runs)
        order = np.argsort(runs, kind="stable")
        ordinals = ranges(np.zeros_like(counts), counts)
        slots = np.zeros((len(counts), problem.most_runs.max() + 1), np.int64)
        slots[runs[order], ordinals] = at[order]
        self._states["cost"] = problem.cost[runs].sum()
        self._states["overflow"] = over[over > 0].sum()
        return moves.RunTape(
            self._nodes,
            self._values,
            self._links,
            node_at,
            excess,
            slots,
            best=np.empty_like(node_at),
            edits=np.empty((moves.MOST_EDITS, 2), np.int64),
            group=np.empty(moves.MOST_IN_GROUP, np.int64),
        )
