"""Finds and replaces the tensors in what a model takes and returns, whatever holds them."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

_OPAQUE = (Tensor, nn.Module, type, ModuleType, FunctionType, MethodType, Enum)


def leaves(
    tree: Any, path: str, *, into_objects: bool = True, _above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Each tensor and other leaf, with a path such as `output.hidden_states.0`."""
    children = None if id(tree) in _above else _children(tree, into_objects)
    if not children:
        yield path, tree
    for key, child in children or ():
        above = (*_above, id(tree))
        yield from leaves(child, f"{path}.{key}", into_objects=into_objects, _above=above)


def tensors_in(tree: Any, path: str, *, into_objects: bool = True) -> dict[str, Tensor]:
    found = leaves(tree, path, into_objects=into_objects)
    return {place: leaf for place, leaf in found if isinstance(leaf, Tensor)}


def replace_tensors(
    tree: Any,
    path: str,
    replace: Callable[[str, Tensor], Any],
    *,
    _above: tuple[int, ...] = (),
) -> Any:
    """A copy of the tree with other tensors. Parts in which none differs are not copied."""
    if isinstance(tree, Tensor):
        return replace(path, tree)
    children = None if id(tree) in _above else _children(tree, into_objects=True)
    if children is None:
        return tree
    above = (*_above, id(tree))
    new = {
        key: replace_tensors(child, f"{path}.{key}", replace, _above=above)
        for key, child in children
    }
    if all(new[key] is child for key, child in children):
        return tree
    if isinstance(tree, list | tuple):
        return getattr(type(tree), "_make", type(tree))(list(new.values()))
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return new
    rebuilt = copy.copy(tree)
    for key, child in new.items():
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)
    return rebuilt


def _children(tree: Any, into_objects: bool) -> list[tuple[Any, Any]] | None:
    if isinstance(tree, _OPAQUE):
        return None
    if isinstance(tree, Mapping):
        return list(tree.items())
    if isinstance(tree, list | tuple):
        return list(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    if dataclasses.is_dataclass(tree):
        return [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    return list(vars(tree).items()) if into_objects and hasattr(tree, "__dict__") else None
