"""The timed things in a schedule, as arrays.

A moment is (position, node, substep). At each position the recomputes that fall due there run in
forward order, then the position's own node. A run's substeps are the start and the wait of each
operand's copy, then the compute. A tick is a moment packed into one integer, in the same order.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from meshplan.solver.engines.arrays import Bools, Ints
from meshplan.solver.space.offloads import Trip

Moment = tuple[int, int, int]
Whole = TypeVar("Whole", int, Ints)

BITS = 21
MOST_NODES = 2**BITS - 1
# The substep at which the casts for a bucket of gathers run.
BEFORE_STARTS = 0
COMPUTE = 2**BITS - 2
END = MOST_NODES << 2 * BITS

# The eras in which a buffer's copies are made. Each is shared by the reads of its era.
EARLY, LATE = 0, 1


def start_substep(slot: Whole) -> Whole:
    return 2 * slot + 1


def wait_substep(slot: Whole) -> Whole:
    return 2 * slot + 2


def tick(position: Whole, node: Whole, substep: Whole | int) -> Whole:
    """A moment as one integer."""
    return position << 2 * BITS | node << BITS | substep


def away(trip: Trip) -> tuple[Moment, Moment]:
    """The moments between which an offloaded result takes no memory on the device."""
    return (trip.leaves.last, trip.leaves.last, COMPUTE), (trip.returns.first, 0, BEFORE_STARTS)


def position_of(packed: Whole) -> Whole:
    return packed >> 2 * BITS


def moment_of(packed: int) -> Moment:
    return packed >> 2 * BITS, packed >> BITS & MOST_NODES, packed & MOST_NODES


class Runs(NamedTuple):
    """The runs of nodes, in order. `donor` is the use whose life the first result takes over."""

    node: Ints
    at: Ints
    is_repeat: Bools
    first_use: Ints
    first_result: Ints
    donor: Ints


class Uses(NamedTuple):
    """The operands of each run in turn."""

    run: Ints
    read: Ints
    life: Ints


class Lives(NamedTuple):
    """Buffers and copies, in memory from `born` through `last`.

    First come the results of each run in turn, then the resident buffers, then what is offloaded
    and what is reloaded, then the copies.
    """

    buffer: Ints
    size_bytes: Ints
    run: Ints
    born: Ints
    last: Ints


class Reshards(NamedTuple):
    """The reshards. Each makes the life `target` from `source`, and is waited for at `ready`."""

    copy: Ints
    era: Ints
    source: Ints
    target: Ints
    ready: Ints
    phase: Ints
    is_background: Bools


class HostTrips(NamedTuple):
    """The offloads, by their three lives. `source` ends when `host` is whole."""

    source: Ints
    host: Ints
    target: Ints
    stored: Ints
    ready: Ints


class Events(NamedTuple):
    """All that happens in a schedule. A bucket lists reshards that share a collective."""

    runs: Runs
    uses: Uses
    lives: Lives
    reshards: Reshards
    trips: HostTrips
    buckets: Sequence[Sequence[int]] = ()


class Holds(NamedTuple):
    """Stretches of memory: each life, reshard's scratch, run's workspace and use's slice."""

    first: Ints
    last: Ints
    size_bytes: Ints


class Loads(NamedTuple):
    """The memory at each tick at which something is allocated, in order."""

    at: Ints
    size_bytes: Ints
