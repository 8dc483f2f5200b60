"""The order in which models of the space are solved: coarse and wide first, exact last."""

from meshplan.schemas.layout import Layout
from meshplan.solver.checkpoints import interior
from meshplan.solver.goals import Goal
from meshplan.solver.model.scope import Scope
from meshplan.solver.refine import Refinement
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


def pursue(goal: Goal) -> None:
    """Runs until the goal is reached, the time is up, or no model is left that could help."""
    _Stages(goal).run()


class _Stages:
    def __init__(self, goal: Goal) -> None:
        self._goal, self._state, self._space = goal, goal.state, goal.state.space
        space = self._space
        self._whole = Scope.everything(space)
        self._counted = self._whole._replace(bands=dict.fromkeys(space.blocks.part_of, 0) or None)
        is_small = len(self._whole.repeatable) <= MOST_UNCOUNTED_NODES
        self._narrow = self._whole if is_small else self._counted
        # Keeping the tensors between blocks keeps each recompute, and so each row, local.
        self._local = frozenset(
            interior({n: space.blocks.block_of.get(n) for n in space.flow.nodes})
        )
        self._wide_build_s = 0.0
        self._has_layouts = any(len(group.labels) > 1 for group in space.groups)

    @property
    def _is_open(self) -> bool:
        return not self._goal.is_reached and self._state.seconds_left > 0

    def run(self) -> None:
        if not self._is_open:
            return
        self._state.crowded.setdefault(self._goal.best.peak_moment)
        is_counted = self._counted.bands is not None
        if is_counted:
            self._solve(self._as_best(self._narrow), 0.1)
        size = sum(len(costs.runs) for costs in self._space.costs.values())
        if self._has_layouts and size > FEW_LABELS and self._is_open:
            for axis in reversed(range(len(self._space.mesh))) if len(self._space.mesh) > 1 else ():
                self._choose_along(axis)
            if self._is_open:
                self._choose_layouts()
        if is_counted:
            self._solve(self._as_best(self._whole), 0.3)
            self._solve(self._whole._replace(bands=_ends_apart(self._space)), 0.4, is_whole=True)
        if is_counted and self._has_layouts:
            self._solve(self._whole.with_labels(self._goal.best.decisions.labels), 0.5)
        if not is_counted or size <= MOST_EXACT_LABELS:
            self._solve(self._whole, 1.0, is_whole=True)

    def _as_best(self, scope: Scope) -> Scope:
        """The best schedule's layouts, with recomputes that stay within their block."""
        decisions = self._goal.best.decisions
        repeatable = self._local if scope.bands else self._local | decisions.recomputed
        return scope.with_labels(decisions.labels)._replace(repeatable=repeatable)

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
        along = Refinement(self._goal, scope, 0.25 * self._state.seconds_left, is_whole=False)
        along.relax(2)
        if along.relaxed:
            self._solve_on(along.support(), 0.05)

    def _solve_on(self, domains: list[list[int]], share: float) -> None:
        repeatable = self._local if self._counted.bands else self._whole.repeatable
        self._solve(self._narrow._replace(domains=domains, repeatable=repeatable), share)

    def _choose_layouts(self) -> None:
        """The relaxation of the whole space gives the bound, and the few labels worth trying."""
        before_s = self._state.seconds_left
        wide = Refinement(self._goal, self._counted, 0.7 * before_s, is_whole=True)
        self._wide_build_s = before_s - self._state.seconds_left
        tried: list[list[list[int]]] = []

        def try_support() -> None:
            if wide.relaxed and (support := wide.support()) not in tried:
                tried.append(support)
                self._solve_on(support, 0.15)

        for _ in range(WIDE_RELAXATION_ROUNDS):
            wide.relax(1)
            try_support()
            if wide.relaxed is None or (
                wide.is_weak and self._state.binding.keys() <= wide.model.held.keys()
            ):
                break
        if self._counted.bands:
            wide.branch(until_gap=COUNTING_GAP)
            try_support()

    def _solve(self, scope: Scope, share: float, is_whole: bool = False) -> None:
        # Building cannot be interrupted, and each later model of all layouts is larger.
        is_too_late = is_whole and self._state.seconds_left < LATER_BUILDS * self._wide_build_s
        if self._is_open and not is_too_late:
            refinement = Refinement(self._goal, scope, share * self._state.seconds_left, is_whole)
            refinement.relax(RELAXATION_ROUNDS)
            refinement.solve()


def _ends_apart(space: Space) -> dict[Node, int]:
    """Gives the first and the last block their own choices: most peaks lie in one of them."""
    blocks = {node: space.blocks.block_of[node] for node in space.blocks.part_of}
    numbers: dict[str, set[int]] = {}
    for family, number in blocks.values():
        numbers.setdefault(family, set()).add(number)
    ends = {family: (min(found), max(found)) for family, found in numbers.items()}
    return {
        node: (number > ends[family][0]) + (number == ends[family][1])
        for node, (family, number) in blocks.items()
    }
