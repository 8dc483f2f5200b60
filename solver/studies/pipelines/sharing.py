"""Solves the stages of one pipeline, which share the memory of their ranks.

A stage's plan is legal with any number of passes in flight, so like stages draw on one menu of
plans. The first is solved for the stage that has least room. If a rank is then over its budget,
its stages are solved again for less; and to polish, stages with more room get plans of their own.
"""

import math
from collections.abc import Hashable, Iterable
from itertools import count, pairwise
from typing import NamedTuple

from meshplan.schemas.errors import MeshplanError
from meshplan.schemas.graph import MAX_BYTES
from meshplan.schemas.pipeline import in_flight_by_stage, most_waiting
from meshplan.schemas.request import MOST_IN_FLIGHT
from meshplan.schemas.summary import Summary
from meshplan.simulator.pipeline.course import course
from meshplan.solver.studies.pipelines import assembly
from meshplan.solver.studies.pipelines.assembly import Cuts
from meshplan.solver.studies.pipelines.candidates import Candidate
from meshplan.solver.studies.pipelines.choosing import Rank
from meshplan.solver.studies.pipelines.estimates import Estimates
from meshplan.solver.studies.pipelines.proofs import Proofs, Solved, figures_of, has_state_on_host
from meshplan.solver.studies.pipelines.solves import Demand, Solves

MOST_REPAIRS = 3
# Stages whose solves took less than so many seconds get those that seldom help too.
QUICK_S = 20.0
# A repair asks for this much more than the excess, and a polish takes this share of the slack.
OVERSHOOT, UNDERSHOOT = 1.1, 0.98
# Like stages get plans for loads between their extremes only if those differ by this much in time.
WORTHWHILE_GAIN = 0.003
# A stage whose share is a little over one in so many is solved as one of so many.
ROUNDING = 0.25

Kind = tuple[int, int]
"""The earliest pieces that are like a stage's."""
Plans = tuple[Summary, ...]


class Shared(NamedTuple):
    """The summary of each stage's plan and a bound on the step; or else why there is none.

    `overfull` has the ranks that are in the way, each with the budget that it is known to need.
    """

    stages: Plans = ()
    bound_s: float = 0.0
    refusal: Summary | None = None
    error: MeshplanError | None = None
    overfull: tuple[tuple[int, int | None], ...] = ()
    spent_s: float = 0.0


