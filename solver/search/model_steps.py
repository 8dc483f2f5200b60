"""What the stages of the joint model are made of: cores, sketches, roundings and solves."""

import math
from collections.abc import Generator, Sequence

from meshplan.solver.engines import LEAST_SECONDS_TO_COMPILE, OPTIMAL_GAP
from meshplan.solver.heuristics.pairwise import pairwise_labels
from meshplan.solver.model.subspace import Domains, Subspace, pair_count
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.search.context import Findings, StageContext
from meshplan.solver.search.incumbent import Finding, Searched
from meshplan.solver.search.refine import Refinement


def affordable_core(
    context: StageContext, subspace: Subspace, share: float, levels: int | None = None
) -> Subspace | None:
    """The labels that could still beat the best, or as many as can be relaxed in that share."""
    goal, tuning = context.goal, context.parameters
    if goal.bounds.by_label is None:
        return subspace if _is_affordable(context, subspace) else None
    room = goal.target - goal.bounds.value
    for _ in range(levels or tuning.core_levels):
        domains = goal.bounds.core(goal.bounds.value + room, goal.best.layouts.labels)
        core = subspace._replace(domains=domains)
        if context.subspaces.least_s(core) <= share * context.clock.left:
            return core
        room *= tuning.core_narrowing
    return None


def relax_in_steps(context: StageContext, wide: Refinement) -> Findings:
    """Relaxes a large model without memory, which often leaves few labels, and then with it.

    Even its core is much for CP-SAT, which so begins with the labels that the relaxation uses.
    """
    tuning, whole = context.parameters, wide.model.subspace
    yield from wide.relax()
    yield from round_layouts(context, wide)
    if _is_outgrown(context, whole, tuning.outgrown_share):
        if not (
            context.is_open and (core := affordable_core(context, whole, tuning.relaxation_share))
        ):
            return
        wide = Refinement(context, core, tuning.relaxation_share)
    yield from cut_and_round(context, wide, tuning.outgrown_share)
    if wide.point is not None:
        used = wide.model.support(wide.point, context.goal.best.layouts.labels)
        subspace = context.subspaces.within(used)
        if present_gap(context) > tuning.weak_gap:  # Rounding has failed, so one label at a time.
            yield from sketch(context, subspace, tuning.support_dive_share, is_brief=False)
        yield from solve_subspace(context, subspace, tuning.support_share, coarse_gap(context))


def _is_outgrown(context: StageContext, subspace: Subspace, share: float) -> bool:
    """Whether less than that share of a model's pairs can still beat the best schedule."""
    goal, space = context.goal, context.space
    if goal.bounds.by_label is None:
        return False
    left = goal.bounds.core(goal.target, goal.best.layouts.labels)
    return pair_count(space, left) < share * pair_count(space, subspace.domains)


def cut_and_round(context: StageContext, wide: Refinement, least_share: float = 0.0) -> Findings:
    """Relaxes a model of many layouts. Solving for its rounded layouts finds its next cuts.

    It ends once less than `least_share` of the model's pairs can still beat the best schedule.
    """
    subspace = wide.model.subspace
    round_s = context.subspaces.least_s(subspace) / 2
    for _ in range(context.parameters.relaxation_rounds):
        if (
            wide.is_over
            or round_s > wide.clock.left
            or _is_outgrown(context, subspace, least_share)
        ):
            return
        began = wide.clock.now
        if not (wide.take_binding_cuts() or (yield from wide.cut_off())):
            return
        yield from wide.relax()
        round_s = context.parameters.round_growth * (wide.clock.now - began)
        yield from round_layouts(context, wide)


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
    context: StageContext, subspace: Subspace, share: float, is_brief: bool = True
) -> Findings:
    """A good schedule from a small model, soon: by its relaxation, with no proof."""
    if small := (yield from _relaxed(context, subspace, share, coarse_gap(context))):
        amount = min(small.clock.left, context.parameters.sketch_s if is_brief else math.inf)
        yield from small.dive(small.clock.lasting(amount))


def solve_subspace(
    context: StageContext, subspace: Subspace, share: float, gap: float = OPTIMAL_GAP / 2
) -> Findings:
    """The best schedule of a model, by CP-SAT."""
    if refinement := (yield from _relaxed(context, subspace, share, gap)):
        yield from refinement.solve()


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


def round_layouts(context: StageContext, wide: Refinement) -> Findings:
    if wide.point is not None:
        yield from _sketch_with(context, wide.model.round(wide.point).labels)


def solve_pairwise(context: StageContext, domains: Domains, share: float) -> Findings:
    goal, tuning, clock = context.goal, context.parameters, context.clock
    if goal.name == "time" and clock.left >= LEAST_SECONDS_TO_COMPILE:
        for labels in pairwise_labels(
            goal.best, domains, context.incumbent.budget_bytes, tuning.exposed_shares,
            clock.share(share), context.workers,
        ):  # fmt: skip
            yield from _sketch_with(context, labels)


def _sketch_with(context: StageContext, labels: Sequence[int]) -> Findings:
    domains = [[label] for label in labels]
    if domains not in context.incumbent.searched and Layouts(context.space, tuple(labels)).is_legal:
        yield Searched(domains)
        subspace = context.subspaces.within(domains)
        yield from sketch(context, subspace, context.parameters.rounding_share)
