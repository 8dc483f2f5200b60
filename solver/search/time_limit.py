"""What a time limit allows, judged before a graph is analysed. This needs no extra."""

import math

from meshplan.schemas.graph import Graph
from meshplan.schemas.request import Request
from meshplan.schemas.summary import Summary
from meshplan.solver.engines.clock import Clock

# Analysing a graph, pricing one recipe, and writing and verifying its plan.
FIRST_PLAN_S_PER_OP = 9e-5
# A plan this much late is worth more than no plan on time.
PARDONED_S = 0.5


def clock_for(request: Request, spent_s: float) -> Clock:
    """The clock of a solve, of whose time limit `spent_s` have already gone."""
    seconds = max(request.time_limit_s, spent_s + min(request.time_limit_s, PARDONED_S))
    return Clock.start(seconds, request.options.work_limit, spent_s)


def first_plan_s(graph: Graph) -> float:
    """About how long the quickest answer for a graph takes."""
    return FIRST_PLAN_S_PER_OP * len(graph.ops)


def too_late(graph: Graph, request: Request, spent_s: float) -> Summary | None:
    """The answer `unknown`, if not even one recipe can be planned in the time that is left."""
    if first_plan_s(graph) <= max(request.time_limit_s - spent_s, 0.0) + PARDONED_S:
        return None
    needed_s = math.ceil(spent_s + first_plan_s(graph)) + 1
    return Summary(
        graph_hash=request.graph_hash,
        request=request,
        status="unknown",
        memory_budget_bytes=request.memory_budget_bytes,
        warnings=(f"A graph of {len(graph.ops):,} ops needs a time limit of about {needed_s} s.",),
        solve_time_s=spent_s,
    )
