"""Turns writes to tensors and their views into new values.

A write to a view makes a new value of its base; the base's other views are then taken again
when they are next read.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.program import OpCall, SsaValue, flatten
from meshplan.adapters.pytorch.record.tape import Tape
from meshplan.schemas.errors import InputError

aten = torch.ops.aten
_RESHAPES = frozenset({"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"})
_SPLITS = frozenset({"split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"})


@dataclass(eq=False)
class Alias:
    """What one of the model's tensors holds at present."""

    value: SsaValue
    parent: Alias | None = None
    view: OpCall | None = None
    """The call that takes this view of the parent; `index` is its place among the outputs."""
    index: int = 0
    writes: int = 0
    """How many writes to the base `value` reflects."""

    @property
    def root(self) -> Alias:
        return self.parent.root if self.parent else self


def read(tape: Tape, alias: Alias) -> SsaValue:
    if alias.parent and alias.view and alias.writes != alias.root.writes:
        source_name = alias.view.operands[0][0]
        arguments = alias.view.arguments | {source_name: read(tape, alias.parent)}
        alias.value = tape.call(alias.view.kernel, **arguments).outputs[alias.index]
        alias.writes = alias.root.writes
    return alias.value


def write(tape: Tape, alias: Alias, value: SsaValue) -> None:
    if alias.parent is None:
        alias.value = tape.conform(value, alias.value)
        alias.writes += 1
    elif (whole := _parent_after_write(tape, alias, value)) is not None:
        write(tape, alias.parent, whole)
    else:
        _write_by_strides(tape, alias, value)


def view_of(base: Tensor, alias: Alias) -> Tensor:
    """Takes of a real tensor the views that lead from the alias's root to the alias."""
    if alias.parent is None or alias.view is None:
        return base
    source = {alias.view.operands[0][0]: view_of(base, alias.parent)}
    view: Tensor = flatten(alias.view.kernel(**alias.view.arguments | source))[alias.index]
    return view


def _parent_after_write(tape: Tape, alias: Alias, value: SsaValue) -> SsaValue | None:
    view, parent = alias.view, alias.parent
    assert view is not None and parent is not None
    shape = parent.value.shape
    if view.kind in _RESHAPES and value.dtype == parent.value.dtype:
        if not value.is_contiguous:
            value = tape.value(
                aten.clone.default, self=value, memory_format=torch.contiguous_format
            )
        return tape.value(aten.view.default, self=value, size=list(shape))
    if view.kind in ("t", "transpose"):
        return tape.value(view.kernel, **view.arguments | {"self": value})
    if view.kind == "permute":
        dims = [dim % len(shape) for dim in view.get("dims")]
        inverse = [dims.index(dim) for dim in range(len(dims))]
        return tape.value(aten.permute.default, self=value, dims=inverse)
    if view.kind not in {"slice", "select", "unbind", *_SPLITS}:
        return None
    dim, step = view.get("dim") % len(shape), 1
    if view.kind == "slice":
        start, step = view.get("start") or 0, view.get("step")
        start = max(start + shape[dim], 0) if start < 0 else start
    elif view.kind in _SPLITS:
        start = sum(part.shape[dim] for part in view.outputs[: alias.index])
    else:
        start = view.get("index") % shape[dim] if view.kind == "select" else alias.index
        value = tape.value(aten.unsqueeze.default, self=value, dim=dim)
    base = read(tape, parent)
    return tape.value(kernels.assign, base=base, source=value, dim=dim, start=start, step=step)


def _write_by_strides(tape: Tape, alias: Alias, value: SsaValue) -> None:
    assert alias.view is not None
    view, root = alias.view.outputs[alias.index], alias.root
    if view.dtype != root.value.dtype:
        raise InputError(
            f"The model writes to a {root.value.dtype} tensor through a {view.dtype} view, which "
            "cannot be captured. Compute the result out of place."
        )
    whole = tape.value(
        aten.as_strided_scatter.default,
        self=tape.copy(root.value, root.value),  # so that the offset counts from its start
        src=value,
        size=list(view.shape),
        stride=list(view.stride),
        storage_offset=view.offset,
    )
    write(tape, root, whole)
