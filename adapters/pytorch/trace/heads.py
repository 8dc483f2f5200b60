"""Finds the output heads whose logits serve only a cross-entropy, and what the model returns.

Forward must lead from a matmul to the loss through known steps, and backward must retrace exactly
those. Any other reader of the logits or of their gradient, such as a hook, leaves the head alone.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from meshplan.adapters.pytorch.program import OpCall, SsaValue, TracedProgram

LEAST_CLASSES, LEAST_CLASSES_PER_WIDTH = 256, 2
"""Narrower logits take too little memory to be worth eager's bits."""
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
_COPIES = ("_to_copy", "clone", "copy_as")
_PERMUTES = ("t", "transpose", "permute")
_MATMULS = ("mm", "addmm", "bmm")
_LOSSES = ("nll_loss_forward", "nll_loss2d_forward")


class _NoMatchError(Exception):
    """The calls around a loss are not those of a plain head."""


def _require(condition: object) -> None:
    if not condition:
        raise _NoMatchError


@dataclass(frozen=True)
class Move:
    """A slice or a permutation of the rows. `before` and `after` are their shapes."""

    before: tuple[int, ...]
    after: tuple[int, ...]
    order: list[int] | None = None
    cut: dict[str, Any] | None = None


@dataclass(frozen=True)
class Path:
    """What has been done to the matmul's result on the way to a value."""

    value: SsaValue
    dim: int
    """That of the classes."""
    bias: SsaValue | None = None
    steps: tuple[tuple[str, Any], ...] = ()
    moves: tuple[Move, ...] = ()
    marks: tuple[Any, ...] = ()
    """What backward must undo, from the last to the first."""
    is_normalised: bool = False

    @property
    def rows(self) -> tuple[int, ...]:
        return self.value.shape[: self.dim] + self.value.shape[self.dim + 1 :]


@dataclass
class Head:
    """A matmul whose result ends in a loss."""

    matmul: OpCall
    loss: OpCall
    scores: Path
    """To what the loss reads."""
    returned: dict[str, Path] = field(default_factory=dict)
    """To the outputs that are logits, by their paths."""
    backward: OpCall | None = None
    """Of the loss."""
    gradients: dict[str, tuple[OpCall, bool]] = field(default_factory=dict)
    """For `hidden`, `weight` and `bias`, the call that makes its gradient, and if transposed."""

    @property
    def hidden(self) -> SsaValue:
        return self.matmul.inputs[-2]

    @property
    def weight(self) -> SsaValue:
        return self.matmul.inputs[-1]


def heads_in(program: TracedProgram, alive: Sequence[OpCall]) -> Iterator[Head]:
    """`alive` are the calls that matter. The caller may replace each head as it is found."""
    for loss in (call for call in alive if call.kind in _LOSSES):
        try:
            yield _Matcher(program, alive).head(loss)
        except _NoMatchError:
            continue


def logits_among(outputs: Mapping[str, SsaValue], calls: Sequence[OpCall]) -> set[str]:
    """The paths of the outputs that come from a wide head which a loss reads too."""
    matmuls = {_head_behind(call.get("self")) for call in calls if call.kind in _LOSSES} - {None}
    return {path for path, own in outputs.items() if own.rank > 1 and _head_behind(own) in matmuls}


