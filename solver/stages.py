"""The order in which models of the space are solved: coarse and wide first, exact last."""

from meshplan.solver.checkpoints import interior
from meshplan.solver.goals import Goal
from meshplan.solver.model.scope import Scope
from meshplan.solver.refine import Refinement
from meshplan.solver.space.flow import Node
from meshplan.solver.space.space import Space

RELAXATION_ROUNDS = 8
# The exact model of a larger space does not end within any usual time limit.
MOST_LABELS_TIMES_NODES = 40_000


def pursue(goal: Goal) -> None:
    state, space = goal.state, goal.state.space
    whole = Scope.everything(space)
    local = frozenset(interior({n: space.blocks.block_of.get(n) for n in space.flow.nodes}))
    if not state.crowded:
        state.crowded[max(goal.best.loads).moment] = None

    def is_open() -> bool:
        return not goal.is_reached and state.seconds_left > 0

    def run(scope: Scope, share: float, is_whole: bool = False) -> None:
        if is_open():
            refinement = Refinement(goal, scope, share * state.seconds_left, is_whole)
            refinement.relax(RELAXATION_ROUNDS)
            refinement.solve()

    has_layouts = any(len(group.labels) > 1 for group in space.groups)
    counted = whole._replace(bands=dict.fromkeys(space.blocks.part_of, 0) or None)
    if is_open() and has_layouts:
        wide = Refinement(goal, counted, 0.6 * state.seconds_left, is_whole=True)
        wide.relax(RELAXATION_ROUNDS)
        if wide.relaxed:
            narrow = counted._replace(domains=wide.support())
            run(narrow._replace(repeatable=local) if counted.bands else narrow, 0.3)
        if counted.bands:
            wide.solve()
    elif counted.bands:
        run(counted, 0.2, is_whole=True)
        run(counted._replace(repeatable=local), 0.2)
    if counted.bands:
        run(whole._replace(bands=_ends_apart(space), domains=counted.domains), 0.3, is_whole=True)
        fixed = whole.with_labels(goal.best.decisions.labels)
        run(fixed._replace(repeatable=local | goal.best.decisions.recomputed), 0.5)
        if has_layouts:
            run(fixed, 0.5)
    labels = max(len(group.labels) for group in space.groups)
    if not counted.bands or labels * len(space.flow.nodes) <= MOST_LABELS_TIMES_NODES:
        run(whole, 1.0, is_whole=True)


def _ends_apart(space: Space) -> dict[Node, int]:
    """Gives the first and the last block their own choices: most peaks lie in one of them."""
    numbers: dict[str, list[int]] = {}
    for node in space.blocks.part_of:
        family, number = space.blocks.block_of[node]
        numbers.setdefault(family, []).append(number)
    ends = {family: (min(found), max(found)) for family, found in numbers.items()}
    return {
        node: (block.number > ends[block.family][0]) + (block.number == ends[block.family][1])
        for node in space.blocks.part_of
        for block in [space.blocks.block_of[node]]
    }
