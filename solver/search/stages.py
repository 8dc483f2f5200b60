"""The list of the search's stages, in the order in which they run.

To add one, write a function from a `StageContext` to findings, give it its share of the time in
`Parameters`, and list it here.
"""

from collections.abc import Iterable, Iterator

from meshplan.solver.engines import OPTIMAL_GAP
from meshplan.solver.search import heuristic_stages, model_stages
from meshplan.solver.search.context import SearchStage, StageContext
from meshplan.solver.search.model_steps import present_gap

FIRST_STAGES: tuple[SearchStage, ...] = (
    heuristic_stages.standing_bound,
    heuristic_stages.recipes,
    heuristic_stages.warm_start,
    heuristic_stages.any_layouts,
    heuristic_stages.compute_bound,
    heuristic_stages.partial_recipes,
    heuristic_stages.segments,
)
"""These run however late it is, so that there is always an answer."""

DEEP_STAGES: tuple[SearchStage, ...] = (
    heuristic_stages.other_order,
    heuristic_stages.nested_checkpoints,
)
"""These look beyond the joint model, if nothing fits yet or the objective is memory."""

MODEL_STAGES: tuple[SearchStage, ...] = (
    model_stages.first_cut,
    model_stages.local_recomputes,
    model_stages.axis_by_axis,
    model_stages.relaxation,
    model_stages.neighbourhoods,
    model_stages.pairwise_layouts,
    model_stages.core_layouts,
    model_stages.branch_and_cut,
    model_stages.recomputes_per_block,
    model_stages.aggregated_model,
    model_stages.all_recomputes,
    model_stages.exact_model,
)
"""These run for memory in that same case, and then for time, until the goal or the limit is met."""

STAGE_NAMES = tuple(stage.__name__ for stage in (*FIRST_STAGES, *DEEP_STAGES, *MODEL_STAGES))


def while_promising(stages: Iterable[SearchStage], context: StageContext) -> Iterator[SearchStage]:
    """The stages, until time is up, the goal is met, or a small gap has stopped closing."""
    tuning, clock = context.parameters, context.clock
    patience, gap = clock, 1.0
    for stage in stages:
        if (latest := present_gap(context)) < gap - OPTIMAL_GAP:
            patience, gap = clock.lasting(tuning.patience_share * clock.limit), latest
        is_settled = context.goal.name == "time" and gap < tuning.settled_gap and patience.is_up
        if is_settled or not context.is_open:
            return
        yield stage
