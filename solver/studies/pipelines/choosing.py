"""Gives each stage of one rank a plan from its menu, so that they fit together and are fast."""

from collections.abc import Callable, Iterator, Sequence

from meshplan.schemas.pipeline import in_flight_by_stage
from meshplan.schemas.summary import StageFigures, Summary
from meshplan.simulator.pipeline.course import Timetable, rank_peak
from meshplan.solver.studies.pipelines.paths import warmed_up
from meshplan.solver.studies.pipelines.proofs import figures_of

# Of the choices that trade time for memory, so many are kept from one stage to the next.
MOST_TRADES = 48

Menus = Sequence[Sequence[Summary]]
"""For each of the rank's stages its plans, the fastest first."""


class Rank:
    """One rank of a schedule, with its budget."""

    def __init__(self, table: Timetable, rank: int, budget_bytes: int) -> None:
        self._table, self._rank, self._budget_bytes = table, rank, budget_bytes
        most, live = in_flight_by_stage(table.actions(rank)), warmed_up(table, rank)
        self._most = [most[at] for at in table.stages_of(rank)]
        self._live = [live[at] for at in table.stages_of(rank)]
        self._choices: dict[tuple[str | None, ...], tuple[list[Summary], int]] = {}

    def choose(self, menus: Menus) -> tuple[list[Summary], int]:
        """The plans and the slack that they leave. If none fit, those that come nearest."""
        key = tuple(plan.plan_id for menu in menus for plan in menu)
        if key not in self._choices:
            chosen = self._fastest(menus)
            self._choices[key] = chosen, self._slack_bytes(chosen)
        return self._choices[key]

    def is_fullest_in_optimizer(self, plans: Sequence[Summary]) -> bool:
        return rank_peak(self._table, self._rank, list(map(figures_of, plans))).phase == "optimizer"

    def _fastest(self, menus: Menus) -> list[Summary]:
        if self._slack_bytes(fastest := [menu[0] for menu in menus]) >= 0:
            return fastest
        best = self._hastened([min(menu, key=self._weight) for menu in menus], menus)
        trades = [
            *self._trades(menus, lambda at, own: self._live[at] * own.kept_bytes),
            *self._trades(menus, lambda at, own: own.optimizer_bytes),
        ]
        fits = self._slack_bytes(best) >= 0
        for trade in sorted(trades, key=_time_s):
            if fits and _time_s(trade) >= _time_s(best):
                break
            if self._slack_bytes(trade) >= 0:
                return self._hastened(trade, menus)
        return best

    def _hastened(self, chosen: list[Summary], menus: Menus) -> list[Summary]:
        """From the last stage on, each takes the fastest plan with which the rank fits."""
        for at, menu in reversed(list(enumerate(menus))):
            for plan in menu[: [each.plan_id for each in menu].index(chosen[at].plan_id)]:
                if self._slack_bytes(tried := [*chosen[:at], plan, *chosen[at + 1 :]]) >= 0:
                    chosen = tried
                    break
        return chosen

    def _trades(
        self, menus: Menus, added_bytes: Callable[[int, StageFigures], int]
    ) -> Iterator[list[Summary]]:
        """The choices within the budget that none beats in both time and memory at one moment."""
        front: list[tuple[float, int, list[Summary]]] = [(0.0, 0, [])]
        for at, menu in enumerate(menus):
            costs = [
                (plan.step_time_s or 0.0, own.standing_bytes + added_bytes(at, own), plan)
                for plan, own in zip(menu, map(figures_of, menu), strict=True)
            ]
            longer = [
                (time_s + own_s, size_bytes + own_bytes, [*plans, plan])
                for time_s, size_bytes, plans in front
                for own_s, own_bytes, plan in costs
            ]
            front, least_bytes = [], self._budget_bytes + 1
            for each in sorted(longer, key=lambda each: each[:2]):
                if each[1] < least_bytes and self._host_slack_bytes(each[2]) >= 0:
                    front.append(each)
                    least_bytes = each[1]
            front = front[:: -(1 + len(front) // MOST_TRADES)]  # The leanest always stays.
        return (plans for _, _, plans in front)

    def _weight(self, plan: Summary) -> tuple[bool, int]:
        """How little room the rank would have with this plan on all its stages."""
        alike = [plan] * len(self._most)
        size_bytes = rank_peak(self._table, self._rank, list(map(figures_of, alike))).size_bytes
        return self._host_slack_bytes(alike) < 0, size_bytes

    def _slack_bytes(self, plans: list[Summary]) -> int:
        size_bytes = rank_peak(self._table, self._rank, list(map(figures_of, plans))).size_bytes
        slack_bytes = self._budget_bytes - size_bytes
        return slack_bytes if self._host_slack_bytes(plans) >= 0 else min(slack_bytes, -1)

    def _host_slack_bytes(self, plans: list[Summary]) -> int:
        """With these plans on the first stages."""
        host = self._table.devices.host
        return (host.memory_bytes if host else 0) - sum(
            own.host_standing_bytes + most * own.host_kept_bytes
            for most, own in zip(self._most, map(figures_of, plans), strict=False)
        )


def _time_s(plans: Sequence[Summary]) -> float:
    return sum(plan.step_time_s or 0.0 for plan in plans)
