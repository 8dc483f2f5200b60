"""The verifier's memory: which values are alive, and what a device holds at each step."""

from dataclasses import dataclass, field
from itertools import accumulate

from meshplan.schemas.summary import MemoryKind
from meshplan.simulator.verifier.violations import Violation


@dataclass(eq=False, slots=True)
class Allocation:
    """A piece of memory, held from step `born` through step `died`."""

    tensor: str
    kind: MemoryKind
    size_bytes: int
    born: int
    died: int | None = None
    owner: int | None = None
    is_protected: bool = False
    is_arriving: bool = False
    transfers: int = 0
    users: list[int] = field(default_factory=list)
    released_by: int = 0
    is_first_result: bool = False


class Ledger:
    """Every allocation so far, and the one in which each value lies."""

    def __init__(self) -> None:
        self.step = 0
        self.buffers: list[Allocation] = []
        self.buffer_of: dict[int, Allocation] = {}

    def hold(self, tensor: str, kind: MemoryKind, size_bytes: int) -> Allocation:
        buffer = Allocation(tensor, kind, size_bytes, self.step)
        self.buffers.append(buffer)
        return buffer

    def define(self, value: int, buffer: Allocation) -> None:
        if value in self.buffer_of:
            raise Violation.made_twice.error(value)
        self.buffer_of[value] = buffer
        if buffer.owner is None:
            buffer.owner = value

    def read(self, value: int) -> Allocation:
        buffer = self.buffer_of.get(value)
        if buffer is None:
            raise Violation.not_made.error(value)
        if buffer.died is not None:
            raise Violation.use_after_free.error(buffer.tensor)
        if buffer.is_arriving:
            raise Violation.not_arrived.error(buffer.tensor)
        return buffer

    def release(self, value: int) -> Allocation:
        """Ends a buffer's life before the current step."""
        buffer = self.read(value)
        if buffer.is_protected:
            raise Violation.protected.error(buffer.tensor)
        if buffer.transfers:
            raise Violation.in_transit.error(buffer.tensor)
        buffer.died, buffer.released_by = self.step - 1, self.step
        return buffer

    def end_scratch(self, buffer: Allocation) -> None:
        """Ends a buffer's life after the current step."""
        buffer.died = buffer.released_by = self.step

    def bytes_by_step(self) -> list[int]:
        change = [0] * (self.step + 1)
        for buffer in self.buffers:
            change[buffer.born] += buffer.size_bytes
            if buffer.died is not None:
                change[buffer.died + 1] -= buffer.size_bytes
        return list(accumulate(change[:-1]))

    def held_at(self, step: int) -> list[Allocation]:
        return [b for b in self.buffers if b.born <= step and (b.died is None or step <= b.died)]
