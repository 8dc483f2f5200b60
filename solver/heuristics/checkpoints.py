"""Fixed ways to choose what is recomputed: the usual recipes, and shrinking segments."""

import math
from collections.abc import Hashable, Iterable, Mapping
from itertools import accumulate

from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.space.flow import Node
from meshplan.solver.space.space import Decisions, Space


def checkpointed(space: Space) -> dict[str, set[Node]]:
    """The ops that per-block checkpointing repeats, under each of its policies."""
    forward = space.flow.nodes[: space.flow.backward_start]
    blocks: dict[Node, Hashable] = {n: b for n in forward if (b := space.blocks.block_of.get(n))}
    if not blocks:
        length = max(1, math.isqrt(len(forward)))
        blocks = {node: node.index // length for node in forward}
    numbers = {block: number for number, block in enumerate(dict.fromkeys(blocks.values()))}
    nodes = interior(blocks)
    return {
        "none": set(),
        "selective": {node for node in nodes if not node.is_dense},
        "half": {node for node in nodes if numbers[blocks[node]] % 2 == 0},
        "block": nodes,
    }


def interior(regions: Mapping[Node, Hashable]) -> set[Node]:
    """The repeatable nodes whose results the forward pass reads within their region only."""
    return {
        node
        for node, region in regions.items()
        if node.can_repeat
        and all(
            read.is_late or regions.get(read.node) == region
            for buffer in node.writes
            for read in buffer.reads
        )
    }


def decide(space: Space, layouts: Layouts, nodes: Iterable[Node], gathers_again: bool) -> Decisions:
    """Recomputes the nodes and the copies between them, and treats weights as one."""
    recomputed = {node for node in nodes if not node.is_weight}
    repeated = {
        (read.buffer, layout)
        for read, layout in layouts.copied.items()
        if (
            gathers_again if read.buffer.is_weight else {read.node, read.buffer.writer} & recomputed
        )
    }
    if gathers_again:
        recomputed.update(node for node in space.flow.repeatable if node.is_weight)
    return Decisions(layouts.labels, frozenset(recomputed), frozenset(repeated))


class Segments:
    """Cuts the forward pass so that the kept cuts plus one rebuilt segment stay under a level."""

    def __init__(self, space: Space, layouts: Layouts) -> None:
        self._forward = space.flow.nodes[: space.flow.backward_start]
        change = [0] * (len(self._forward) + 1)
        self.saved = [0] * len(self._forward)
        for node in self._forward:
            for buffer, size_bytes in zip(
                node.writes, layouts.cost(node).output_bytes, strict=True
            ):
                if node.is_weight:
                    continue
                early = [read.node.index for read in buffer.reads if not read.is_late]
                change[node.index] += size_bytes
                change[max(early, default=node.index)] -= size_bytes
                if len(early) < len(buffer.reads):
                    self.saved[node.index] += size_bytes
        self.crossing = list(accumulate(change))
        self.saved_bytes = sum(self.saved)

    def under(self, level_bytes: float, keeps_last: bool) -> set[Node]:
        regions: dict[Node, Hashable] = {}
        start, count = 0, len(self._forward)
        floor_bytes = level_bytes / 16
        while start < count:
            end, room = start + 1, max(level_bytes, floor_bytes) - self.saved[start]
            while end < count and self.saved[end] <= room:
                room -= self.saved[end]
                end += 1
            if end < count:
                late_half = range(end - 1, (start + end - 1) // 2 - 1, -1)
                end = 1 + min(late_half, key=self.crossing.__getitem__)
            if end < count or not keeps_last:
                regions.update(dict.fromkeys(self._forward[start:end], start))
            level_bytes -= self.crossing[end - 1]
            start = end
        return interior(regions)
