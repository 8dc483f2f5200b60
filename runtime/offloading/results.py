"""A plan's offloads and reloads. Each starts a copy, and returns the wait that gives its result."""

import weakref
from collections.abc import Callable
from typing import Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from meshplan.runtime.offloading.pool import bytes_of, copy_in_background, host_buffer

Result = TypeVar("Result")


class Offloaded(NamedTuple):
    """A tensor's storage on the host, and how the tensor lay in it."""

    storage: Tensor
    device: torch.device
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]

    @classmethod
    def room_for(cls, tensor: Tensor) -> Self:
        storage = host_buffer(tensor.untyped_storage().nbytes(), tensor.device)
        layout = (int(tensor.storage_offset()), tensor.shape, tensor.stride())
        return cls(storage, tensor.device, tensor.dtype, *layout)

    def seen_in(self, storage: Tensor) -> Tensor:
        tensor = storage.new_empty(0, dtype=self.dtype)
        return tensor.set_(storage.untyped_storage(), self.offset, self.shape, self.stride)


def offload(tensor: Tensor) -> Callable[[], Offloaded]:
    offloaded, source = Offloaded.room_for(tensor), bytes_of(tensor)
    return _Arrival(copy_in_background(offloaded.storage, source), source, offloaded)


def reload(offloaded: Offloaded) -> Callable[[], Tensor]:
    storage = torch.empty_like(offloaded.storage, device=offloaded.device)
    wait = copy_in_background(storage, offloaded.storage)
    return _Arrival(wait, offloaded.storage, offloaded.seen_in(storage))


class _Arrival(Generic[Result]):
    """Holds both ends of a copy until it is waited for, as it also is if its pass is given up."""

    def __init__(self, wait: Callable[[], None], source: Tensor, result: Result) -> None:
        self._result = result
        self._end = weakref.finalize(self, lambda *_: wait(), source, result)
        self._end.atexit = False

    def __call__(self) -> Result:
        self._end()
        return self._result
