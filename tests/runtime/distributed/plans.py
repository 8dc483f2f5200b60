"""Plans for four ranks that need no search: a recipe's, or one of choices made at random."""

import math
import random

from meshplan.schemas.plan import Start
from meshplan.schemas.request import Options
from meshplan.schemas.summary import Summary
from meshplan.simulator.resolve import resolve_request
from meshplan.simulator.verifier.replay import replay
from meshplan.solver import solve
from meshplan.solver.emit.plan import draft_plan
from meshplan.solver.space.space import Space
from tests.solver.model.test_model import random_schedule

KINDS = {"all_gather", "reduce_scatter", "all_reduce", "all_to_all", "slice", "mask"}


def request_for(graph, mesh, **options):
    return resolve_request(
        graph.hash, f"cpu:{math.prod(mesh)}", None, 20, Options(mesh=mesh, **options)
    )


def recipe_plan(graph, mesh, recipe, **options):
    return solve(graph, request_for(graph, mesh, recipe=recipe, **options)).plan


def random_plans(graph, mesh, seeds, **options):
    request = request_for(graph, mesh, **options)
    space = Space(graph, request)
    summary = Summary(
        graph_hash=graph.hash,
        request=request,
        status="feasible",
        memory_budget_bytes=request.memory_budget_bytes,
    )
    for seed in seeds:
        plan = draft_plan(random_schedule(space, random.Random(seed)), summary)
        found = replay(graph, plan)
        figures = {
            "peak_bytes": found.peak_bytes,
            "step_time_s": found.step_time_s,
            "peak": found.peak,
            "arena_peak_bytes": found.arena_peak_bytes,
        }
        yield plan.model_copy(
            update={
                "summary": summary.model_copy(update=figures),
                "memory_bytes": found.memory_bytes,
            }
        )


def plan_of(graph, mesh, recipe_or_seed, **options):
    if isinstance(recipe_or_seed, str):
        return recipe_plan(graph, mesh, recipe_or_seed, **options)
    return next(random_plans(graph, mesh, [recipe_or_seed], **options))


def starts(plan):
    return [step for phase in plan.phases for step in phase.steps if isinstance(step, Start)]


def kinds_in(plan):
    return {collective.kind for start in starts(plan) for collective in start.collectives}