class Sharing:
    """The stages of one set-up with given cuts. It remembers only what follows from its inputs."""

    def __init__(self, estimates: Estimates, candidate: Candidate, cuts: Cuts) -> None:
        self._estimates, self._candidate, self._cuts = estimates, candidate, cuts
        # Under another runtime, a stage has its recipe's one plan whatever its room.
        self._is_fixed = bool(estimates.request.runtime.recipes)
        self._table = table = candidate.timetable(estimates.request).shortened()
        self.kinds = [estimates.outline.first_alike(*ends) for ends in pairwise(cuts)]
        self._most = [in_flight_by_stage(table.actions(rank)) for rank in range(table.ranks)]
        self._in_flight = list(map(self._passes_of, range(table.stages)))
        needs = [
            1 + load.standing_bytes + passes * load.kept_bytes
            for load, passes in zip(estimates.stages(candidate, cuts), self._in_flight, strict=True)
        ]
        # An estimate is too rough to hold a small stage to less than an equal share.
        self._shares = [
            max(need / sum(needs[at % table.ranks :: table.ranks]), 1 / candidate.vpp)
            for at, need in enumerate(needs)
        ]
        self._rooms = list(map(self._room_bytes, range(table.ranks)))
        self._first = [self._first_demand(at) for at in range(table.stages)]
        self._proofs = Proofs(estimates, candidate, cuts, self._rooms)
        self._bounds: dict[Hashable, float] = {}
        self._times: dict[Hashable, float] = {}
        budget_bytes = estimates.request.memory_budget_bytes
        self._ranks = [Rank(table, rank, budget_bytes) for rank in range(table.ranks)]

    def solve(self, solves: Solves, levels: int, repairing_s: float) -> Shared:
        """With `levels`, like stages get plans for up to so many of their loads.

        No repair begins once the solves have taken `repairing_s`.
        """
        menus: dict[Kind, list[Solved]] = {kind: [] for kind in self.kinds}
        due = [self._first[stages[0]] for stages in self._by_kind()]
        for repairs in count():
            if error := self._add(solves, due, menus):
                return Shared(error=error)
            spent_s = sum(solves.cost_s(each.demand) for menu in menus.values() for each in menu)
            if self._is_fixed or spent_s > repairing_s:
                break
            due = _new(self._repairs(menus), menus) if repairs < MOST_REPAIRS else []
            if not (due := due or _new(self._leanest(menus, spent_s), menus)):
                break
        if refusals := self._refusals(menus):
            overfull = tuple((rank, each.min_memory_bytes) for rank, each in refusals)
            proof = (each for _, each in refusals if each.status == "infeasible")
            return Shared(refusal=next(proof, refusals[0][1]), overfull=overfull, spent_s=spent_s)
        plans, proofs = self._chosen(menus), list[Solved]()
        if levels and not self._is_fixed:
            proofs = self._polish(solves, menus, levels, is_quick=spent_s < QUICK_S)
            plans = min(self._chosen(menus), plans, key=self._time_s)
            plans = self._with_proofs_plans(plans, menus, proofs)
        solved = [each for menu in menus.values() for each in menu] + proofs
        return Shared(plans, self._bound_s(plans, solved))

    def _with_proofs_plans(
        self, plans: Plans, menus: dict[Kind, list[Solved]], proofs: list[Solved]
    ) -> Plans:
        """These plans, or faster ones among which are some that the solves for the bound found."""
        offers = {kind: list(menu) for kind, menu in menus.items()}
        for demand, summary in proofs:
            # A solve for the pass has another number of passes, and so another kind of plan.
            if (
                demand.pieces
                and summary.stage
                and demand.purpose != "pass"
                and _new([demand], menus)
            ):
                like = next(each.summary for each in menus[demand.pieces] if each.summary.stage)
                if found := assembly.under_request_of(like, summary):
                    offers[demand.pieces].append(Solved(demand, found))
        on_device = {
            kind: menus[kind]
            + [s for s in own[len(menus[kind]) :] if not has_state_on_host(s.summary)]
            for kind, own in offers.items()
        }
        # More state on the host costs the stage its bounds, so that must gain something.
        for own, gain in ((on_device, 0.0), (offers, WORTHWHILE_GAIN)):
            if not self._overfull(own) and (
                self._time_s(other := self._chosen(own)) < (1 - gain) * self._time_s(plans)
            ):
                plans = other
        return plans

    def _overfull(self, menus: dict[Kind, list[Solved]]) -> list[int]:
        return [rank for rank in range(self._table.ranks) if self._choose(rank, menus)[1] < 0]

    def _chosen(self, menus: dict[Kind, list[Solved]]) -> Plans:
        chosen = [self._choose(rank, menus)[0] for rank in range(self._table.ranks)]
        return tuple(stage for lap in zip(*chosen, strict=True) for stage in lap)

    def _passes_of(self, at: int) -> float:
        """A stage's passes in flight; for like stages of one rank, their average."""
        most = self._most[at % self._table.ranks]
        alike = [passes for stage, passes in most.items() if self.kinds[stage] == self.kinds[at]]
        return sum(alike) / len(alike)

    def _room_bytes(self, rank: int) -> int:
        """What a rank has for its stages, beside its reserve and its transfers."""
        estimates, shape, cuts = self._estimates, self._candidate.shape, self._cuts
        sent_bytes = max(
            max(
                estimates.returned_bytes(shape, cuts[at]), estimates.sent_bytes(shape, cuts[at + 1])
            )
            for at in self._table.stages_of(rank)
        )
        return estimates.room_bytes - (most_waiting(*self._table[1:], rank) + 2) * sent_bytes

    def _first_demand(self, at: int) -> Demand:
        """The stage is solved as if its rank had so many like it that its share came about."""
        estimates, share = self._estimates, self._shares[at]
        room_bytes = self._rooms[at % self._table.ranks]
        copies = max(1, int(min(1 / share + ROUNDING, MOST_IN_FLIGHT / self._in_flight[at])))
        in_flight = min(math.ceil(copies * self._in_flight[at]), MOST_IN_FLIGHT)
        budget_bytes = estimates.request.devices.reserve_bytes
        budget_bytes += round(room_bytes * min(1.0, copies * share))
        if self._is_fixed:  # Only its rank is held to the budget.
            budget_bytes = MAX_BYTES
        return Demand(self._candidate, self.kinds[at], in_flight, max(1, budget_bytes), copies)

    def _by_kind(self) -> list[list[int]]:
        """Like stages, each list from the one with the least room for each pass in flight."""

        def room(at: int) -> float:
            return self._shares[at] / self._in_flight[at]

        ordered = sorted(range(len(self.kinds)), key=room)
        return [[at for at in ordered if self.kinds[at] == k] for k in dict.fromkeys(self.kinds)]

    def _add(
        self, solves: Solves, due: Iterable[Demand], menus: dict[Kind, list[Solved]]
    ) -> MeshplanError | None:
        new = _new(due, menus)
        attempts = solves.of(new)
        for demand, attempt in zip(new, attempts, strict=True):
            if attempt.summary and demand.pieces:
                menus[demand.pieces].append(Solved(demand, attempt.summary))
        return next((attempt.error for attempt in attempts if attempt.error), None)

    def _repairs(self, menus: dict[Kind, list[Solved]]) -> list[Demand]:
        """More room for a stage without a plan; or else less for those of the fullest rank."""
        due, whole_bytes = [], self._estimates.request.memory_budget_bytes
        for menu in menus.values():
            demand, last = menu[-1]
            if last.stage is None and self._candidate.vpp > 1:
                # It borrows from its rank's other stages: first their share, and then more.
                if (least_bytes := last.min_memory_bytes) and least_bytes <= whole_bytes:
                    due.append(demand._replace(budget_bytes=least_bytes))
                elif not _plans(menu) and demand.copies > 1:
                    in_flight = math.ceil(demand.in_flight * (demand.copies // 2) / demand.copies)
                    due.append(demand._replace(copies=demand.copies // 2, in_flight=in_flight))
        if due or not all(map(_plans, menus.values())):
            return due
        rank = min(range(self._table.ranks), key=lambda rank: self._choose(rank, menus)[1])
        if self._choose(rank, menus)[1] >= 0:
            return []
        return list(
            {d.pieces: d for d in self._retuned(self._table.stages_of(rank), menus)}.values()
        )

    def _leanest(self, menus: dict[Kind, list[Solved]], spent_s: float) -> list[Demand]:
        """The last resort of a full rank: a stage's least memory, and then its plan for that."""
        due = []
        for rank in self._overfull(menus) if all(map(_plans, menus.values())) else ():
            for at in self._table.stages_of(rank):
                refused = [each for each in menus[self.kinds[at]] if each.summary.stage is None]
                if refused and (least_bytes := refused[0].summary.min_memory_bytes):
                    due.append(refused[0].demand._replace(budget_bytes=least_bytes))
                elif not refused and spent_s < QUICK_S:
                    due.append(self._first[at]._replace(budget_bytes=1))
        return list({demand.pieces: demand for demand in reversed(due)}.values())

    def _retuned(self, stages: Iterable[int], menus: dict[Kind, list[Solved]]) -> list[Demand]:
        """For each stage, the peak of the plan that it has, and its share of its rank's slack."""
        due, ranks = [], self._table.ranks
        for at in stages:
            chosen, slack_bytes = self._choose(at % ranks, menus)
            own, first = figures_of(chosen[at // ranks]), self._first[at]
            pass_bytes = max(own.forward_bytes, own.backward_bytes)
            pass_bytes += (first.in_flight - 1) * own.kept_bytes
            # A rank adds up what its optimizers need. Leaner passes would not help with that.
            if slack_bytes < 0 and self._ranks[at % ranks].is_fullest_in_optimizer(chosen):
                pass_bytes = 0
            size_bytes = first.copies * own.standing_bytes + max(pass_bytes, own.optimizer_bytes)
            size_bytes += self._estimates.request.devices.reserve_bytes + own.reserve_bytes
            factor = OVERSHOOT if slack_bytes < 0 else UNDERSHOOT
            size_bytes += math.floor(factor * slack_bytes * first.copies * self._shares[at])
            size_bytes = min(size_bytes, self._estimates.request.memory_budget_bytes)
            due.append(first._replace(budget_bytes=max(1, size_bytes)))
        return due

    def _polish(
        self, solves: Solves, menus: dict[Kind, list[Solved]], levels: int, is_quick: bool
    ) -> list[Solved]:
        """Solves for the stages with the least and the most room, and then for some between.

        Returns the solves that are made for the bound.
        """

        def demands(stages: list[int]) -> list[Demand]:
            if self._candidate.vpp == 1:
                return [self._first[at] for at in stages]
            pairs = zip(self._retuned(stages, menus), stages, strict=True)
            return [max(own, self._first[at], key=lambda d: d.budget_bytes) for own, at in pairs]

        by_kind = self._by_kind()
        ends = demands([at for stages in by_kind for at in (stages[0], stages[-1])])
        due = self._proofs.with_all_room(self._chosen(menus))
        solves.of(due + ends)
        self._add(solves, ends, menus)
        between: list[int] = []
        for stages in by_kind:
            times = [plan.step_time_s or 0.0 for plan in _plans(menus[self.kinds[stages[0]]])]
            loads = list({at % self._table.ranks: at for at in stages}.values())
            if min(times) < (1 - WORTHWHILE_GAIN) * max(times) or levels >= len(self.kinds):
                between += {
                    loads[n * (len(loads) - 1) // (levels - 1)] for n in range(1, levels - 1)
                } - {loads[0], loads[-1]}
        self._add(solves, demands(sorted(between)), menus)
        proofs, plans = _solved(solves, due), self._chosen(menus)
        if is_quick or not any(map(has_state_on_host, plans)):  # Else few rungs would bound them.
            proofs += _solved(solves, self._proofs.ladders(plans, proofs))
        return proofs

    def _choose(self, rank: int, menus: dict[Kind, list[Solved]]) -> tuple[list[Summary], int]:
        """The plans of a rank's stages, and its slack."""
        stages = self._table.stages_of(rank)
        return self._ranks[rank].choose([_plans(menus[self.kinds[at]]) for at in stages])

    def _refusals(self, menus: dict[Kind, list[Solved]]) -> list[tuple[int, Summary]]:
        """The ranks with a stage that has no plan, or else those that are over their budget."""
        whole_bytes, ranks = self._estimates.request.memory_budget_bytes, self._table.ranks
        is_alone, found = self._candidate.vpp == 1, list[tuple[int, Summary]]()
        for at, *_ in self._by_kind():
            if not _plans(menu := menus[self.kinds[at]]):
                demand, last = menu[-1]
                least_bytes, extra_bytes = last.min_memory_bytes, whole_bytes - demand.budget_bytes
                least = least_bytes + extra_bytes if least_bytes and is_alone else None
                status: str = last.status if is_alone else "unknown"
                changes = {"status": status, "min_memory_bytes": least}
                found.append((at % ranks, last.model_copy(update=changes)))
        for rank in () if found else range(ranks):
            chosen, slack_bytes = self._choose(rank, menus)
            if slack_bytes < 0:
                status = "infeasible" if self._is_fixed else "unknown"
                changes = {"status": status, "min_memory_bytes": whole_bytes - slack_bytes}
                found.append((rank, chosen[0].model_copy(update=changes)))
        return sorted(found, key=lambda pair: -(pair[1].min_memory_bytes or math.inf))

    def _bound_s(self, plans: Plans, solved: list[Solved]) -> float:
        key = (*_ids(plans), *((demand, own.status, own.lower_bound_s) for demand, own in solved))
        if key not in self._bounds:
            self._bounds[key] = self._proofs.bound_s(plans, solved)
        return self._bounds[key]

    def _time_s(self, plans: Plans) -> float:
        if (key := _ids(plans)) not in self._times:
            table = self._candidate.timetable(self._estimates.request)
            self._times[key] = course(table, list(map(figures_of, plans))).step_time_s
        return self._times[key]


def _ids(plans: Plans) -> tuple[str | None, ...]:
    return tuple(plan.plan_id for plan in plans)


def _new(due: Iterable[Demand], menus: dict[Kind, list[Solved]]) -> list[Demand]:
    known = {solved.demand for menu in menus.values() for solved in menu}
    return [demand for demand in dict.fromkeys(due) if demand not in known]


def _solved(solves: Solves, due: list[Demand]) -> list[Solved]:
    pairs = zip(due, solves.of(due), strict=True)
    return [Solved(demand, attempt.summary) for demand, attempt in pairs if attempt.summary]


def _plans(menu: list[Solved]) -> list[Summary]:
    """The fastest first."""
    found = {solved.summary.plan_id: solved.summary for solved in menu if solved.summary.stage}
    return sorted(found.values(), key=lambda plan: plan.step_time_s or 0.0)
