"""Measures the memory that PyTorch really allocates, to hold against a plan's prediction."""

import os
import warnings
from collections.abc import Callable, Iterable
from itertools import accumulate

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from meshplan.adapters.pytorch import internals


def peak_bytes(run: Callable[[], object], held: Iterable[Tensor] = ()) -> int:
    """The peak while `run` runs, on top of the tensors in `held`, on the device of the first.

    On the CPU this counts allocations on the calling thread and PyTorch's autograd, through the
    profiler. `run` must not free tensors that were made before it.
    """
    tensors = list(held)
    device = tensors[0].device if tensors else torch.device("cpu")
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.device == device]
    held_bytes = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return held_bytes + torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    # PyTorch 2.11 warns of this even where there is just one cycle.
    warnings.filterwarnings("ignore", "Warning: Profiler clears events")
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    return held_bytes + max(accumulate(internals.allocations(profiler), initial=0))
