"""Ranks the set-ups of a search, gives the gap over all of them, and says why each one lost."""

import math
import warnings
from collections.abc import Sequence

from meshplan.schemas.studies import Setup, SetupSearch
from meshplan.schemas.summary import TimeSplit
from meshplan.schemas.units import format_bytes, format_seconds
from meshplan.solver.engines import ROUNDING, UnsoundBoundWarning
from meshplan.solver.studies.study import StudyAttempt

_PARTS = {
    "compute_s": "computing on its busiest device",
    "recompute_s": "recomputing",
    "communication_s": "in collectives that nothing hides",
    "optimizer_s": "in the optimizer's phase",
    "bubble_s": "in the pipeline's bubble",
}
assert _PARTS.keys() == TimeSplit.model_fields.keys()


def concluded(
    global_batch: int,
    setups: Sequence[Setup],
    attempts: Sequence[StudyAttempt],
    other_bound_s: float = math.inf,
) -> SetupSearch:
    """The search with these set-ups. `other_bound_s` holds for all that their summaries omit."""
    ended = not any(attempt.is_open for attempt in attempts)
    ranked = sorted(setups, key=lambda s: (time_s(s), s.estimate_s or math.inf, s.bound_s))
    best = ranked[0] if ranked and ranked[0].step_time_s is not None else None
    best_s = time_s(best) if best else math.inf

    def settled(setup: Setup) -> Setup:
        if setup.state == "waiting" and (ended or setup.bound_s >= best_s):
            state = "slower" if setup.bound_s >= best_s else "untried"
            setup = setup.model_copy(update={"state": state})
        return setup.model_copy(update={"verdict": _verdict(setup, best)})

    bound_s = min([best_s, other_bound_s, *map(_bound_s, setups)])
    if any(refutation(s.bound_s, time_s(s)) for s in setups):
        bound_s = 0.0  # The others' bounds come from the same formula.
    return SetupSearch(
        global_batch=global_batch,
        ended=ended,
        setups=tuple(map(settled, ranked)),
        lower_bound_s=bound_s if best else None,
        gap=1 - bound_s / best_s if best and best_s else None,
        jobs=tuple(sorted({attempt.job_id for attempt in attempts if attempt.job_id})),
    )


def refutation(bound_s: float, plan_s: float) -> str | None:
    """Warns of a bound that is above a plan which it covers, and returns that warning."""
    if bound_s <= plan_s * (1 + ROUNDING):
        return None
    text = (
        f"A bound of {bound_s:.9g} s was above a real plan's {plan_s:.9g} s, so the set-up's bound "
        "was discarded. This is a fault in meshplan; please report it. The plan itself is verified."
    )
    warnings.warn(text, UnsoundBoundWarning, stacklevel=1)
    return text


def time_s(setup: Setup) -> float:
    return math.inf if setup.step_time_s is None else setup.step_time_s


def _bound_s(setup: Setup) -> float:
    summary = setup.summary
    if setup.state == "too_large" or (summary and summary.status == "infeasible"):
        return math.inf
    return max(setup.bound_s, (summary and summary.lower_bound_s) or 0.0)


def _verdict(setup: Setup, best: Setup | None) -> str:
    summary, won = setup.summary, best and best.summary
    if setup is best:
        return "best"
    if setup.state == "too_large":
        return setup.verdict or "cannot fit, however it is sharded"
    if setup.state == "slower":
        return f"takes at least {format_seconds(setup.bound_s)}"
    if setup.state == "untried" and setup.estimate_s:
        return f"not solved; estimated at {format_seconds(setup.estimate_s)}"
    if summary is None:
        return "not solved" if setup.state == "untried" else setup.state
    if summary.step_time_s is None:
        cause = "does not fit" if summary.status == "infeasible" else "no plan was found that fits"
        least_bytes = summary.min_memory_bytes
        return cause + (
            f"; needs {format_bytes(least_bytes, round_up=True)}" if least_bytes else ""
        )
    if not (won and won.step_time_s):
        return "as fast"
    longer = f"takes {summary.step_time_s / won.step_time_s - 1:.1%} longer"
    if not (summary.time and won.time):
        return longer
    more_s, part = max((getattr(summary.time, p) - getattr(won.time, p), p) for p in _PARTS)
    return f"{longer}: {format_seconds(more_s)} more {_PARTS[part]}" if more_s > 0 else longer
