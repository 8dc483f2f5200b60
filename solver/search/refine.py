"""Solves one model of the space, adding cuts until its solutions replay as promised."""

import logging
import math
from collections import Counter
from collections.abc import Generator, Hashable
from itertools import cycle, islice

import numpy as np

from meshplan.solver.engines import OPTIMAL_GAP
from meshplan.solver.engines.arrays import Floats
from meshplan.solver.engines.branching import Tree, dive
from meshplan.solver.engines.clock import Clock
from meshplan.solver.engines.cpsat import CpSatResult, Style, minimise
from meshplan.solver.engines.relaxation import Relaxation, Relaxed
from meshplan.solver.model.label_costs import label_costs
from meshplan.solver.model.subspace import Subspace
from meshplan.solver.schedule.events import Loads, Moment, moment_of
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.search.context import Findings, StageContext
from meshplan.solver.search.incumbent import BindingCuts, Finding, ViolatedPeak
from meshplan.solver.space.space import Decisions

log = logging.getLogger(__name__)


class Refinement:
    """A model with its cuts and its bound, which gets a `share` of the time once it is built.

    It stops within `gap` of the best schedule. A model that allows every recompute yields bounds,
    as far as the labels that it leaves out have them; a narrower one just finds candidates.
    `point` is the latest optimum of its relaxation, or of the branch with the lowest bound. It
    `is_approximate` once the simplex method has proved too slow, and the first-order one took over.
    """

    def __init__(
        self, context: StageContext, subspace: Subspace, share: float, gap: float = OPTIMAL_GAP / 2
    ) -> None:
        self._context, self._tuning, self._gap = context, context.parameters, gap
        goal, amount = context.goal, max(share * context.clock.left, self._tuning.least_model_s)
        self._outside: float | None = None
        if len(subspace.repeatable) == len(context.space.flow.repeatable):
            counts = [len(group.labels) for group in context.space.groups]
            self._outside = goal.bounds.outside(subspace.domains, counts)
        self.model = goal.model(subspace)
        self.point: Floats | None = None
        self._objective, self._unit = goal.objective(self.model), goal.unit(self.model)
        self._relaxation = Relaxation(self.model.program, self._objective)
        self._root: Relaxed | None = None
        self._tree: Tree | None = None
        self._bound, self._margin_bytes = -math.inf, 0
        self._layouts = goal.best.layouts
        self._cut_kinds: set[Hashable] = set()
        self._is_wide = len(self.model.program.upper) > self._tuning.wide_variables
        trial_s = context.subspaces.simplex_s(subspace)
        self._simplex_s = max(trial_s, self._tuning.simplex_share * amount)
        self.is_approximate = not self._simplex_s
        self.clock = context.clock.lasting(min(amount, context.clock.left))
        log.debug("%.1f for a model of %s", amount, Counter(self.model.program.names))

    @property
    def is_over(self) -> bool:
        """Whether there is nothing more to gain here, or no time to gain it."""
        return self._is_closed or self.clock.is_up

    @property
    def promise(self) -> float:
        """The share of the best schedule's value that this model might still save."""
        goal = self._context.goal
        return 0.0 if self._is_closed else 1 - max(self._bound, 0) * self._unit / goal.value

    def labelings(self, point: Floats | None = None) -> list[tuple[int, ...]]:
        """The heaviest labelings that a point mixes; by default, the latest."""
        point = self.point if point is None else point
        is_solved = self._root is not None and self._root.point is not None
        count = self._tuning.labelings if is_solved else 1
        return [] if point is None else list(islice(self.model.labelings(point), count))

    def take_binding_cuts(self) -> bool:
        """Adds the cuts that other models have found to matter. Returns whether any is new."""
        known, tuning = self._context.incumbent, self._tuning
        most = tuning.wide_cuts if self._is_wide else tuning.cuts_per_round
        moments = (known.binding_cuts or known.cut_pool)[:most]
        added = (
            self.model.add_cut(m) for m in moments if not (self.model.held and self.clock.is_up)
        )
        return any(list(added))

    def relax(self, rounds: int = 1) -> Findings:
        """Solves the relaxation, again after each time that its rounding has called for cuts."""
        for done in range(rounds):
            if done and (self._is_closed or not (yield from self.cut_off()) or self.is_over):
                return
            self._load()
            relaxed = self._relaxed()
            yield from self._prove(relaxed.bound, relaxed.reduced_costs)
            self._root, self.point = relaxed, relaxed.point
            if self.point is None and self._is_wide and relaxed.bound < self._cutoff:
                self.point = self._relaxation.last_point()  # Time ran out; this still has layouts.
            duals = dict(zip(self.model.held, relaxed.duals, strict=True))
            if binding := sorted(filter(duals.get, duals), key=duals.__getitem__):
                yield BindingCuts(tuple(binding))

    def rounded(self) -> Schedule | None:
        """The schedule nearest to `point`, if its layouts are legal."""
        return None if self.point is None else self._schedule(self.model.round(self.point))

    def leaner_point(self, margin_bytes: int) -> Floats | None:
        """The relaxation's optimum with that much less memory, if it could beat the best."""
        self._load()
        self._relaxation.tighten(margin := margin_bytes // self.model.unit_bytes)
        relaxed = self._relaxed()
        self._relaxation.tighten(-margin)
        return relaxed.point if relaxed.bound < self._cutoff else None

    def cut_off(self) -> Generator[Finding, None, bool]:
        """Tries the rounding of `point`, and cuts at its peaks. Returns whether it added any."""
        if self.point is None or (schedule := self.rounded()) is None:
            return False
        yield schedule
        yield from self._context.repaired(schedule)
        values = np.ceil(self.point).astype(int).tolist()
        limit_bytes = self._context.goal.promised_bytes(self.model, values)
        return (yield from self._add_cuts(schedule, limit_bytes))

    def dive(self, patience: Clock) -> Findings:
        """Tries the whole points that lie on a way down from the relaxation's optimum."""
        self._load()
        # Half a dive is worth little, so one that has begun may go on for a while.
        amount = max(patience.left, min(self._tuning.sketch_s, self._context.clock.left))
        clock, stakes = patience.lasting(amount), self.model.stakes()

        def cutoff() -> float:
            return -math.inf if self._context.goal.is_reached else self._cutoff

        for point in dive(self._relaxation, stakes, clock, patience, cutoff):
            self.point = point
            yield from self.cut_off()
            self._load()

    def branch(self, clock: Clock) -> Findings:
        """Raises the bound, until the lowest branch is whole and breaks no new cut."""
        tree = self._tree or Tree(self._relaxation, self.model.stakes(), self._tuning.trials)
        self._tree = tree
        while not (self.is_over or clock.is_up):
            self._load()
            point, is_stuck = tree.grow(self.clock, self._cutoff)
            self.point = self.point if point is None else point
            if tree.bound > self._bound:
                yield from self._prove(tree.bound)
            if is_stuck and not (yield from self.cut_off()):
                return

    def solve(self, clock: Clock) -> Findings:
        """Runs CP-SAT in slices of growing length, so that little is spent on too few cuts."""
        tuning, amount = self._tuning, self._tuning.first_slice_s
        styles = (Style.RELAXATION, Style.CONFLICTS)
        is_weak = self._bound < self._cutoff * (1 - tuning.weak_gap)
        turns = cycle(reversed(styles) if is_weak else styles)
        style = next(turns)
        while not (self._is_closed or clock.is_up):
            gap = self._useful_gap
            result = self._minimise(min(amount, clock.left), style)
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
            is_final = result.is_finished and self._useful_gap >= gap * 0.99
            if not (has_cuts or self._tighten(excess_bytes)) and is_final:
                return

    @property
    def _is_closed(self) -> bool:
        return self._bound >= self._cutoff or self._context.goal.is_reached

    @property
    def _cutoff(self) -> float:
        return self._context.goal.enough(self._gap) / self._unit

    @property
    def _useful_gap(self) -> float:
        goal = self._context.goal
        return 1 - goal.enough(self._gap) / goal.target if goal.target else self._gap

    def _relaxed(self) -> Relaxed:
        # Once the rows are written, it would be a waste not to solve them.
        clock = self.clock.lasting(max(self.clock.left, self._tuning.least_simplex_s))
        if self.is_approximate:
            return self._relaxation.approximate(clock, self._cutoff)
        # To change methods just before the end would waste both.
        is_long = clock.left > 2 * self._simplex_s
        relaxed = self._relaxation.solve(clock.lasting(self._simplex_s) if is_long else clock)
        if not is_long or relaxed.point is not None or relaxed.bound >= self._cutoff:
            return relaxed
        self.is_approximate = True
        return self._relaxation.approximate(clock, self._cutoff)

    def _load(self) -> None:
        self._relaxation.load(self.clock, self._context.goal.rows(self.model))

    def _prove(self, bound: float, reduced_costs: Floats | None = None) -> Findings:
        self._bound, outside, by_label = max(self._bound, bound), self._outside, None
        log.debug("bound %.6g with %d cuts", bound * self._unit, len(self.model.held))
        if outside is None or outside <= self._context.goal.bounds.value:
            return
        if reduced_costs is not None and self._context.subspaces.has_many_layouts:
            costs = label_costs(self.model.variables, reduced_costs)
            by_label = [np.minimum((bound + row) * self._unit, outside) for row in costs]
        yield self._context.goal.bound(min(bound * self._unit, outside), by_label)

    def _schedule(self, decisions: Decisions) -> Schedule | None:
        """The schedule of some decisions, or None if their layouts are not legal together."""
        space = self._context.space
        if self._layouts.labels != decisions.labels:
            self._layouts = Layouts(space, decisions.labels)
        return Schedule(space, decisions, self._layouts) if self._layouts.is_legal else None

    def _minimise(self, amount: float, style: Style) -> CpSatResult:
        """CP-SAT from the best schedule, less the values that the reduced costs rule out."""
        goal, program = self._context.goal, self.model.program
        ranges = self._root and self._root.ranges(program.upper, goal.value / self._unit)
        rows, hint = goal.rows(self.model, self._margin_bytes), program.values_in(goal.best)
        effort = self._context.effort(self.clock.lasting(amount), style, self._useful_gap / 2)
        return minimise(program, self._objective, rows, effort, hint, ranges)

    def _tighten(self, excess_bytes: int) -> bool:
        """Asks for that much less memory, since counts and rounded sizes can understate a cut."""
        if excess_bytes <= 0 or not self.model.held or self._objective is self.model.peak:
            return False
        self._margin_bytes += max(excess_bytes, self.model.unit_bytes, self._margin_bytes // 2)
        return True

    def _add_cuts(self, schedule: Schedule, limit_bytes: int) -> Generator[Finding, None, bool]:
        """Cuts at a schedule's violated peaks, in at most half the time that is left."""
        most, added = 1 if self._is_wide else self._tuning.cuts_per_round, 0
        writing = self.clock.share(0.5)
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
