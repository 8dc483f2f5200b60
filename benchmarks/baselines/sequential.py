"""What compiler passes do: one decision at a time, each by its own heuristic.

Every candidate is a `Schedule`, so it has the same cost model and buckets as our own plans.

These are our versions of the passes; no framework's own code runs. A pass sees only the decisions
before it, and takes its fastest candidate that fits, or else its leanest.

    split   A block ends when its results reach a threshold. What crosses a cut is kept, and the
            rest is recomputed, except in the last block and where an op already writes in place.
    reuse   Every legal write in place.
    shard   The layouts of each recipe and of each of our own plans, with gathered weights kept or
            gathered again. Memory-blind sharding has those of our plan for an unlimited budget.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from typing import NamedTuple

from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Free, HostCopy, Plan, Run, Start, Wait
from meshplan.schemas.request import Request
from meshplan.solver.heuristics.checkpoints import decide, interior
from meshplan.solver.schedule.buckets import bucketed
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.space.flow import Node
from meshplan.solver.space.space import Space
from meshplan.solver.space.tables import ABSENT

Labels = tuple[int, ...]
SWEEP_POINTS = 12
REFINEMENT_POINTS = 8


class State(NamedTuple):
    """The decisions so far. Ops are named by their nodes' indices."""

    labels: Labels
    gathers_again: bool = False
    recomputed: frozenset[int] = frozenset()
    reuses: bool = False


class Figures(NamedTuple):
    peak_bytes: int
    least_time_s: float


class Passes:
    """The three passes for one graph and mesh. Each takes a state and a budget to a state."""

    def __init__(self, graph: Graph, request: Request, shardings: Iterable[Labels]) -> None:
        plain = request.model_copy(
            update={"options": request.options.model_copy(update={"reuse": False})}
        )
        self._spaces = {True: Space(graph, request), False: Space(graph, plain)}
        self._shardings = list(dict.fromkeys(shardings))
        self._layouts = cache(lambda labels, reuses: Layouts(self._spaces[reuses], labels))
        self._figures = cache(self._find_figures)
        self._thresholds = cache(self._search_thresholds)
        self.time_s = cache(self._find_time_s)

    def shard(self, state: State, budget_bytes: int) -> State:
        tried = [
            state._replace(labels=labels, gathers_again=gathers_again)
            for labels in self._shardings
            for gathers_again in (False, True)
        ]
        return self._best(tried, budget_bytes)

    def split(self, state: State, budget_bytes: int) -> State:
        return self._best(self._thresholds(state), budget_bytes)

    def reuse(self, state: State, budget_bytes: int) -> State:
        """Writes in place wherever that is legal."""
        return state._replace(reuses=True)

    def schedule(self, state: State) -> Schedule:
        space, layouts = self._spaces[state.reuses], self._layouts(state.labels, state.reuses)
        nodes = [space.flow.nodes[index] for index in state.recomputed]
        return Schedule(space, decide(space, layouts, nodes, state.gathers_again), layouts)

    def _find_figures(self, state: State) -> Figures:
        schedule = self.schedule(state)
        return Figures(schedule.peak_bytes, schedule.least_time_s)

    def _find_time_s(self, state: State, budget_bytes: int) -> float:
        """With the buckets that the budget allows; infinite if the state does not fit."""
        if self._figures(state).peak_bytes > budget_bytes:
            return math.inf
        return bucketed(self.schedule(state), budget_bytes).own_time_s

    def _best(self, tried: list[State], budget_bytes: int) -> State:
        """The fastest that fits; or else the leanest, in the hope that a later pass helps."""
        best, best_s = min(tried, key=self._figures), math.inf
        for state in sorted(tried, key=lambda state: self._figures(state).least_time_s):
            if self._figures(state).least_time_s >= best_s:
                break
            if (time_s := self.time_s(state, budget_bytes)) < best_s:
                best, best_s = state, time_s
        return best

    def _search_thresholds(self, state: State) -> list[State]:
        """All that the search for the smallest peak tries, and no split at all."""
        flow = self._spaces[state.reuses].flow
        layouts = self._layouts(state.labels, state.reuses)
        sizes = {
            node: 0 if node.is_weight else sum(layouts.cost(node).output_bytes)
            for node in flow.nodes[: flow.backward_start]
        }
        # An op that an earlier pass made overwrite its input may not run twice.
        schedule = self.schedule(state)
        runs, nodes = schedule.events.runs, schedule.space.flow.nodes
        in_place = {nodes[index] for index in runs.node[runs.donor != ABSENT]}
        tried = [state]

        def peak_bytes(threshold_bytes: float) -> int:
            nodes = interior(blocks_under(sizes, threshold_bytes)) - in_place
            tried.append(state._replace(recomputed=frozenset(node.index for node in nodes)))
            return self._figures(tried[-1]).peak_bytes

        search_threshold(peak_bytes, sum(sizes.values()), min(filter(None, sizes.values())))
        return list(dict.fromkeys(tried))


def blocks_under(sizes: dict[Node, int], threshold_bytes: float) -> dict[Node, Hashable]:
    """Ends a block once its results reach the threshold. The last block is kept whole."""
    numbers: dict[Node, int] = {}
    number = held_bytes = 0
    for node, size_bytes in sizes.items():
        numbers[node] = number
        held_bytes += size_bytes
        if held_bytes >= threshold_bytes:
            number, held_bytes = number + 1, 0
    return {node: block for node, block in numbers.items() if block < number}


def search_threshold(peak_bytes: Callable[[float], int], most: float, least: float) -> float:
    """Halves while that helps, sweeps the whole range evenly, and refines around the best."""
    peak_at = cache(peak_bytes)
    halved = [most, most / 2]
    while halved[-1] > least and peak_at(halved[-1]) <= peak_at(halved[-2]):
        halved.append(halved[-1] / 2)
    swept = [most * point / SWEEP_POINTS for point in range(1, SWEEP_POINTS)]
    best = min(halved + swept, key=peak_at)
    near = [best * (0.5 + point / REFINEMENT_POINTS) for point in range(REFINEMENT_POINTS + 1)]
    return min(near, key=peak_at)


def greedy_reuse_bytes(plan: Plan) -> int:
    """The memory for a plan's results if each takes the smallest dead buffer that it fits in."""
    assert plan.arena is not None
    scratch = {workspace.step: workspace.size_bytes for workspace in plan.arena.workspaces}
    dead: list[int] = []
    held: dict[Hashable, int] = {}

    def take(key: Hashable, size_bytes: int) -> None:
        donor = min((size for size in dead if size >= size_bytes > 0), default=0)
        if donor:
            dead.remove(donor)
        held[key] = donor or size_bytes

    base: dict[int, int] = {}
    for at, step in enumerate(plan.steps):
        match step:
            case Run(do="view"):
                base.update(dict.fromkeys(step.outputs, base.get(step.inputs[0], step.inputs[0])))
            case Run():
                for slot, value in enumerate(step.outputs):
                    if slot == 0 and step.overwrites is not None:
                        donor = step.inputs[step.overwrites]
                        held[value] = held.pop(base.get(donor, donor))
                    else:
                        take(value, plan.values[value].size_bytes)
                take("scratch", scratch.get(at, 0))
                dead.append(held.pop("scratch"))
            case Start() | HostCopy():
                take(step.target, plan.values[step.target].size_bytes)
                take(("scratch", step.target), scratch.get(at, 0))
            case Wait():
                dead.append(held.pop(("scratch", step.target)))
            case Free():
                dead += [held.pop(value) for value in step.values]
        dead = [size for size in dead if size]
    return sum(dead) + sum(held.values())
