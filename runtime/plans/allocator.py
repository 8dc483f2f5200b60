"""Sets PyTorch's CUDA allocator up as plans assume, and finds how much of a GPU it can get."""

import os
import sys
import warnings
from functools import cache

import torch

from meshplan.adapters.pytorch import internals
from meshplan.schemas.devices import Devices

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_EXPANDING = "expandable_segments:True"
_GRAIN_BYTES = 2**28
"""What is free changes a little from run to run, which should not change the request."""


def prevent_fragmentation(target: str) -> None:
    """Turns expandable segments on for this process, unless the user has decided otherwise."""
    if target == "cuda" and torch.cuda.is_available():
        _expand_segments()


@cache
def _expand_segments() -> None:
    given = next(filter(None, (internals.allocator_settings(), *map(os.getenv, _VARIABLES))), "")
    given = "".join(given.split()).strip(",")
    if _EXPANDING in given or torch.cuda.get_allocator_backend() != "native":
        return
    if "expandable_segments" in given or "max_split_size_mb" in given or sys.platform != "linux":
        cause = f"is set to {given}" if sys.platform == "linux" else "does not run on Linux"
        warnings.warn(
            f"PyTorch's allocator {cause}, so it has no expandable segments, and may waste more "
            "than a plan allows for. Leave about 15% of the device's memory out of the budget.",
            stacklevel=2,
        )
        return
    internals.set_allocator_settings(f"{given},{_EXPANDING}".lstrip(","))
    torch.cuda.empty_cache()  # or tensors would go on filling the old segments


def within_reach(devices: Devices, device: torch.device) -> Devices:
    """Takes off the memory what other processes hold, or what a cap on the allocator forbids."""
    if device.type != "cuda" or devices.allocator is None:
        return devices
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    # The context and the communicators are in every peak, and outside the allocator.
    context_bytes = devices.reserve_bytes - devices.allocator.included_bytes
    outside_bytes = context_bytes + devices.allocator.communicator_bytes * (devices.count > 1)
    cap_bytes = int(torch.cuda.get_per_process_memory_fraction(device) * total_bytes)
    unclaimed_bytes = free_bytes + torch.cuda.memory_reserved(device)
    reach_bytes = min(cap_bytes, unclaimed_bytes) + outside_bytes
    if reach_bytes >= devices.memory_bytes:
        return devices
    return devices.model_copy(update={"memory_bytes": reach_bytes - reach_bytes % _GRAIN_BYTES})
