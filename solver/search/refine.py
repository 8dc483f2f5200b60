"""Solves one model of the space, adding cuts until its solutions replay as promised."""

import logging
import math
from collections import Counter
from collections.abc import Generator, Hashable
from itertools import cycle

import numpy as np

from meshplan.solver.engines import OPTIMAL_GAP
from meshplan.solver.engines.cpsat import CpSatResult, Style, minimise
from meshplan.solver.engines.relaxation import Ranges, Relaxation, Relaxed
from meshplan.solver.model.subspace import Domains, Subspace
from meshplan.solver.schedule.events import Loads, Moment, moment_of
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.search.context import Findings, StageContext
from meshplan.solver.search.incumbent import BindingCuts, Finding, ViolatedPeak
from meshplan.solver.space.space import Decisions

# A branch with no solution has no duals to prove that by, so its peak gets this much room.
PEAK_ROOM = 16

log = logging.getLogger(__name__)


class Refinement:
    """A model with its cuts and its bound, which gets a `share` of the time once it is built.

    Only a model of the whole space yields bounds; a narrower one just finds candidates.
    """

    def __init__(
        self, context: StageContext, subspace: Subspace, share: float, is_whole: bool = False
    ) -> None:
        self._context, self._tuning, self._is_whole = context, context.parameters, is_whole
        amount = share * context.clock.left
        self.model = context.goal.model(subspace)
        self.relaxed: Relaxed | None = None
        self._objective = context.goal.objective(self.model)
        self._bound, self._margin_bytes = -math.inf, 0
        self._layouts = context.goal.best.layouts
        self._relaxation: Relaxation | None = None
        self._leaf: Relaxed | None = None
        self._cut_kinds: set[Hashable] = set()
        size = len(self.model.program.upper)
        self._is_wide = bool(subspace.partition) and size > self._tuning.wide_variables
        for moment in self._first_cuts():
            if not context.clock.is_up:
                self.model.add_cut(moment)
        self._clock = context.clock.lasting(min(amount, context.clock.left))
        log.debug("%.1f for a model of %s", amount, Counter(self.model.program.names))

    @property
    def is_weak(self) -> bool:
        """Whether the bound is too far below the best schedule to be a guide."""
        return not self._is_within(self._bound, self._tuning.weak_gap)

    def relax(self, rounds: int) -> Findings:
        """Solves the relaxation, again after each time that its rounding has called for cuts."""
        model = self.model
        for _ in range(rounds):
            if self._is_over or (self.relaxed and not (yield from self._cut_off(self.relaxed))):
                return
            relaxation = Relaxation(model.program, self._objective, self._context.goal.rows(model))
            relaxed = relaxation.solve(self._clock.share(self._tuning.simplex_share))
            self._relaxation = relaxed and relaxation
            if relaxed is None:
                return
            self.relaxed = relaxed
            yield from self._prove(relaxed.bound)
            duals = dict(zip(model.held, relaxed.duals, strict=False))
            if binding := sorted(filter(duals.get, duals), key=duals.__getitem__):
                yield BindingCuts(tuple(binding))

    def branch(self) -> Findings:
        """Raises the bound by branching on the most fractional variables, lowest bound first.

        On two mesh axes this is many times faster than CP-SAT's own tree.
        """
        if self.relaxed is None or self._relaxation is None:
            return
        model, tuning = self.model, self._tuning
        weak_branches = tuning.weak_peak_branches if self._objective is model.peak else 0
        roomy = {at: (0, PEAK_ROOM * model.program.upper[at]) for at in model.peak.terms}
        nodes: list[tuple[Relaxed, Ranges]] = [(self.relaxed, roomy)]
        for done in range(tuning.most_branches):
            nodes.sort(key=lambda node: -node[0].bound)
            self._leaf, ranges = nodes.pop()
            yield from self._prove(self._leaf.bound)
            variable = model.most_fractional(self._leaf.point)
            is_near = self._is_within(self._leaf.bound, tuning.aggregated_gap)
            is_hopeless = self.is_weak and done >= weak_branches
            if variable is None or is_near or is_hopeless or self._is_over:
                return
            for value in (0, 1):
                narrower = ranges | {variable: (value, value)}
                child = self._relaxation.solve(self._clock, narrower)
                if child is None:
                    return
                nodes.append((child, narrower))

    def solve(self) -> Findings:
        """Runs CP-SAT in slices of growing length, so that little is spent on too few cuts."""
        tuning, amount = self._tuning, self._tuning.first_slice_s
        styles = (Style.RELAXATION, Style.CONFLICTS)
        turns = cycle(reversed(styles) if self._is_small or self.is_weak else styles)
        style = next(turns)
        while not self._is_over:
            result = self._minimise(min(amount, self._clock.left), style)
            if not self._margin_bytes:
                yield from self._prove(math.inf if result.bound is None else result.bound)
            excess_bytes, has_cuts = 0, False
            for values in result.solutions[-tuning.solutions_replayed :]:
                schedule = self._schedule(self.model.variables.decode(values))
                assert schedule is not None, "the model allows legal layouts only"
                yield schedule
                promised_bytes = self._context.goal.promised_bytes(self.model, values)
                excess_bytes = schedule.needed_bytes - promised_bytes
                if values is result.solutions[-1]:
                    yield from self._context.repaired(schedule)
                    has_cuts = yield from self._add_cuts(schedule, promised_bytes)
            if not result.is_finished:
                style = next(turns)
                amount *= tuning.slice_growth_with_cuts if has_cuts else tuning.slice_growth
            if not (has_cuts or self._tighten(excess_bytes)) and result.is_finished:
                return

    def support(self) -> Domains:
        """The labels that the relaxation uses, or the best schedule."""
        points = [relaxed.point for relaxed in (self.relaxed, self._leaf) if relaxed]
        least, best = self._tuning.least_support, self._context.goal.best.layouts.labels
        return [
            [at for at, x in group.items() if at == own or any(x.at(p) > least for p in points)]
            for group, own in zip(self.model.variables.label, best, strict=True)
        ]

    @property
    def _is_small(self) -> bool:
        size = len(self.model.program.upper)
        return not self.model.subspace.partition and size <= self._tuning.small_variables

    @property
    def _is_over(self) -> bool:
        is_closed = self._is_within(self._bound, OPTIMAL_GAP / 2)
        return is_closed or self._clock.is_up or self._context.goal.is_reached

    def _is_within(self, bound: float, gap: float) -> bool:
        return bound >= self._context.goal.to_beat(self.model) * (1 - gap)

    def _prove(self, bound: float) -> Findings:
        self._bound = max(self._bound, bound)
        log.debug("bound %.6g with %d cuts", bound, len(self.model.held))
        if self._is_whole:
            yield self._context.goal.bound(self.model, bound)

    def _schedule(self, decisions: Decisions) -> Schedule | None:
        """The schedule of some decisions, or None if their layouts are not legal together."""
        space = self._context.space
        if self._layouts.labels != decisions.labels:
            self._layouts = Layouts(space, decisions.labels)
        return Schedule(space, decisions, self._layouts) if self._layouts.is_legal else None

    def _minimise(self, amount: float, style: Style) -> CpSatResult:
        """CP-SAT from the best schedule, less the values that the reduced costs rule out."""
        goal, program, ranges = self._context.goal, self.model.program, None
        if self.relaxed:
            known = len(self.relaxed.point)
            ranges = self.relaxed.ranges(program.upper[:known], goal.to_beat(self.model))
            ranges += [(0, high) for high in program.upper[known:]]
        rows, hint = goal.rows(self.model, self._margin_bytes), program.values_in(goal.best)
        effort = self._context.effort(self._clock.lasting(amount), style)
        return minimise(program, self._objective, rows, effort, hint, ranges)

    def _tighten(self, excess_bytes: int) -> bool:
        """Asks for that much less memory, since counts and rounded sizes can understate a cut."""
        if excess_bytes <= 0 or not self.model.held or self._objective is self.model.peak:
            return False
        self._margin_bytes += max(excess_bytes, self.model.unit_bytes, self._margin_bytes // 2)
        return True

    def _first_cuts(self) -> tuple[Moment, ...]:
        """The cuts to start with: few where each spans many layouts or blocks, and is slow."""
        binding, pool = self._context.incumbent.binding_cuts, self._context.incumbent.cut_pool
        if self._is_wide:
            return (binding or pool)[: self._tuning.first_wide_cuts]
        if self._is_small:
            return pool
        return tuple(dict.fromkeys(binding + pool))[: self._tuning.cuts_per_round]

    def _cut_off(self, relaxed: Relaxed) -> Generator[Finding, None, bool]:
        """Adds the cuts that other models have found binding since, or else those it violates."""
        if any([self.model.add_cut(moment) for moment in self._context.incumbent.binding_cuts]):
            return True
        schedule = self._schedule(self.model.round(relaxed.point))
        if schedule is None:
            return False
        yield schedule
        yield from self._context.repaired(schedule)
        values = [math.ceil(value) for value in relaxed.point]
        limit_bytes = self._context.goal.promised_bytes(self.model, values)
        return (yield from self._add_cuts(schedule, limit_bytes))

    def _add_cuts(self, schedule: Schedule, limit_bytes: int) -> Generator[Finding, None, bool]:
        """Cuts at a schedule's violated peaks, in at most half the time that is left."""
        most, added = 1 if self._is_wide else self._tuning.cuts_per_round, 0
        writing = self._clock.share(0.5)
        for moment in violated_peaks(schedule.loads, limit_bytes):
            if added == most or writing.is_up:
                break
            kind = self._kind_of(moment)
            if kind not in self._cut_kinds and self.model.add_cut(moment):
                self._cut_kinds.add(kind)
                added += 1
                yield ViolatedPeak(moment)
        return added > 0

    def _kind_of(self, moment: Moment) -> Hashable:
        """What tells cuts apart: those in blocks that are aggregated say much the same."""
        space, partition = self._context.space, self.model.subspace.partition or {}
        node = space.flow.nodes[moment[0]]
        return (partition[node], space.blocks.part_of[node]) if node in partition else moment


def violated_peaks(loads: Loads, limit_bytes: int) -> list[Moment]:
    """The top of each stretch that is over the limit, highest first."""
    over = np.flatnonzero(loads.size_bytes > limit_bytes)
    by_height = np.lexsort((over, loads.size_bytes[over]))[::-1]
    stretch = over - np.arange(len(over))
    _, tops = np.unique(stretch[by_height], return_index=True)
    return [moment_of(at) for at in loads.at[over[by_height[np.sort(tops)]]].tolist()]
