"""The largest batch or the longest sequence that fits.

Sizes are tried from a ladder of round numbers, until one has a plan and the next has none. A
refusal says how much memory would do, and what part of that is fixed, so most guesses land close.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import takewhile
from typing import Literal, NamedTuple

from meshplan.schemas.graph import Graph
from meshplan.schemas.studies import Largest, Setup, SetupRequest, SetupSearch
from meshplan.schemas.summary import Summary
from meshplan.simulator.resolve import resolve_job_request
from meshplan.solver.search.time_limit import first_plan_s
from meshplan.solver.studies.meshes import on_mesh
from meshplan.solver.studies.pipelines.candidates import divisors
from meshplan.solver.studies.rebatch import batch_of
from meshplan.solver.studies.study import Study, StudyAttempt, Trial
from meshplan.solver.studies.verdicts import concluded

MOST_CHECKS = 24
MOST_ROWS = 2**24
# Neighbours on a ladder differ by one unit, or by at most 1 in 64 for rows and 1 in 16 for tokens.
BATCH_BITS, LENGTH_BITS = 7, 5
# Without a time limit, a check has so many seconds, and the time of so many first plans.
LEAST_CHECK_S, FIRST_PLANS_PER_CHECK = 4.0, 3
BLIND_FACTOR = 4
_FIXED = ("reserve", "parameters", "gradients", "optimizer_state")


class Check(NamedTuple):
    """What came of one size. It has no summary if it failed, or was ruled out without a solve."""

    size: int
    summary: Summary | None
    is_proved: bool = False

    @property
    def fits(self) -> bool:
        return bool(self.summary and self.summary.step_time_s is not None)


class Ladder:
    """The sizes to choose from, and which to try next. It assumes that a smaller one also fits."""

    def __init__(self, unit: int, most: int, bits: int, smaller: Sequence[int] = ()) -> None:
        shifts = range((most // unit).bit_length())
        rungs = {unit * digits << shift for shift in shifts for digits in range(1, 2**bits)}
        self.sizes = sorted(size for size in {*smaller, *rungs, most} if size <= most)

    def next_size(self, checks: Sequence[Check], first: int) -> int | None:
        """None once the largest that fits has a neighbour that does not."""
        fit, refusal = _bracket(checks)
        low = self._place(fit.size) if fit else -1
        high = self._place(refusal.size) if refusal else len(self.sizes)
        if high - low == 1 or len(checks) >= MOST_CHECKS:
            return None
        if not checks:
            return self.sizes[max(0, self._place(first))]
        middle, guess = (low + high) // 2, _guess(fit, refusal)
        place = middle if guess is None else self._place(guess)
        # Guesses that keep falling on one side are off, so the steps away from it double.
        last = checks[-1].fits
        streak = len(list(takewhile(lambda check: check.fits == last, reversed(checks))))
        stride = 2 ** max(0, streak - 2)
        place = (
            max(place, min(low + stride, middle))
            if last
            else min(place, max(high - stride, middle))
        )
        return self.sizes[min(max(place, low + 1), high - 1)]

    def _place(self, size: float) -> int:
        return bisect_right(self.sizes, size) - 1


def _bracket(checks: Sequence[Check]) -> tuple[Check | None, Check | None]:
    """The largest that fits, and the smallest beyond it."""
    fit = max((check for check in checks if check.fits), key=_size, default=None)
    beyond = (check for check in checks if fit is None or check.size > fit.size)
    return fit, min(beyond, key=_size, default=None)


def _size(check: Check) -> int:
    return check.size


def _guess(fit: Check | None, refusal: Check | None) -> float | None:
    if refusal is None:
        assert fit and fit.summary
        leanest = min((recipe.peak_bytes for recipe in fit.summary.baselines), default=None)
        # Plans get far below a recipe's memory, and only a refusal tells how far.
        return 2 * max(fit.size, _size_at_budget(fit, leanest) or 0.0)
    size = _size_at_budget(refusal, refusal.summary.min_memory_bytes if refusal.summary else None)
    return refusal.size / BLIND_FACTOR if size is None and fit is None else size


def _size_at_budget(check: Check, needed_bytes: int | None) -> float | None:
    """The size that fills the budget, if all but the model's state grows in proportion."""
    if not (check.summary and check.summary.peak and needed_bytes):
        return None
    fixed_bytes = sum(
        size for kind, size in check.summary.peak.bytes_by_kind.items() if kind in _FIXED
    )
    if needed_bytes <= fixed_bytes:
        return None
    room_bytes = check.summary.memory_budget_bytes - fixed_bytes
    return check.size * room_bytes / (needed_bytes - fixed_bytes)


