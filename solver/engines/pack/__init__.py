"""Gives buffers offsets so that those alive together do not overlap.

`greedy` takes near-linear time, and is all that most plans need. `search` lowers its packing by an
exact `descent`, which each `attempt` runs on independent parts, with restarts. The bound is the
live peak, or more where a descent has run out of branches.
"""

import numpy as np

from meshplan.solver.engines.arrays import Ints
from meshplan.solver.engines.pack.greedy import pack_greedily
from meshplan.solver.engines.pack.lifetimes import Lifetimes
from meshplan.solver.engines.pack.search import Packing, pack_within

__all__ = ["Packing", "pack", "pack_within"]


def pack(first: Ints, last: Ints, size: Ints, is_hurried: bool = False) -> Ints:
    """Offsets without search. Buffer i is alive from `first[i]` through `last[i]`."""
    offsets, is_real = np.zeros_like(size), size > 0
    if is_real.any():
        offsets[is_real] = pack_greedily(
            Lifetimes(first[is_real], last[is_real], size[is_real]), is_hurried
        )
    return offsets
