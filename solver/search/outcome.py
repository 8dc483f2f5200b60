"""States what a search found: a verified plan with its summary, or a refusal."""

import math
from typing import Any, NamedTuple

from meshplan.schemas.graph import Graph, once_per_graph
from meshplan.schemas.plan import Plan
from meshplan.schemas.runtime import OWN_RUNTIME
from meshplan.schemas.summary import Progress, Summary, budget_warning
from meshplan.simulator.cost.parallel.experts import expert_axes
from meshplan.simulator.cost.presets import caveats
from meshplan.simulator.cost.throughput import throughput
from meshplan.simulator.verifier.replay import Replay, check_claims, replay
from meshplan.solver import PLANNER_VERSION
from meshplan.solver.emit.plan import draft_plan
from meshplan.solver.engines import OPTIMAL_GAP, PROVED_MEMORY_GAP
from meshplan.solver.engines.clock import Clock
from meshplan.solver.schedule.buckets import bucketed
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.search.bounds import Bounds
from meshplan.solver.search.incumbent import Incumbent
from meshplan.solver.space.space import Space

NAMES_SHOWN = 5


class Outcome(NamedTuple):
    """A solve's summary, and its plan unless the summary is a refusal."""

    summary: Summary
    plan: Plan | None


class OutcomeWriter:
    """States incumbents. `earlier` is the summary of the searches before this one.

    With `has_fallback`, a search with more state on the host follows if nothing fits.
    """

    def __init__(
        self, space: Space, clock: Clock, earlier: Summary | None, has_fallback: bool
    ) -> None:
        self._space, self._clock, self._earlier = space, clock, earlier
        self._has_fallback = has_fallback

    def progress(self, known: Incumbent) -> Progress:
        return Progress(elapsed_s=self._clock.elapsed_s, **self.figures(known))

    def figures(self, known: Incumbent) -> dict[str, Any]:
        """The fields of `Progress` that do not change with time alone."""
        best = known.fastest
        if best is None and self._cannot_fit(known):
            own_bytes = known.leanest_of_all.needed_bytes if known.leanest else None
            minima = (own_bytes, self._earlier.min_memory_bytes if self._earlier else None)
            least_bytes = min(filter(None, minima), default=None)
            return {"does_not_fit": True, "min_memory_bytes": least_bytes}
        return {
            "step_time_s": best and best.time_s,
            "lower_bound_s": min(known.bound_s, known.time_s) or None,
            "gap": best and _gap(best.time_s, known.bound_s),
        }

    def _cannot_fit(self, known: Incumbent) -> bool:
        """Whether a refusal is certain, also for nested checkpoints and in another order."""
        if self._has_fallback or (self._earlier and self._earlier.status != "infeasible"):
            return False
        if min(known.bound_bytes, self._space.least_standing_bytes) > known.budget_bytes:
            return True
        is_over = known.leanest and known.leanest_of_all.needed_bytes > known.budget_bytes
        return bool(is_over) and known.bound_bytes > known.budget_bytes and not known.other_order

    def outcome(self, known: Incumbent) -> Outcome:
        """The best plan, with the verifier's figures; or a refusal, if none fits."""
        schedule, request = known.fastest or known.leanest_of_all, self._space.request
        if schedule.needed_bytes > known.budget_bytes:
            return Outcome(self._refusal(known), None)
        draft, found = self._replay(schedule, known.budget_bytes)
        known = known.checked(found.step_time_s)
        bounds = known.time_bounds
        if schedule is known.nested or (known.refutations and not bounds.value):
            bounds = Bounds(self._space.least_compute_s(), "compute_bound")
        # What is left above the time after that check is the rounding of sums.
        bound_s = min(bounds.value, found.step_time_s)
        gap = _gap(found.step_time_s, bound_s)
        is_optimal = gap <= OPTIMAL_GAP
        least: dict[str, Any] = {}
        if request.options.objective == "memory":
            least = _least_memory(schedule.needed_bytes, known.bound_bytes)
            is_optimal &= known.bound_bytes >= schedule.needed_bytes * (1 - OPTIMAL_GAP)
        summary = self._summary(
            known,
            status="optimal" if is_optimal else "feasible",
            step_time_s=found.step_time_s,
            lower_bound_s=bound_s,
            gap=gap,
            found_by=schedule.found_by,
            proved_by=bounds.stage,
            peak_bytes=found.peak_bytes,
            arena_peak_bytes=found.arena_peak_bytes,
            host_bytes=found.host_bytes,
            peak=found.peak,
            time=found.time,
            stage=found.stage,
            throughput=throughput(self._space.graph, request, found.step_time_s),
            **least,
        )
        plan = draft.model_copy(update={"summary": summary, "memory_bytes": found.memory_bytes})
        check_claims(plan, found)
        stamp = {"plan_id": plan.id, "solve_time_s": self._clock.elapsed_s}
        summary = summary.model_copy(update=stamp)
        return Outcome(summary, plan.model_copy(update={"summary": summary}))

    def _refusal(self, known: Incumbent) -> Summary:
        """A refusal, whose least memory holds a plan that the verifier has replayed."""
        leanest, bound_bytes = known.leanest_of_all, known.bound_bytes
        draft = draft_plan(leanest, self._summary(known, status="unknown"))
        return self._summary(
            known,
            status="infeasible" if bound_bytes > known.budget_bytes else "unknown",
            peak=replay(self._space.graph, draft).peak,
            found_by=leanest.found_by,
            proved_by=known.memory_bounds.stage,
            **_least_memory(within_reach(leanest.needed_bytes, bound_bytes), bound_bytes),
        )

    def _replay(self, schedule: Schedule, budget_bytes: int) -> tuple[Plan, Replay]:
        merged = schedule.merged or bucketed(schedule, budget_bytes)
        blank = self._summary(Incumbent(budget_bytes), status="feasible")
        draft = draft_plan(schedule, blank, merged)
        return draft, replay(self._space.graph, draft)

    def _summary(self, known: Incumbent, **figures: Any) -> Summary:
        request, own = self._space.request, [recipe.baseline for recipe in known.recipes]
        return Summary(
            graph_hash=request.graph_hash,
            request=request,
            memory_budget_bytes=request.memory_budget_bytes,
            baselines=self._earlier.baselines if self._earlier else tuple(own),
            search_space=_search_space(self._space, known.nested is not None),
            warnings=(*_warnings(self._space), *known.refutations[:1]),
            solve_time_s=self._clock.elapsed_s,
            planner_version=PLANNER_VERSION,
            **figures,
        )


