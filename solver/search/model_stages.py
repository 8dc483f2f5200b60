"""The stages that solve the joint model, each on a subspace. They serve either goal."""

from collections.abc import Sequence

from meshplan.solver.engines import LEAST_SECONDS_TO_COMPILE, OPTIMAL_GAP
from meshplan.solver.heuristics.pairwise import pairwise_labels
from meshplan.solver.model.subspace import Domains, Subspace, pair_count
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.search.context import Findings, StageContext
from meshplan.solver.search.incumbent import Searched, ViolatedPeak
from meshplan.solver.search.refine import Refinement


def first_cut(context: StageContext) -> Findings:
    """The best schedule's peak, as the cut that every model starts from."""
    yield ViolatedPeak(context.goal.best.peak_moment)


def local_recomputes(context: StageContext) -> Findings:
    """The recomputes for the best layouts. This is quick, and finds the cuts that matter."""
    subspaces, tuning, goal = context.subspaces, context.parameters, context.goal
    if not subspaces.is_simple:
        share = tuning.local_share if goal.name == "time" else tuning.local_share_for_memory
        subspace = subspaces.around(goal.best.decisions, subspaces.finest_affordable)
        yield from _sketch(context, subspace, share, is_brief=goal.name == "time")


def axis_by_axis(context: StageContext) -> Findings:
    """If the whole space is slow to relax, the layouts on one mesh axis at a time."""
    subspaces, tuning = context.subspaces, context.parameters
    if subspaces.least_s(subspaces.aggregated) > tuning.slow_relaxation_share * context.clock.left:
        yield from _sweep_axes(context)


def relaxation(context: StageContext) -> Findings:
    """The relaxation of the whole space: the main bound, one for each label, and good layouts."""
    subspaces, tuning = context.subspaces, context.parameters
    if not subspaces.has_many_layouts:
        return
    whole = subspaces.aggregated
    is_large = pair_count(context.space, whole.domains) > tuning.many_pairs
    starts_uncut = is_large and context.goal.name == "time"
    if subspaces.least_s(whole, has_memory_rows=not starts_uncut) > context.clock.left:
        return
    wide = Refinement(context, whole, tuning.relaxation_share)
    if starts_uncut:
        yield from _relax_in_steps(context, wide)
    else:
        yield from _cut_and_round(context, wide, tuning.outgrown_share)


def pairwise_layouts(context: StageContext) -> Findings:
    """Where the whole space was too large to relax, the choose engine and further sweeps."""
    if context.subspaces.has_many_layouts and context.goal.bounds.by_label is None:
        domains, labels = context.subspaces.exact.domains, None
        yield from _solve_pairwise(context, domains, context.parameters.pairwise_share)
        while context.is_open and labels != (labels := context.goal.best.layouts.labels):
            yield from _sweep_axes(context)


def core_layouts(context: StageContext) -> Findings:
    """CP-SAT on the labels that are all but free in the relaxation."""
    subspaces, tuning = context.subspaces, context.parameters
    if subspace := _core(context, subspaces.within(subspaces.exact.domains), tuning.core_share / 4):
        yield from _solve(context, subspace, tuning.core_share, _coarse_gap(context))


def branch_and_cut(context: StageContext) -> Findings:
    """Branches on the labels that are left, in as fine a model as time allows."""
    subspaces, tuning = context.subspaces, context.parameters
    if not subspaces.has_many_layouts:
        return
    share, finest = tuning.branching_share, subspaces.finest_affordable
    subspace = _core(context, finest, share / 2, tuning.fine_core_levels)
    if not (subspace := subspace or _core(context, subspaces.aggregated, share / 2)):
        return
    wide, amount, stalls = Refinement(context, subspace, share), tuning.first_turn_s, 0
    yield from _cut_and_round(context, wide)
    while not wide.is_over and stalls < tuning.stalled_turns:
        gap = _gap(context)
        yield from wide.branch(wide.clock.lasting(amount))
        yield from _round(context, wide)
        wide.take_binding_cuts()
        stalls = stalls + 1 if _gap(context) >= gap * (1 - tuning.least_turn_gain) else 0
        amount *= 2


def recomputes_per_block(context: StageContext) -> Findings:
    """The recomputes for the best layouts again, with each block choosing its own."""
    subspaces = context.subspaces
    if subspaces.has_blocks:
        subspace = subspaces.around(context.goal.best.decisions, subspaces.exact)
        yield from _solve(context, subspace, context.parameters.per_block_share)


