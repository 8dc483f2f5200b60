"""The host's memory, and the copies between it and a device."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor


def host_buffer(size_bytes: int, device: torch.device) -> Tensor:
    """For a CPU it lies outside PyTorch's allocator, so that the two can be metered apart."""
    if device.type == "cuda" or not size_bytes:
        return torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=size_bytes > 0)
    return torch.frombuffer(bytearray(size_bytes), dtype=torch.uint8)


def bytes_of(tensor: Tensor) -> Tensor:
    """All of the tensor's storage, whatever its strides."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def copy_in_background(target: Tensor, source: Tensor) -> Callable[[], None]:
    """Starts a copy, and returns what orders later work after it. The host never waits.

    The caller holds both tensors until then, so the allocator need not know of the second stream.
    """
    device = source.device if source.is_cuda else target.device
    if device.type != "cuda":
        target.copy_(source)
        return lambda: None
    link = _link_stream(device)
    link.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(link):
        target.copy_(source, non_blocking=True)
    done = link.record_event()
    return lambda: torch.cuda.current_stream(device).wait_event(done)


@cache
def _link_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
