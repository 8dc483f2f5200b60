"""Solves one pipelined set-up: with which cuts, and what those prove of the others.

If the offered cuts do not fit, blocks move off the ranks that are in the way. That is a guess, so a
set-up is `infeasible` only once every cut has been refused.
"""

import math
from functools import cached_property
from typing import NamedTuple

from meshplan.schemas.errors import MeshplanError
from meshplan.schemas.summary import Summary
from meshplan.solver.engines import ROUNDING
from meshplan.solver.studies.pipelines import assembly
from meshplan.solver.studies.pipelines.assembly import Cuts
from meshplan.solver.studies.pipelines.candidates import Candidate
from meshplan.solver.studies.pipelines.cuts import (
    cuts_within,
    every_cut,
    offered_cuts,
    pieces_by_rank,
)
from meshplan.solver.studies.pipelines.estimates import Estimates
from meshplan.solver.studies.pipelines.sharing import Shared, Sharing
from meshplan.solver.studies.pipelines.solves import Solves
from meshplan.solver.studies.study import with_options

MOST_RECUTS = 4


class Result(NamedTuple):
    """How the solves of a set-up ended. A pipeline with a plan has its cuts and their stages.

    The summary speaks of the cuts that were tried, and `untried_bound_s` of all others.
    """

    summary: Summary | None
    error: MeshplanError | None = None
    cuts: Cuts = ()
    stages: tuple[Summary, ...] = ()
    untried_bound_s: float = math.inf

    @property
    def time_s(self) -> float:
        time_s = self.summary.step_time_s if self.summary else None
        return math.inf if time_s is None else time_s

    @property
    def is_refused(self) -> bool:
        return self.summary is not None and self.summary.status == "infeasible"


class Effort(NamedTuple):
    """The levels of a polish, and the solves' seconds after which no repair or other cut begins."""

    levels: int
    repairing_s: float
    recutting_s: float


class Settling:
    """The cuts of one set-up. Its caches hold only what follows from their keys."""

    def __init__(self, estimates: Estimates, candidate: Candidate, step_rows: int) -> None:
        self._estimates, self._candidate, self._step_rows = estimates, candidate, step_rows
        self._sharings: dict[Cuts, Sharing] = {}
        self._recuts: dict[frozenset[tuple[int, int]], Cuts | None] = {}
        self._summaries: dict[tuple[object, ...], Summary] = {}

    @cached_property
    def offered(self) -> list[tuple[float, Cuts]]:
        return offered_cuts(self._estimates, self._candidate)

    def settle(self, solves: Solves, best_s: float, effort: Effort) -> Result:
        """Solves with each cut that may beat both `best_s` and the others."""
        estimates, candidate = self._estimates, self._candidate
        found, bounds, caps = list[Result](), dict[Cuts, float](), dict[int, int]()
        due, spent_s = [cuts for _, cuts in self.offered], 0.0
        while due:
            cuts = due.pop(0)
            bounds[cuts] = estimates.bound_s(candidate, cuts)
            # A polish must find again the plan that is `best_s`, whatever the cuts on its way.
            is_recut = len(bounds) > len(self.offered)
            limit_s = math.inf if is_recut and effort.levels else best_s * (1 + ROUNDING)
            if found and (bounds[cuts] > limit_s or bounds[cuts] >= min(r.time_s for r in found)):
                continue
            if cuts not in self._sharings:
                self._sharings[cuts] = Sharing(estimates, candidate, cuts)
            shared = self._sharings[cuts].solve(solves, effort.levels, effort.repairing_s)
            result, bounds[cuts] = self._result(cuts, shared, bounds[cuts])
            found.append(result)
            spent_s += shared.spent_s
            may_recut = len(self.offered) == 1 and len(found) <= MOST_RECUTS
            if shared.overfull and may_recut and spent_s < effort.recutting_s:
                caps |= self._caps(cuts, shared)
                due += filter(None, [self._within(caps)])
        is_whole = all(cuts in bounds for cuts in every_cut(estimates, candidate))
        untried_s = math.inf if is_whole else estimates.bound_s(candidate)
        best = min(found, key=lambda result: (result.time_s, _needed_bytes(result)))
        summary, tried_s = best.summary, min(bounds.values())
        if summary and best.stages:
            summary = assembly.with_bound(summary, tried_s)
        elif summary and min(tried_s, untried_s) < math.inf:
            summary = summary.model_copy(update={"status": "unknown"})
        return best._replace(summary=summary, untried_bound_s=untried_s)

    def _caps(self, cuts: Cuts, shared: Shared) -> dict[int, int]:
        """Each rank in the way gives up a piece, or as many as its excess comes to."""
        estimates, counts = self._estimates, pieces_by_rank(cuts, self._candidate.pp)
        caps = {}
        for rank, least_bytes in shared.overfull:
            share = estimates.request.memory_budget_bytes / least_bytes if least_bytes else 1.0
            caps[rank] = min(counts[rank] - 1, math.ceil(counts[rank] * share))
        return caps

    def _within(self, caps: dict[int, int]) -> Cuts | None:
        if (key := frozenset(caps.items())) not in self._recuts:
            self._recuts[key] = cuts_within(self._estimates, self._candidate, caps)
        return self._recuts[key]

    def _result(self, cuts: Cuts, shared: Shared, least_s: float) -> tuple[Result, float]:
        """What came of these cuts, and their bound, which was `least_s` before their solves."""
        candidate, outline, stages = self._candidate, self._estimates.outline, shared.stages
        request = with_options(self._estimates.request, recipe=candidate.shape.recipe)
        if shared.refusal:
            refusal = assembly.pipeline_refusal(request, candidate.degrees, shared.refusal)
            return Result(refusal), math.inf if refusal.status == "infeasible" else least_s
        if not stages:
            return Result(None, shared.error), least_s
        key = (cuts, *(stage.plan_id for stage in stages))
        if key not in self._summaries:
            units = tuple(outline.units[cut] for cut in cuts)
            ties = assembly.ties_of(outline.tied, units, stages[0].request)
            table = candidate.timetable(request)
            summary = assembly.pipeline_summary(
                request, table, candidate.degrees, units, stages, ties
            )
            rates = outline.throughput(self._step_rows, summary.step_time_s or 0.0)
            self._summaries[key] = summary.model_copy(update={"throughput": rates})
        summary = self._summaries[key]
        summary = assembly.with_bound(summary, max(least_s, shared.bound_s))
        return Result(summary, None, cuts, stages), summary.lower_bound_s or 0.0


def _needed_bytes(result: Result) -> float:
    return (result.summary and result.summary.min_memory_bytes) or math.inf
