"""The stages that find schedules without solving the joint model."""

from collections.abc import Iterator

from meshplan.schemas.errors import InputError
from meshplan.schemas.layout import parse_layout
from meshplan.solver.engines.cpsat import Effort
from meshplan.solver.heuristics.checkpoints import earliest_checkpointed, segmented
from meshplan.solver.heuristics.fastest import fastest_layouts
from meshplan.solver.heuristics.nested import nest
from meshplan.solver.heuristics.recipes import PricedRecipe, priced_recipes
from meshplan.solver.heuristics.reorder import leaner_order
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.search.context import Findings, StageContext
from meshplan.solver.search.incumbent import MemoryBound, OtherOrder, TimeBound
from meshplan.solver.space.space import Decisions


def recipes(context: StageContext) -> Iterator[PricedRecipe]:
    """The usual ways to train, so that no answer is slower than one of them that fits."""
    yield from priced_recipes(context.space, context.clock, lambda: _layout_effort(context))


def warm_start(context: StageContext) -> Findings:
    """An earlier plan's choices, if they are a point of this space."""
    space, choices = context.space, context.start
    if choices is None or len(choices.labels) != len(space.groups):
        return
    if not all(0 <= choices.labels[group.index] < len(group.labels) for group in space.groups):
        return
    names = set(choices.recomputed)
    recomputed = (node for node in space.flow.nodes if node.op and node.op.name in names)
    buffers = {buffer.tensor.name: buffer for buffer in reversed(space.buffers)}
    repeated = (
        (buffer, parse_layout(copy.layout, buffer.tensor.shape))
        for copy in choices.repeated
        if (buffer := buffers.get(copy.tensor))
    )
    if (layouts := Layouts(space, choices.labels)).is_legal:
        offloaded = frozenset(filter(None, map(buffers.get, choices.offloaded)))
        decisions = Decisions(choices.labels, frozenset(recomputed), frozenset(repeated), offloaded)
        yield Schedule(space, decisions, layouts)


def any_layouts(context: StageContext) -> Findings:
    """A first schedule where no recipe applies: all ranks do all the work, if pins allow."""
    if context.incumbent.leanest:
        return
    space, domains = context.space, context.subspaces.exact.domains
    first = Layouts(space, (0,) * len(domains))
    if first.is_legal:
        layouts = first
    elif fastest := fastest_layouts(space, domains, _layout_effort(context)):
        layouts = fastest.layouts
    else:
        raise InputError(
            "No layouts were found that obey the pins with the collectives that the runtime has. "
            "Remove a layout pin, or allow more collectives."
        )
    yield Schedule(space, Decisions(layouts.labels), layouts)


def compute_bound(context: StageContext) -> Findings:
    """The first bound: every op at its fastest, with no traffic and no recompute."""
    yield TimeBound(context.space.least_compute_s())


def standing_bound(context: StageContext) -> Findings:
    """The first bound on memory, which holds in any order and under any checkpoints."""
    yield MemoryBound(context.space.least_standing_bytes)


def partial_recipes(context: StageContext) -> Findings:
    """The fastest recipes, with only as much checkpointed as the budget needs."""
    known, tuning = context.incumbent, context.parameters
    if len(context.space.flow.nodes) > tuning.most_nodes_to_bisect:
        return
    plain = [recipe.schedule for recipe in known.recipes if recipe.baseline.name.endswith("/none")]
    for schedule in sorted(plain, key=lambda each: each.time_s)[: tuning.partial_recipes]:
        yield from earliest_checkpointed(
            schedule, known.budget_bytes, lambda: context.incumbent.time_s, context.clock
        )
        yield from context.repaired(schedule)


def segments(context: StageContext) -> Findings:
    """The leanest layouts with the forward pass cut into segments, where blocks will not do."""
    known, tuning, goal_bytes = context.incumbent, context.parameters, _goal_bytes(context)
    if known.leanest and not (goal_bytes and known.fastest and context.subspaces.has_blocks):
        yield from segmented(
            context.space, known.leanest.layouts, goal_bytes, tuning.segment_lengths,
            tuning.segment_patience, context.clock,
        )  # fmt: skip


def other_order(context: StageContext) -> Findings:
    """An order of the ops that frees memory earlier, for a second search."""
    space, work = context.space, context.parameters.reordering_work
    may_reorder = space.request.options.deep and not space.is_reordered
    if may_reorder and (order := leaner_order(space.graph, context.clock.left, work)):
        yield OtherOrder(order)


def nested_checkpoints(context: StageContext) -> Findings:
    """A schedule in which ops run many times, for budgets that one recompute cannot meet."""
    known, goal_bytes = context.incumbent, _goal_bytes(context)
    # On layouts that a search found, one run's luck could undercut another's proved minimum.
    fixed = [recipe.schedule for recipe in known.recipes] or [known.leanest_of_all]
    by_peak = {s.layouts.labels: s.layouts for s in sorted(fixed, key=lambda s: s.needed_bytes)}
    tried = list(by_peak.values())[: context.parameters.nested_recipes]
    found = [nest(context.space, layouts, goal_bytes, context.clock) for layouts in tried]
    if any(found):
        yield min(filter(None, found), key=lambda s: (max(s.needed_bytes, goal_bytes), s.time_s))


def _goal_bytes(context: StageContext) -> int:
    """The peak that is low enough."""
    is_for_time = context.space.request.options.objective == "time"
    return context.incumbent.budget_bytes if is_for_time else 0


def _layout_effort(context: StageContext) -> Effort:
    tuning, clock = context.parameters, context.clock
    if context.space.request.runtime.has_own_layers:  # No later stage would improve its layouts.
        return context.effort(clock)
    amount = min(tuning.recipe_share * clock.left, tuning.most_recipe_s)
    return context.effort(clock.lasting(max(amount, tuning.least_recipe_s)))
