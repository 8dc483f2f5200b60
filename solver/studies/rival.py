"""What meshplan's own runtime would make of the set-up that won for another framework."""

from collections.abc import Callable
from dataclasses import replace

from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.runtime import OWN_RUNTIME
from meshplan.schemas.studies import SetupAnswer, SetupRequest
from meshplan.schemas.summary import OwnRuntime

# Each solve has so many seconds, or so many for each op of a stage. It is an aside, and its first
# plans are within a few percent of the best.
LEAST_SOLVE_S, SOLVE_S_PER_OP = 2.0, 4e-4


def beside_own_runtime(
    found: SetupAnswer,
    captured: Graph,
    asked: SetupRequest,
    search: Callable[[Graph, SetupRequest], SetupAnswer],
) -> SetupAnswer:
    """The answer with `own_runtime` in its summary, if a short search finds a plan for that.

    Args:
        found: The answer to `asked`.
        captured: The graph before it was restated.
        asked: The search for the other framework.
        search: Runs a search, here or on a service.
    """
    best, plan = found.search.best, found.plan
    is_restated = captured.capture and captured.capture.restated
    if not (best and plan and plan.request.runtime.is_framework) or is_restated:
        return found
    fused, degrees = plan.request.options.fused, best.degrees
    options: dict[str, object] = {"runtime": OWN_RUNTIME, "recipe": None, "fused": fused}
    ops = len(captured.ops) // ((degrees.pp or 1) * (degrees.vpp or 1))
    limit_s = round(max(LEAST_SOLVE_S, SOLVE_S_PER_OP * ops), 1)
    changes: dict[str, object] = {
        "graph": captured,
        "global_batch": best.batch * best.accumulate * captured.passes,
        "time_limit_s": min(limit_s, asked.time_limit_s or limit_s),
        "max_solves": 1,
    }
    if best.recipe:
        options["degrees"] = degrees
        changes |= {"micro_batch": best.micro_batch, "schedule": best.schedule}
    else:
        options["mesh"] = best.mesh
    changes["options"] = asked.options.model_copy(update=options)
    # What else was asked, such as the largest batch, is answered already.
    kept = {name: getattr(asked, name) for name in ("devices", "memory")}
    try:
        rival = search(captured, SetupRequest.parse(kept | changes)).plan
    except InputError:
        return found
    if rival is None:
        return found
    time_s, peak_bytes = rival.summary.step_time_s or 0.0, rival.summary.peak_bytes or 0
    own = OwnRuntime(step_time_s=time_s, peak_bytes=peak_bytes, is_compiled=fused)
    plan = plan.with_summary(plan.summary.model_copy(update={"own_runtime": own}))
    return replace(found, search=found.search.with_best(plan.summary), plan=plan)
