"""Solves one model of the space, adding memory rows until its solutions replay as promised."""

import logging
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import cycle

import numpy as np

from meshplan.solver.engines.cpsat import Style, minimise
from meshplan.solver.engines.relaxation import Limits, Relaxation, Relaxed
from meshplan.solver.heuristics.repair import repair
from meshplan.solver.model.scope import Scope
from meshplan.solver.schedule.events import Loads, Moment, moment_of
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.search.goals import Goal
from meshplan.solver.search.incumbent import OPTIMAL_GAP

ROWS_PER_ROUND = 6
ROWS_PER_KIND = 1
SOLUTIONS_REPLAYED = 3
FIRST_SLICE_S = 1.0
WIDE_VARIABLES = 2000
FIRST_WIDE_ROWS = 2
SMALL_VARIABLES = 6000
MOST_BRANCHES, WEAK_PEAK_BRANCHES = 24, 6
PEAK_ROOM = 16
IN_SUPPORT = 0.01
RELAXATION_SHARE = 0.6
# A relaxation this far below the best plan is no guide; clause learning does better there.
WEAK_GAP = 0.1

log = logging.getLogger(__name__)


class Refinement:
    """Only a model of the whole space proves a bound; a narrower one just finds plans."""

    def __init__(self, goal: Goal, scope: Scope, seconds: float, is_whole: bool) -> None:
        self._goal, self._state, self._is_whole = goal, goal.state, is_whole
        self.model = goal.model(scope)
        self._objective = goal.objective(self.model)
        self._margin_bytes = 0
        self.bound = -math.inf
        self.relaxed: Relaxed | None = None
        self._relaxation: Relaxation | None = None
        self._leaves: list[Relaxed] = []
        self._rows_by_kind: Counter[Hashable] = Counter()
        self._is_wide = scope.bands is not None and len(self.model.program.upper) > WIDE_VARIABLES
        for moment in self._first_moments():
            if self._state.seconds_left > 0:
                self.model.watch(moment)
        self._deadline = min(self._state.clock.now + seconds, self._state.deadline)
        log.debug(
            "model of %d labels, %s: %d variables; %.1f s for it", sum(map(len, scope.domains)),
            "counted" if scope.bands else "exact", len(self.model.program.upper), seconds,
        )  # fmt: skip

    def _first_moments(self) -> list[Moment]:
        """A row over many layouts or blocks is slow to write, so few are watched from the start."""
        dearest, crowded = list(self._state.binding), list(self._state.crowded)
        if self._is_wide:
            return (dearest or crowded)[:FIRST_WIDE_ROWS]
        if self.model.scope.bands or len(self.model.program.upper) > SMALL_VARIABLES:
            return list(dict.fromkeys(dearest + crowded))[:ROWS_PER_ROUND]
        return crowded

    @property
    def _seconds_left(self) -> float:
        return self._deadline - self._state.clock.now

    @property
    def is_over(self) -> bool:
        is_closed = self.bound >= self._goal.to_beat(self.model) * (1 - OPTIMAL_GAP / 2)
        return is_closed or self._seconds_left <= 0 or self._goal.is_reached

    @property
    def is_weak(self) -> bool:
        return self.bound < self._goal.to_beat(self.model) * (1 - WEAK_GAP)

    def relax(self, rounds: int) -> None:
        """Adds the rows that the relaxation's rounded solutions break."""
        goal, model = self._goal, self.model
        for _ in range(rounds):
            if self.is_over:
                return
            if self.relaxed and not self._watch_relaxed(self.relaxed):
                return
            self._relaxation = Relaxation(
                model.program, self._objective, goal.rows(model, 0), self._state.clock
            )
            relaxed = self._relaxation.solve(self._seconds_left * RELAXATION_SHARE)
            if relaxed is None:
                self._relaxation = None
                return
            self.relaxed = relaxed
            self._prove(relaxed.bound)
            log.debug("relaxation with %d rows: bound %.6g", len(model.held), relaxed.bound)
            prices = dict(zip(model.held, relaxed.prices, strict=False))
            if binding := sorted(filter(prices.get, prices), key=prices.__getitem__):
                self._state.binding = dict.fromkeys(binding)

    def _watch_relaxed(self, relaxed: Relaxed) -> bool:
        """Adds the rows that other models have found binding since, or else those it breaks."""
        if any([self.model.watch(moment) for moment in self._state.binding]):
            return True
        schedule = self._state.evaluate(self.model.round(relaxed.point))
        if schedule is None:
            return False
        self._log("relaxed", schedule)
        repair(self._state, schedule)
        values = [math.ceil(value) for value in relaxed.point]
        return self._watch(schedule, self._goal.promised_bytes(self.model, values))

    def support(self) -> list[list[int]]:
        """The labels that the relaxation uses, or the best schedule."""
        points = [relaxed.point for relaxed in (self.relaxed, *self._leaves) if relaxed]
        return [
            [
                label
                for label, chosen in group.items()
                if label == best or any(chosen.at(point) > IN_SUPPORT for point in points)
            ]
            for group, best in zip(
                self.model.sharding.labels, self._goal.best.decisions.labels, strict=True
            )
        ]

    def branch(self, until_gap: float) -> None:
        """Raises the bound by splitting on the largest choices that the relaxation blends.

        On two mesh axes this is many times faster than CP-SAT's own tree.
        """
        if self.relaxed is None or self._relaxation is None:
            return
        # A peak is often a few large tensors, such as the logits, and a few branches settle those.
        weak_branches = WEAK_PEAK_BRANCHES if self._objective is self.model.peak else 0
        # A branch with no solution has no prices to prove that by, so the peak may pass the best.
        roomy = {at: (0, PEAK_ROOM * self.model.program.upper[at]) for at in self.model.peak.terms}
        nodes: list[tuple[Relaxed, Limits]] = [(self.relaxed, roomy)]
        for done in range(MOST_BRANCHES):
            nodes.sort(key=lambda node: -node[0].bound)
            relaxed, limits = nodes.pop()
            self._prove(relaxed.bound)
            self._leaves = [relaxed]
            variable = self.model.most_blended(relaxed.point)
            is_near = relaxed.bound >= self._goal.to_beat(self.model) * (1 - until_gap)
            is_hopeless = self.is_weak and done >= weak_branches
            if variable is None or is_near or is_hopeless or self.is_over:
                return
            for value in (0, 1):
                narrower = limits | {variable: (value, value)}
                child = self._relaxation.solve(self._seconds_left, narrower)
                if child is None:
                    return
                nodes.append((child, narrower))
            log.debug("branched: %s", sorted(node[0].bound for node in nodes))

    def solve(self) -> None:
        """Runs CP-SAT in slices of growing length, so that little is spent on too few rows."""
        goal, model, state = self._goal, self.model, self._state
        slice_s = FIRST_SLICE_S
        is_small = model.scope.bands is None and len(model.program.upper) <= SMALL_VARIABLES
        styles = cycle(reversed(Style) if is_small or self.is_weak else Style)
        style = next(styles)
        while not self.is_over:
            effort = state.effort(min(slice_s, self._seconds_left), style)
            rows = goal.rows(model, self._margin_bytes)
            hint = model.program.values_in(goal.best)
            result = minimise(model.program, self._objective, rows, effort, hint, self._limits())
            if not self._margin_bytes:
                self._prove(math.inf if result.bound is None else result.bound)
            excess_bytes, has_grown = 0, False
            for values in result.solutions[-SOLUTIONS_REPLAYED:]:
                schedule = state.evaluate(model.decode(values))
                assert schedule is not None, "the model allows legal layouts only"
                promised_bytes = goal.promised_bytes(model, values)
                excess_bytes = schedule.needed_bytes - promised_bytes
                self._log("solved", schedule)
                if values is result.solutions[-1]:
                    repair(state, schedule)
                    has_grown = self._watch(schedule, promised_bytes)
            log.debug("%s: finished %s, bound %s", style.name, result.is_finished, result.bound)
            if not result.is_finished:
                style = next(styles)
                slice_s *= 1.2 if has_grown else 2
            if has_grown:
                continue
            if excess_bytes > 0 and goal.rows(model, 0) and self._tighten(excess_bytes):
                continue
            if result.is_finished:
                return

    def _tighten(self, excess_bytes: int) -> bool:
        """Counts and rounded sizes can understate a row; then ask the model for that much less."""
        if self._objective is self.model.peak:
            return False
        self._margin_bytes += max(excess_bytes, self.model.unit_bytes, self._margin_bytes // 2)
        return True

    def _limits(self) -> Sequence[tuple[int, int]] | None:
        if self.relaxed is None:
            return None
        upper = self.model.program.upper
        known = len(self.relaxed.point)
        limits = self.relaxed.limits(upper[:known], self._goal.to_beat(self.model))
        return limits + [(0, high) for high in upper[known:]]

    def _prove(self, bound: float) -> None:
        self.bound = max(self.bound, bound)
        if self._is_whole:
            self._goal.prove(self.model, bound)

    def _watch(self, schedule: Schedule, limit_bytes: int) -> bool:
        """Writing rows may take half the time that is left; solving with them needs the rest."""
        added, kept_s = 0, max(self._seconds_left / 2, 0)
        for moment in crests(schedule.loads, limit_bytes):
            if added == (1 if self._is_wide else ROWS_PER_ROUND) or self._seconds_left <= kept_s:
                break
            kind = self._kind_of(moment)
            if self._rows_by_kind[kind] < ROWS_PER_KIND and self.model.watch(moment):
                self._rows_by_kind[kind] += 1
                self._state.crowded[moment] = None
                added += 1
        return added > 0

    def _kind_of(self, moment: Moment) -> Hashable:
        """Counts cannot tell the blocks of a band apart, so its like rows say much the same."""
        space, bands = self._state.space, self.model.scope.bands or {}
        node = space.flow.nodes[moment[0]]
        return (bands[node], space.blocks.part_of[node]) if node in bands else moment

    def _log(self, event: str, schedule: Schedule) -> None:
        program = self.model.program
        log.debug(
            "%s: %.6g s, %d bytes; bound %.6g of %.6g; %d variables, %d memory rows; %.1f s left",
            event, schedule.time_s, schedule.peak_bytes, self.bound,
            self._goal.to_beat(self.model), len(program.upper), len(self.model.held),
            self._state.seconds_left,
        )  # fmt: skip


def crests(loads: Loads, limit_bytes: int) -> list[Moment]:
    """The top of each stretch that is over the limit, highest first."""
    over = np.flatnonzero(loads.size_bytes > limit_bytes)
    by_height = np.lexsort((over, loads.size_bytes[over]))[::-1]
    stretch = over - np.arange(len(over))
    _, tops = np.unique(stretch[by_height], return_index=True)
    return [moment_of(at) for at in loads.at[over[by_height[np.sort(tops)]]].tolist()]