class _Matcher:
    def __init__(self, program: TracedProgram, alive: Sequence[OpCall]) -> None:
        self._program = program
        self._readers: defaultdict[SsaValue, list[OpCall]] = defaultdict(list)
        for call in alive:
            for value in dict.fromkeys(call.inputs):
                self._readers[value].append(call)
        self._results = {*program.gradients.values(), *program.changed.values()}

    def head(self, loss: OpCall) -> Head:
        _require(loss.phase == "forward" and loss.get("reduction") and not loss.get("weight"))
        _require(loss.get("target").dtype == torch.int64)
        if (matmul := _head_behind(loss.get("self"))) is None:
            raise _NoMatchError
        paths = self._forward(matmul, loss)
        _require(loss.get("self") in paths)
        head = Head(matmul, loss, paths[loss.get("self")])
        _require(head.scores.is_normalised and head.scores.dim == 1)
        for name, value in self._program.outputs.items():
            if (path := paths.get(value)) is not None:
                is_whole = not path.moves and path.dim == value.rank - 1 and value.is_contiguous
                _require(is_whole and not path.is_normalised and name.startswith("output."))
                head.returned[name] = path
        late = {r for value in paths for r in self._readers[value] if r.phase == "backward"}
        if late:
            _require(late <= self._backward(head, late))
        else:  # without training, it is the logits that are wanted
            _require(not head.returned)
        return head

    def _forward(self, matmul: OpCall, loss: OpCall) -> dict[SsaValue, Path]:
        hidden, weight = matmul.inputs[-2:]
        classes = weight.shape[-1]
        _require(hidden.dtype in _FLOATS and hidden.elements)
        _require(replace(weight, shape=weight.shape[-2:], stride=weight.stride[-2:]).is_dense)
        # A batch must share one weight, as in `einsum`, or where a frozen head reads a slice.
        _require(weight.rank == 2 or weight.shape[0] == 1 or weight.stride[0] == 0)
        bias = matmul.get("self") if matmul.kind == "addmm" else None
        if bias is not None:
            _require(bias.shape == (classes,) and matmul.get("alpha") == matmul.get("beta") == 1)
        paths, waiting = {}, [Path(matmul.outputs[0], hidden.rank - 1, bias)]
        while waiting:
            path = waiting.pop()
            paths[path.value] = path
            _require(path.value not in self._results)
            for call in self._readers[path.value]:
                if call.phase == "forward" and call is not loss:
                    waiting.append(_after(path, call))
        return paths

    def _backward(self, head: Head, late: Collection[OpCall]) -> set[OpCall]:
        """Notes the calls that make the gradients, and returns all that lead to them."""
        kind = head.loss.kind.replace("forward", "backward")
        starts = [call for call in late if call.kind == kind]
        _require(len(starts) == 1)
        head.backward = start = starts[0]
        _require(all(start.get(n) == head.loss.get(n) for n in ("self", "target", "ignore_index")))
        _require(start.get("reduction") and not start.get("weight"))
        met, waiting = {start}, [Path(start.outputs[0], 1, marks=head.scores.marks)]
        while waiting:
            path = waiting.pop()
            _require(path.value not in self._results)
            for call in self._readers[path.value]:
                met.add(call)
                if call.kind in ("mm", "bmm", "sum"):
                    name, is_transposed = _gradient_of(head, path, call)
                    _require(name not in head.gradients)
                    head.gradients[name] = call, is_transposed
                else:
                    waiting.append(_before(path, call))
        return met


def _head_behind(value: SsaValue) -> OpCall | None:
    while (call := value.maker) is not None and call.inputs and call.kind not in _LOSSES:
        if call.kind in _MATMULS:
            width, classes = call.inputs[-1].shape[-2:]
            is_wide = classes >= LEAST_CLASSES and classes >= LEAST_CLASSES_PER_WIDTH * width
            return call if is_wide else None
        value = max(call.inputs, key=lambda own: own.rank)
    return None


def _after(path: Path, call: OpCall) -> Path:
    """The path that goes on through a call of forward."""
    if (moved := _rearranged(path, call)) is not None:
        return moved
    result, kind = call.outputs[0], call.kind
    if kind == "slice":
        dim = call.get("dim") % result.rank
        _require(dim != path.dim)
        cut = {name: call.get(name) for name in ("start", "end", "step")}
        after = replace(
            path, value=result, marks=path.marks + _slice_mark(call, path.value, result)
        )
        move = Move(path.rows, after.rows, cut={"dim": dim - (dim > path.dim), **cut})
        return replace(after, moves=(*path.moves, move))
    _require(not path.is_normalised and result.shape == path.value.shape)
    if kind == "_log_softmax":
        _require(call.get("dim") % result.rank == path.dim)
        return replace(path, value=result, marks=(*path.marks, (kind, result)), is_normalised=True)
    if kind == "add":
        return _with_bias(path, call)
    if kind == "tanh":
        _require(all(earlier != kind for earlier, _ in path.steps))
        step, mark = (kind, None), (kind, result)
    else:
        step = mark = _by_number(call)
    return replace(path, value=result, steps=(*path.steps, step), marks=(*path.marks, mark))


def _with_bias(path: Path, call: OpCall) -> Path:
    result, others = call.outputs[0], [value for value in call.inputs if value is not path.value]
    _require(len(others) == 1 and path.bias is None and call.get("alpha") == 1)
    bias, classes = others[0], result.shape[path.dim]
    _require(path.dim == result.rank - 1 and bias.shape[-1:] == (classes,) == (bias.elements,))
    is_first = not (path.marks or path.steps) and bias.is_contiguous
    _require(is_first and bias.dtype == result.dtype in _FLOATS)
    return replace(path, value=result, bias=bias)