def better(first: Outcome, second: Outcome) -> Outcome:
    """The better outcome of two orders of the ops. A refusal is as sure as the less sure one."""

    def rank(outcome: Outcome) -> tuple[bool, int, float]:
        summary = outcome.summary
        return outcome.plan is None, summary.min_memory_bytes or 0, summary.step_time_s or 0.0

    best, other = sorted((first, second), key=rank)
    if best.plan:
        return best
    doubts = {"status": "unknown"} if other.summary.status == "unknown" else {}
    is_proved = best.summary.min_memory_proved and other.summary.min_memory_proved
    return Outcome(best.summary.model_copy(update={**doubts, "min_memory_proved": is_proved}), None)


def with_fallback(first: Outcome, fallback: Outcome) -> Outcome:
    """The better of two outcomes, of which the second has more of the state on the host."""
    if fallback.plan and first.summary.status == "unknown":
        doubt = (
            "A faster plan with less of the optimizer's state on the host may exist. "
            "Raise the time limit to look for it."
        )
        update = {"status": "feasible", "warnings": (*fallback.summary.warnings, doubt)}
        plan = fallback.plan.with_summary(fallback.summary.model_copy(update=update))
        return Outcome(plan.summary, plan)
    if first.plan or fallback.plan:
        return better(first, fallback)
    # State on the host only lowers the peak, so the first search left the minimum to this one.
    proved = first.summary.model_copy(update={"min_memory_proved": True})
    return better(fallback, Outcome(proved, None))


