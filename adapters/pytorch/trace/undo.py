"""Leaves Python as it was after the model has run on trial."""

import copy
import functools
import itertools
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

MOST_OBJECTS = 500_000
_LEAVES = (Tensor, ModuleType, str, bytes, int, float, type(None))
_ITERATORS: tuple[type, ...] = (
    itertools.count,
    itertools.cycle,
    type(iter([])),
    type(iter(range(0))),
)
_PLAIN_CONTAINERS = frozenset({dict, OrderedDict, list, set, tuple})
_LIBRARIES = sys.stdlib_module_names | {"torch", "transformers", "numpy", "meshplan"}
"""Their globals and classes hold no state of the user's."""
_Undo = Callable[[], object]


@contextmanager
def undone(*roots: object) -> Iterator[None]:
    """Restores the generators, and whatever can be reached from the roots."""
    numpy = sys.modules.get("numpy")
    shared = [torch.default_generator, random.random.__self__]  # type: ignore[attr-defined]
    shared += torch.cuda.default_generators
    shared += [numpy.random.random.__self__] if numpy else []
    undos = _Snapshot([*shared, *roots]).undos
    try:
        yield
    finally:
        for undo in undos:
            undo()


class _Snapshot:
    def __init__(self, roots: list[Any]) -> None:
        self.undos: list[_Undo] = []
        seen: dict[int, Any] = {}
        waiting = deque(roots)
        while waiting and len(seen) < MOST_OBJECTS:
            item = waiting.popleft()
            if not isinstance(item, _LEAVES) and id(item) not in seen:
                seen[id(item)] = item
                waiting.extend(self._visit(item))

    def _visit(self, item: Any) -> list[Any]:
        """Notes how to restore the item, and returns what it holds."""
        if type(item) in _PLAIN_CONTAINERS:  # most items: each module has a dozen tables
            return self._container(item)
        if isinstance(item, FunctionType):
            return self._function(item)
        if isinstance(item, MethodType):
            return [item.__self__, item.__func__]
        if isinstance(item, functools.partial):
            return [item.func, item.args, item.keywords]
        if isinstance(item, type):
            return self._class(item) if _is_users(item) else []
        if undo := _generator_undo(item):
            self.undos.append(undo)
            return []
        held = self._container(item)
        is_plumbing = type(item).__module__.partition(".")[0] in sys.stdlib_module_names
        if isinstance(item, SimpleNamespace | nn.Module) or not is_plumbing:
            held += [getattr(item, "__dict__", None), type(item)]
        return held

    def _container(self, item: Any) -> list[Any]:
        if type(item) in (dict, OrderedDict, set) and not item:
            self.undos.append(item.clear)
            return []
        if isinstance(item, dict):
            old = dict(item.items())
            spares = {k: copy.copy(v) for k, v in old.items() if isinstance(v, _ITERATORS)}
            self.undos.append(lambda: _restore_table(item, old | spares))
            return list(old.values())
        if isinstance(item, list | set | deque):
            items = list(item)
            self.undos.append(lambda: _restore_items(item, items))
            return list(items)
        return list(item) if isinstance(item, tuple) else []

    def _function(self, function: FunctionType) -> list[Any]:
        held = [function.__defaults__, function.__dict__]
        for cell in function.__closure__ or ():
            if cell != type(cell)():  # it is not empty
                held.append(cell.cell_contents)
                self.undos.append(functools.partial(setattr, cell, "cell_contents", held[-1]))
        if _is_users(function):
            table = function.__globals__
            named = {name: table[name] for name in _names(function.__code__) if name in table}
            self.undos.append(lambda: table.update(named))
            held += named.values()
        return held

    def _class(self, kind: type) -> list[Any]:
        old = dict(vars(kind))

        def undo() -> None:
            for name, value in old.items():
                if vars(kind).get(name) is not value:
                    setattr(kind, name, value)

        self.undos.append(undo)
        return [*(getattr(own, "__func__", own) for own in old.values()), *kind.__bases__]


def _is_users(item: Any) -> bool:
    return str(item.__module__).partition(".")[0] not in _LIBRARIES


def _names(code: CodeType) -> set[str]:
    inner = (_names(own) for own in code.co_consts if isinstance(own, CodeType))
    return set(code.co_names).union(*inner)


def _generator_undo(item: Any) -> _Undo | None:
    if isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
        return functools.partial(item.setstate, item.getstate())
    if isinstance(item, torch.Generator):
        return functools.partial(item.set_state, item.get_state())
    if (numpy := sys.modules.get("numpy")) is None:
        return None
    if isinstance(item, numpy.random.RandomState):
        return functools.partial(item.set_state, item.get_state(legacy=False))
    if isinstance(item, numpy.random.Generator):
        return functools.partial(setattr, item.bit_generator, "state", item.bit_generator.state)
    if isinstance(item, numpy.ndarray) and item.flags.writeable and item.nbytes <= 2**20:
        return functools.partial(numpy.copyto, item, item.copy())
    return None


def _restore_table(table: dict[Any, Any], old: dict[Any, Any]) -> None:
    if len(table) != len(old) or any(table.get(key, old) is not old[key] for key in old):
        table.clear()
        for key, value in old.items():
            table[key] = value


def _restore_items(items: Any, old: list[Any]) -> None:
    if len(items) != len(old) or any(a is not b for a, b in zip(items, old, strict=True)):
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(old)
