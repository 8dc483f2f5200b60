"""The solves that a search has had, and those that it waits for.

A study keeps no state, so the search is written as if every solve answered at once, and is run
from its start in each turn. A solve that has not ended raises `Waiting`.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Literal, NamedTuple, TypeVar

from meshplan.solver.studies.pipelines.candidates import Candidate
from meshplan.solver.studies.study import StudyAttempt

T = TypeVar("T")
R = TypeVar("R")


class Demand(NamedTuple):
    """One solve: of these pieces, within a set-up. Without pieces, of the whole step.

    The budget is for `copies` such stages, with `in_flight` passes among them. A solve for
    the `pass` has so many passes that its bound is one on the time of a pass alone. One for the
    `holding` has many copies, and a host for each pass; see `proofs`.
    """

    candidate: Candidate
    pieces: tuple[int, int] | None = None
    in_flight: int = 1
    budget_bytes: int = 0
    copies: int = 1
    purpose: Literal["plan", "probe", "pass", "holding"] = "plan"

    @property
    def key(self) -> Hashable:
        """Equal for demands that one solve serves, whatever their schedules."""
        return self.candidate[:2], *self[1:]

    def is_as_roomy(self, other: "Demand") -> bool:
        """Whether every plan that suits the other suits this one."""
        is_lighter = self.in_flight <= other.in_flight and self.copies <= other.copies
        return is_lighter and self.budget_bytes >= other.budget_bytes


class Waiting(Exception):
    """The search cannot go on until these solves have ended."""

    def __init__(self, demands: Sequence[Demand]) -> None:
        self.demands = demands


class Solves:
    """The attempts so far. `used` has those that this run of the search has come to.

    With `work_of`, a solve counts for the work that it is allowed, and not for the seconds that it
    took, so that the machine's load decides nothing.
    """

    def __init__(
        self, attempts: Iterable[StudyAttempt], work_of: Callable[[Demand], float] | None = None
    ) -> None:
        self.attempts = {attempt.trial.key: attempt for attempt in attempts}
        self.used: dict[Hashable, float] = {}
        self._work_of = work_of

    def of(self, demands: Sequence[Demand]) -> list[StudyAttempt]:
        """The ended attempts of demands that may be solved side by side."""
        found = [self.attempts.get(demand.key) for demand in demands]
        pairs = list(zip(demands, found, strict=True))
        if waiting := [demand for demand, attempt in pairs if not attempt or attempt.is_open]:
            raise Waiting(waiting)
        self.used |= {demand.key: self.cost_s(demand) for demand in demands}
        return [attempt for attempt in found if attempt]

    def cost_s(self, demand: Demand) -> float:
        """What a solve that has ended counts for."""
        summary = self.attempts[demand.key].summary
        if summary is None:
            return 0.0
        return self._work_of(demand) if self._work_of else summary.solve_time_s

    @property
    def spent_s(self) -> float:
        return math.fsum(self.used.values())


def side_by_side(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Does the work on each item, and waits for the solves of all of them together."""
    results, waiting = [], list[Demand]()
    for item in items:
        try:
            results.append(work(item))
        except Waiting as pause:
            waiting += pause.demands
    if waiting:
        raise Waiting(waiting)
    return results
