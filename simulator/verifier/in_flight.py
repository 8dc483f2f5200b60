"""What a device holds for the other passes in flight, while one of them is replayed."""

from collections import Counter
from typing import NamedTuple

from meshplan.schemas.summary import MemoryKind
from meshplan.simulator.verifier.machine import Machine


class OtherPasses(NamedTuple):
    """What they hold: `given` and `kept` before the step `passes_end`, and `left` from then on."""

    given: Counter[MemoryKind]
    kept: Counter[MemoryKind]
    left: Counter[MemoryKind]
    passes_end: int

    def held_at(self, step: int) -> Counter[MemoryKind]:
        return self.given + self.kept if step < self.passes_end else +self.left

    def added_to(self, own_bytes: list[int]) -> tuple[int, ...]:
        """The memory at each step, given that of one pass."""
        during, after = self.given.total() + self.kept.total(), self.left.total()
        return tuple(
            size + (during if step < self.passes_end else after)
            for step, size in enumerate(own_bytes)
        )


def other_passes(machine: Machine) -> OtherPasses:
    """Counts each other pass's inputs, what its forward leaves alive, and what it never frees.

    Autograd sums the gradients of one backward call apart from those of earlier calls, so with
    several calls per step every sum stands twice. A stage of a pipeline may also stand for others
    on its device, which have its state again.
    """
    graph, options, buffers = machine.graph, machine.options, machine.ledger.buffers
    lengths = Counter({phase.name: len(phase.steps) for phase in machine.plan.phases})
    forward_end, passes_end = lengths["forward"], lengths["forward"] + lengths["backward"]
    held, others = OtherPasses(Counter(), Counter(), Counter(), passes_end), options.in_flight - 1
    if not others and options.state_copies == 1:
        return held
    sums_twice = graph.passes * options.accumulate > 1 and not options.pipelined
    for buffer in buffers[: machine.standing_count]:
        if buffer.kind == "inputs":
            held.given["inputs"] += others * buffer.size_bytes
            held.left["inputs"] += others * buffer.size_bytes
        elif buffer.kind == "gradients" and sums_twice:
            held.given["gradients"] += buffer.size_bytes
        elif buffer.kind != "reserve" and options.state_copies > 1:
            held.given[buffer.kind] += (options.state_copies - 1) * buffer.size_bytes
            held.left[buffer.kind] += (options.state_copies - 1) * buffer.size_bytes
    for buffer in buffers[machine.standing_count :]:
        is_left = buffer.died is None and buffer.born < passes_end
        is_kept = buffer.born < forward_end <= buffer.released_by
        held.left[buffer.kind] += others * buffer.size_bytes * is_left
        held.kept[buffer.kind] += others * buffer.size_bytes * (is_left or is_kept)
    return held
