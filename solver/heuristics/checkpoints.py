"""Greedy choices of what is recomputed: by block, from the start, and in shrinking segments."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import accumulate

from meshplan.schemas.layout import Layout, Shard
from meshplan.simulator.cost.dense import attention_of
from meshplan.simulator.cost.parallel.experts import COMBINE, DISPATCH
from meshplan.solver.engines.clock import Clock
from meshplan.solver.schedule.layouts import Layouts
from meshplan.solver.schedule.schedule import Schedule
from meshplan.solver.space.flow import Node
from meshplan.solver.space.space import Decisions, Space

# Each length of segment is this share of the last; then so many bisections find the longest.
SHORTENING, BISECTIONS = 0.75, 4


def checkpointed(space: Space) -> dict[str, set[Node]]:
    """The ops that per-block checkpointing repeats, under each of its policies."""
    forward = space.flow.nodes[: space.flow.backward_start]
    blocks: dict[Node, Hashable] = {n: b for n in forward if (b := space.blocks.block_of.get(n))}
    if not blocks:
        length = max(1, math.isqrt(len(forward)))
        blocks = {node: node.index // length for node in forward}
    numbers = {block: number for number, block in enumerate(dict.fromkeys(blocks.values()))}
    nodes = interior(blocks)
    half = range(0, len(numbers), 2)
    half = range(len(half)) if space.request.runtime.checkpoints_first else half
    return {
        "none": set(),
        "selective": nodes - _spared(space, blocks, nodes),
        "half": {node for node in nodes if numbers[blocks[node]] in half},
        "block": nodes,
    }


def _spared(space: Space, blocks: Mapping[Node, Hashable], nodes: set[Node]) -> set[Node]:
    """The ops whose results the runtime's selective checkpointing keeps."""
    policy, spared = space.request.runtime.selective, {node for node in nodes if node.is_dense}
    if policy == "light":
        return spared
    matmuls = Counter[Hashable]()
    for node, block in blocks.items():
        if node.op and node.op.kind in (DISPATCH, COMBINE):
            spared.add(node)
        elif policy == "activations":
            sources = (read.buffer for read in node.reads)
            made = (b for b in sources if b.writer and not any(r.is_late for r in b.reads))
            if any(buffer.writer in spared or buffer.writer not in nodes for buffer in made):
                spared.add(node)
        elif node.is_dense and node.op and not attention_of(node.op):
            matmuls[block] += 1
            if matmuls[block] % 2 == 0:
                spared.discard(node)
    return spared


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
    if not space.request.runtime.traffic.keeps_gathered:
        repeated.update(
            (buffer, layout)
            for buffer, layout in layouts.made_early
            if not buffer.is_weight and _gathers(layouts.rest(buffer), layout)
        )
    if gathers_again:
        recomputed.update(node for node in space.flow.repeatable if node.is_weight)
    return Decisions(layouts.labels, frozenset(recomputed), frozenset(repeated))


def _gathers(source: Layout, target: Layout) -> bool:
    """Whether a copy only gathers or exchanges shards, so that its source is no larger."""
    pairs = zip(source, target, strict=True)
    return all(before == after or isinstance(before, Shard) for before, after in pairs)


def earliest_checkpointed(
    plain: Schedule, budget_bytes: int, beats_s: Callable[[], float], clock: Clock
) -> Iterator[Schedule]:
    """Checkpoints only the earliest blocks of a schedule, bisecting for the fewest that fit."""
    space, layouts, again = plain.space, plain.layouts, bool(plain.decisions.repeated)
    nodes = sorted(checkpointed(space)["block"], key=lambda node: node.index)
    low, high, near_miss = 0, len(nodes) + 1, plain
    while high - low > 1 + len(nodes) // 32 and not clock.is_up:
        if near_miss.least_time_s >= beats_s():
            return
        middle = (low + high) // 2
        tried = Schedule(space, decide(space, layouts, nodes[:middle], again), layouts)
        yield tried
        if tried.needed_bytes <= budget_bytes:
            high = middle
        else:
            low, near_miss = middle, tried


def segmented(
    space: Space, layouts: Layouts, goal_bytes: int, lengths: int, patience: int, clock: Clock
) -> Iterator[Schedule]:
    """Walks down from long segments to short ones, until they fit or stop helping."""
    segments = Segments(space, layouts)

    def under(level_bytes: float, keeps_last: bool = True) -> Schedule:
        nodes = segments.under(level_bytes, keeps_last)
        return Schedule(space, decide(space, layouts, nodes, gathers_again=True), layouts)

    too_high = level = float(segments.saved_bytes)
    yield (first := under(level))
    if space.flow.in_flight > 1:  # One segment keeps the least, and what is kept is multiplied.
        yield under(level, keeps_last=False)
    least_bytes, failures = first.needed_bytes, 0
    for _ in range(lengths):
        if clock.is_up or least_bytes <= goal_bytes or failures == patience:
            break
        too_high, level = level, level * SHORTENING
        yield from (both := (under(level), under(level, keeps_last=False)))
        peak_bytes = min(schedule.needed_bytes for schedule in both)
        failures = failures + 1 if peak_bytes >= least_bytes else 0
        least_bytes = min(least_bytes, peak_bytes)
    for _ in range(BISECTIONS):
        if clock.is_up or least_bytes > goal_bytes or level == too_high:
            break
        middle = (level + too_high) / 2
        yield (tried := under(middle))
        level, too_high = (
            (middle, too_high) if tried.needed_bytes <= goal_bytes else (level, middle)
        )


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
