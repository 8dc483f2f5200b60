"""What tracing must know of the transformers library, if the model comes from it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from meshplan.adapters.pytorch import internals


@contextmanager
def unpacked_positions(known: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """Lets attention stay causal where the positions are known to hold one sequence per row.

    On fake tensors the library assumes packed sequences, and builds a mask that eager does not.
    """
    masking = sys.modules.get("transformers.masking_utils")
    find = getattr(masking, "find_packed_sequence_indices", None)
    if find is None:
        yield
        return

    def find_unless_unpacked(position_ids: Tensor) -> Tensor | None:
        positions = known(position_ids)
        with internals.real_tensors():
            if positions is not None and find(positions) is None:
                return None
        indices: Tensor | None = find(position_ids)
        return indices

    with internals.replaced(masking, "find_packed_sequence_indices", find_unless_unpacked):
        yield


@contextmanager
def causal_under_dynamo(assume_unpacked: Callable[[Tensor], None] | None) -> Iterator[None]:
    """As `unpacked_positions`. Before PyTorch 2.14 the library also takes Dynamo for an export."""
    masking = sys.modules.get("transformers.masking_utils")
    changes = {"is_torchdynamo_exporting": _never, "find_packed_sequence_indices": assume_unpacked}
    with ExitStack() as stack:
        for name, function in changes.items():
            if function is not None and hasattr(masking, name):
                stack.enter_context(internals.replaced(masking, name, function))
        yield


def _never() -> bool:
    return False


@contextmanager
def without_cache(model: nn.Module) -> Iterator[None]:
    """Stops the model from collecting keys and values that nobody will read."""
    configs = [getattr(module, "config", None) for module in model.modules()]
    caching = [config for config in configs if getattr(config, "use_cache", None) is True]
    try:
        for config in caching:
            setattr(config, "use_cache", False)  # noqa: B010
        yield
    finally:
        for config in caching:
            setattr(config, "use_cache", True)  # noqa: B010
