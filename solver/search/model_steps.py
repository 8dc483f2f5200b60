"""What the stages of the joint model are made of: cores, sketches, roundings and solves."""

import math
from collections.abc import Callable, Generator, Sequence

from meshplan.solver.engines import LEAST_SECONDS_TO_COMPILE, OPTIMAL_GAP
from meshplan.solver.engines.arrays import Floats
from meshplan.solver.heuristics.pairwise import pairwise_labels
from meshplan.solver.model.subspace import Domains, Subspace, pair_count
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.search.context import Findings, StageContext
from meshplan.solver.search.incumbent import Finding, Searched
from meshplan.solver.search.refine import Refinement
from meshplan.solver.space.space import Decisions


def affordable_core(
    context: StageContext,
    subspace: Subspace,
    share: float,
    levels: int | None = None,
    cost_s: Callable[[Subspace], float] | None = None,
) -> Subspace | None:
    """The labels that could still beat the best, or as many as can be relaxed in that share."""
    goal, tuning = context.goal, context.parameters
    if goal.bounds.by_label is None:
        return subspace if _is_affordable(context, subspace) else None
    room = goal.target - goal.bounds.value
    for _ in range(levels or tuning.core_levels):
        domains = goal.bounds.core(goal.bounds.value + room, goal.best.layouts.labels)
        core = subspace._replace(domains=domains)
        if (cost_s or context.subspaces.least_s)(core) <= share * context.clock.left:
            return core
        room *= tuning.core_narrowing
    return None


def search_support(context: StageContext, wide: Refinement) -> Findings:
    """Dives among the labels that a relaxation uses and those of the best schedule."""
    if wide.point is not None and context.is_open:
        used = wide.model.support(wide.point, context.goal.best.layouts.labels)
        subspace = context.subspaces.within(used)
        yield from sketch(context, subspace, context.parameters.support_share, is_brief=False)


def is_outgrown(context: StageContext, subspace: Subspace, share: float) -> bool:
    """Whether less than that share of a model's pairs can still beat the best schedule."""
    goal, space = context.goal, context.space
    if goal.bounds.by_label is None:
        return False
    left = goal.bounds.core(goal.target, goal.best.layouts.labels)
    return pair_count(space, left) < share * pair_count(space, subspace.domains)


def cut_and_round(context: StageContext, wide: Refinement, least_share: float = 0.0) -> Findings:
    """Relaxes a model of many layouts. Solving for its rounded layouts finds its next cuts.

    It ends once a cut hardly raises the bound, or less than `least_share` of the model's pairs can
    still beat the best schedule.
    """
    subspace, tuning = wide.model.subspace, context.parameters
    round_s = context.subspaces.relaxing_s(subspace) / 4
    for _ in range(1 if subspace.is_rough else tuning.relaxation_rounds):
        if wide.is_over or round_s > wide.clock.left or is_outgrown(context, subspace, least_share):
            return
        began, bound = wide.clock.now, context.goal.bounds.value
        if not (wide.take_binding_cuts() or (yield from wide.cut_off())):
            return
        yield from wide.relax()
        round_s = (1 if wide.is_approximate else tuning.round_growth) * (wide.clock.now - began)
        yield from round_layouts(context, wide)
        if context.goal.bounds.value - bound < tuning.least_cut_gain * (context.goal.value - bound):
            return


def sweep_axes(context: StageContext) -> Findings:
    """One small model for each mesh axis, fastest axis first."""
    axes, tuning = len(context.space.mesh), context.parameters
    for axis in reversed(range(axes)) if axes > 1 and context.subspaces.has_many_layouts else ():
        if not context.is_open:
            break
        subspace = context.subspaces.along(axis, context.goal.best.layouts.labels)
        if _is_affordable(context, subspace):
            along = Refinement(context, subspace, tuning.axis_share)
            along.take_binding_cuts()
            yield from along.relax()
            yield from round_layouts(context, along)
        else:
            yield from solve_pairwise(context, subspace.domains, tuning.axis_share)


def _is_affordable(context: StageContext, subspace: Subspace) -> bool:
    return context.subspaces.least_s(subspace) <= context.clock.left


def present_gap(context: StageContext) -> float:
    goal = context.goal
    return 1 - goal.bounds.value / goal.value if goal.value else 0.0


