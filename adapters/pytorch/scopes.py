"""Which module an op belongs to, in forward and in backward."""

import bisect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from meshplan.adapters.pytorch import internals


class Scopes:
    """Autograd numbers its nodes as forward makes them, so a number tells a node's module."""

    def __init__(self) -> None:
        self._stack = [""]
        self._first_nodes = [0]
        self._scopes = [""]

    def current(self) -> str:
        node = internals.running_autograd_node()
        if node is None or len(self._stack) > 1:
            return self._stack[-1]
        return self._scopes[bisect.bisect_right(self._first_nodes, node) - 1]

    @contextmanager
    def inside(self, scope: str) -> Iterator[None]:
        self._enter(scope)
        yield
        self._leave()

    @contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                enter = partial(self._enter, name)
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield

    def _enter(self, scope: str, *_: Any) -> None:
        self._stack.append(scope)
        self._mark()

    def _leave(self, *_: Any) -> None:
        self._stack.pop()
        self._mark()

    def _mark(self) -> None:
        self._first_nodes.append(internals.next_autograd_node())
        self._scopes.append(self._stack[-1])
