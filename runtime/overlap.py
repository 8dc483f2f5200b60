"""Refuses a write to a tensor that shares its memory with another that the step is given."""

from collections import defaultdict
from itertools import permutations

from torch import Tensor, nn

from meshplan.adapters.pytorch import internals
from meshplan.runtime.calls.traced import Traced
from meshplan.runtime.lowering.executable import Executable
from meshplan.schemas.errors import InputError


def require_apart(traced: Traced, executable: Executable) -> None:
    """A plan takes its given tensors to be apart, so a write to one would not show in another."""
    by_storage = defaultdict(list)
    for place, tensor in enumerate(traced.given):
        is_plain = type(tensor) in (Tensor, nn.Parameter)
        if tensor is not None and is_plain and executable.program.given[place].name:
            by_storage[internals.storage_id(tensor)].append((place, tensor))
    for sharing in by_storage.values():
        for (place, tensor), (other_place, other) in permutations(sharing, 2):
            if place in executable.written and _overlap(tensor, other):
                first, second = (executable.program.given[p].name for p in (place, other_place))
                raise InputError(
                    f"The model writes to {first!r}, which shares memory with {second!r}. "
                    "Give it a clone, or take the one from the other within forward."
                )


def _overlap(first: Tensor, second: Tensor) -> bool:
    def span(tensor: Tensor) -> tuple[int, int]:
        last = sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()

    (start, end), (other_start, other_end) = span(first), span(second)
    return start < other_end and other_start < end
