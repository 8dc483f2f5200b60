"""A request in, a verified plan out."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph, Op
from meshplan.schemas.plan import Plan
from meshplan.schemas.request import Request
from meshplan.schemas.summary import Baseline, Progress, Summary
from meshplan.schemas.units import format_bytes
from meshplan.solver.collector import patient_collector
from meshplan.solver.engines import MOST_TOTAL_BYTES
from meshplan.solver.engines.clock import PARDONED_S, Clock, first_plan_s, too_late
from meshplan.solver.heuristics.nested import nest
from meshplan.solver.heuristics.reorder import leaner_order
from meshplan.solver.schedule.events import MOST_NODES
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.search import starts
from meshplan.solver.search.goals import LeastMemory, LeastTime
from meshplan.solver.search.incumbent import Incumbents
from meshplan.solver.search.outcome import Reporter
from meshplan.solver.search.stages import pursue
from meshplan.solver.space.space import Space

# Writing, verifying and sending the plan takes about this many times as long as building the space.
FINISHING_RATIO = 6
# Many layouts slow the building alone. Even a busy machine finishes within this many first plans.
SLOWEST_FINISH = 3
# Plans for `on_plan` may take this share of the time.
STREAMING_SHARE = 0.1
# None is sent with less time left than this many take: the final plan is near.
STREAMING_ROOM = 3
# On larger graphs the counting model improves on the recipes sooner than a bisection does.
MOST_NODES_TO_BLEND = 2000
NESTED_RECIPES = 2


class Outcome(NamedTuple):
    summary: Summary
    plan: Plan | None


def solve(
    graph: Graph,
    request: Request,
    *,
    start: Plan | None = None,
    workers: int | None = None,
    spent_s: float = 0.0,
    on_progress: Callable[[Progress], None] | None = None,
    on_plan: Callable[[Plan], None] | None = None,
) -> Outcome:
    """Plans in this process. `start` is an earlier plan; `on_plan` gets verified plans early.

    `spent_s` of the time limit has already gone, as on reading the graph.
    """
    if request.graph_hash != graph.hash:
        raise InputError("The request is for another graph. Build it from this graph's hash.")
    _check_size(graph, request.options.in_flight)
    if late := too_late(graph, request, spent_s):
        return Outcome(late, None)
    workers = workers or len(os.sched_getaffinity(0))
    with patient_collector():
        setting = _Setting(graph, request, workers, Clock(request, spent_s), on_progress, on_plan)
        search = _Search(setting)
        outcome = search.run(start)
        if search.other_order is None:
            return outcome
        quiet = setting._replace(on_plan=None) if outcome.plan else setting
        second = _Search(quiet, search.other_order, outcome.summary.baselines).run(None)
        return _better(outcome, second)


def _check_size(graph: Graph, in_flight: int) -> None:
    """Schedules count bytes and moments in 64 bits."""
    size_bytes = in_flight * sum(tensor.size_bytes for tensor in graph.tensors)
    if size_bytes > MOST_TOTAL_BYTES or len(graph.ops) + len(graph.tensors) > MOST_NODES:
        raise InputError(
            f"A graph may have {MOST_NODES:,} ops and tensors, of {format_bytes(MOST_TOTAL_BYTES)} "
            "in all its passes in flight. This one has more; check its shapes, or plan a part "
            "of the model."
        )


def _better(first: Outcome, second: Outcome) -> Outcome:
    """Of the outcomes in two orders of the ops. A refusal is as sure as the less sure one."""

    def rank(outcome: Outcome) -> tuple[bool, int, float]:
        summary = outcome.summary
        return outcome.plan is None, summary.min_memory_bytes or 0, summary.step_time_s or 0.0

    best, other = sorted((first, second), key=rank)
    if best.plan:
        return best
    doubts = {"status": "unknown"} if other.summary.status == "unknown" else {}
    is_proved = best.summary.min_memory_proved and other.summary.min_memory_proved
    return Outcome(best.summary.model_copy(update={**doubts, "min_memory_proved": is_proved}), None)


class _Setting(NamedTuple):
    graph: Graph
    request: Request
    workers: int
    clock: Clock
    on_progress: Callable[[Progress], None] | None
    on_plan: Callable[[Plan], None] | None


class _Search:
    """Searches with the ops in one order. If memory is short, it may ask for `other_order` too."""

    def __init__(
        self,
        setting: _Setting,
        order: tuple[Op, ...] | None = None,
        baselines: Sequence[Baseline] | None = None,
    ) -> None:
        graph, request, workers, self._clock, self._on_progress, self._on_plan = setting
        self._request = request
        began_s = self._elapsed_s
        space = Space(graph, request, order)
        building_s = self._elapsed_s - began_s
        longest_s = min(SLOWEST_FINISH * first_plan_s(graph) + PARDONED_S, request.time_limit_s / 3)
        self._finishing_s = min(FINISHING_RATIO * building_s, longest_s)
        self._clock.keep_back(self._finishing_s)
        self._state = Incumbents(space, self._clock, workers, self._announce)
        self._recipes = starts.Recipes(self._state)
        shown = self._recipes.baselines if baselines is None else baselines
        self._reporter = Reporter(self._state, shown)
        self.other_order: tuple[Op, ...] | None = None
        self._streamed: Schedule | None = None
        self._next_stream_s = float("inf")

    @property
    def _elapsed_s(self) -> float:
        return self._clock.elapsed_s

    def run(self, start: Plan | None) -> Outcome:
        state, options = self._state, self._request.options
        self._recipes.price_all()
        if options.recipe:
            schedule = self._recipes.named(options.recipe)
            state.bound_s, state.bound_bytes = schedule.time_s, schedule.needed_bytes
            state.budget_bytes = min(state.budget_bytes, schedule.needed_bytes)
            state.offer(schedule)
        else:
            self._begin(start)
            if options.objective == "memory":
                self._least_memory()
            elif state.fastest is None or not state.space.blocks.part_of:
                self._make_fit(until_fit=True)
            if state.fastest:
                pursue(LeastTime(state))
        best = state.fastest or self._leanest()
        if best.needed_bytes > state.budget_bytes:
            return Outcome(self._reporter.refusal(best), None)
        plan = self._reporter.plan(best)
        return Outcome(plan.summary, plan)

    def _leanest(self) -> Schedule:
        found = filter(None, (self._state.leanest, self._state.nested))
        return min(found, key=lambda schedule: schedule.needed_bytes)

    def _begin(self, start: Plan | None) -> None:
        state = self._state
        for schedule in self._recipes.schedules.values():
            state.offer(schedule)
        if start is not None and start.request.graph_hash == self._request.graph_hash:
            starts.resume(state, start.choices)
        if state.leanest is None:
            starts.any_layouts(state)
        state.prove_time(state.space.least_compute_s())
        self._next_stream_s = 0.0
        self._announce()
        if len(state.space.flow.nodes) <= MOST_NODES_TO_BLEND:
            self._recipes.blend()

    def _make_fit(self, until_fit: bool) -> None:
        """Lowers the peak; where one recompute per op is not enough, nests the checkpoints."""
        state = self._state
        assert state.leanest is not None
        goal_bytes = state.budget_bytes if until_fit else 0
        starts.try_segments(state, state.leanest.layouts, goal_bytes)
        if until_fit and state.fastest:
            return
        if self._request.options.deep and not state.space.is_reordered:
            self.other_order = leaner_order(state.space.graph, state.seconds_left)
        lent_s = state.seconds_left / 2 if self.other_order else 0.0
        state.deadline -= lent_s
        # On layouts that a search found, one run's luck could undercut another's proved minimum.
        fixed = self._recipes.leanest_layouts(NESTED_RECIPES) or [state.leanest.layouts]
        state.nested = min(
            filter(None, (nest(state, layouts, goal_bytes) for layouts in fixed)),
            key=lambda schedule: (max(schedule.needed_bytes, goal_bytes), schedule.time_s),
            default=None,
        )
        if state.nested:
            # Writing and verifying take as much longer as there are more runs.
            extra = len(state.nested.events.runs.node) / len(state.space.flow.nodes) - 1
            state.deadline -= min(
                extra * first_plan_s(state.space.graph) / 2, state.seconds_left / 2
            )
        pursue(LeastMemory(state, until_fit))
        if until_fit and state.fastest:
            state.nested = self.other_order = None
            state.deadline += lent_s

    def _least_memory(self) -> None:
        """Finds the least memory, and makes that the budget of the search for time."""
        state = self._state
        for_time_s = 0.3 * state.seconds_left
        state.deadline -= for_time_s
        self._make_fit(until_fit=False)
        state.deadline += for_time_s / (2 if self.other_order else 1)
        leanest = self._leanest()
        if leanest.needed_bytes <= state.budget_bytes:
            state.budget_bytes, state.fastest = leanest.needed_bytes, None
            leanest.merged = leanest
            if leanest is not state.nested:
                state.offer(leanest)

    def _announce(self) -> None:
        best = self._state.fastest
        if self._on_progress:
            self._on_progress(self._reporter.progress())
        if (
            self._on_plan
            and best
            and best is not self._streamed
            and self._elapsed_s >= self._next_stream_s
            and self._clock.left_s > STREAMING_ROOM * self._finishing_s
        ):
            began_s = self._elapsed_s
            self._streamed = best
            self._on_plan(self._reporter.plan(best, is_final=False))
            self._next_stream_s = began_s + (self._elapsed_s - began_s) / STREAMING_SHARE
