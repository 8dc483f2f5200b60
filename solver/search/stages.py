"""The order in which models of the space are solved: coarse and wide first, exact last."""

from meshplan.schemas.layout import Layout
from meshplan.solver.engines.relaxation import Relaxation
from meshplan.solver.engines.rounds import LEAST_SECONDS_TO_COMPILE
from meshplan.solver.heuristics import pairwise
from meshplan.solver.heuristics.checkpoints import checkpointed, interior
from meshplan.solver.model.scope import Scope
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.search.goals import Goal, LeastTime
from meshplan.solver.search.refine import Refinement
from meshplan.solver.space.flow import Node
from meshplan.solver.space.labels import Label
from meshplan.solver.space.space import Space

RELAXATION_ROUNDS = 8
WIDE_RELAXATION_ROUNDS = 3
# Counts over blocks blur a tensor or two, so a counting model cannot prove much less than this.
COUNTING_GAP = 1e-3
# The exact model of a larger space does not end within any usual time limit.
MOST_EXACT_LABELS = 12_000
# With no more labels than this over all nodes, the exact model is best solved at once.
FEW_LABELS = 200
# With few layouts open, a choice per block is affordable for this many repeatable nodes.
MOST_UNCOUNTED_NODES = 400
LATER_BUILDS = 8
# Building and relaxing a model takes at least this long for each pair of layouts; and past so
# many pairs, longer in proportion.
LEAST_S_PER_PAIR, EASY_PAIRS = 6e-5, 60_000
# Memory rows multiply that, and more so where they follow long chains of recomputes.
ROWS_FACTOR, LONG_CHAIN_FACTOR = 2, 8
# A model with a choice per block also takes this long for each node.
LEAST_S_PER_EXACT_NODE = 1.5e-4


def pursue(goal: Goal) -> None:
    """Runs until the goal is reached, the time is up, or no model is left that could help."""
    _Stages(goal).run()


