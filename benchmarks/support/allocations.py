"""The allocations that a training loop makes under a plan, in order, for the allocator's model."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from benchmarks.support.caching_allocator import MIB, Block, CachingAllocator
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Plan
from meshplan.simulator.verifier.ledger import Allocation
from meshplan.simulator.verifier.machine import Machine

CUBLAS_BYTES = (32 * MIB, MIB)
"""The workspaces of cuBLAS and cuBLASLt on an H100. Autograd's thread has its own."""


class Event(NamedTuple):
    """An allocation, or with no size a release."""

    key: Hashable
    size_bytes: int | None = None
    is_on_side_stream: bool = False


class Loop:
    """Steps with the optimizer. A step's share of the planned length scales its tensors."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        machine = Machine(graph, plan)
        machine.receive_given()
        self._spans: dict[str, range] = {}
        for phase in plan.phases:
            machine.begin(phase.name)
            start = machine.ledger.step
            for step in phase.steps:
                machine.execute(step)
            self._spans[phase.name] = range(start, machine.ledger.step)
        self._passes, buffers = machine.passes, machine.ledger.buffers
        self._given = buffers[: machine.standing_count]
        self._donors = {receiver: donor for donor, receiver in machine.overwritten}
        self._side = {
            copy.scratch
            for copy in machine.finished.values()
            if copy.step.background and len(copy.hops) > 1
        }
        self._born: defaultdict[int, list[Allocation]] = defaultdict(list)
        self._died: defaultdict[int | None, list[Allocation]] = defaultdict(list)
        donors = set(self._donors.values())
        for buffer in buffers[machine.standing_count :]:
            self._born[buffer.born].append(buffer)
            if buffer not in donors:
                self._died[buffer.died].append(buffer)
        sizes = {t.elements for t in graph.tensors if t.role == "parameter"}
        self._fixed = {t.name for t in graph.tensors if t.elements in sizes and len(t.shape) < 3}
        self._fixed |= {
            n for op in graph.ops if op.phase == "optimizer" for n in (op.name, *op.outputs)
        }

    def parameters(self) -> list[Event]:
        return self._standing("parameters")

    def steps(self, shares: Sequence[float]) -> Iterator[list[Event]]:
        for number, share in enumerate(shares):
            events: list[Event] = []
            for turn in range(self._passes):
                events += self._standing("inputs")
                for phase in ("forward", "backward"):
                    events += self._phase(phase, share, is_first=not (number or turn))
                events += self._standing("gradients") if not turn else []
                if turn < self._passes - 1:
                    events += self._left(self._spans["backward"].stop, "inputs")
            events += [] if number else self._standing("optimizer_state")
            events += self._phase("optimizer", share, is_first=False)
            yield events + self._left(None, "inputs", "gradients")

    def _phase(self, name: str, share: float, is_first: bool) -> Iterator[Event]:
        span = self._spans.get(name, range(0))
        for step in span:
            if is_first and step == span.start + min(len(span) - 1, 20):
                yield from (Event((name, size), size) for size in CUBLAS_BYTES)
            for buffer in self._born[step]:
                if buffer not in self._donors:
                    scale = 1 if buffer.tensor in self._fixed else share
                    yield Event(buffer, int(buffer.size_bytes * scale), buffer in self._side)
                if buffer in self._side:  # The host frees it at once, for that stream alone.
                    yield Event(buffer)
            yield from (Event(self._first(b)) for b in self._died[step] if b not in self._side)

    def _standing(self, kind: str) -> list[Event]:
        return [Event(buffer, buffer.size_bytes) for buffer in self._given if buffer.kind == kind]

    def _left(self, end: int | None, *kinds: str) -> list[Event]:
        left = [self._first(b) for b in self._died[None] if end is None or b.born < end]
        return [*map(Event, left), *(Event(b) for b in self._given if b.kind in kinds)]

    def _first(self, buffer: Allocation) -> Allocation:
        while buffer in self._donors:
            buffer = self._donors[buffer]
        return buffer


class Outcome(NamedTuple):
    peak_reserved_bytes: int
    retries: int
    """How often the last step had to wait for the device and empty the cache."""


def cap_bytes(plan: Plan) -> int:
    """What the plan's peak leaves to the allocator, beside the context and the communicators."""
    devices, axes = plan.request.devices, len(plan.request.mesh)
    assert devices.allocator is not None and plan.summary.peak_bytes is not None
    context_bytes = devices.reserve_bytes - devices.allocator.included_bytes
    return plan.summary.peak_bytes - context_bytes - axes * devices.allocator.communicator_bytes


def trained(loop: Loop, shares: Sequence[float], cap_bytes: int, expands: bool = True) -> Outcome:
    """Raises `OutOfMemoryError`. The parameters come first, before the runtime sets anything."""
    allocator, blocks = CachingAllocator(cap_bytes), dict[Hashable, Block]()
    for events in chain([loop.parameters()], loop.steps(shares)):
        allocator.retries = 0
        for key, size_bytes, is_on_side_stream in events:
            if size_bytes:
                blocks[key] = allocator.allocate(size_bytes, is_on_side_stream)
            elif size_bytes is None and key in blocks:
                allocator.free(blocks.pop(key))
        allocator.expands = expands
    return Outcome(allocator.peak_reserved_bytes, allocator.retries)
