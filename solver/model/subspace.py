"""Which part of the search space a model covers, and how finely."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from meshplan.schemas.layout import Layout
from meshplan.solver.space.flow import Node
from meshplan.solver.space.groups import Port
from meshplan.solver.space.space import Space

Domains = Sequence[Sequence[int]]
"""For each group, the labels that it may take."""


class Subspace(NamedTuple):
    """The labels and the recomputes that a model may choose.

    Without a `partition` every node has its own variables, and the model is exact. A partition
    numbers the nodes of repeated blocks, and like nodes of one number share an aggregated variable:
    the count of them that are recomputed. Such a model is a relaxation, whose bound holds and
    whose plans must be replayed. What cannot be faster than `beats_s` is left out. One that
    `is_rough` is a relaxation too, a third the size: its cuts count one copy of each activation.

    `longest_lanes` says which lane will probably set each phase's time. It changes no solution, but
    the simplex method is far quicker if the guess is right.
    """

    domains: Domains
    repeatable: frozenset[Node]
    partition: dict[Node, int] | None = None
    beats_s: float | None = None
    may_offload: bool = False
    is_rough: bool = False
    longest_lanes: tuple[int, ...] = (0, 0, 0)

    @classmethod
    def everything(cls, space: Space) -> Self:
        domains = [range(len(group.labels)) for group in space.groups]
        return cls(domains, frozenset(space.flow.repeatable), may_offload=True)

    def with_labels(self, labels: Sequence[int]) -> Self:
        return self._replace(domains=[[label] for label in labels])


def layouts_at(port: Port, domains: Domains) -> tuple[Layout, ...]:
    """The port's layout under each label that its group may take."""
    return tuple([port.layouts[label] for label in domains[port.group.index]])


def pair_count(space: Space, domains: Domains) -> int:
    """About how many layout variables a model of these domains would have."""
    return sum(
        len(set(layouts_at(source, domains))) * len(set(layouts_at(target, domains)))
        for source, target in space.edges
    )
