"""How a solve ended, wherever it ran."""

from dataclasses import dataclass

from meshplan.schemas.errors import NoPlanError
from meshplan.schemas.plan import Plan
from meshplan.schemas.summary import Summary
from meshplan.schemas.units import format_bytes


@dataclass(frozen=True)
class Answer:
    summary: Summary
    plan: Plan | None

    def require_plan(self) -> Plan:
        if self.plan is None:
            raise NoPlanError(explain_no_plan(self.summary), self.summary)
        return self.plan


def explain_no_plan(summary: Summary) -> str:
    """Why a summary has no plan, and what to change."""
    budget = format_bytes(summary.memory_budget_bytes)
    if summary.status == "infeasible":
        recipe = summary.request.options.recipe
        cause = f"The recipe {recipe} does not fit" if recipe else "The step does not fit"
        cause += f" in {budget} per device."
        cure = "Raise the budget, add devices or use a smaller batch."
    else:
        cause = f"No plan within {budget} per device was found in time, though one may exist."
        cure = "Raise the time limit or the budget."
    if summary.min_memory_bytes is None:
        return f"{cause} {cure}"
    least = format_bytes(summary.min_memory_bytes, round_up=True)
    proof = "nothing fits in 1% less" if summary.min_memory_proved else "less may be possible"
    return f"{cause} It fits in {least} ({proof}). {cure}"
