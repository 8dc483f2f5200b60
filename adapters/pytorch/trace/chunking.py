"""Replaces each output head and its loss by the kernel that runs them in chunks."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.chunked_loss import chunked_loss
from meshplan.adapters.pytorch.program import Kernel, OpCall, SsaValue, TracedProgram, UnmadeLogits
from meshplan.adapters.pytorch.record.rewrites import MEAN
from meshplan.adapters.pytorch.record.tape import is_view, layout_of
from meshplan.adapters.pytorch.trace.heads import Head, heads_in

aten = torch.ops.aten
_GRADIENTS = ("hidden", "weight", "bias")


def chunk_heads(program: TracedProgram, alive: Sequence[OpCall]) -> None:
    """Changes the program in place. The calls that made the logits are left, but are dead."""
    for head in heads_in(program, alive):
        _Rewrite(program, head).run()


class _Rewrite:
    """The new calls of one head. Their sizes are those of old values, and so may be slots."""

    def __init__(self, program: TracedProgram, head: Head) -> None:
        self._program, self._head = program, head
        self._replaced: dict[OpCall, list[OpCall]] = {}
        self._old = head.loss
        dtypes = [head.hidden.dtype, *(own for kind, own in head.scores.steps if kind == "to")]
        dtypes += [head.scores.bias.dtype] if head.scores.bias else []
        self._dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        self._by_class = "weight" in head.gradients and head.gradients["weight"][1]
        self._hidden, self._weight = self._hidden_by_row(), self._weight_matrix()
        self._bias = self._flat(head.scores.bias)
        self._target = self._target_per_row()

    def run(self) -> None:
        head = self._head
        # In float16, gradients need the loop's loss scale before they are rounded.
        is_late = head.hidden.dtype == torch.float16
        total, count, *gradients = self._chunked(() if is_late else head.gradients, None)
        assert total and count
        if head.loss.get("reduction") == MEAN:
            total = self._like(total, aten.div.Tensor, self=total, other=count)
        for new, old in zip((total, count), head.loss.outputs, strict=True):
            self._finish(new, old)
        for path in head.returned:
            self._postpone(path)
        if head.backward is not None:
            self._old = head.backward
            scale = self._scale(head.backward, count)
            if is_late:
                gradients = self._chunked(head.gradients, scale)[2:]
            for name, gradient in zip(_GRADIENTS, gradients, strict=True):
                if gradient is not None:
                    self._gradient(name, gradient, None if is_late else scale)
        calls = self._program.calls
        self._program.calls = [new for old in calls for new in self._replaced.get(old, [old])]

    def _chunked(self, names: Any, scale: SsaValue | None) -> list[SsaValue | None]:
        head, wanted = self._head, [name in names for name in _GRADIENTS]
        weight_shape = self._weight.shape[:: -1 if self._by_class else 1]
        shapes = (), (), self._hidden.shape, weight_shape, self._weight.shape[1:]
        results = [
            self._value(shape, self._dtype) if is_wanted else None
            for shape, is_wanted in zip(shapes, [True, True, *wanted], strict=True)
        ]
        arguments = {
            "hidden": self._hidden,
            "weight": self._weight,
            "bias": self._bias,
            "target": self._target,
            "scale": scale,
            "steps": [list(step) for step in head.scores.steps if step[0] != "to"],
            "ignore_index": head.loss.get("ignore_index"),
            "dtype": self._dtype,
            "wanted": wanted,
            "by_class": self._by_class,
        }
        self._add(chunked_loss, arguments, *results).scope = head.matmul.scope
        return results

    def _hidden_by_row(self) -> SsaValue:
        hidden = self._head.hidden
        *rows, width = hidden.shape
        if hidden.rank == 2 and (hidden.is_dense or 1 == hidden.stride[1] < hidden.stride[0]):
            return hidden
        return self._as_rows(hidden, (rows[0] if len(rows) == 1 else math.prod(rows), width))

    def _weight_matrix(self) -> SsaValue:
        weight = self._head.weight
        if weight.rank == 2:
            return weight
        matrix = replace(weight, shape=weight.shape[1:], stride=weight.stride[1:])
        return self._add(aten.select.int, {"self": weight, "dim": 0, "index": 0}, matrix).outputs[0]

    def _target_per_row(self) -> SsaValue:
        """Undoes what was done to the rows. Those that were sliced away have no label."""
        head = self._head
        target = head.loss.get("target")
        for move in reversed(head.scores.moves):
            target, before = (
                self._reshaped(target, move.after),
                self._value(move.before, torch.long),
            )
            if move.order is not None:
                dims = [move.order.index(dim) for dim in range(len(move.order))]
                before.stride = tuple(target.stride[dim] for dim in dims)
                self._add(aten.permute.default, {"self": target, "dims": dims}, before)
            else:
                ignored = head.loss.get("ignore_index")
                blank = self._like(before, kernels.full, value=ignored, **layout_of(before))
                arguments = {"self": blank, "src": target, **(move.cut or {})}
                self._add(aten.slice_scatter.default, arguments, before)
            target = before
        return self._as_rows(target, self._hidden.shape[:1])

    def _scale(self, backward: OpCall, count: SsaValue) -> SsaValue:
        scale: SsaValue = backward.get("grad_output")
        if scale.dtype != self._dtype:
            scale = self._like(count, kernels.copy_as, source=scale, **layout_of(count))
        if backward.get("reduction") != MEAN:
            return scale
        # Without a label the gradients are zeros, and must stay so.
        count = self._like(count, aten.clamp_min.default, self=count, min=1)
        return self._like(count, aten.div.Tensor, self=scale, other=count)

    def _gradient(self, name: str, new: SsaValue, scale: SsaValue | None) -> None:
        self._old, is_transposed = self._head.gradients[name]
        old = self._old.outputs[0]
        new = self._reshaped(new, self._head.hidden.shape if name == "hidden" else old.shape)
        if scale is not None:
            new = self._like(new, aten.mul.Tensor, self=new, other=scale)
        if name == "hidden" and is_transposed:
            turned = replace(new, shape=old.shape, stride=(*new.stride[:-2], *new.stride[:-3:-1]))
            self._add(aten.transpose.int, {"self": new, "dim0": -1, "dim1": -2}, turned)
            new = turned
        self._finish(new, old)

    def _finish(self, new: SsaValue, old: SsaValue) -> None:
        """Has a new call make the old value, for its readers."""
        if new.lies_like(old):
            self._add(aten.view.default, {"self": new, "size": list(old.shape)}, old)
        else:
            self._add(kernels.copy_as, {"source": new, **layout_of(old)}, old)

    def _postpone(self, path: str) -> None:
        """Puts out, in place of logits, what they can be made of at any later time."""
        head, program = self._head, self._program
        value, own = program.outputs.pop(path), head.returned[path]
        operands: dict[str, str] = {}
        for name, operand in zip(_GRADIENTS, (self._hidden, self._weight, own.bias), strict=True):
            if operand is not None:
                operands[name] = kept = f"{next(iter(head.returned))}/{name}"
                if kept not in program.outputs:
                    program.outputs[kept] = self._lasting(operand)
        program.unmade[path] = UnmadeLogits(value, operands, own.steps)

    def _lasting(self, value: SsaValue) -> SsaValue:
        """The value, or a copy if the optimizer or the loop can change it."""
        program, base = self._program, value.base
        is_frozen = base.role == "parameter" and base not in (*program.leaves, *program.changed)
        is_shown = any(output.base is base for output in program.outputs.values())
        if value.maker and (is_frozen or base.maker) and not is_shown:
            return value
        copy = self._value(value.shape, value.dtype)
        copy.stride = value.stride if value.is_dense else copy.stride
        call = self._add(kernels.snapshot, {"source": value}, copy)
        call.scope = self._head.matmul.scope
        return copy

    def _flat(self, bias: SsaValue | None) -> SsaValue | None:
        return bias and self._reshaped(bias, bias.shape[-1:])

    def _as_rows(self, value: SsaValue, shape: Sequence[int]) -> SsaValue:
        """No slot need hold the count of rows, so the view works it out."""
        return self._reshaped(value, shape, [-1, *shape[1:]])

    def _reshaped(self, value: SsaValue, shape: Sequence[int], size: Any = None) -> SsaValue:
        if len(shape) == value.rank < 2 or shape is value.shape:
            return value
        if not value.is_contiguous:
            layout = {"memory_format": torch.contiguous_format}
            value = self._like(value, aten.clone.default, self=value, **layout)
        arguments = {"self": value, "size": size or list(shape)}
        return self._add(aten.view.default, arguments, self._value(shape, value.dtype)).outputs[0]

    def _like(self, like: SsaValue, kernel: Kernel, /, **arguments: Any) -> SsaValue:
        return self._add(kernel, arguments, self._value(like.shape, like.dtype)).outputs[0]

    def _value(self, shape: Sequence[int], dtype: torch.dtype) -> SsaValue:
        stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return SsaValue(tuple(shape), stride, dtype, self._head.hidden.device)

    def _add(self, kernel: Kernel, arguments: dict[str, Any], *results: SsaValue | None) -> OpCall:
        call = OpCall(kernel, arguments, self._old.phase, self._old.scope, view=is_view(kernel))
        self._replaced.setdefault(self._old, []).append(call)
        return call.returning(*results)
