"""Warm starts: a solve that began from a stored plan never answers with a worse one."""

from meshplan.schemas.document import decode_json
from meshplan.schemas.errors import InvalidPlanError
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Answer, Choices, Plan
from meshplan.schemas.summary import Summary
from meshplan.service.db.cache import cost_of
from meshplan.simulator import verify
from meshplan.solver.process.child import WarmStart


class StoredPlan:
    """A stored plan for a like request. It is validated whole only if it is to be the answer."""

    def __init__(self, content: bytes) -> None:
        self.content, parts = content, decode_json(content)
        self.cost = cost_of(Summary.parse(parts["summary"]))
        self.start = WarmStart(choices=parts.get("choices", Choices()), cost=self.cost)


def no_worse_than(stored: StoredPlan, answer: Answer, graph_json: bytes) -> Answer:
    """The answer, or the warm start if the solver was cut short of it or could not use it."""
    if answer.found is not None and cost_of(answer.summary) <= stored.cost:
        return answer
    start = Plan.from_bytes(stored.content)
    plan = start.with_summary(_restated(start.summary, answer.summary))
    try:
        verify(Graph.from_bytes(graph_json), plan)
    except InvalidPlanError:
        return answer
    return Answer(plan.summary, plan)


def _restated(old: Summary, new: Summary) -> Summary:
    """The old plan's figures under the new request, with the best bound that holds for it."""
    budget_bytes, time_s = new.memory_budget_bytes, old.step_time_s or 0.0
    # More memory may allow a faster plan, so a bound carries only to a budget that is no larger.
    bounds = [
        new.lower_bound_s,
        old.lower_bound_s if budget_bytes <= old.memory_budget_bytes else 0,
    ]
    bound_s = max((bound for bound in bounds if bound and bound <= time_s), default=0.0)
    is_optimal = new.status == "optimal" and (new.lower_bound_s or 0.0) <= time_s
    baselines = new.baselines or tuple(
        baseline.model_copy(update={"fits": baseline.peak_bytes <= budget_bytes})
        for baseline in old.baselines
    )
    return old.model_copy(
        update={
            "request": new.request,
            "memory_budget_bytes": budget_bytes,
            "status": "optimal" if is_optimal else "feasible",
            "lower_bound_s": bound_s,
            "gap": 1 - bound_s / time_s if time_s else 0.0,
            "baselines": baselines,
            "warnings": (*new.warnings, "The solve found nothing better than this stored plan."),
            "interrupted": new.interrupted,
            "solve_time_s": new.solve_time_s,
        }
    )
