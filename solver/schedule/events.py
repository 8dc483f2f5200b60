"""The timed things in a schedule, as arrays.

A moment is (position, node, stage). At each position the recomputes that fall due there run in
forward order, then the position's own node. A run's stages are the start and the wait of each
operand's copy, then the compute. A tick is a moment packed into one integer, in the same order.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from meshplan.solver.space.tables import Flags, Integers

Moment = tuple[int, int, int]
Whole = TypeVar("Whole", int, Integers)

BITS = 21
MOST_NODES = 2**BITS - 1
# The stage at which the casts for a bucket of gathers run.
BEFORE_STARTS = 0
COMPUTE = 2**BITS - 2
END = MOST_NODES << 2 * BITS

# The eras in which a buffer's copies are made. Each is shared by the reads of its era.
EARLY, LATE = 0, 1


def start_stage(slot: Whole) -> Whole:
    return 2 * slot + 1


def wait_stage(slot: Whole) -> Whole:
    return 2 * slot + 2


def tick(position: Whole, node: Whole, stage: Whole | int) -> Whole:
    return position << 2 * BITS | node << BITS | stage


def position_of(packed: Whole) -> Whole:
    return packed >> 2 * BITS


def moment_of(packed: int) -> Moment:
    return packed >> 2 * BITS, packed >> BITS & MOST_NODES, packed & MOST_NODES


class Runs(NamedTuple):
    """The runs of nodes, in order. `donor` is the use whose life the first result takes over."""

    node: Integers
    at: Integers
    is_repeat: Flags
    first_use: Integers
    first_result: Integers
    donor: Integers


class Uses(NamedTuple):
    """The operands of each run in turn."""

    run: Integers
    read: Integers
    life: Integers


class Lives(NamedTuple):
    """Buffers and copies, in memory from `born` through `last`.

    First come the results of each run in turn, then the resident buffers, then the copies.
    """

    buffer: Integers
    size_bytes: Integers
    run: Integers
    born: Integers
    last: Integers


class Moves(NamedTuple):
    """Each makes the life `target` from `source`, and is waited for at `ready`."""

    copy: Integers
    era: Integers
    source: Integers
    target: Integers
    ready: Integers
    phase: Integers
    is_background: Flags


class Events(NamedTuple):
    runs: Runs
    uses: Uses
    lives: Lives
    moves: Moves
    buckets: Sequence[Sequence[int]] = ()


class Holds(NamedTuple):
    """Stretches of memory: per life, then scratch per move, workspace per run, a slice per use."""

    first: Integers
    last: Integers
    size_bytes: Integers


class Loads(NamedTuple):
    """The memory at each tick at which something is allocated, in order."""

    at: Integers
    size_bytes: Integers
