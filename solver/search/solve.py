"""A request in, a verified plan out: runs the stages, and alone updates the incumbent."""

import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph, Op
from meshplan.schemas.plan import Choices, Plan
from meshplan.schemas.request import Request
from meshplan.schemas.summary import Progress, Summary
from meshplan.schemas.units import format_bytes
from meshplan.solver.collector import patient_collector
from meshplan.solver.emit.plan import choices_of
from meshplan.solver.engines import MOST_TOTAL_BYTES, STATE_STEPS
from meshplan.solver.engines.clock import Clock
from meshplan.solver.heuristics.recipes import PricedRecipe
from meshplan.solver.schedule.events import MOST_NODES
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.search.context import SearchFigures, SearchStage, StageContext, StageReport
from meshplan.solver.search.goals import Goal, LeastMemory, LeastTime
from meshplan.solver.search.heuristic_stages import recipes
from meshplan.solver.search.incumbent import Finding, Incumbent, MemoryBound, TimeBound
from meshplan.solver.search.outcome import Outcome, OutcomeWriter, better, with_fallback
from meshplan.solver.search.parameters import Parameters
from meshplan.solver.search.stages import (
    DEEP_STAGES,
    FIRST_STAGES,
    MODEL_STAGES,
    STAGE_NAMES,
    while_promising,
)
from meshplan.solver.search.subspaces import Subspaces
from meshplan.solver.search.time_limit import PARDONED_S, clock_for, first_plan_s, too_late
from meshplan.solver.space.analyses import Analyses

# In units of work: laying out a schedule, and each of its runs.
WORK_PER_SCHEDULE, WORK_PER_RUN = 1e-3, 2e-6

log = logging.getLogger(__name__)


def solve(
    graph: Graph,
    request: Request,
    *,
    start: Plan | Choices | None = None,
    workers: int | None = None,
    spent_s: float = 0.0,
    parameters: Parameters | None = None,
    analyses: Analyses | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    on_stage: Callable[[StageReport], None] | None = None,
    on_choices: Callable[[Choices, float], None] | None = None,
) -> Outcome:
    """Plans a graph in this process.

    Args:
        graph: The step to plan.
        request: The devices, the budget, the limits and the options, for that graph.
        start: A warm start: an earlier plan for the same graph, or its choices.
        workers: CP-SAT's threads; by default, one for each core.
        spent_s: How much of the time limit has already gone, as on reading the graph.
        parameters: Tunes the search, and switches stages off.
        analyses: Lets one solve use the analysis of the last.
        on_progress: Hears of each better step time or bound; or, if nothing fits, least budget.
        on_stage: Gets a report as each stage ends.
        on_choices: Gets the choices of each better schedule, with its seconds or, if the objective
            is memory, its bytes, before `on_progress` hears of it.

    Returns:
        A summary and a verified plan. If nothing was found that fits, the plan is None and the
        summary says how much memory would do.

    Raises:
        InputError: The request is for another graph, the graph is too large, or no layouts obey
            the request's recipe or pins.
        ValueError: `parameters` switches off a stage that does not exist, or all that give a
            first schedule.
    """
    parameters = parameters or Parameters()
    if unknown := parameters.off.difference(STAGE_NAMES):
        raise ValueError(f"There is no stage {min(unknown)!r}. Choose from {STAGE_NAMES}.")
    if request.graph_hash != graph.hash:
        raise InputError("The request is for another graph. Build it from this graph's hash.")
    _check_size(graph, request.options.in_flight)
    if late := too_late(graph, request, spent_s):
        return Outcome(late, None)
    workers = workers or len(os.sched_getaffinity(0))
    if isinstance(start, Plan):
        start = start.choices if start.request.graph_hash == graph.hash else None
    listeners = (on_progress, on_stage, on_choices)
    setting = _Setting(
        graph, request, parameters, analyses or Analyses(), workers, start, *listeners
    )
    with patient_collector():
        return _search(setting, clock_for(request, spent_s))


def _search(setting: "_Setting", clock: Clock) -> Outcome:
    """Leaves the optimizer's state on the device, unless nothing fits so or memory is the goal."""
    graph, request = setting.graph, setting.request
    has_state = any(tensor.role == "state" for tensor in graph.tensors)
    options = request.options
    if not (has_state and request.may_offload and options.deep and not request.recipes):
        return _in_each_order(setting, clock, _Attempt())
    outcome = _in_each_order(setting, clock, _Attempt(has_fallback=True))
    is_for_memory = options.objective == "memory"
    for share in [1.0] if is_for_memory else _state_shares(outcome.summary):
        if outcome.plan and not is_for_memory:
            break
        attempt = _Attempt(share, outcome.summary, has_fallback=share < 1)
        outcome = with_fallback(outcome, _in_each_order(setting, clock, attempt))
    return outcome