def within_reach(found_bytes: int, bound_bytes: int) -> int:
    """A budget at which another search should find a plan, though it takes another path.

    A search that has closed its gap will do so again. Any other gets what slack a proof allows.
    """
    if bound_bytes >= found_bytes * (1 - OPTIMAL_GAP):
        return found_bytes
    proved_bytes = math.ceil(bound_bytes / (1 - PROVED_MEMORY_GAP)) - 2
    slack_bytes = math.ceil(found_bytes * (1 + PROVED_MEMORY_GAP))
    return proved_bytes if proved_bytes >= found_bytes else slack_bytes


def _least_memory(peak_bytes: int, bound_bytes: int) -> dict[str, Any]:
    is_proved = bound_bytes > (1 - PROVED_MEMORY_GAP) * peak_bytes
    return {"min_memory_bytes": peak_bytes, "min_memory_proved": is_proved}


def _gap(time_s: float, bound_s: float) -> float:
    return max(0.0, 1 - bound_s / time_s) if time_s else 0.0


def _search_space(space: Space, has_nested: bool) -> str:
    options = space.request.options
    if options.recipe:
        return f"The recipe {options.recipe} alone, on its fastest layouts without checkpoints."
    if recipes := space.request.recipes:
        return f"The recipes that {options.runtime} can run: {', '.join(recipes)}."
    order = "an order that frees memory early" if space.is_reordered else "the graph's order"
    parts = [f"Ops run in {order}"]
    if space.mesh:
        parts.append(
            "each parameter, matmul, convolution, attention, embedding and loss takes any layout "
            "that its rule allows, with elementwise ops following an operand"
        )
        if space.blocks.part_of:
            parts.append("repeated blocks share their layouts")
        parts.append("each resharded copy is kept or made again")
    if space.roles:
        parts.append(
            f"the degrees {options.degrees} hold, so that data axes cut only the batch and the "
            "model's state, context axes the sequence, attention's heads and that state, tensor "
            "axes the weights and between them the sequence, and expert axes the experts"
        )
    if space.offers.stateful:
        parts.append("a replicated parameter's optimizer state may be sharded")
    if space.flow.may_hold:
        parts.append("each gradient is reduced in every pass or once")
    parts.append("each forward result is kept, or recomputed once just before it is read")
    if space.offloads.parts:
        parts.append("or it waits on the host, where a block's compute hides each of its copies")
    if any(group.labels[0].variant for group in space.groups):
        parts.append("each op with variants takes any of them")
    if space.host_state:
        parts.append(f"{len(space.host_state):,} tensors of the optimizer's state rest on the host")
    if options.reuse:
        parts.append("any legal in-place reuse is allowed")
    if options.pins:
        parts.append("the pins hold")
    if has_nested:
        parts.append("beside these, nested checkpoints on the leanest recipes' layouts")
    return "; ".join(parts) + "."


@once_per_graph
def _unruled(graph: Graph) -> dict[str, list[str]]:
    """By kind, the ops that nothing says how to split."""
    unruled: dict[str, list[str]] = {}
    for op in graph.ops:
        if op.rule is None and not op.strategies:
            unruled.setdefault(op.kind, []).append(op.name)
    return unruled


def _warnings(space: Space) -> tuple[str, ...]:
    request = space.request
    warnings = caveats(space.graph, request.devices)
    if over_device := budget_warning(request):
        warnings.append(over_device)
    if request.options.runtime != OWN_RUNTIME and expert_axes(space.roles):
        warnings.append(
            "Time and memory assume that each rank's experts get equally many tokens. In "
            f"{request.options.runtime}, a rank that gets more needs more memory than planned, "
            "unless tokens are dropped."
        )
    for kind, names in _unruled(space.graph).items() if space.mesh else ():
        shown = ", ".join(map(repr, names[:NAMES_SHOWN]))
        more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
        warnings.append(
            f"No sharding rule for {kind!r}, so these ops run replicated: {shown}{more}. "
            "Give them a rule to let them be split."
        )
    return tuple(warnings)
