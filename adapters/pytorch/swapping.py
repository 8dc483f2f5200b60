"""Runs a model on other tensors than its own, and leaves it as it was."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.quantized.layers import packed_ids


@contextmanager
def swapped(model: nn.Module, replacements: Mapping[int, Tensor]) -> Iterator[None]:
    """Replaces parameters and buffers by their `id`."""
    places = [
        (table, name, tensor)
        for module in model.modules()
        for table in internals.own_tensors(module)
        for name, tensor in table.items()
        if id(tensor) in replacements
    ]
    try:
        for table, name, tensor in places:
            table[name] = replacements[id(tensor)]
        yield
    finally:
        for table, name, tensor in places:
            if table.get(name) is replacements[id(tensor)]:  # unless the model has replaced it
                table[name] = tensor


def full_precision_ids(model: nn.Module) -> set[int]:
    """Batch norm's tensors, whose kernels need weights and statistics of one dtype."""
    norms = [module for module in model.modules() if isinstance(module, internals.BatchNorm)]
    return {id(tensor) for norm in norms for tensor in (*norm.parameters(), *norm.buffers())}


def uncast_ids(model: nn.Module) -> set[int]:
    """The tensors that the model reads as they rest, under any precision."""
    return full_precision_ids(model) | packed_ids(model)