def _state_shares(refusal: Summary) -> list[float]:
    """The share of the state that the leanest recipe has too much, if that is little; then all."""
    state_bytes = refusal.peak.bytes_by_kind.get("optimizer_state", 0) if refusal.peak else 0
    if not (state_bytes and refusal.baselines):
        return [1.0]
    excess_bytes = min(b.peak_bytes for b in refusal.baselines) - refusal.memory_budget_bytes
    share = math.ceil(STATE_STEPS * excess_bytes / state_bytes) / STATE_STEPS
    return [share, 1.0] if 0 < share < 1 else [1.0]


def _in_each_order(setting: "_Setting", clock: Clock, attempt: "_Attempt") -> Outcome:
    first = _OrderSearch(setting, clock, attempt)
    outcome, order = first.run(), first.incumbent.other_order
    if order is None:
        return outcome
    earlier = attempt.earlier or outcome.summary
    second = _OrderSearch(setting, first.clock, attempt._replace(order=order, earlier=earlier))
    return better(outcome, second.run())


def _check_size(graph: Graph, in_flight: int) -> None:
    """Refuses a graph whose bytes or moments a schedule could not count in 64 bits."""
    counts, tensors = Counter(graph.first_tensor_alike.values()), graph.tensor_by_name
    size_bytes = in_flight * sum(n * tensors[name].size_bytes for name, n in counts.items())
    if size_bytes > MOST_TOTAL_BYTES or len(graph.ops) + len(graph.tensors) > MOST_NODES:
        raise InputError(
            f"A graph may have {MOST_NODES:,} ops and tensors, of {format_bytes(MOST_TOTAL_BYTES)} "
            "in all its passes in flight. This one has more; check its shapes, or plan a part "
            "of the model."
        )


class _Setting(NamedTuple):
    graph: Graph
    request: Request
    parameters: Parameters
    analyses: Analyses
    workers: int
    start: Choices | None
    on_progress: Callable[[Progress], None] | None
    on_stage: Callable[[StageReport], None] | None
    on_choices: Callable[[Choices, float], None] | None


class _Attempt(NamedTuple):
    """What sets one search of a solve apart from the others."""

    state_share: float = 0.0
    earlier: Summary | None = None
    has_fallback: bool = False
    order: tuple[Op, ...] | None = None


