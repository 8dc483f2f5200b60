"""The collectives: which one leads from a layout to another, along one mesh axis."""

from typing import NamedTuple

from meshplan.schemas.layout import PARTIAL, REPLICATED, Layout, Shard
from meshplan.schemas.plan import CollectiveKind
from meshplan.simulator.cost.layouts import Mesh, are_disjoint, is_legal


class Hop(NamedTuple):
    """One collective of a reshard, which changes the layout along one mesh axis."""

    kind: CollectiveKind
    axis: int
    before: Layout
    after: Layout


def hop_between(before: Layout, after: Layout, mesh: Mesh) -> Hop | None:
    """The collective that turns one layout into the other, if a single one can."""
    if not (is_legal(before, mesh) and is_legal(after, mesh)):
        return None
    changed = [axis for axis in range(len(mesh)) if before[axis] != after[axis]]
    if len(changed) != 1:
        return None
    axis = changed[0]
    old, new = before[axis], after[axis]
    # Outer axes cut first, so only the innermost cut of a factor can be made or undone.
    if any(isinstance(p, Shard) and p in before[axis + 1 :] for p in (old, new)):
        return None
    kind: CollectiveKind
    if old == PARTIAL:
        kind = "all_reduce" if new == REPLICATED else "reduce_scatter"
    elif old == REPLICATED:
        kind = "mask" if new == PARTIAL else "slice"
    elif new == REPLICATED:
        kind = "all_gather"
    elif isinstance(old, Shard) and isinstance(new, Shard) and are_disjoint(old, new):
        kind = "all_to_all"
    else:
        return None
    return Hop(kind, axis, before, after)
