"""Finds a model's repeated blocks, and the ops that play the same part in each."""

import re
from collections import Counter
from collections.abc import Hashable
from functools import cache
from typing import NamedTuple

from meshplan.solver.space.flow import FORWARD, OPTIMIZER, Flow, Node

# Below this many nodes the whole model is small enough to solve with nothing tied.
MIN_NODES_TO_TIE = 300

_NUMBERED = re.compile(r"((?:[^.]*\.)*?)([0-9]{1,9})(?:\.(.*))?", re.DOTALL)


class Block(NamedTuple):
    family: str
    number: int


def _place_of(scope: str) -> tuple[Block, str | None] | None:
    match = _NUMBERED.fullmatch(scope)
    return match and (Block(match[1], int(match[2])), match[3])


class Blocks:
    """Blocks are the numbered scopes, such as `model.layers.3`."""

    def __init__(self, flow: Flow) -> None:
        self.block_of: dict[Node, Block] = {}
        self.part_of: dict[Node, Hashable] = {}
        parts: dict[Node, Hashable] = {}
        seen: Counter[Hashable] = Counter()
        tensors = flow.graph.tensor_by_name
        place_of = cache(_place_of)
        for node in flow.nodes:
            op = node.op
            if op is None or not (place := place_of(op.scope)):
                continue
            block, within = place
            self.block_of[node] = block
            dtypes = tuple([tensors[name].dtype for name in op.inputs + op.outputs])
            likeness = (op.phase, within, op.kind, flow.shardings[op.name], dtypes)
            pins = tuple(map(flow.pinned.layouts.get, op.outputs))
            parts[node] = (block.family, likeness, seen[block, likeness], pins)
            seen[block, likeness] += 1
        if len(flow.nodes) >= MIN_NODES_TO_TIE:
            self._tie(parts)

    def _tie(self, parts: dict[Node, Hashable]) -> None:
        # Blocks of one matmul stay apart: tensor parallelism needs neighbours to differ.
        dense = Counter(self.block_of[n] for n in parts if n.is_dense and n.phase == FORWARD)
        tied = {
            node: part
            for node, part in parts.items()
            if dense[self.block_of[node]] >= 2
            and node.phase != OPTIMIZER
            and not any(read.is_update for read in node.reads)
        }
        counts = Counter(tied.values())
        numbers = {part: number for number, part in enumerate(counts)}
        self.part_of = {node: numbers[part] for node, part in tied.items() if counts[part] > 1}
