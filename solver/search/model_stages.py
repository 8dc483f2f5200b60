"""The stages that solve the joint model, each on a subspace. They serve either goal."""

from meshplan.solver.model.subspace import Subspace
from meshplan.solver.search.context import Findings, StageContext
from meshplan.solver.search.incumbent import ViolatedPeak
from meshplan.solver.search.model_steps import (
    affordable_core,
    branch_in_turns,
    coarse_gap,
    cut_and_round,
    is_outgrown,
    round_with_margins,
    search_support,
    sketch,
    solve_pairwise,
    solve_subspace,
    sweep_axes,
)
from meshplan.solver.search.neighbourhoods import cross_with, free_parameters, free_regions
from meshplan.solver.search.refine import Refinement


def first_cut(context: StageContext) -> Findings:
    """The best schedule's peak, as the cut that every model starts from."""
    yield ViolatedPeak(context.goal.best.peak_moment)


def local_recomputes(context: StageContext) -> Findings:
    """The recomputes for the best layouts. This is quick, and finds the cuts that matter."""
    subspaces, tuning, goal = context.subspaces, context.parameters, context.goal
    if not subspaces.is_simple:
        subspace = subspaces.around(goal.best.decisions, subspaces.finest_affordable)
        if goal.name == "time":
            gap = tuning.local_gap * subspaces.has_many_layouts
            yield from sketch(context, subspace, tuning.local_share, least_gap=gap)
        else:
            yield from sketch(context, subspace, tuning.local_share_for_memory, is_brief=False)


def axis_by_axis(context: StageContext) -> Findings:
    """If the whole space is slow to relax, the layouts on one mesh axis at a time."""
    subspaces, tuning = context.subspaces, context.parameters
    rough_s = subspaces.relaxing_s(subspaces.aggregated._replace(is_rough=True))
    if rough_s > tuning.slow_relaxation_share * context.clock.left:
        yield from sweep_axes(context)


def relaxation(context: StageContext) -> Findings:
    """The relaxation of the whole space: the main bound, one for each label, and good layouts."""
    subspaces, tuning = context.subspaces, context.parameters
    if not subspaces.has_many_layouts:
        return
    whole, share = subspaces.aggregated, tuning.relaxation_share
    is_slow = subspaces.relaxing_s(whole) > tuning.true_cuts_share * context.clock.left
    subspace = whole._replace(is_rough=is_slow and subspaces.is_large(whole))
    if subspaces.relaxing_s(subspace) > context.clock.left:
        return
    for cores_left in reversed(range(1 + tuning.relaxed_cores)):
        wide = Refinement(context, subspace, share)
        yield from cut_and_round(context, wide, tuning.outgrown_share)
        if not (cores_left and (core := _finer_core(context, subspace))):
            break
        subspace = core
    yield from free_parameters(context)
    yield from cross_with(context, wide.labelings())
    yield from round_with_margins(context, wide)
    if not (subspace.is_rough or wide.is_approximate):
        yield from branch_in_turns(context, wide)
    yield from search_support(context, wide)


def _finer_core(context: StageContext, relaxed: Subspace) -> Subspace | None:
    """What to relax after a large model that was rough, or whose labels are mostly ruled out."""
    subspaces, tuning = context.subspaces, context.parameters
    is_spent = relaxed.is_rough or is_outgrown(context, relaxed, tuning.outgrown_share)
    if not (context.is_open and subspaces.is_large(relaxed) and is_spent):
        return None
    share = tuning.relaxation_share / 2
    return affordable_core(context, subspaces.aggregated, share, cost_s=subspaces.relaxing_s)


def neighbourhoods(context: StageContext) -> Findings:
    """The best layouts with a part of them set free, where the relaxation has left a gap."""
    if (by_label := context.goal.bounds.by_label) is not None:
        yield from free_parameters(context)
        yield from free_regions(context, by_label)


def pairwise_layouts(context: StageContext) -> Findings:
    """Where the whole space was too large to relax, the choose engine and further sweeps."""
    if context.subspaces.has_many_layouts and context.goal.bounds.by_label is None:
        domains, labels = context.subspaces.exact.domains, None
        yield from solve_pairwise(context, domains, context.parameters.pairwise_share)
        while context.is_open and labels != (labels := context.goal.best.layouts.labels):
            yield from sweep_axes(context)


def core_layouts(context: StageContext) -> Findings:
    """CP-SAT on the labels that are all but free in the relaxation."""
    subspaces, tuning = context.subspaces, context.parameters
    if subspace := affordable_core(
        context, subspaces.within(subspaces.exact.domains), tuning.core_share / 4
    ):
        yield from solve_subspace(context, subspace, tuning.core_share, coarse_gap(context))


def branch_and_cut(context: StageContext) -> Findings:
    """Branches on the labels that are left, in as fine a model as time allows."""
    subspaces, tuning = context.subspaces, context.parameters
    if not subspaces.has_many_layouts:
        return
    share, finest = tuning.branching_share, subspaces.finest_affordable
    subspace = affordable_core(context, finest, share / 2, tuning.fine_core_levels)
    if not (subspace := subspace or affordable_core(context, subspaces.aggregated, share / 2)):
        return
    wide = Refinement(context, subspace, share)
    yield from cut_and_round(context, wide)
    yield from branch_in_turns(context, wide)


def recomputes_per_block(context: StageContext) -> Findings:
    """The recomputes for the best layouts again, with each block choosing its own."""
    subspaces = context.subspaces
    if subspaces.has_blocks:
        subspace = subspaces.around(context.goal.best.decisions, subspaces.exact)
        yield from solve_subspace(context, subspace, context.parameters.per_block_share)


def aggregated_model(context: StageContext) -> Findings:
    """CP-SAT on all that is left, with the blocks between the first and the last aggregated."""
    subspaces, share = context.subspaces, context.parameters.aggregated_share
    if subspaces.has_blocks and (
        subspace := affordable_core(context, subspaces.ends_apart, share / 4)
    ):
        yield from solve_subspace(context, subspace, share)


def all_recomputes(context: StageContext) -> Findings:
    """Any recompute for the best layouts, also of the tensors between blocks."""
    subspaces = context.subspaces
    if subspaces.has_blocks and subspaces.has_layouts:
        subspace = subspaces.exact.with_labels(context.goal.best.layouts.labels)
        yield from solve_subspace(context, subspace, context.parameters.all_recomputes_share)


def exact_model(context: StageContext) -> Findings:
    """CP-SAT on all that is left, with nothing aggregated."""
    share = context.parameters.exact_share
    if subspace := affordable_core(context, context.subspaces.exact, share / 4):
        yield from solve_subspace(context, subspace, share)