def _before(path: Path, call: OpCall) -> Path:
    """The path that goes on through a call of backward, which must undo the last mark."""
    if (moved := _rearranged(path, call)) is not None:
        return moved
    result, kind = call.outputs[0], call.kind
    _require(call.inputs[0] is path.value)
    marks: tuple[Any, ...]
    if kind == "slice_backward":
        marks = _slice_mark(call, result, path.value)
    elif kind in ("tanh_backward", "_log_softmax_backward_data"):
        marks = ((kind.partition("_backward")[0], call.get("output")),)
    else:
        marks = (_by_number(call),)
    left = len(path.marks) - len(marks)
    _require(path.marks[left:] == marks)
    return replace(path, value=result, marks=path.marks[:left])


def _rearranged(path: Path, call: OpCall) -> Path | None:
    """The path through a reshape, a permutation, a copy or a cast; None for another call."""
    _require(len(call.outputs) == 1 and not call.impure)
    source, result = path.value, call.outputs[0]
    if call.kind in _COPIES:
        _require(result.dtype in _FLOATS)
        _require((result.shape, result.device) == (source.shape, source.device))
        cast = (("to", result.dtype),) if result.dtype != source.dtype else ()
        return replace(path, value=result, steps=path.steps + cast)
    if call.kind in _RESHAPES:
        tail = source.shape[path.dim], math.prod(source.shape[path.dim :])
        dims = [d for d, n in enumerate(result.shape) if (n, math.prod(result.shape[d:])) == tail]
        _require(dims and result.dtype == source.dtype)
        return replace(path, value=result, dim=dims[0])
    if call.kind not in _PERMUTES:
        return None
    order = _order_of(call)
    after = replace(path, value=result, dim=order.index(path.dim))
    rows = [dim - (dim > path.dim) for dim in order if dim != path.dim]
    if rows == sorted(rows):
        return after
    return replace(after, moves=(*path.moves, Move(path.rows, after.rows, order=rows)))


def _order_of(call: OpCall) -> list[int]:
    rank = call.inputs[0].rank
    if call.kind == "permute":
        return [dim % rank for dim in call.get("dims")]
    order = list(range(rank))
    first, second = (0, -1) if call.kind == "t" else (call.get("dim0"), call.get("dim1"))
    order[first], order[second] = order[second], order[first]
    return order


def _by_number(call: OpCall) -> tuple[str, Any]:
    number = call.get("other")
    _require(call.kind in ("mul", "div") and not call.get("rounding_mode"))
    _require(isinstance(number, int | float) and number)
    return call.kind, number


def _slice_mark(call: OpCall, whole: SsaValue, part: SsaValue) -> tuple[Any, ...]:
    """None for a slice of everything, which only backward may have."""
    dim = call.get("dim") % whole.rank
    span = range(whole.shape[dim])[call.get("start") : call.get("end") : call.get("step")]
    return () if whole.shape == part.shape else ((whole.shape, dim, span),)


def _gradient_of(head: Head, path: Path, call: OpCall) -> tuple[str, bool]:
    """Which gradient the call makes of that of the logits, and whether it is transposed."""
    _require(not path.marks and path.value.elements == head.matmul.outputs[0].elements)
    if call.kind == "sum":
        rank = path.value.rank
        summed: Sequence[int] = [dim % rank for dim in call.get("dim") or range(rank)]
        is_per_class = call.outputs[0].elements == head.weight.shape[-1] and path.dim not in summed
        _require(head.scores.bias and is_per_class)
        return "bias", False
    is_left = call.inputs[0] is path.value
    other, sums_classes = call.inputs[is_left], path.dim - (path.value.rank - 2) == is_left
    is_transposed = is_left != sums_classes
    known = head.weight if sums_classes else head.hidden
    _require((other.base, other.offset) == (known.base, known.offset))
    _require(_sides(other, not is_transposed) == _sides(known, False))
    _require(sums_classes or call.outputs[0].elements == math.prod(head.weight.shape[-2:]))
    return "hidden" if sums_classes else "weight", is_transposed


def _sides(matrices: SsaValue, is_transposed: bool) -> list[tuple[int, int]]:
    """The size and the stride of each dim."""
    pairs = zip(matrices.shape, matrices.stride, strict=True)
    *batch, rows, columns = [(size, stride * (size > 1)) for size, stride in pairs]
    return [*batch, columns, rows] if is_transposed else [*batch, rows, columns]
