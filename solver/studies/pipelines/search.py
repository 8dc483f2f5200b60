"""The search over degrees, pipelines and micro-batches.

Every set-up has an estimate and a bound without a solve. One block is solved for the likeliest
shapes, which corrects their estimates. Then the best set-ups are solved, a few at a time, and the
winner is polished. One whose bound cannot beat the best plan is skipped, and so is one that
needs more memory than another that was refused.
"""

import bisect
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice, takewhile
from typing import NamedTuple

from meshplan.schemas.request import MOST_IN_FLIGHT, MOST_PASSES, Request
from meshplan.schemas.studies import DEFAULT_MAX_SOLVES, JOBS_PER_SETUP, MOST_JOBS, SetupRequest
from meshplan.solver.studies.pipelines import assembly
from meshplan.solver.studies.pipelines.candidates import Candidate, Shape, candidates
from meshplan.solver.studies.pipelines.estimates import Estimates, Load
from meshplan.solver.studies.pipelines.outline import Costs, Outline
from meshplan.solver.studies.pipelines.settling import Effort, Result, Settling
from meshplan.solver.studies.pipelines.solves import Demand, Solves, Waiting, side_by_side
from meshplan.solver.studies.study import StudyAttempt, Trial, with_options

# Without a time limit, the seconds of all solves together: after which no more probes begin, within
# which the set-ups are to end, and within which even unlikely set-ups are worth a try.
PROBING_S, SOLVING_S, CHEAP_S = 30.0, 85.0, 10.0
# A pipeline among others that does not fit yet gets no more repairs once its stages have taken so
# long, and no other cuts after so long.
REPAIRING_S, RECUTTING_S = 40.0, 10.0
# Without a time limit, a solve has so many seconds, and so many more for each op, up to a most.
LEAST_SOLVE_S, SOLVE_S_PER_OP, MOST_SOLVE_S = 2.0, 1.5e-3, 25.0
# A stage's seconds are counted as work, which load does not change, and may take this much longer.
SLOWEST_WORK = 3
# A pipeline has about so many stages that differ: the first, the last, and those between.
USUAL_KINDS = 3
# A probe has up to so many blocks. It and a solve for the holding have this share of the seconds.
PROBED_BLOCKS, PROBE_SHARE = 3, 0.5
PROBES_AT_ONCE, MOST_PROBES, SETUPS_AT_ONCE = 4, 20, 2
# A shape is probed, and a set-up solved, if its estimate is within this share of the best.
PROBING_MARGIN, SOLVING_MARGIN = 0.05, 0.1
# So many set-ups beyond those wanted have their cuts worked out, in case these rank them higher.
MOST_CUT = 64
UNFIT_FACTOR = 2
POLISHED_LEVELS = 4


class Ranked(NamedTuple):
    estimate_s: float
    candidate: Candidate


@dataclass
class Course:
    """How far the search has come with the solves so far."""

    solves: Solves
    factors: dict[Shape, float] = field(default_factory=dict)
    unfit: dict[Shape, float] = field(default_factory=dict)
    results: dict[Candidate, Result] = field(default_factory=dict)
    waiting: Sequence[Demand] = ()

    @property
    def best_s(self) -> float:
        return min((result.time_s for result in self.results.values()), default=math.inf)

    def is_open(self, candidate: Candidate) -> bool:
        return candidate not in self.results and not self.rules_out(candidate)

    def rules_out(self, candidate: Candidate) -> bool:
        """Whether it is proved that a leaner set-up does not fit."""
        return any(
            each.is_leaner_than(candidate) and result.is_refused
            for each, result in self.results.items()
        )


