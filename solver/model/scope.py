"""Which part of the search space a model covers, and how finely."""

from collections.abc import Sequence
from typing import NamedTuple

from meshplan.solver.space.flow import Node
from meshplan.solver.space.space import Space


class Scope(NamedTuple):
    """Without `bands` every node has its own choices, and the model is exact.

    With them, the like nodes of one band of blocks share a count of how many are recomputed.
    Such a model is a relaxation: its bound holds, and its plans must be replayed.
    """

    domains: Sequence[Sequence[int]]
    repeatable: frozenset[Node]
    bands: dict[Node, int] | None = None
    beats_s: float | None = None

    @staticmethod
    def everything(space: Space) -> "Scope":
        return Scope(
            [range(len(group.labels)) for group in space.groups],
            frozenset(space.flow.repeatable),
        )

    def with_labels(self, labels: Sequence[int]) -> "Scope":
        return self._replace(domains=[[label] for label in labels])
