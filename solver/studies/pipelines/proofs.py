"""The solves that bound one pipeline with given cuts, and the bound that they give.

Stages of one rank may lend each other memory, so the bound of a solve for a share says nothing of
the pipeline. Two kinds of solve do. One has all the room that its stage could ever get. The other
is for so many copies of a stage that what one needs while it runs hardly counts, and so it bounds
every plan that holds at most so much between its turns.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from meshplan.schemas.pipeline import in_flight_by_stage
from meshplan.schemas.request import MOST_IN_FLIGHT, MOST_PASSES
from meshplan.schemas.summary import StageFigures, Summary
from meshplan.simulator.cost.reserve import MIB, MOST_LOST_SHARE
from meshplan.simulator.pipeline.placement import transfer_s
from meshplan.solver.studies.pipelines.assembly import Cuts
from meshplan.solver.studies.pipelines.candidates import Candidate
from meshplan.solver.studies.pipelines.estimates import Estimates
from meshplan.solver.studies.pipelines.paths import Corner, StageBound, least_step_s, warmed_up
from meshplan.solver.studies.pipelines.solves import Demand

# A stage's time is bounded at these multiples of its share of the memory.
RUNGS = (0.5, 0.75, 1.0, 1.25, 1.6, 2.0)
# That is done for so many kinds of stage, if each pays this share of the work to fit.
MOST_LADDERS, WORTHWHILE_LOSS = 2, 0.01


class Solved(NamedTuple):
    demand: Demand
    summary: Summary


class Proofs:
    """For one set-up with given cuts. `rooms` has what each rank has for its stages."""

    def __init__(
        self, estimates: Estimates, candidate: Candidate, cuts: Cuts, rooms: Sequence[int]
    ) -> None:
        self._estimates, self._candidate, self._rooms = estimates, candidate, rooms
        outline, request, shape = estimates.outline, estimates.request, candidate.shape
        self._table, self._ranks = candidate.timetable(request), candidate.pp
        costs, short = [outline.costs(*ends) for ends in pairwise(cuts)], self._table.shortened()
        self._kinds = [outline.first_alike(*ends) for ends in pairwise(cuts)]
        self._least_s = [estimates.least_pass_s(shape, own) for own in costs]
        self._least_bytes = [estimates.least_state_bytes(shape, own) for own in costs]
        self._most, self._live = dict[int, int](), dict[int, int]()
        for rank in range(self._ranks):
            self._most |= in_flight_by_stage(short.actions(rank))
            self._live |= warmed_up(short, rank)
        self._roomy = list(map(self._roomiest, range(candidate.stages)))
        # Beside what its copies hold: one that runs, and the allocator's waste for all of them.
        waste_bytes = MOST_LOST_SHARE * request.devices.memory_bytes + MIB
        self._running_bytes = request.memory_budget_bytes
        self._running_bytes += math.ceil(waste_bytes) if request.devices.allocator else 0

    def _roomiest(self, at: int) -> Demand:
        """The stage with all that its rank's other stages must leave, whatever their plans."""
        rank = at % self._ranks
        others_bytes = sum(self._least_bytes[rank :: self._ranks]) - self._least_bytes[at]
        budget_bytes = self._estimates.request.devices.reserve_bytes + self._rooms[rank]
        budget_bytes = max(1, budget_bytes - math.floor(others_bytes))
        in_flight = min(self._most[at], MOST_IN_FLIGHT)
        return Demand(self._candidate, self._kinds[at], in_flight, budget_bytes)

    def _alike(self) -> list[list[int]]:
        kinds = self._kinds
        return [[at for at, own in enumerate(kinds) if own == k] for k in dict.fromkeys(kinds)]

    def with_all_room(self, plans: Sequence[Summary]) -> list[Demand]:
        """Solves that bound a pass through the commonest early stage, and the slowest rank."""

        def for_all(stages: Iterable[int]) -> Demand:
            each = [self._roomy[at] for at in stages]
            in_flight = min(demand.in_flight for demand in each)
            return max(each, key=lambda demand: demand.budget_bytes)._replace(in_flight=in_flight)

        ranks, alike = self._ranks, self._alike()
        early = max(([at for at in own if at < len(plans) - 1] for own in alike), key=len)
        due = [for_all(early)._replace(purpose="pass")]
        if self._candidate.vpp > 1:
            pass_s = [own.forward_s + own.backward_s for own in map(figures_of, plans)]
            own_s = [plan.step_time_s or 0.0 for plan in plans]
            last = max(range(ranks), key=lambda r: sum(pass_s[:r]) + sum(own_s[r::ranks]))
            needed = {early[0], *self._table.stages_of(last)}
            due += [for_all(own) for own in alike if not needed.isdisjoint(own)]
        return due

    def ladders(self, plans: Sequence[Summary], solved: Sequence[Solved]) -> list[Demand]:
        """Solves that bound the time against the memory, for the stages that pay most to fit."""
        if self._candidate.vpp == 1:
            return []
        times = [plan.step_time_s or 0.0 for plan in plans]
        held = [self._held_bytes(plan, self._live[at]) for at, plan in enumerate(plans)]
        found = []
        for stages in self._alike():
            roomy = {at: self._as_roomy(at, solved, "plan") for at in stages}
            least = {at: [own.step_time_s or math.inf for own in roomy[at]] for at in stages}
            loss_s = sum(times[at] - min([times[at], *least[at]]) for at in stages)
            if loss_s > WORTHWHILE_LOSS * sum(times):
                at = max(stages, key=self._live.__getitem__)
                rank = at % self._ranks
                share_bytes = self._rooms[rank] * held[at] / sum(held[rank :: self._ranks])
                found.append((loss_s, self._ladder(stages, share_bytes, roomy[at])))
        found.sort(key=lambda pair: -pair[0])
        return [demand for _, ladder in found[:MOST_LADDERS] for demand in ladder]

    def _ladder(self, stages: list[int], share_bytes: float, roomy: list[Summary]) -> list[Demand]:
        """Its rungs end where a plan with all the room fits, or where no rank has more."""
        passes = sorted(self._live[at] for at in stages)[len(stages) // 2]
        copies, kind = MOST_IN_FLIGHT // passes, self._kinds[stages[0]]
        top_bytes = min(
            [max(self._rooms), *(self._held_bytes(p, passes) for p in roomy if p.stage)]
        )
        sizes = (math.ceil(rung * share_bytes) for rung in RUNGS if rung * share_bytes < top_bytes)
        budgets = [copies * size_bytes + self._running_bytes for size_bytes in sizes]
        return [
            Demand(self._candidate, kind, copies * passes, budget_bytes, copies, "holding")
            for budget_bytes in (budgets if copies > self._candidate.vpp else ())
        ]

    @staticmethod
    def _held_bytes(plan: Summary, passes: int) -> int:
        own = figures_of(plan)
        return own.standing_bytes + passes * own.kept_bytes

    def bound_s(self, plans: Sequence[Summary], solved: Sequence[Solved]) -> float:
        """What these solves prove, with as much of each stage's state on the host as in `plans`.

        All plans of a stage send what its plan there does.
        """
        devices, ranks, stages = self._table.devices, self._ranks, []
        for at, pass_s in enumerate(self._least_s):
            own = [each for each in solved if _covers(each.summary, plans[at])]
            for summary in self._as_roomy(at, own, "pass"):
                pass_s = max(pass_s, (summary.lower_bound_s or 0.0) / MOST_PASSES)
            transfers_s = sum(
                transfer_s(devices, ranks, at % ranks, (at + 1) % ranks, size_bytes)
                for after in map(figures_of, plans[at + 1 : at + 2])
                for size_bytes in (
                    figures_of(plans[at]).sent_forward_bytes,
                    after.sent_backward_bytes,
                )
            )
            stages.append(StageBound(pass_s, self._corners(at, pass_s, own), transfers_s))
        return least_step_s(self._table, stages, self._rooms)

    def _as_roomy(self, at: int, solved: Sequence[Solved], purpose: str) -> list[Summary]:
        # Under another runtime, a stage has its recipe's one plan whatever its room.
        room, is_fixed = self._roomy[at], bool(self._estimates.request.runtime.recipes)
        return [
            summary
            for demand, summary in solved
            if (demand.pieces, demand.purpose) == (room.pieces, purpose)
            if is_fixed or demand.is_as_roomy(room)
        ]

    def _corners(self, at: int, pass_s: float, solved: Sequence[Solved]) -> list[Corner]:
        """A plan that holds more than one rung allows is as slow as the next rung's bound."""
        bounds = (summary.lower_bound_s or 0.0 for summary in self._as_roomy(at, solved, "plan"))
        time_s = max([self._table.micro_batches * pass_s, *bounds])
        rungs = [
            s for s in solved if (s.demand.pieces, s.demand.purpose) == (self._kinds[at], "holding")
        ]
        least_bytes, corners = self._least_bytes[at], []
        for demand, summary in sorted(rungs, key=lambda rung: -rung.demand.budget_bytes):
            held_bytes = (demand.budget_bytes - self._running_bytes) / demand.copies
            share = min(1.0, self._live[at] * demand.copies / demand.in_flight)
            corners.append(Corner(least_bytes + share * max(held_bytes - least_bytes, 0), time_s))
            if summary.status == "infeasible":
                return corners
            time_s = max(time_s, summary.lower_bound_s or 0.0)
        return [*corners, Corner(least_bytes, time_s)]


def _covers(solve: Summary, plan: Summary) -> bool:
    """A solve's bound holds only with as much state on the host as it has; a refusal, with any."""
    if solve.stage is None:
        return solve.status == "infeasible"
    return solve.stage.host_standing_bytes == figures_of(plan).host_standing_bytes


def has_state_on_host(plan: Summary) -> bool:
    return figures_of(plan).host_standing_bytes > 0


def figures_of(plan: Summary) -> StageFigures:
    assert plan.stage is not None
    return plan.stage
