"""Attention of a rank's own queries to the whole sequence of keys, in pieces that a kernel takes.

A causal kernel only knows a square that starts at the first token. A rank's queries are therefore
read as runs of evenly spaced tokens. A run attends fully to the keys before it, and causally to
each stripe of keys that has its spacing. Where rank r of c has the tokens r, r + c, r + 2c and so
on, that makes c squares, and all ranks have the same work.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from meshplan.schemas.layout import Layout, Shard
from meshplan.simulator.cost.layouts import Mesh, ranges_at

SEQUENCE_DIM = 2
"""Of attention's operands, which are [batch, heads, sequence, width]."""


class Piece(NamedTuple):
    """One call of the kernel: some of a rank's own queries, and keys of the whole sequence."""

    queries: range
    keys: range
    is_causal: bool

    @property
    def scores(self) -> float:
        return len(self.queries) * len(self.keys) / (2 if self.is_causal else 1)


def sequence_cuts(layout: Layout) -> list[int]:
    """The axes that cut the sequence of an operand of attention."""
    return [axis for axis, p in enumerate(layout) if isinstance(p, Shard) and p.dim == SEQUENCE_DIM]


def causal_pieces(length: int, held: dict[Shard, range]) -> list[Piece]:
    """The pieces for a rank that holds these parts of the queries."""
    pieces, done = [], 0
    for run in _runs(length, held):
        queries = range(done, done + len(run))
        done += len(run)
        for start in range(run.start, run.start - run.step, -1):
            # A stripe that would begin before the first token has nothing for the first query.
            skipped = int(start < 0)
            if keys := range(start, start + len(run) * run.step, run.step)[skipped:]:
                pieces.append(Piece(queries[skipped:], keys, is_causal=True))
        if before := range(run.start - run.step + 1):
            pieces.append(Piece(queries, before, is_causal=False))
    return pieces


@lru_cache(maxsize=1024)
def pieces_by_rank(length: int, layout: Layout, mesh: Mesh) -> list[list[Piece]]:
    """The causal pieces of each distinct shard of the sequence."""
    cuts = sequence_cuts(layout)
    places = product(*(range(size if axis in cuts else 1) for axis, size in enumerate(mesh)))
    return [causal_pieces(length, ranges_at(layout, mesh, place)) for place in places]


def _runs(length: int, held: dict[Shard, range]) -> Iterator[range]:
    """The tokens held, in order. A token's number has a digit for each factor of the sequence."""
    digits: list[tuple[int, range]] = []
    before = 1
    for shard in sorted(shard for shard in held if shard.dim == SEQUENCE_DIM):
        digits += [(shard.outer // before, range(shard.outer // before)), (shard.size, held[shard])]
        before = shard.outer * shard.size
    digits.append((length // before, range(length // before)))
    first, step = 0, 1
    while digits and len(digits[-1][1]) == 1:
        base, part = digits.pop()
        first, step = first + part.start * step, step * base
    count, weight, is_unbroken = 1, step, True
    while digits and is_unbroken:
        base, part = digits.pop()
        first, count, weight = first + part.start * weight, count * len(part), weight * base
        is_unbroken = len(part) == base
    weights = [weight * math.prod(b for b, _ in digits[at + 1 :]) for at in range(len(digits))]
    for values in product(*(part for _, part in digits)):
        start = first + sum(value * each for value, each in zip(values, weights, strict=True))
        yield range(start, start + count * step, step if count > 1 else 1)[:count]
