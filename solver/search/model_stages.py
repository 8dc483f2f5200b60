"""The stages that solve the joint model, each on a subspace. They serve either goal."""

from meshplan.solver.model.subspace import pair_count
from meshplan.solver.search.context import Findings, StageContext
from meshplan.solver.search.incumbent import ViolatedPeak
from meshplan.solver.search.model_steps import (
    affordable_core,
    coarse_gap,
    cut_and_round,
    present_gap,
    relax_in_steps,
    round_layouts,
    sketch,
    solve_pairwise,
    solve_subspace,
    sweep_axes,
)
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
        yield from sketch(context, subspace, share, is_brief=goal.name == "time")


def axis_by_axis(context: StageContext) -> Findings:
    """If the whole space is slow to relax, the layouts on one mesh axis at a time."""
    subspaces, tuning = context.subspaces, context.parameters
    if subspaces.least_s(subspaces.aggregated) > tuning.slow_relaxation_share * context.clock.left:
        yield from sweep_axes(context)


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
        yield from relax_in_steps(context, wide)
    else:
        yield from cut_and_round(context, wide, tuning.outgrown_share)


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
    wide, amount, stalls = Refinement(context, subspace, share), tuning.first_turn_s, 0
    yield from cut_and_round(context, wide)
    while not wide.is_over and stalls < tuning.stalled_turns:
        gap = present_gap(context)
        yield from wide.branch(wide.clock.lasting(amount))
        yield from round_layouts(context, wide)
        wide.take_binding_cuts()
        stalls = stalls + 1 if present_gap(context) >= gap * (1 - tuning.least_turn_gain) else 0
        amount *= 2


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
