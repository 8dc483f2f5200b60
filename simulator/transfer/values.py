"""The new plan's steps while they are made: on values that have no numbers and no frees yet."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from meshplan.schemas.graph import Op, PhaseName, Tensor
from meshplan.schemas.layout import Layout
from meshplan.simulator.cost.collectives import Hop


@dataclass(eq=False, repr=False, slots=True)
class Instance:
    """One tensor in one layout, made once. Times are ticks: the number of tasks done so far."""

    tensor: Tensor
    layout: Layout
    born: int
    phase: PhaseName | None = None
    """None if it is given."""
    origin: Literal["given", "compute", "recompute", "view", "start", "reload"] = "given"
    base: Instance | None = None
    """Of a view."""
    expired: int | None = None
    """When the old plan gave it up. It is freed after its last use, whenever that is."""
    on_host: bool = False

    @property
    def owner(self) -> Instance:
        return self.base or self


@dataclass(eq=False, repr=False, slots=True)
class Action:
    """A step. A wait has the inputs and outputs of its start."""

    do: Literal["compute", "recompute", "view", "start", "offload", "reload", "wait", "deliver"]
    phase: PhaseName
    tick: int
    inputs: tuple[Instance, ...]
    outputs: tuple[Instance, ...] = ()
    op: Op | None = None
    donors: tuple[int, ...] = ()
    """The inputs to overwrite if they are dead, the first choice first."""
    pieces: int | None = None
    hops: tuple[Hop, ...] = ()
    background: bool = False
    bucket: int | None = None
