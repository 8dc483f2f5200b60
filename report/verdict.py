"""What a summary comes to in plain words: its outcome, its limit, and how the recipes compare."""

from typing import NamedTuple

from meshplan.schemas.request import SHARDING_RECIPES, Request
from meshplan.schemas.summary import Baseline, Summary, other_warnings
from meshplan.schemas.units import format_bytes

# A budget of so many devices' memory stands for none, as in a frontier's first solve.
NO_LIMIT = 100
OUTCOMES = {
    "optimal": "Best plan found",
    "feasible": "Plan found",
    "infeasible": "Does not fit",
    "unknown": "No plan in time",
}


class Verdict(NamedTuple):
    """A plan against the memory that it really has to fit."""

    limit_bytes: int
    fit: str
    fits: bool
    recipes: list[Baseline]
    """Each `fits` if it needs no more than the plan was allowed."""
    within: str
    """That allowance, in words."""
    warnings: list[str]
    """Without that of a budget beyond the device's memory, since `fit` says what fits."""


def has_limit(request: Request) -> bool:
    return request.memory_budget_bytes < NO_LIMIT * request.devices.memory_bytes


def budget_words(request: Request) -> str:
    if request.options.objective == "memory":
        return "least memory"
    return format_bytes(request.memory_budget_bytes) if has_limit(request) else "no limit"


def outcome_words(summary: Summary) -> str:
    return OUTCOMES[summary.status] + ", cut short" * summary.interrupted


def verdict_on(summary: Summary) -> Verdict:
    request, needed_bytes = summary.request, summary.needed_bytes
    device_bytes, budget_bytes = request.devices.memory_bytes, summary.memory_budget_bytes
    limit_bytes = min(budget_bytes, device_bytes)
    fits = needed_bytes <= limit_bytes
    limit = "the device's " * (budget_bytes > device_bytes) + format_bytes(limit_bytes)
    allowed_bytes, within = budget_bytes, f"in {format_bytes(budget_bytes)}"
    if request.options.objective == "memory":
        allowed_bytes, within = needed_bytes, "in as little memory"
    elif not has_limit(request):
        allowed_bytes = max(needed_bytes, device_bytes)
        within = f"in {format_bytes(allowed_bytes)}"
    recipes = [
        each.model_copy(update={"fits": each.fits and each.peak_bytes <= allowed_bytes})
        for each in summary.baselines
    ]
    fit = f"fits in {limit}" if fits else f"is more than {limit}"
    return Verdict(limit_bytes, fit, fits, recipes, within, other_warnings(summary))


def missing_recipes(request: Request, recipes: list[Baseline]) -> dict[str, list[str]]:
    """The ways of sharding that have no row, by the reason for that."""
    listed = {recipe.name.partition("/")[0] for recipe in recipes}
    found: dict[str, list[str]] = {}
    for name in (name for name in SHARDING_RECIPES if name not in listed):
        found.setdefault(_why_missing(name, request), []).append(name)
    return found


def _why_missing(name: str, request: Request) -> str:
    runnable = {recipe.partition("/")[0] for recipe in request.recipes}
    if not request.mesh and name != "ddp":
        return "one device has nothing to shard over"
    if request.runtime.has_own_layers and runnable and name not in runnable:
        fixed = request.options.recipe
        return f"only {fixed} was asked for" if fixed else f"{request.options.runtime} lacks it"
    if name == "hsdp" and len(request.mesh) < 2:
        return "on a mesh of one axis it is fsdp"
    if name == "fsdp+tp" and request.roles:
        return "the degrees already fix tensor parallelism"
    if name == "zero1" and not request.options.may_shard_state:
        return "the options do not let the optimizer's state be sharded alone"
    if name == "zero1" and request.options.passes == 1:
        return "with one pass per step zero2 is no slower"
    return "the batch or the model does not split that way, or no time was left to price it"
