"""How the losses of the micro-batches make that of the whole batch.

A sum over the rows is summed, and a mean is averaged. A sum over a count, such as that of the
labels which are not ignored, is weighted by that count. Which of these a loss is shows in its last
ops, and in how their sizes and numbers change with twice the rows.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from meshplan.adapters.pytorch.program import OpCall, SsaValue, TracedProgram
from meshplan.adapters.pytorch.record.rewrites import MEAN, SUM
from meshplan.adapters.pytorch.symbols import Slot
from meshplan.schemas.errors import InputError

_COUNTING = ("nll_loss_forward", "nll_loss2d_forward", "chunked_loss")
"""These give a sum of losses, and then the count of their labels."""
_COPIES = ("_to_copy", "copy_as", "clone")
_SUMS = ("sum", "dot", "mv", "mm", "chunked_loss")
_LINEAR = ("add", "sub", "rsub", "neg", "sum", "mean", "stack", "cat")


class Weighting(NamedTuple):
    is_sum: bool = False
    divisor: SsaValue | None = None
    """The count by which a micro-batch's loss is divided, and weighted."""
    is_exact: bool = True
    factors: tuple[Any, ...] = ()
    """The slots of the loss's plain factors. Another number in one may be the count of rows."""


class _Term(NamedTuple):
    """An addend that depends on the batch, and grows as its rows to the power `degree`."""

    degree: int = 0
    divisor: SsaValue | None = None
    total: SsaValue | None = None
    """The sum over the rows of which it is a multiple."""
    is_exact: bool = True


_CONSTANT = None
"""In place of a term, an addend that is the same for every batch, such as a weight's norm."""


def weighting(program: TracedProgram, doubled: Callable[[], TracedProgram]) -> Weighting:
    """`doubled` traces the step on twice the rows. Raises `InputError` if no weights will do."""
    loss = _source(program.outputs[program.loss or ""])
    if loss.maker and loss.maker.kind == "div" and len(loss.maker.inputs) == 2:
        total, count = map(_source, loss.maker.inputs)
        if _is_count(count) and total.maker is count.maker:
            return Weighting(divisor=count)
    twin = doubled()
    growth = _Growth(program, twin)
    addends = growth.terms(loss, twin.outputs[twin.loss or ""])
    terms = [term for term in addends if term is not _CONSTANT]
    degrees = {0 if term is _CONSTANT else term.degree for term in addends}
    is_exact = all(term.is_exact for term in terms)
    if degrees == {1}:
        return Weighting(True, None, is_exact, tuple(growth.factors))
    if degrees != {0}:
        raise InputError(
            "A pipeline adds up or averages the losses of its micro-batches, and this loss is "
            "neither a sum over the rows nor a mean: its terms grow differently with the batch. "
            "Make every term a mean, or every term a sum."
        )
    counts = list(dict.fromkeys(term.divisor for term in terms))
    count_of_first = next(filter(None, counts), None)
    return Weighting(False, count_of_first, is_exact and len(counts) < 2, tuple(growth.factors))


class _Growth:
    """Walks back from the loss through two traces of a step, the second on twice the rows."""

    def __init__(self, program: TracedProgram, doubled: TracedProgram) -> None:
        shapes = {value.name: value.shape for value in doubled.given}
        inputs = (value for value in program.given if value.role == "input")
        self._batched = {value for value in inputs if shapes.get(value.name) != value.shape}
        self._learnt = set(program.leaves)
        self.factors: list[Slot] = []
        for call in (call for call in program.calls if call.phase == "forward"):
            for reached in (self._batched, self._learnt):
                if not reached.isdisjoint(call.inputs):
                    reached.update(call.outputs)

    def terms(self, one: SsaValue, two: SsaValue) -> list[_Term | None]:
        one, two = _source(one), _source(two)
        call, twin, has_rows = one.maker, two.maker, one.elements != two.elements
        if not has_rows and one not in self._batched:
            return [_CONSTANT]
        if not (call and twin and (call.kind, len(call.inputs)) == (twin.kind, len(twin.inputs))):
            return [_Term(is_exact=has_rows)]
        pairs = list(zip(call.inputs, twin.inputs, strict=True))
        if call.kind in ("mul", "div"):
            return self._product(call, twin, has_rows)
        if has_rows:
            return self.terms(*pairs[0]) if call.kind in ("neg", "sum", "mean") else [_Term()]
        if any(first.elements != second.elements for first, second in pairs):
            return [self._over_rows(one, call, pairs[0])]
        terms = [term for pair in pairs for term in self.terms(*pair)]
        if call.kind in _LINEAR:
            adds_number = isinstance(call.get("other"), int | float) and call.get("other")
            return terms + [_CONSTANT] * bool(adds_number)
        return [term._replace(is_exact=False) for term in terms if term is not _CONSTANT]

    def _over_rows(self, one: SsaValue, call: OpCall, first: tuple[SsaValue, SsaValue]) -> _Term:
        is_sum = call.kind in _SUMS or call.get("reduction") == SUM
        if not (is_sum or call.kind == "mean" or call.get("reduction") == MEAN):
            return _Term(is_exact=False)
        within = (call.kind in ("sum", "mean") and self.terms(*first)[0]) or _Term()
        total = one if is_sum and one.elements == 1 else None
        return _Term(within.degree + is_sum, None, total, within.is_exact)

    def _product(self, call: OpCall, twin: OpCall, has_rows: bool) -> list[_Term | None]:
        sign, operands = -1 if call.kind == "div" else 1, (call.get("other"), twin.get("other"))
        first = self.terms(call.inputs[0], twin.inputs[0])
        if not isinstance(operands[0], SsaValue):
            self.factors += [operands[0]] * isinstance(operands[0], Slot)
            ratio = abs(operands[1] / operands[0]) if all(operands) else 1.0
            change = sign * round(math.log2(ratio))
            return [term and term._replace(degree=term.degree + change) for term in first]
        second = self.terms(*operands)
        if not any(second):
            return first
        if sign > 0 and not any(first):
            return second
        other, *others = filter(None, second)
        terms = [term or _Term() for term in first]
        if sign < 0 and not has_rows and other.total and not others and other.degree == 1:
            is_fixed = _is_count(other.total) or other.total not in self._learnt
            return [
                _Term(t.degree - 1, other.total, None, t.is_exact and is_fixed and t.degree == 1)
                for t in terms
            ]
        is_exact = has_rows and other.is_exact and not other.degree
        return [
            _Term(t.degree + sign * other.degree, is_exact=is_exact and t.is_exact) for t in terms
        ]


def _is_count(value: SsaValue) -> bool:
    return bool(value.maker and value.maker.kind in _COUNTING and value is value.maker.outputs[1])


def _source(value: SsaValue) -> SsaValue:
    """Looks through casts and views that keep every element."""
    while (call := value.maker) and (call.view or call.kind in _COPIES):
        if call.inputs[0].elements != value.elements:
            break
        value = call.inputs[0]
    return value
