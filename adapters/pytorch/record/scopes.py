"""Which module an op belongs to, in forward and in backward."""

import bisect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from meshplan.adapters.pytorch import internals


class Scopes:
    """The module path of each op. In backward it follows from the number of autograd's node."""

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
        """The hooks are global, so that the model's own tables of hooks stay as they are."""
        names = {id(module): name for name, module in model.named_modules()}
        thread = threading.get_ident()

        def enter(module: nn.Module, *_: Any) -> None:
            if id(module) in names and threading.get_ident() == thread:
                self._enter(names[id(module)])

        def leave(module: nn.Module, *_: Any) -> None:
            if id(module) in names and threading.get_ident() == thread:
                self._leave()

        with (
            register_module_forward_pre_hook(enter),
            register_module_forward_hook(leave, always_call=True),
        ):
            yield

    def _enter(self, scope: str) -> None:
        self._stack.append(scope)
        self._mark()

    def _leave(self) -> None:
        self._stack.pop()
        self._mark()

    def _mark(self) -> None:
        self._first_nodes.append(internals.next_autograd_node())
        self._scopes.append(self._stack[-1])
