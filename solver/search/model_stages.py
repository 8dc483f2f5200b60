"""The stages that solve the joint model, each on a subspace. They serve either goal."""

from meshplan.solver.engines import LEAST_SECONDS_TO_COMPILE
from meshplan.solver.engines.relaxation import Relaxation
from meshplan.solver.heuristics.pairwise import pairwise_labels
from meshplan.solver.model.subspace import Domains, Subspace
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.search.context import Findings, StageContext
from meshplan.solver.search.incumbent import Searched, Swept, ViolatedPeak, WholeRelaxation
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
        yield from _solve(context, subspace, share)


def axis_by_axis(context: StageContext) -> Findings:
    """The layouts on one mesh axis at a time, fastest axis first: small models that soon pay."""
    axes, tuning = len(context.space.mesh), context.parameters
    labels = context.goal.best.layouts.labels
    for axis in reversed(range(axes)) if axes > 1 and context.subspaces.has_many_layouts else ():
        if not context.is_open:
            break
        subspace = context.subspaces.along(axis, context.goal.best.layouts.labels)
        if _is_affordable(context, subspace):
            along = Refinement(context, subspace, tuning.axis_share)
            yield from along.relax(tuning.axis_rounds)
            yield from _round(context, along, tuning.axis_rounding_share)
        else:
            yield from _solve_pairwise(context, subspace.domains, tuning.axis_share)
    yield Swept(has_gained=context.goal.best.layouts.labels != labels)


def relaxation(context: StageContext) -> Findings:
    """The relaxation of the whole space, for the main bound and the few labels worth trying."""
    subspaces, tuning, began = context.subspaces, context.parameters, context.clock.now
    if not (subspaces.has_many_layouts and _is_affordable(context, subspaces.aggregated)):
        return
    whole = Refinement(context, subspaces.aggregated, tuning.relaxation_share, is_whole=True)
    building = context.clock.now - began
    if context.goal.name == "memory" and subspaces.has_blocks:
        # Fractional layouts hide the largest tensors, so the relaxation is no guide until split.
        yield from whole.relax(tuning.relaxation_rounds)
        yield from whole.branch()
    for _ in range(tuning.relaxation_rounds):
        yield from whole.relax(1)
        yield from _round(context, whole, tuning.rounding_share)
        has_all_cuts = whole.model.held.keys() >= set(context.incumbent.binding_cuts)
        if whole.relaxed is None or (whole.is_weak and has_all_cuts):
            break
    if subspaces.has_blocks:
        yield from whole.branch()
        yield from _round(context, whole, tuning.rounding_share)
    yield WholeRelaxation(building, is_solved=whole.relaxed is not None)


def relaxation_without_memory(context: StageContext) -> Findings:
    """Failing that, the relaxation with no cuts: many times quicker, and its bound still holds."""
    goal, subspace, tuning = context.goal, context.subspaces.aggregated, context.parameters
    if goal.name != "time" or not _lacks_relaxation(context):
        return
    if context.subspaces.least_s(subspace, has_memory_rows=False) > context.clock.left:
        return
    model = goal.model(subspace)
    uncut = Relaxation(model.program, goal.objective(model))
    if relaxed := uncut.solve(context.clock.share(tuning.no_memory_share)):
        yield goal.bound(model, relaxed.bound)
        yield from _solve_with(context, model.round(relaxed.point).labels, tuning.rounding_share)


def pairwise_layouts(context: StageContext) -> Findings:
    """Layouts from the choose engine, where the whole relaxation was too large even to build."""
    if context.subspaces.has_many_layouts and context.incumbent.whole_relaxation is None:
        domains = context.subspaces.exact.domains
        yield from _solve_pairwise(context, domains, context.parameters.pairwise_share)


def axis_by_axis_again(context: StageContext) -> Findings:
    """Without the whole relaxation, further sweeps over the axes while the layouts change."""
    while _lacks_relaxation(context) and context.incumbent.sweep_has_gained:
        yield from axis_by_axis(context)


def recomputes_per_block(context: StageContext) -> Findings:
    """The recomputes for the best layouts again, with each block choosing its own."""
    subspaces = context.subspaces
    if subspaces.has_blocks:
        subspace = subspaces.around(context.goal.best.decisions, subspaces.exact)
        yield from _solve(context, subspace, context.parameters.per_block_share)


def aggregated_model(context: StageContext) -> Findings:
    """The whole space under CP-SAT, with the blocks between the first and the last aggregated."""
    if context.subspaces.has_blocks:
        share = context.parameters.aggregated_share
        yield from _solve(context, context.subspaces.ends_apart, share, is_whole=True)


def all_recomputes(context: StageContext) -> Findings:
    """Any recompute for the best layouts, also of the tensors between blocks."""
    subspaces = context.subspaces
    if subspaces.has_blocks and subspaces.has_layouts:
        subspace = subspaces.exact.with_labels(context.goal.best.layouts.labels)
        yield from _solve(context, subspace, context.parameters.all_recomputes_share)


def exact_model(context: StageContext) -> Findings:
    """The whole space under CP-SAT, with nothing aggregated."""
    subspaces, tuning = context.subspaces, context.parameters
    if not subspaces.has_blocks or subspaces.label_count <= tuning.most_exact_labels:
        yield from _solve(context, subspaces.exact, tuning.exact_share, is_whole=True)


def _lacks_relaxation(context: StageContext) -> bool:
    whole = context.incumbent.whole_relaxation
    return context.subspaces.has_many_layouts and not (whole and whole.is_solved)


def _is_affordable(context: StageContext, subspace: Subspace) -> bool:
    return context.subspaces.least_s(subspace) <= context.clock.left


def _solve(
    context: StageContext, subspace: Subspace, share: float, is_whole: bool = False
) -> Findings:
    """Relaxes a model and then runs CP-SAT on it, unless building it would take too long."""
    tuning, first = context.parameters, context.incumbent.whole_relaxation
    if is_whole and first and context.clock.left < tuning.later_builds * first.building:
        return
    if context.is_open and _is_affordable(context, subspace):
        refinement = Refinement(context, subspace, share, is_whole)
        yield from refinement.relax(tuning.cut_rounds)
        yield from refinement.solve()


def _round(context: StageContext, refinement: Refinement, share: float) -> Findings:
    """Solves on the labels that a relaxation prefers, and then on all that it uses."""
    if refinement.relaxed:
        labels = refinement.model.round(refinement.relaxed.point).labels
        yield from _solve_with(context, labels, share / 2)
        yield from _solve_within(context, refinement.support(), share)


def _solve_pairwise(context: StageContext, domains: Domains, share: float) -> Findings:
    goal, tuning, clock = context.goal, context.parameters, context.clock
    if goal.name == "time" and clock.left >= LEAST_SECONDS_TO_COMPILE:
        for labels in pairwise_labels(
            goal.best, domains, context.incumbent.budget_bytes, tuning.exposed_shares,
            clock.share(share), context.workers,
        ):  # fmt: skip
            yield from _solve_with(context, labels, tuning.pairwise_rounding_share)


def _solve_with(context: StageContext, labels: tuple[int, ...], share: float) -> Findings:
    if Layouts(context.space, labels).is_legal:
        yield from _solve_within(context, [[label] for label in labels], share)


def _solve_within(context: StageContext, domains: Domains, share: float) -> Findings:
    if domains not in context.incumbent.searched:
        yield Searched(domains)
        yield from _solve(context, context.subspaces.within(domains), share)
