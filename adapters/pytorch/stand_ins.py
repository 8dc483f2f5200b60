"""Runs a model on other tensors than its own, and leaves it as it was."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn

from meshplan.adapters.pytorch import internals


@contextmanager
def swapped(model: nn.Module, stand_ins: Mapping[int, Tensor]) -> Iterator[None]:
    """Replaces parameters and buffers by their `id`."""
    places = [
        (table, name, tensor)
        for module in model.modules()
        for table in internals.own_tensors(module)
        for name, tensor in table.items()
        if id(tensor) in stand_ins
    ]
    try:
        for table, name, tensor in places:
            table[name] = stand_ins[id(tensor)]
        yield
    finally:
        for table, name, tensor in places:
            table[name] = tensor


@contextmanager
def standing_in(model: nn.Module, stand_ins: Mapping[int, Tensor]) -> Iterator[None]:
    """As `swapped`, but afterwards undoes every other change to the model's attributes too.

    A model that caches a tensor in an attribute would otherwise be left holding a fake one. One
    that installs hooks on its first call would forget that it had, and install them again.
    """
    tables = [vars(module) for module in model.modules()]
    kinds = (dict, OrderedDict)
    tables += [item for table in tables for item in table.values() if type(item) in kinds]
    lists = [item for table in tables for item in table.values() if type(item) is list]
    own = [table for module in model.modules() for table in internals.own_tensors(module)]
    saved_tables = [(table, dict(table)) for table in tables + own]
    saved_lists = [(items, list(items)) for items in lists]
    try:
        with swapped(model, stand_ins):
            yield
    finally:
        for table, content in saved_tables:
            table.clear()
            table.update(content)
        for items, old_items in saved_lists:
            items[:] = old_items


def full_precision_ids(model: nn.Module) -> set[int]:
    """Batch norm's tensors, whose kernels need weights and statistics of one dtype."""
    norms = [module for module in model.modules() if isinstance(module, internals.BatchNorm)]
    return {id(tensor) for norm in norms for tensor in (*norm.parameters(), *norm.buffers())}
