"""Everything outside the tensors' data on which a trace depends, read afresh at each call."""

import inspect
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from meshplan.adapters.pytorch import internals, structure
from meshplan.adapters.pytorch.invocation import Invocation, LossFunction
from meshplan.adapters.pytorch.program import Program, Value

_SCALARS = frozenset({bool, int, float, str})
_UNSEARCHED = frozenset({dict, set, type(None)})
_MAX_BATCH_FIELDS = 64
"""A longer list that the loss refers to is a data set or a log, and is not searched."""


class Situation:
    """Two calls with equal `key`s run the same ops on tensors of the same layouts."""

    def __init__(self, model: nn.Module, invocation: Invocation, loss_fn: LossFunction | None):
        self.inputs: dict[str, Tensor] = {}
        self.own: dict[str, Tensor] = {}
        """Parameters and buffers."""
        self.ambient: dict[str, Tensor] = {}
        """Other tensors that the model or the loss can see, and that the user may rebind."""
        self._facts: list[object] = [
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
            for device in ("cpu", "cuda")
        ]
        for path, leaf in invocation.leaves():
            if isinstance(leaf, Tensor):
                self.inputs[path] = leaf if Value.like(leaf).is_dense else leaf.contiguous()
            else:
                self._facts.append((path, type(leaf), _comparable(leaf)))
        for name, module in model.named_modules():
            self._note_module(f"{name}." if name else "", module)
        for path, leaf in _seen_by(loss_fn):
            self._note(path, leaf)
        for tensors in (self.inputs, self.own, self.ambient):
            self._facts += [
                (name, t.shape, t.stride(), t.dtype, t.device, t.requires_grad)
                for name, t in tensors.items()
            ]
        self.key = tuple(self._facts)

    def constant_paths(self, program: Program) -> dict[Value, str]:
        """Where to find, in a later call, the constants that the program was traced with."""
        paths = {id(tensor): path for path, tensor in self.ambient.items()}
        return {v: paths[id(t)] for v, t in program.constants.items() if id(t) in paths}

    def given(self, program: Program, constant_paths: dict[Value, str]) -> dict[Value, Tensor]:
        given = {value: self.inputs[path] for path, value in program.inputs.items()}
        for values in (program.parameters, program.buffers):
            given.update({value: self.own[name] for name, value in values.items()})
        found = {value: self.ambient[path] for value, path in constant_paths.items()}
        return given | program.constants | found

    def _note_module(self, prefix: str, module: nn.Module) -> None:
        for table in internals.own_tensors(module):
            for name, tensor in table.items():
                if tensor is not None:
                    self.own[prefix + name] = tensor
        for name, attribute in vars(module).items():
            if (kind := type(attribute)) is OrderedDict:  # hooks
                if attribute:
                    self._facts.append((prefix + name, *attribute))
            elif kind not in _UNSEARCHED:
                self._note(prefix + name, attribute)

    def _note(self, path: str, leaf: Any) -> None:
        if type(leaf) in _SCALARS:
            self._facts.append((path, leaf))
        elif isinstance(leaf, Tensor):
            self.ambient[path] = leaf


def _seen_by(loss_fn: LossFunction | None) -> Iterator[tuple[str, Any]]:
    """The variables outside the loss that it reads, such as the targets of the present batch."""
    if inspect.isfunction(loss_fn):
        found = inspect.getclosurevars(loss_fn)
        variables = {**found.globals, **found.nonlocals}
    else:
        variables = getattr(getattr(loss_fn, "__self__", loss_fn), "__dict__", {})
    for name, variable in variables.items():
        if not isinstance(variable, list | tuple | dict) or len(variable) <= _MAX_BATCH_FIELDS:
            yield from structure.leaves(variable, f"loss_fn/{name}", into_objects=False)


def _comparable(leaf: Any) -> Hashable:
    if isinstance(leaf, Hashable):
        return leaf
    is_array = hasattr(leaf, "tobytes")
    return (getattr(leaf, "shape", None), leaf.tobytes()) if is_array else repr(leaf)
