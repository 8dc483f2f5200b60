"""Finds a model's repeated blocks, and the ops that play the same part in each."""

import re
from collections import Counter
from collections.abc import Hashable
from functools import cache

from meshplan.solver.space.flow import FORWARD, OPTIMIZER, Flow, Node, OpKind
from meshplan.solver.space.periods import LEAST_DENSE_PER_BLOCK, Block, periodic_blocks

# Below this many nodes the whole model is small enough to solve with nothing tied.
MIN_NODES_TO_TIE = 300
LEAST_TIED_SHARE = 0.4

Places = dict[Node, tuple[Block, str | None]]
"""Each node's block, and its scope within that."""

_NUMBERED = re.compile(r"((?:[^.]*\.)*?)([0-9]{1,9})(?:\.(.*))?", re.DOTALL)


def _place_of(scope: str) -> tuple[Block, str | None] | None:
    match = _NUMBERED.fullmatch(scope)
    return match and (Block(match[1], int(match[2])), match[3])


class Blocks:
    """A model's blocks: numbered scopes such as `model.layers.3`, or else runs of like ops.

    `part_of` numbers the nodes that are tied: those of one number play one part in their blocks.
    """

    def __init__(self, flow: Flow, may_tie: bool) -> None:
        place_of = cache(_place_of)
        places = {n: place for n in flow.nodes if n.op and (place := place_of(n.op.scope))}
        self.part_of: dict[Node, Hashable] = {}
        if may_tie and len(flow.nodes) >= MIN_NODES_TO_TIE:
            self.part_of = _tied(flow, places)
            # Numbers may also name something small inside each block, or nothing that repeats.
            if len(self.part_of) < LEAST_TIED_SHARE * len(flow.nodes):
                periodic: Places = {n: (block, None) for n, block in periodic_blocks(flow).items()}
                if len(part_of := _tied(flow, periodic)) > len(self.part_of):
                    places, self.part_of = periodic, part_of
        self.block_of = {node: block for node, (block, _) in places.items()}


def _tied(flow: Flow, places: Places) -> dict[Node, Hashable]:
    """A number for each part that is played in more than one block."""
    # Blocks of one matmul stay apart: tensor parallelism needs neighbours to differ.
    dense = Counter(block for n, (block, _) in places.items() if n.is_dense and n.phase == FORWARD)
    parts: dict[Node, int] = {}
    numbers: dict[Hashable, int] = {}
    likenesses: dict[tuple[OpKind, str | None], int] = {}
    distinct: dict[Hashable, int] = {}
    seen: dict[tuple[Block, int], int] = {}
    pinned = flow.pinned.layouts
    for node, (block, within) in places.items():
        op, kind = node.op, node.kind
        if not (op and kind) or dense[block] < LEAST_DENSE_PER_BLOCK or node.phase == OPTIMIZER:
            continue
        if (likeness := likenesses.get((kind, within))) is None:
            spelt = (node.phase, within, op.kind, kind.sharding, kind.dtypes)
            likeness = likenesses[kind, within] = distinct.setdefault(spelt, len(distinct))
        nth = seen[block, likeness] = seen.get((block, likeness), 0) + 1
        if not kind.updates:
            pins = tuple(map(pinned.get, op.outputs)) if pinned else ()
            parts[node] = numbers.setdefault((block.family, likeness, nth, pins), len(numbers))
    counts = Counter(parts.values())
    return {node: part for node, part in parts.items() if counts[part] > 1}
