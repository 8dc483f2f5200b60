"""Results made without a solver, for tests of what is done with them."""

from meshplan.schemas.plan import Plan
from meshplan.schemas.summary import Summary


def canned_summary(request, status, **figures):
    return Summary(
        graph_hash=request.graph_hash,
        request=request,
        status=status,
        memory_budget_bytes=request.memory_budget_bytes,
        **figures,
    )


def canned_plan(request, status="feasible", step_time_s=1.0, peak_bytes=1, **figures):
    summary = canned_summary(
        request, status, step_time_s=step_time_s, peak_bytes=peak_bytes, **figures
    )
    plan = Plan(summary=summary, tensors={}, values=(), given={}, phases=(), memory_bytes=())
    return plan.with_summary(summary)