def largest_of(
    kind: Literal["batch", "seq"],
    checks: Sequence[Check],
    ceiling: Literal["model", "asked"] | None,
) -> Largest:
    """`ceiling` is what the top of the ladder stands for; None if there is more to try."""
    fit, refusal = _bracket(checks)
    return Largest(
        kind=kind,
        size=fit.size if fit else None,
        limit="memory" if refusal and ceiling else ceiling,
        refused=refusal.size if refusal else None,
        is_proved=bool(refusal and refusal.is_proved),
    )


def check_s(graph: Graph) -> float:
    """The default time limit of a check."""
    return round(LEAST_CHECK_S + FIRST_PLANS_PER_CHECK * first_plan_s(graph), 1)


class LargestBatchStudy(Study[SetupSearch]):
    """One solve at a time, each of the whole step in one pass, on the mesh or degrees asked for."""

    remembers_unknown = True

    def __init__(self, graph: Graph, asked: SetupRequest) -> None:
        limit = {"time_limit_s": asked.time_limit_s or check_s(graph)}
        self._request = request = resolve_job_request(asked.model_copy(update=limit))
        self._passes = graph.passes * request.options.passes
        count, degrees = request.devices.count, request.options.degrees
        self._ranks = ranks = degrees.data_ranks(count) if degrees else count
        may_share_rows = not (degrees or request.recipes or request.options.inputs == "local")
        most = max(1, (asked.global_batch or MOST_ROWS) // self._passes)
        most -= most % ranks if most > ranks else 0
        self._ladder = Ladder(ranks, most, BATCH_BITS, divisors(ranks) if may_share_rows else ())
        self._first = max(ranks, batch_of(graph))

    def due(self, attempts: Sequence[StudyAttempt]) -> list[Trial]:
        if any(attempt.is_open or attempt.error for attempt in attempts):
            return []
        rows = self._ladder.next_size(list(map(_checked, attempts)), self._first)
        return [] if rows is None else [Trial(self._request, rows)]

    def result(self, attempts: Sequence[StudyAttempt]) -> SetupSearch:
        """Lists the largest that fits, or else the smallest tried; and any open or failed."""
        solved = {attempt.trial.batch: attempt for attempt in attempts if attempt.summary}
        checks = list(map(_checked, solved.values()))
        found = next(filter(None, _bracket(checks)), None)
        listed = [solved[found.size]] if found else []
        listed += [attempt for attempt in attempts if attempt.summary is None]
        rows = found.size if found else self._first
        search = concluded(rows * self._passes, list(map(self._setup, listed)), attempts)
        in_rows = [check._replace(size=check.size * self._passes) for check in checks]
        is_over = self._ladder.next_size(checks, self._first) is None
        largest = largest_of("batch", in_rows, "asked" if is_over else None)
        return search.model_copy(update={"largest": largest})

    def plans_to_keep(self, attempts: Sequence[StudyAttempt]) -> list[str | None]:
        fit, _ = _bracket([_checked(attempt) for attempt in attempts if attempt.summary])
        return [fit.summary.plan_id] if fit and fit.summary else []

    def _setup(self, attempt: StudyAttempt) -> Setup:
        rows, degrees = attempt.trial.batch or 1, self._request.options.degrees
        setup = Setup(
            mesh=(),
            batch=rows,
            accumulate=1,
            bound_s=0.0,
            state="solved" if attempt.summary else "failed" if attempt.error else "solving",
            job_id=attempt.job_id,
            summary=attempt.summary,
            error=attempt.error and str(attempt.error),
        )
        setup = on_mesh(setup, self._request.mesh)
        if degrees is None:
            return setup
        named = degrees.model_copy(update={"pp": 1, "vpp": 1})
        return setup.model_copy(update={"degrees": named, "micro_batch": rows // self._ranks})


def _checked(attempt: StudyAttempt) -> Check:
    summary = attempt.summary
    return Check(
        attempt.trial.batch or 1, summary, bool(summary and summary.status == "infeasible")
    )
