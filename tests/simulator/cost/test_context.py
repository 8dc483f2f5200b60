"""The pieces in which a rank attends with its own queries, against the causal mask itself."""

from collections import Counter
from itertools import product

import pytest

from meshplan.schemas.layout import Shard
from meshplan.simulator.cost.parallel.context import pieces_by_rank

LENGTH = 24
CUTS = {
    "halves": ((Shard(2, 1, 24),), (2,)),
    "uneven": ((Shard(2, 1, 24),), (5,)),
    "stripes": ((Shard(2, 6, 4),), (4,)),
    "stripes on two axes": ((Shard(2, 6, 4),) * 2, (2, 2)),
    "wide stripes": ((Shard(2, 4, 6),), (2,)),
    "blocks": ((Shard(2, 2, 4),), (4,)),
    "stripes of a part": ((Shard(2, 8, 3), Shard(2, 1, 8)), (3, 2)),
    "single tokens": ((Shard(2, 1, 24),), (24,)),
}


def tokens_of(layout, mesh, place):
    parts = {}
    for shard, ranks, rank in zip(layout, mesh, place, strict=True):
        whole = parts.get(shard, list(range(shard.size)))
        length = -(-len(whole) // ranks)
        parts[shard] = whole[rank * length :][:length]
    return [
        token
        for token in range(LENGTH)
        if all(token * s.outer * s.size // LENGTH % s.size in part for s, part in parts.items())
    ]


@pytest.mark.parametrize("cut", CUTS)
def test_each_query_meets_each_key_up_to_its_own_once(cut):
    layout, mesh = CUTS[cut]
    places = product(*map(range, mesh))
    for place, pieces in zip(places, pieces_by_rank(LENGTH, layout, mesh), strict=True):
        tokens = tokens_of(layout, mesh, place)
        met = Counter(
            (tokens[query], key)
            for piece in pieces
            for row, query in enumerate(piece.queries)
            for key in (piece.keys[: row + 1] if piece.is_causal else piece.keys)
        )
        assert met == {(token, key): 1 for token in tokens for key in range(token + 1)}


def test_stripes_give_all_ranks_the_same_work_and_halves_do_not():
    def spread(shard):
        by_rank = pieces_by_rank(8192, (shard,), (4,))
        work = [sum(piece.scores for piece in pieces) for pieces in by_rank]
        return max(work) * len(work) / sum(work)

    assert spread(Shard(2, 2048, 4)) == pytest.approx(1, abs=1e-3)
    assert spread(Shard(2, 1, 8192)) == pytest.approx(7 / 4)
