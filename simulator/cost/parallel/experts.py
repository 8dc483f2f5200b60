"""Expert parallelism: the ops that send tokens to their experts' ranks and back.

A slot is one choice of one token. Along the axes whose role is `expert`, a dispatch deals each
rank's slots into equal bins, one for each rank, so that every rank keeps as many rows as it had.
A slot goes to the bin of its expert's rank, or if that is full, to one with room. A routed matmul
sends such guests on to their experts and takes the results back, a bounded number at a time.
Memory is therefore the same under any routing. Times are those of even routing, with no guests.

The rows between a dispatch and a combine lie in no stated order. Each is right as long as all
dispatches and combines by one choice of experts split the tokens alike.
"""

import math
from collections.abc import Sequence

from meshplan.schemas.degrees import Roles
from meshplan.schemas.graph import Graph
from meshplan.schemas.layout import Layout, Shard
from meshplan.simulator.cost.layouts import Mesh

DISPATCH, COMBINE = "meshplan.dispatch", "meshplan.combine"
MATRICES = {"meshplan.routed_matmul": 2, "meshplan.routed_outer": 3}
"""For each routed op, the operand that has a matrix per expert."""
CHOICES = 1
"""The operand of all these ops that holds the chosen experts."""

GUEST_ROUNDS = 4
"""A round of guests fills this share of a rank's rows at most, and so fits in its temporaries."""
INDEX_ARRAYS, INDEX_KERNELS = 12, 24
"""To place its slots, a rank holds so many 8-byte numbers per slot, and runs so many kernels."""


def expert_axes(roles: Sequence[Roles]) -> tuple[int, ...]:
    return tuple(axis for axis, own in enumerate(roles) if own.experts == "expert")


def dealing_axes(choices: Layout, roles: Sequence[Roles]) -> tuple[int, ...]:
    """The axes along which a dispatch or a combine exchanges rows."""
    return tuple(axis for axis in expert_axes(roles) if isinstance(choices[axis], Shard))


def merged(mesh: Mesh, axes: Sequence[int]) -> Mesh:
    """A mesh of three axes, whose second is these together. One all-to-all serves them all."""
    ranks, inner = math.prod(mesh[axis] for axis in axes), math.prod(mesh[axes[-1] + 1 :])
    return math.prod(mesh) // (ranks * inner), ranks, inner


def distinct_share(mesh: Mesh, per_host: int, choices: int) -> float:
    """Of a token's choices on a `merged` mesh, the share that is the first for its host or rank."""
    hosts = min(mesh[1], math.ceil(mesh[1] * mesh[2] / per_host))
    places = hosts if hosts > 1 else mesh[1]
    return places * (1 - (1 - 1 / places) ** choices) / choices


def dispatched_ops(graph: Graph) -> set[str]:
    """The ops of the experts: each dispatch, and all that follows from it up to a combine."""
    tensors, ops = set[str](), set[str]()
    for op in graph.ordered_ops:
        if op.kind == DISPATCH or not tensors.isdisjoint(op.inputs):
            ops.add(op.name)
            tensors.update(op.outputs if op.kind != COMBINE else ())
    return ops