class DegreeSearch:
    """Decides which solves come next. Its caches hold only what follows from their keys."""

    def __init__(self, outline: Outline, request: Request, asked: SetupRequest) -> None:
        self.outline, self.request, self.asked = outline, request, asked
        self.estimates = estimates = Estimates(outline, request)
        self.candidates = candidates(outline, request, asked)
        self._rough_s = {
            each: estimates.rough_s(each)
            for each in self.candidates
            if not estimates.is_too_large(each)
        }
        self._is_thorough = asked.time_limit_s is not None or asked.max_solves > DEFAULT_MAX_SOLVES
        self._most_jobs = min(MOST_JOBS, JOBS_PER_SETUP * max(asked.max_solves, DEFAULT_MAX_SOLVES))
        self._corrected: dict[tuple[object, ...], dict[Candidate, float]] = {}
        self._pipelines: dict[Candidate, Settling] = {}

    def course(self, attempts: Sequence[StudyAttempt]) -> Course:
        course = Course(Solves(attempts, self._work if self.request.options.work_limit else None))
        try:
            if len(self._rough_s) > (self.asked.max_solves if self._is_thorough else 1):
                self._probe(course)
            self._solve(course)
        except Waiting as pause:
            course.waiting = list({demand.key: demand for demand in pause.demands}.values())
        return course

    def trial(self, demand: Demand) -> Trial:
        candidate, outline = demand.candidate, self.outline
        degrees, passes = candidate.degrees, candidate.shape.micro_batches
        pieces = demand.pieces or (0, len(outline))
        whole = with_options(self.request, recipe=candidate.shape.recipe)
        if demand.purpose == "holding":
            whole = assembly.with_hosts(whole, demand.in_flight)
        if demand.pieces:
            passes = MOST_PASSES if demand.purpose == "pass" else passes
            request = assembly.stage_request(whole, degrees, passes, *demand[2:5])
        else:
            request = assembly.unpipelined_request(whole, degrees, passes)
        # A recipe's solve ends by itself, and one that is cut short misprices the set-up.
        is_limited = self.asked.time_limit_s is None or demand.purpose in ("probe", "holding")
        if is_limited and not candidate.shape.recipe:
            limit_s = self._work(demand)
            if whole.options.work_limit:  # No clock of ours may end the solve before its count.
                request = with_options(request, work_limit=limit_s)
                limit_s = max(whole.time_limit_s, SLOWEST_WORK * limit_s)
            elif demand.pieces:
                request, limit_s = with_options(request, work_limit=limit_s), SLOWEST_WORK * limit_s
            limit_s = min(limit_s, self.asked.time_limit_s or math.inf)
            request = request.model_copy(update={"time_limit_s": limit_s})
        units = demand.pieces and (outline.units[pieces[0]], outline.units[pieces[1]])
        return Trial(request, candidate.shape.rows, units=units, key=demand.key)

    def _work(self, demand: Demand) -> float:
        """The seconds, or the units of work, that a solve has unless the user gives a time."""
        limit_s = self._limit_s(self.outline.ops_in(*demand.pieces or (0, len(self.outline))))
        limit_s *= PROBE_SHARE if demand.purpose in ("probe", "holding") else 1
        return min(limit_s, self.request.options.work_limit or math.inf)

    def rough_estimates(self, course: Course) -> dict[Candidate, float]:
        """For each set-up that may fit, its estimate before any choice of cuts; the least first."""
        key = (*course.factors.items(), None, *course.unfit.items())
        if key not in self._corrected:
            factor = self._factors(course)
            found = {each: rough_s * factor(each) for each, rough_s in self._rough_s.items()}
            self._corrected[key] = dict(sorted(found.items(), key=lambda pair: pair[1]))
        return self._corrected[key]

    def _factors(self, course: Course) -> Callable[[Candidate], float]:
        """What probes say of an estimate: that of its shape, of like degrees, or else of any."""
        factors, unfit = course.factors, course.unfit
        near = {
            shape[:4]: factors[shape] for shape in sorted(factors, key=factors.__getitem__)[::-1]
        }
        usual = statistics.median_low(near.values() or [1.0])

        def factor(candidate: Candidate) -> float:
            shape = candidate.shape
            if shape in unfit and self.estimates.in_flight(candidate, 0) >= unfit[shape]:
                return UNFIT_FACTOR * usual
            return factors.get(shape) or near.get(shape[:4], usual)

        return factor

    def _ranked(self, course: Course, count: int) -> list[Ranked]:
        """The best by their estimates with cuts, which are worked out only as far as needed."""
        rough, ranked = self.rough_estimates(course), list[Ranked]()
        for candidate, estimate_s in islice(rough.items(), count + MOST_CUT):
            if len(ranked) >= count and ranked[count - 1].estimate_s <= estimate_s:
                break
            if cuts := self._pipeline(candidate).offered:
                factor = estimate_s / (self._rough_s[candidate] or 1.0)
                bisect.insort(ranked, Ranked(cuts[0][0] * factor, candidate), key=_time_of)
        return ranked

    def _pipeline(self, candidate: Candidate) -> Settling:
        if candidate not in self._pipelines:
            self._pipelines[candidate] = Settling(self.estimates, candidate, self.asked.step_rows)
        return self._pipelines[candidate]

    def _probe(self, course: Course) -> None:
        probes = 0
        while len(self.outline) > 2 and probes < MOST_PROBES:
            ranked = self._ranked(course, MOST_PROBES)
            known = [time_s for time_s, each in ranked if each.shape in course.factors]
            limit_s = min(known, default=math.inf) * (1 + PROBING_MARGIN)
            shapes: dict[Shape, Candidate] = {}
            for time_s, each in ranked:
                is_new = self.estimates.in_flight(each, 0) < course.unfit.get(each.shape, math.inf)
                if time_s <= limit_s and is_new and each.shape not in course.factors:
                    shapes.setdefault(each.shape, each)
            # Degrees that no probe has had come first, since they say most about the others.
            firsts = {shape[:4]: each for shape, each in reversed(shapes.items())}.values()
            due = sorted(shapes.values(), key=lambda each: each not in firsts)[:PROBES_AT_ONCE]
            if not due or not self._has_time(course, PROBING_S):
                return
            guesses = list(map(self._block_of, due))
            attempts = course.solves.of([demand for demand, _ in guesses])
            probes += len(due)
            for candidate, (_, guess), attempt in zip(due, guesses, attempts, strict=True):
                shape, found = candidate.shape, attempt.summary and attempt.summary.stage
                if found:
                    passes = candidate.rounds
                    found_s = passes * (found.forward_s + found.backward_s) + found.optimizer_s
                    course.factors[shape] = found_s / (passes * guess.pass_s + guess.optimizer_s)
                else:
                    is_for_room = attempt.summary is not None
                    course.unfit[shape] = self.estimates.in_flight(candidate, 0) * is_for_room

    def _block_of(self, candidate: Candidate) -> tuple[Demand, Load]:
        """The solve of a few blocks for a first rank of such stages, and the guess it tests."""
        estimates, outline, shape = self.estimates, self.outline, candidate.shape
        start, in_flight = outline.typical, estimates.in_flight(candidate, 0)
        most = min(PROBED_BLOCKS, max(1, round((len(outline) - 2) / candidate.stages)))
        if (shape.recipe or "").endswith("/half") and len(outline) - 2 > most * candidate.stages:
            most = min(most, 2)  # Of an odd number, more than half would be checkpointed.
        kinds = outline.kinds[start : start + most]
        pieces = start, start + len(list(takewhile(kinds[0].__eq__, kinds)))
        own = outline.costs(*pieces)
        count = outline.costs(0, len(outline)).row_s / (own.row_s or 1.0) / candidate.pp
        copies = max(1, int(min(count + 0.5, MOST_IN_FLIGHT / in_flight)))
        room_bytes = estimates.room_bytes * min(1.0, copies / (count or 1.0))
        budget_bytes = max(1, self.request.devices.reserve_bytes + int(room_bytes))
        passes = min(math.ceil(copies * in_flight), MOST_IN_FLIGHT)
        total = Costs(*[figure * count for figure in own])
        guess = estimates.part_of(shape, estimates.load(shape, total, in_flight, count), own, total)
        return Demand(candidate, pieces, passes, budget_bytes, copies, "probe"), guess

    def _solve(self, course: Course) -> None:
        ranked, results = self._ranked(course, 2 * self.asked.max_solves), course.results
        while due := self._next(course, ranked):
            settle = partial(self._settle, course, best_s=course.best_s, polishes=self._is_thorough)
            side_by_side(settle, due)
        if self._is_thorough:
            return
        for each in list(results):  # While nothing fits, the time that is left goes to other cuts.
            if course.best_s == math.inf and self._has_time(course, SOLVING_S):
                self._settle(course, each, math.inf, polishes=not self._is_full(course))
        if course.best_s < math.inf:
            best = min(results, key=lambda each: results[each].time_s)
            self._settle(course, best, course.best_s, polishes=True)

    def _next(self, course: Course, ranked: list[Ranked]) -> list[Candidate]:
        """The likeliest set-ups for which there is time. Of two, one is a pipeline if it can be."""
        results, best_s = course.results, course.best_s
        hoped = [time_s for time_s, each in ranked if results.get(each, _OPEN).time_s < math.inf]
        limit_s = math.inf
        if hoped and not self._has_time(course, CHEAP_S):
            limit_s = hoped[0] * (1 + SOLVING_MARGIN)
        left = [
            each
            for time_s, each in ranked
            if time_s <= limit_s and course.is_open(each) and self.estimates.bound_s(each) < best_s
        ]
        if left and not results:
            rivals = (each for each in left if (each.pp > 1) != (left[0].pp > 1))
            left = list(dict.fromkeys([left[0], *islice(rivals, 1), *left]))
        elif results and best_s == math.inf:
            # The leanest is the likeliest to fit, and its refusal says the most about the others.
            lean = (e for e in self._by_size if course.is_open(e) and self._pipeline(e).offered)
            left = list(dict.fromkeys([*islice(lean, 1), *left]))
            left = [each for each in left if not left[0].is_leaner_than(each)]
        due, planned_s = list[Candidate](), 0.0
        for each in left if not self._is_full(course) else ():
            cost_s = min(each.stages, USUAL_KINDS) * self._limit_s(self.outline.ops // each.stages)
            if self._has_time(course, SOLVING_S - planned_s - cost_s) or not (hoped or due):
                due.append(each)
                planned_s += cost_s
        return due[: min(SETUPS_AT_ONCE, self.asked.max_solves - len(results))]

    @cached_property
    def _by_size(self) -> list[Candidate]:
        return sorted(self._rough_s, key=self.estimates.lean_bytes)

    def _limit_s(self, ops: int) -> float:
        return round(min(MOST_SOLVE_S, LEAST_SOLVE_S + SOLVE_S_PER_OP * ops), 1)

    def _has_time(self, course: Course, until_s: float) -> bool:
        return self._is_thorough or course.solves.spent_s < until_s

    def _is_full(self, course: Course) -> bool:
        """Whether two more set-ups and a polish might take more jobs than a search may have."""
        return len(course.solves.used) + 3 * JOBS_PER_SETUP > self._most_jobs and bool(
            course.results
        )

    def _settle(self, course: Course, candidate: Candidate, best_s: float, polishes: bool) -> None:
        if candidate.pp == 1:
            (attempt,) = course.solves.of([Demand(candidate)])
            course.results[candidate] = Result(attempt.summary, attempt.error)
            return
        is_one_of_many = len(self._rough_s) > 1 and not self._is_thorough
        effort = Effort(
            levels=POLISHED_LEVELS * (1 + self._is_thorough) * polishes,
            repairing_s=REPAIRING_S if is_one_of_many else math.inf,
            recutting_s=RECUTTING_S if is_one_of_many and not polishes else math.inf,
        )
        course.results[candidate] = self._pipeline(candidate).settle(course.solves, best_s, effort)


_OPEN = Result(None)


def _time_of(ranked: Ranked) -> float:
    return ranked.estimate_s
