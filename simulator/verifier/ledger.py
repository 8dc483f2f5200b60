"""The verifier's memory: which values are alive, and what a device holds at each step."""

from dataclasses import dataclass, field
from itertools import accumulate

from meshplan.schemas.errors import InvalidPlanError
from meshplan.schemas.summary import MemoryKind


@dataclass(eq=False, slots=True)
class Buffer:
    """One allocation, held from step `born` through step `died`."""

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
    def __init__(self) -> None:
        self.step = 0
        self.buffers: list[Buffer] = []
        self.buffer_of: dict[int, Buffer] = {}

    def hold(self, tensor: str, kind: MemoryKind, size_bytes: int) -> Buffer:
        buffer = Buffer(tensor, kind, size_bytes, self.step)
        self.buffers.append(buffer)
        return buffer

    def define(self, value: int, buffer: Buffer) -> None:
        if value in self.buffer_of:
            raise InvalidPlanError(f"value {value} is made twice")
        self.buffer_of[value] = buffer
        if buffer.owner is None:
            buffer.owner = value

    def read(self, value: int) -> Buffer:
        buffer = self.buffer_of.get(value)
        if buffer is None:
            raise InvalidPlanError(f"value {value} is read before it is made")
        if buffer.died is not None:
            raise InvalidPlanError(f"{buffer.tensor!r} is used after it was freed or overwritten")
        if buffer.is_arriving:
            raise InvalidPlanError(f"{buffer.tensor!r} is used before its collective is waited for")
        return buffer

    def release(self, value: int) -> Buffer:
        """Ends a buffer's life before the current step."""
        buffer = self.read(value)
        if buffer.is_protected:
            raise InvalidPlanError(f"{buffer.tensor!r} belongs to the caller and must be kept")
        if buffer.transfers:
            raise InvalidPlanError(f"{buffer.tensor!r} is given up while a collective reads it")
        buffer.died, buffer.released_by = self.step - 1, self.step
        return buffer

    def end_scratch(self, buffer: Buffer) -> None:
        """Ends a buffer's life after the current step."""
        buffer.died = buffer.released_by = self.step

    def bytes_by_step(self) -> list[int]:
        change = [0] * (self.step + 1)
        for buffer in self.buffers:
            change[buffer.born] += buffer.size_bytes
            if buffer.died is not None:
                change[buffer.died + 1] -= buffer.size_bytes
        return list(accumulate(change[:-1]))

    def held_at(self, step: int) -> list[Buffer]:
        return [b for b in self.buffers if b.born <= step and (b.died is None or step <= b.died)]
