"""The timed things in a schedule.

A moment is (position, node, stage). At each position the recomputes that fall due there run in
forward order, then the position's own node. A run's stages are the start and the wait of each
operand's copy, then the compute.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from meshplan.schemas.layout import Layout
from meshplan.solver.space.flow import Buffer, Node, Read
from meshplan.solver.space.routes import Route
from meshplan.solver.space.space import RunCost

Moment = tuple[int, int, int]
COMPUTE = 1 << 30
END: Moment = (1 << 30, 0, 0)


def start_stage(read: Read) -> int:
    return 2 * read.slot


def wait_stage(read: Read) -> int:
    return 2 * read.slot + 1


@dataclass(eq=False, slots=True)
class Life:
    """A buffer or a copy of it, in memory from `born` through `last`."""

    buffer: Buffer
    layout: Layout
    size_bytes: int
    born: Moment
    last: Moment
    is_overwritten: bool = False


@dataclass(eq=False, slots=True)
class Move:
    source: Life
    target: Life
    route: Route
    ready: Moment
    phase: int
    is_background: bool


@dataclass(eq=False, slots=True)
class Execution:
    node: Node
    moment: Moment
    is_repeat: bool
    cost: RunCost
    inputs: list[Life] = field(default_factory=list)
    outputs: list[Life] = field(default_factory=list)
    donor: int | None = None


class Load(NamedTuple):
    size_bytes: int
    moment: Moment