def aggregated_model(context: StageContext) -> Findings:
    """CP-SAT on all that is left, with the blocks between the first and the last aggregated."""
    subspaces, share = context.subspaces, context.parameters.aggregated_share
    if subspaces.has_blocks and (subspace := _core(context, subspaces.ends_apart, share / 4)):
        yield from _solve(context, subspace, share)


def all_recomputes(context: StageContext) -> Findings:
    """Any recompute for the best layouts, also of the tensors between blocks."""
    subspaces = context.subspaces
    if subspaces.has_blocks and subspaces.has_layouts:
        subspace = subspaces.exact.with_labels(context.goal.best.layouts.labels)
        yield from _solve(context, subspace, context.parameters.all_recomputes_share)


def exact_model(context: StageContext) -> Findings:
    """CP-SAT on all that is left, with nothing aggregated."""
    share = context.parameters.exact_share
    if subspace := _core(context, context.subspaces.exact, share / 4):
        yield from _solve(context, subspace, share)


def _core(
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


def _relax_in_steps(context: StageContext, wide: Refinement) -> Findings:
    """Relaxes a large model without memory, which often leaves few labels, and then with it.

    Even its core is much for CP-SAT, which so begins with the labels that the relaxation uses.
    """
    tuning, whole = context.parameters, wide.model.subspace
    yield from wide.relax()
    yield from _round(context, wide)
    if _is_outgrown(context, whole, tuning.outgrown_share):
        if not (context.is_open and (core := _core(context, whole, tuning.relaxation_share))):
            return
        wide = Refinement(context, core, tuning.relaxation_share)
    yield from _cut_and_round(context, wide, tuning.outgrown_share)
    if wide.point is not None:
        used = wide.model.support(wide.point, context.goal.best.layouts.labels)
        subspace = context.subspaces.within(used)
        yield from _solve(context, subspace, tuning.support_share, _coarse_gap(context))


def _is_outgrown(context: StageContext, subspace: Subspace, share: float) -> bool:
    """Whether less than that share of a model's pairs can still beat the best schedule."""
    goal, space = context.goal, context.space
    if goal.bounds.by_label is None:
        return False
    left = goal.bounds.core(goal.target, goal.best.layouts.labels)
    return pair_count(space, left) < share * pair_count(space, subspace.domains)


def _cut_and_round(context: StageContext, wide: Refinement, least_share: float = 0.0) -> Findings:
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
        yield from _round(context, wide)


def _sweep_axes(context: StageContext) -> Findings:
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
            yield from _round(context, along)
        else:
            yield from _solve_pairwise(context, subspace.domains, tuning.axis_share)


def _is_affordable(context: StageContext, subspace: Subspace) -> bool:
    return context.subspaces.least_s(subspace) <= context.clock.left


def _gap(context: StageContext) -> float:
    goal = context.goal
    return 1 - goal.bounds.value / goal.value if goal.value else 0.0


def _coarse_gap(context: StageContext) -> float:
    """What is not worth a small model's time, while the whole search has a gap like this."""
    tuning, gap = context.parameters, _gap(context)
    return max(min(tuning.coarse_gap_share * gap, tuning.coarsest_gap), OPTIMAL_GAP / 2)


def _sketch(
    context: StageContext, subspace: Subspace, share: float, is_brief: bool = True
) -> Findings:
    """A good schedule from a small model, soon: by its relaxation, with no proof."""
    if context.is_open and _is_affordable(context, subspace):
        tuning = context.parameters
        small = Refinement(context, subspace, share, _coarse_gap(context))
        small.take_binding_cuts()
        yield from small.relax(tuning.cut_rounds)
        amount = min(small.clock.left, tuning.sketch_s) if is_brief else small.clock.left
        yield from small.dive(small.clock.lasting(amount))


def _solve(
    context: StageContext, subspace: Subspace, share: float, gap: float = OPTIMAL_GAP / 2
) -> Findings:
    """Relaxes a model and then runs CP-SAT on it, unless building it would take too long."""
    if context.is_open and _is_affordable(context, subspace):
        refinement = Refinement(context, subspace, share, gap)
        refinement.take_binding_cuts()
        yield from refinement.relax(context.parameters.cut_rounds)
        yield from refinement.solve()


def _round(context: StageContext, wide: Refinement) -> Findings:
    if wide.point is not None:
        yield from _sketch_with(context, wide.model.round(wide.point).labels)


def _solve_pairwise(context: StageContext, domains: Domains, share: float) -> Findings:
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
        yield from _sketch(context, subspace, context.parameters.rounding_share)