def coarse_gap(context: StageContext) -> float:
    """What is not worth a small model's time, while the whole search has a gap like this."""
    tuning, gap = context.parameters, present_gap(context)
    return max(min(tuning.coarse_gap_share * gap, tuning.coarsest_gap), OPTIMAL_GAP / 2)


def sketch(
    context: StageContext,
    subspace: Subspace,
    share: float,
    is_brief: bool = True,
    least_gap: float = 0.0,
) -> Findings:
    """A good schedule from a small model, soon: by diving, and by CP-SAT if that leaves much."""
    tuning, gap = context.parameters, max(coarse_gap(context), least_gap)
    if small := (yield from _relaxed(context, subspace, share, gap)):
        amount = min(small.clock.left, tuning.sketch_s if is_brief else math.inf)
        yield from small.dive(small.clock.lasting(amount))
        if small.promise > max(tuning.least_promise, tuning.promise_share * present_gap(context)):
            yield from small.solve(small.clock.lasting(min(small.clock.left, tuning.rescue_s)))


def solve_subspace(
    context: StageContext, subspace: Subspace, share: float, gap: float = OPTIMAL_GAP / 2
) -> Findings:
    """The best schedule of a model, by CP-SAT."""
    if refinement := (yield from _relaxed(context, subspace, share, gap)):
        yield from refinement.solve(refinement.clock)


def _relaxed(
    context: StageContext, subspace: Subspace, share: float, gap: float
) -> Generator[Finding, None, Refinement | None]:
    """Builds a model and relaxes it with its cuts, unless that would take too long."""
    if not (context.is_open and _is_affordable(context, subspace)):
        return None
    refinement = Refinement(context, subspace, share, gap)
    refinement.take_binding_cuts()
    yield from refinement.relax(context.parameters.cut_rounds)
    return refinement


def round_layouts(context: StageContext, wide: Refinement, point: Floats | None = None) -> Findings:
    """A small model for each of the labelings that a point mixes; by default, the latest."""
    for labels in wide.labelings(point):
        yield from _sketch_with(context, labels)


def round_with_margins(context: StageContext, wide: Refinement) -> Findings:
    """If the relaxation's layouts need more memory than its cuts can see, asks it for less."""
    goal, tuning = context.goal, context.parameters
    if goal.name != "time" or wide.point is None or not (rounded := wide.rounded()):
        return
    excess_bytes = rounded.needed_bytes - context.incumbent.budget_bytes
    for share in tuning.margin_shares if excess_bytes > 0 else ():
        if wide.is_over or present_gap(context) < tuning.margin_gap:
            return
        if (point := wide.leaner_point(int(share * excess_bytes))) is None:
            return
        yield from round_layouts(context, wide, point)


def branch_in_turns(context: StageContext, wide: Refinement) -> Findings:
    """Raises a model's bound in turns of growing length, and tries its layouts after each."""
    tuning = context.parameters
    amount, stalls = tuning.first_turn_s, 0
    while not wide.is_over and stalls < tuning.stalled_turns:
        gap = present_gap(context)
        yield from wide.branch(wide.clock.lasting(amount))
        yield from round_layouts(context, wide)
        wide.take_binding_cuts()
        stalls = stalls + 1 if present_gap(context) >= gap * (1 - tuning.least_turn_gain) else 0
        amount *= 2


def solve_pairwise(context: StageContext, domains: Domains, share: float) -> Findings:
    goal, tuning, clock = context.goal, context.parameters, context.clock
    if goal.name == "time" and clock.left >= LEAST_SECONDS_TO_COMPILE:
        for labels in pairwise_labels(
            goal.best, domains, context.incumbent.budget_bytes, tuning.exposed_shares,
            clock.share(share), context.workers,
        ):  # fmt: skip
            yield from _sketch_with(context, labels)


def _sketch_with(context: StageContext, labels: Sequence[int]) -> Findings:
    domains, space = [[label] for label in labels], context.space
    if (
        not context.is_open
        or domains in context.incumbent.searched
        or not (layouts := Layouts(space, tuple(labels))).is_legal
    ):
        return
    yield Searched(domains)
    if context.goal.name == "time":  # Saving memory only takes more time.
        plain = Schedule(space, Decisions(layouts.labels), layouts)
        if plain.least_time_s >= context.goal.enough(coarse_gap(context)):
            return
    subspace = context.subspaces.within(domains)
    yield from sketch(context, subspace, context.parameters.rounding_share)