class _Stages:
    def __init__(self, goal: Goal) -> None:
        self._goal, self._state, self._space = goal, goal.state, goal.state.space
        space = self._space
        self._whole = Scope.everything(space)
        self._counted = self._whole._replace(bands=dict.fromkeys(space.blocks.part_of, 0) or None)
        # Most peaks lie in the first or the last block, where only a block's own choices see them.
        self._banded = self._whole._replace(bands=_ends_apart(space) or None)
        self._is_small = len(self._whole.repeatable) <= MOST_UNCOUNTED_NODES
        self._narrow = self._whole if self._is_small else self._banded
        # Keeping the tensors between blocks keeps each recompute, and so each row, local.
        regions = {node: space.blocks.block_of.get(node) for node in space.flow.nodes}
        has_blocks = bool(space.blocks.part_of)
        self._local = frozenset(interior(regions) if has_blocks else checkpointed(space)["block"])
        self._is_for_time = isinstance(goal, LeastTime)
        self._wide_build_s = 0.0
        self._tried: list[list[list[int]]] = []
        self._has_layouts = any(len(group.labels) > 1 for group in space.groups)

    @property
    def _is_open(self) -> bool:
        return not self._goal.is_reached and self._state.seconds_left > 0

    def run(self) -> None:
        if not self._is_open:
            return
        self._state.crowded.setdefault(self._goal.best.peak_moment)
        is_counted = self._counted.bands is not None
        if is_counted or not self._is_small:
            # For the least memory this is the main hope: there the wide relaxation is weak.
            self._solve(self._as_best(self._narrow), 0.1 if self._is_for_time else 0.35)
        size = sum(len(costs.runs) for costs in self._space.costs.values())
        if self._has_layouts and size > FEW_LABELS and self._is_open:
            has_gained = self._sweep_axes()
            if self._is_open and not self._choose_layouts():
                while has_gained:
                    has_gained = self._sweep_axes()
        if is_counted:
            self._solve(self._as_best(self._whole), 0.3)
            self._solve(self._banded, 0.4, is_whole=True)
        if is_counted and self._has_layouts:
            self._solve(self._whole.with_labels(self._goal.best.decisions.labels), 0.5)
        if not is_counted or size <= MOST_EXACT_LABELS:
            self._solve(self._whole, 1.0, is_whole=True)

    def _as_best(self, scope: Scope) -> Scope:
        """The best schedule's layouts, with recomputes that stay within their block."""
        decisions = self._goal.best.decisions
        repeatable = self._local if scope.bands else self._local | decisions.recomputed
        return scope.with_labels(decisions.labels)._replace(repeatable=repeatable)

    def _sweep_axes(self) -> bool:
        """Improves the layouts an axis at a time, fastest first. Says whether they changed."""
        axes, before = len(self._space.mesh), self._goal.best.layouts.labels
        for axis in reversed(range(axes)) if axes > 1 else ():
            self._choose_along(axis)
        return self._goal.best.layouts.labels != before

    def _choose_along(self, axis: int) -> None:
        """Keeps the best layouts on the other axes: a model that is small, and soon pays off."""
        if not self._is_open:
            return

        def elsewhere(label: Label) -> list[Layout]:
            return [(*layout[:axis], *layout[axis + 1 :]) for layout in label.strategy]

        domains = [
            [
                at
                for at, label in enumerate(group.labels)
                if elsewhere(label) == elsewhere(group.labels[best])
            ]
            for group, best in zip(
                self._space.groups, self._goal.best.decisions.labels, strict=True
            )
        ]
        scope = self._counted._replace(domains=domains)
        if self._has_long_chains(scope):
            scope = scope._replace(repeatable=self._local)
        if not self._is_affordable(scope):
            return self._choose_pairwise(scope, 0.25)
        along = Refinement(self._goal, scope, 0.25 * self._state.seconds_left, is_whole=False)
        along.relax(2)
        self._follow(along, 0.05)

    def _choose_pairwise(self, scope: Scope, share: float) -> None:
        state = self._state
        if self._is_for_time and self._is_open and state.seconds_left >= LEAST_SECONDS_TO_COMPILE:
            for labels in pairwise.candidates(state, scope.domains, share * state.seconds_left):
                self._solve_with(labels, 0.1)

    def _is_affordable(self, scope: Scope) -> bool:
        """Building a model cannot be interrupted, so one that would take too long is not begun."""
        count = pairwise.pair_count(self._space, scope.domains)
        if self._has_long_chains(scope):
            least_s = _least_s(LONG_CHAIN_FACTOR * count)
        else:
            least_s = ROWS_FACTOR * _least_s(count)
        if self._counted.bands and not scope.bands:
            least_s += LEAST_S_PER_EXACT_NODE * len(self._space.flow.nodes)
        return least_s <= self._state.seconds_left

    def _has_long_chains(self, scope: Scope) -> bool:
        """Whether a memory row has to follow recomputes, one by one, through the whole model."""
        return scope.bands is None and not self._is_small and scope.repeatable != self._local

    def _follow(self, refinement: Refinement, share: float) -> None:
        """Solves on the labels that a relaxation prefers, and then on all that it uses."""
        if refinement.relaxed:
            self._solve_with(refinement.model.round(refinement.relaxed.point).labels, share / 2)
            self._solve_on(refinement.support(), share)

    def _solve_with(self, labels: tuple[int, ...], share: float) -> None:
        if Layouts(self._space, labels).is_legal:
            self._solve_on([[label] for label in labels], share)

    def _solve_on(self, domains: list[list[int]], share: float) -> None:
        if domains in self._tried:
            return
        self._tried.append(domains)
        is_local = self._counted.bands or not self._is_small
        repeatable = self._local if is_local else self._whole.repeatable
        self._solve(self._narrow._replace(domains=domains, repeatable=repeatable), share)

    def _choose_layouts(self) -> bool:
        """The relaxation of the whole space gives the bound, and the few labels worth trying.

        Says whether there was time for it.
        """
        if not self._is_affordable(self._counted):
            self._ignore_memory()
            self._choose_pairwise(self._counted, 0.4)
            return False
        before_s = self._state.seconds_left
        wide = Refinement(self._goal, self._counted, 0.7 * before_s, is_whole=True)
        self._wide_build_s = before_s - self._state.seconds_left
        if not self._is_for_time and self._counted.bands:
            # Blended layouts hide the largest tensors, so the relaxation is no guide until split.
            wide.relax(WIDE_RELAXATION_ROUNDS)
            wide.branch(until_gap=COUNTING_GAP)
        for _ in range(WIDE_RELAXATION_ROUNDS):
            wide.relax(1)
            self._follow(wide, 0.15)
            if wide.relaxed is None or (
                wide.is_weak and self._state.binding.keys() <= wide.model.held.keys()
            ):
                break
        if self._counted.bands:
            wide.branch(until_gap=COUNTING_GAP)
            self._follow(wide, 0.15)
        if wide.relaxed is None:
            self._ignore_memory()
        return wide.relaxed is not None

    def _ignore_memory(self) -> None:
        """With no memory rows the relaxation is many times quicker, and its bound still holds."""
        goal, state = self._goal, self._state
        least_s = _least_s(pairwise.pair_count(self._space, self._counted.domains))
        if not (self._is_for_time and self._is_open and least_s <= state.seconds_left):
            return
        model = goal.model(self._counted)
        relaxation = Relaxation(model.program, goal.objective(model), [], state.clock)
        if relaxed := relaxation.solve(0.6 * state.seconds_left):
            goal.prove(model, relaxed.bound)
            self._solve_with(model.round(relaxed.point).labels, 0.15)

    def _solve(self, scope: Scope, share: float, is_whole: bool = False) -> None:
        # Building cannot be interrupted, and each later model of all layouts is larger.
        is_too_late = is_whole and self._state.seconds_left < LATER_BUILDS * self._wide_build_s
        if self._is_open and not is_too_late and self._is_affordable(scope):
            refinement = Refinement(self._goal, scope, share * self._state.seconds_left, is_whole)
            refinement.relax(RELAXATION_ROUNDS)
            refinement.solve()


def _least_s(pair_count: int) -> float:
    return LEAST_S_PER_PAIR * pair_count * max(1, pair_count / EASY_PAIRS)


def _ends_apart(space: Space) -> dict[Node, int]:
    """The first block, the last, and all between."""
    blocks = {node: space.blocks.block_of[node] for node in space.blocks.part_of}
    numbers: dict[str, set[int]] = {}
    for family, number in blocks.values():
        numbers.setdefault(family, set()).add(number)
    ends = {family: (min(found), max(found)) for family, found in numbers.items()}
    return {
        node: (number > ends[family][0]) + (number == ends[family][1])
        for node, (family, number) in blocks.items()
    }