class _OrderSearch:
    """The search with the ops in one order. Its `clock` leaves time to write the plan."""

    def __init__(self, setting: _Setting, clock: Clock, attempt: _Attempt) -> None:
        graph, request, tuning = setting.graph, setting.request, setting.parameters
        self._setting, self._has_fallback = setting, attempt.has_fallback
        self._space, analysis_s = setting.analyses.of(
            graph, request, attempt.order, attempt.state_share
        )
        finishing_s = min(
            tuning.finishing_ratio * analysis_s,
            tuning.slowest_finish * first_plan_s(graph) + PARDONED_S,
        )
        least_s = min(tuning.least_search_ratio * analysis_s, tuning.most_overrun_s)
        kept_s = min(finishing_s, tuning.finishing_share * request.time_limit_s)
        self.clock = clock.keeping_back(min(kept_s, clock.left_s - least_s))
        self._punctual = clock.keeping_back(finishing_s)
        self.incumbent = Incumbent(request.memory_budget_bytes)
        self._subspaces = Subspaces(self._space, tuning)
        self._writer = OutcomeWriter(self._space, self.clock, attempt.earlier, attempt.has_fallback)

    def run(self) -> Outcome:
        options, clock = self._setting.request.options, self.clock
        if names := self._setting.request.recipes:
            self._take_recipes(names)
            return self._writer.outcome(self.incumbent)
        self._run_stages(FIRST_STAGES, self._context(clock))
        if self.incumbent.leanest is None:
            raise ValueError("No stage that is switched on gave a first schedule.")
        if options.objective == "memory" or self.incumbent.fastest is None:
            clock = self._lower_memory(until_fit=options.objective == "time")
        if self.incumbent.fastest:
            late_gap = self._setting.parameters.late_gap
            self._optimise(partial(LeastTime, punctual=self._punctual, late_gap=late_gap), clock)
        return self._writer.outcome(self.incumbent)

    def _take_recipes(self, names: tuple[str, ...]) -> None:
        """Makes these recipes the whole space: the one asked for, or all that a runtime has."""
        priced, request = tuple(recipes(self._context(self.clock))), self._setting.request
        full_names = {name if "/" in name else f"{name}/none" for name in names}
        own = [each for each in priced if each.baseline.name in full_names]
        if not own:
            subject = f"Recipe {names[0]!r}" if request.options.recipe else "The runtime"
            cure = "without a recipe" if request.options.recipe else "for another runtime"
            raise InputError(
                f"{subject} cannot give each of its data-parallel ranks a row of this "
                "graph's batch, with the pins and collectives asked for. Capture a larger batch, "
                f"or plan {cure}."
            )
        least_bytes = min(each.schedule.needed_bytes for each in own)
        room_bytes = request.memory_budget_bytes * (request.options.objective == "time")
        fitting = (
            r.schedule for r in own if r.schedule.needed_bytes <= max(room_bytes, least_bytes)
        )
        schedule, space = min(fitting, key=lambda each: each.time_s), self._space
        findings: list[Finding] = [schedule]
        are_all_priced = request.options.recipe or not self.clock.is_up
        if are_all_priced and all(each.is_proved for each in own):
            findings += [TimeBound(schedule.time_s), MemoryBound(least_bytes)]
        else:
            findings += [
                TimeBound(space.least_compute_s()),
                MemoryBound(space.least_standing_bytes),
            ]
        budget_bytes = min(self.incumbent.budget_bytes, schedule.needed_bytes)
        self.incumbent = Incumbent(budget_bytes, recipes=priced)
        for finding in findings:
            self.incumbent = self.incumbent.updated(finding, recipes.__name__)
        if self._setting.on_progress and self.incumbent.fastest:
            self._setting.on_progress(self._writer.progress(self.incumbent))

    def _lower_memory(self, until_fit: bool) -> Clock:
        """Finds a schedule that fits, or the least memory. Returns the clock for what follows."""
        tuning, clock = self._setting.parameters, self.clock
        if self._has_fallback:
            clock = clock.share(tuning.before_fallback_share)
        seeks_minimum = not (until_fit and self._has_fallback)
        goal_of = partial(
            LeastMemory, until_fit=until_fit, polishing=clock, seeks_minimum=seeks_minimum
        )
        self._run_stages(DEEP_STAGES, self._context(clock, goal_of))
        if self.incumbent.other_order:
            clock = clock.share(tuning.first_order_share)
        own = clock if until_fit else clock.share(tuning.memory_share)
        if nested := self.incumbent.nested:
            # Writing and verifying take as much longer as there are more runs.
            extra = len(nested.events.runs.node) / len(self._space.flow.nodes) - 1
            own = own.lasting(own.left - min(extra * first_plan_s(self._space.graph), own.left) / 2)
        self._optimise(partial(goal_of, polishing=own.lasting(tuning.polish_s)), own)

        known, leanest = self.incumbent, self.incumbent.leanest_of_all
        if until_fit and known.fastest:
            self.incumbent = replace(known, nested=None, other_order=None)
            return self.clock
        if not until_fit and leanest.needed_bytes <= known.budget_bytes:
            # The least memory becomes the budget of the search for time.
            self.incumbent = replace(known, budget_bytes=leanest.needed_bytes, fastest=None)
            if leanest is not known.nested:
                self._accept(leanest.with_buckets(None), leanest.found_by or "")
        return clock

    def _optimise(self, goal_of: Callable[[Incumbent], Goal], clock: Clock) -> None:
        self.incumbent = self.incumbent.for_new_goal()
        context = self._context(clock, goal_of)
        self._run_stages(while_promising(MODEL_STAGES, context), context)

    def _context(
        self, clock: Clock, goal_of: Callable[[Incumbent], Goal] = LeastTime
    ) -> StageContext:
        setting = self._setting
        return StageContext(
            self._space, self._subspaces, setting.parameters, clock, setting.workers,
            setting.start, lambda: self.incumbent, goal_of,
        )  # fmt: skip

    def _run_stages(self, stages: Iterable[SearchStage], context: StageContext) -> None:
        setting, clock, goal = self._setting, context.clock, context.goal.name
        for stage in (stage for stage in stages if stage.__name__ not in setting.parameters.off):
            began, before, candidates = clock.now, SearchFigures.of(self.incumbent), 0
            for finding in stage(context):
                candidates += isinstance(finding, Schedule | PricedRecipe)
                self._accept(finding, stage.__name__)
            after = SearchFigures.of(self.incumbent)
            report = StageReport(stage.__name__, goal, clock.now - began, candidates, before, after)
            log.debug("%s", report)
            if setting.on_stage:
                setting.on_stage(report)

    def _accept(self, finding: Finding, stage: str) -> None:
        schedule = finding.schedule if isinstance(finding, PricedRecipe) else finding
        if isinstance(schedule, Schedule):
            self.clock.charge(WORK_PER_SCHEDULE + WORK_PER_RUN * len(schedule.events.runs.node))
        before, self.incumbent = self.incumbent, self.incumbent.updated(finding, stage)
        self._send_choices(before)
        on_progress, writer = self._setting.on_progress, self._writer
        if on_progress and writer.figures(self.incumbent) != writer.figures(before):
            on_progress(writer.progress(self.incumbent))

    def _send_choices(self, before: Incumbent) -> None:
        setting, known = self._setting, self.incumbent
        for_time = setting.request.options.objective == "time"
        old, new = (before.fastest, known.fastest) if for_time else (before.leanest, known.leanest)
        if setting.on_choices and new and new is not old:
            setting.on_choices(choices_of(new), new.time_s if for_time else new.needed_bytes)
