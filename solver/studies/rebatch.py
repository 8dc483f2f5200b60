"""Rewrites a graph for another batch, from its rules alone.

FLOPs, traffic, workspace and measured times scale with the batch, even a part that would not grow.
The rewrite is refused for a batch of 1, an op that cuts the batch into parts or leaves a dim of
its result unexplained, and a parameter with a row per sample.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph, Op, Tensor, Variant
from meshplan.schemas.rule import Rule
from meshplan.simulator.pipeline.stages import Resizing

_SIZED_FACTOR = re.compile(r"([A-Za-z]\w*):(\d+)")
_CURE = "Capture the model at each batch that you want to plan."


class RebatchError(InputError):
    """The graph cannot be rewritten for another batch."""


def batch_of(graph: Graph) -> int:
    """The rows of one pass. Raises `RebatchError` unless the inputs name one batch."""
    sizes = {t.shape[t.batch_dim] for t in graph.tensors if t.batch_dim is not None}
    if len(sizes) != 1:
        found = f"batches of {sorted(sizes)}" if sizes else "no batch_dim"
        raise RebatchError(f"The graph's inputs have {found}. Give them a batch_dim of one size.")
    return sizes.pop()


def rebatch(graph: Graph, batch: int, dims: "BatchDims | None" = None) -> Graph:
    """The graph with `batch` rows per pass. Raises `RebatchError` if its rules lose the batch.

    FLOPs, traffic, workspace and measured times scale with the batch. Attributes are not touched.
    """
    old = batch_of(graph)
    if batch == old:
        return graph
    if batch < 1:
        raise RebatchError(f"A batch has at least 1 row, not {batch}.")
    dims = dims or BatchDims(graph)
    title, is_named = re.subn(rf", {old}( x \d+)$", rf", {batch}\1", graph.title)
    fields = {
        "title": title if is_named else f"{title}, batch {batch}".removeprefix(", "),
        "tensors": [dims.resized(tensor, batch) for tensor in graph.tensors],
        "ops": [dims.rescaled(op, batch) for op in graph.ops],
    }
    try:
        return Graph.parse({name: getattr(graph, name) for name in Graph.model_fields} | fields)
    except InputError as error:
        raise RebatchError(f"The graph cannot take a batch of {batch}. {error} {_CURE}") from None


class _Dim(NamedTuple):
    tensor: str
    at: int


class BatchDims:
    """Where the batch lies in each dim and factor, as the product of what is outside it."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._batch = graph, batch_of(graph)
        if self._batch < 2:
            raise RebatchError(
                "A batch of 1 cannot be told from other dims of size 1. Capture a batch of 2 or "
                "more."
            )
        self._in_dim: defaultdict[_Dim, set[int]] = defaultdict(set)
        self._in_factor: defaultdict[str, dict[str, set[int]]] = defaultdict(dict)
        for tensor in graph.tensors:
            if tensor.batch_dim is not None:
                self._in_dim[_Dim(tensor.name, tensor.batch_dim)].add(1)
        # Going back reaches what is made from nothing, such as a mask of ones.
        sweep = [(op, graph.rule_of(op)) for op in graph.ordered_ops]
        while any([self._carry(op, rule) for op, rule in sweep]):
            sweep.reverse()
        for op, rule in sweep:
            self._check_untied(op, rule)

    def at(self, batch: int) -> Resizing:
        return Resizing(partial(self.resized, batch=batch), partial(self.rescaled, batch=batch))

    def resized(self, tensor: Tensor, batch: int) -> Tensor:
        counts = [len(self._marks(_Dim(tensor.name, at))) for at in range(len(tensor.shape))]
        if not any(counts):
            return tensor
        if tensor.role in ("parameter", "buffer", "state"):
            raise RebatchError(f"The {tensor.role} {tensor.name!r} has a row per sample. {_CURE}")
        sizes = zip(tensor.shape, counts, strict=True)
        shape = [self._scaled(size, count, batch) for size, count in sizes]
        return Tensor.model_construct(**{**tensor.__dict__, "shape": tuple(shape)})

    def rescaled(self, op: Op, batch: int) -> Op:
        if not any(self._marks(dim) for dim in self._dims(op.inputs + op.outputs)):
            return op
        factors = self._in_factor[op.name]
        named = sum(len(marks) for factor, marks in factors.items() if not _is_unnamed(factor))
        power = max(1, named)

        def resize(match: re.Match[str]) -> str:
            count = len(factors.get(match[1], ()))
            return f"{match[1]}:{self._scaled(int(match[2]), count, batch)}"

        def rescaled(variant: Variant) -> Variant:
            grown = ("moved_bytes", "workspace_bytes", "exchanged_bytes")
            fields = {name: self._scaled(getattr(variant, name), power, batch) for name in grown}
            # Only a part of this grows, so it is never taken to shrink.
            fields["fixed_workspace_bytes"] = self._scaled(
                variant.fixed_workspace_bytes, power, max(batch, self._batch)
            )
            flops = variant.flops * batch**power / self._batch**power
            return variant.model_copy(update={**fields, "flops": flops})

        return op.model_copy(
            update={
                "flops": op.flops * batch**power / self._batch**power,
                "moved_bytes": op.moved_bytes and self._scaled(op.moved_bytes, power, batch),
                "workspace_bytes": self._scaled(op.workspace_bytes, power, batch),
                "time_s": op.time_s and op.time_s * (batch / self._batch) ** power,
                "rule": op.rule and _SIZED_FACTOR.sub(resize, op.rule),
                "variants": tuple(map(rescaled, op.variants)),
            }
        )

    def _scaled(self, size: int, power: int, batch: int) -> int:
        return int(-(-size * batch**power // self._batch**power))

    def _marks(self, dim: _Dim) -> set[int]:
        return self._in_dim.get(dim) or set()

    def _size(self, dim: _Dim) -> int:
        return self._graph.tensor_by_name[dim.tensor].shape[dim.at]

    def _dims(self, names: tuple[str, ...]) -> Iterator[_Dim]:
        for name, shape in zip(names, self._graph.shapes(names), strict=True):
            yield from (_Dim(name, at) for at in range(len(shape)))

    def _carry(self, op: Op, rule: Rule | None) -> bool:
        """Passes the batch between an op's operands. Returns whether it reached a new dim."""
        reached = list(self._by_rule(op, rule)) if rule else []
        # Where a rule says nothing, a dim that keeps its place and its size is taken to be kept.
        inputs, outputs = self._untied(op, rule)
        for source in filter(self._marks, inputs):
            for dim in outputs:
                if (dim.at, self._size(dim)) == (source.at, self._size(source)):
                    reached += [(dim, outer) for outer in self._marks(source)]
        new = [(dim, outer) for dim, outer in reached if outer not in self._marks(dim)]
        for dim, outer in new:
            self._in_dim[dim].add(outer)
        return bool(new)

    def _by_rule(self, op: Op, rule: Rule) -> Iterator[tuple[_Dim, int]]:
        dims = [
            (_Dim(name, at), factors)
            for name, operand in zip(op.inputs + op.outputs, rule.operands, strict=True)
            for at, factors in enumerate(operand)
        ]
        found = self._in_factor[op.name]
        for dim, factors in dims:
            for outer in self._in_dim.get(dim, ()):
                for factor in factors:
                    size = rule.sizes[factor]
                    if size % (outer * self._batch) == 0:
                        found.setdefault(factor, set()).add(outer)
                        break
                    if outer % size:
                        raise RebatchError(f"Op {op.name!r} cuts the batch into parts. {_CURE}")
                    outer //= size
        for dim, factors in dims if found else ():
            before = 1
            for factor in factors:
                yield from ((dim, before * outer) for outer in found.get(factor, ()))
                before *= rule.sizes[factor]

    def _untied(self, op: Op, rule: Rule | None) -> tuple[list[_Dim], list[_Dim]]:
        """The dims of the inputs, and of the outputs, that the rule ties to no other."""
        if rule is None:
            return list(self._dims(op.inputs)), list(self._dims(op.outputs))
        if not rule.never_split:
            return [], []
        inputs, outputs = (
            [
                _Dim(name, at)
                for name, operand in zip(names, operands, strict=True)
                for at, factors in enumerate(operand)
                if all(map(_is_unnamed, factors))
            ]
            for names, operands in ((op.inputs, rule.inputs), (op.outputs, rule.outputs))
        )
        return inputs, outputs

    def _check_untied(self, op: Op, rule: Rule | None) -> None:
        """Refuses an op whose result may hold the batch, where nothing says whether it does."""
        inputs, outputs = self._untied(op, rule)
        if not any(map(self._marks, inputs)):
            return
        for dim in outputs:
            is_traced = any(map(self._marks, self._dims((dim.tensor,))))
            if not is_traced and self._size(dim) > 1:
                raise RebatchError(
                    f"Op {op.name!r} has no rule that says how {dim.tensor!r} depends on the "
                    f"batch. {_CURE}"
                )


def _is_unnamed(factor: str) -> bool:
    return factor.startswith("_")
