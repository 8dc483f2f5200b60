"""Computes a traced value on real tensors, for Python that reads it before the plan has run.

Nothing is kept for backward, and nothing is written: the plan makes these values again.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from meshplan.adapters.pytorch import internals, kernels
from meshplan.adapters.pytorch.program import (
    GENERATOR_STATE_BYTES,
    OpCall,
    SsaValue,
    flatten,
    generator_of,
    rewound,
    substitute,
)
from meshplan.adapters.pytorch.record.tape import Tape

MAX_FOLDED_BYTES = 2**28
MOST_TOSSES = 256
_DRAWN_BY_SHAPE = frozenset({
    "bernoulli", "cauchy", "exponential", "geometric", "log_normal", "native_dropout", "normal",
    "rand_like", "randint_like", "randn_like", "random", "uniform",
})  # fmt: skip
"""These take as many numbers from the generator whatever their inputs hold, as attention does."""


class UnknownValueError(Exception):
    """The value needs data that is not there."""


class NoRoomError(Exception):
    """The value needs more memory than the budget leaves. The argument is the bytes."""


class Evaluator:
    """An evaluator of the values that are the same in every step, such as `torch.arange(4)`."""

    def __init__(self) -> None:
        self.tape = Tape()
        self.literals: dict[SsaValue, Tensor] = {}
        self.tensors: dict[SsaValue, Tensor] = {}
        """The real tensor behind each given value."""
        self.in_use: Callable[[], set[SsaValue]] = set
        """The values to which the model's Python still refers."""

    def __call__(self, value: SsaValue) -> Tensor:
        return self.folded(value)

    def folded(self, value: SsaValue) -> Tensor:
        """A value that depends on no input, parameter, buffer or random draw."""
        known = dict(self.literals)
        calls = self._calls_for(value, known)
        if any(call.may_draw for call in calls) or _peak_bytes(calls, {value}) > MAX_FOLDED_BYTES:
            raise UnknownValueError
        self._run(calls, known, {value})
        return known[value]

    def scalar(self, value: SsaValue) -> Any:
        tensor = self(value)
        with internals.real_tensors():
            return tensor.item()

    def drawn(self, call: OpCall) -> None:
        """Is told of each call that may draw, as it is recorded."""

    def release(self) -> None:
        """Lets go of what was computed."""

    def _calls_for(self, value: SsaValue, known: dict[SsaValue, Tensor]) -> list[OpCall]:
        missing, calls = {value} - known.keys(), []
        for call in reversed(self.tape.calls):
            if not missing:
                break
            if not missing.isdisjoint(call.results):
                calls.append(call)
                missing.difference_update(call.results)
                missing.update(own for own in call.inputs if own not in known)
        is_backward = any(call.kernel is kernels.incoming_gradient for call in calls)
        reads_meta = any(v in known and known[v].is_meta for call in calls for v in call.inputs)
        if missing or is_backward or reads_meta:
            raise UnknownValueError
        return calls[::-1]

    def _run(
        self, calls: Sequence[OpCall], known: dict[SsaValue, Tensor], kept: set[SsaValue]
    ) -> None:
        last = {value: call for call in calls for value in call.inputs + call.outputs}
        with on_real_tensors():
            for call in calls:
                results = self._call(call, known)
                known.update({v: r for v, r in zip(call.results, results, strict=True) if v})
                del results
                for value in call.inputs + call.outputs:
                    if last[value] is call and value not in kept:
                        known.pop(value, None)

    def _call(self, call: OpCall, known: dict[SsaValue, Tensor]) -> list[Any]:
        return flatten(call.kernel(**substitute(call.arguments, known.__getitem__)))


class DataEvaluator(Evaluator):
    """An evaluator of every value, for a model with real weights."""

    def __init__(self, room_bytes: Callable[[], float]) -> None:
        super().__init__()
        self._room_bytes = room_bytes
        self._frontier: dict[SsaValue, Tensor] = {}

    def __call__(self, value: SsaValue) -> Tensor:
        if value in self.tensors and not self.tensors[value].is_meta:
            return self._given(value)
        room_bytes = self._room_bytes()
        # A later read starts from what Python still holds. Without room for that, this read keeps
        # nothing; and if it still has no room, it starts from nothing.
        for kept in (self.in_use() | {value}, {value}, {value}):
            known = self.tensors | self._frontier
            calls = self._calls_for(value, known)
            needed_bytes = _peak_bytes(calls, kept) + self._held_bytes()
            if needed_bytes <= room_bytes:
                known = dict(self._frontier)
                self.release()
                self._run(calls, known, kept)
                self._frontier = {own: known[own] for own in known if own in kept}
                return known[value]
            if len(kept) == 1:
                self.release()
        raise NoRoomError(needed_bytes)

    def release(self) -> None:
        self._frontier = {}

    def _held_bytes(self) -> int:
        return sum(base.size_bytes for base in {value.base for value in self._frontier})

    def _given(self, value: SsaValue) -> Tensor:
        with on_real_tensors():
            tensor = self.tensors[value].detach()
            whole: Tensor = getattr(tensor, "full_tensor", tensor.detach)()  # of a DTensor
            return whole.to(value.dtype)

    def _call(self, call: OpCall, known: dict[SsaValue, Tensor]) -> list[Any]:
        given = {value: self._given(value) for value in call.inputs if value.maker is None}
        if any(tensor.is_meta for tensor in given.values()):
            raise UnknownValueError
        return super()._call(call, {v: given[v] if v in given else known[v] for v in call.inputs})


class TrialEvaluator(DataEvaluator):
    """The evaluator of a trial step. Each of a few uniform draws that is read gives `chance`."""

    def __init__(self, chance: float) -> None:
        super().__init__(lambda: math.inf)
        self._chance = chance
        self.has_tossed = False
        """Whether such a draw was read, as it is where a layer may be dropped."""

    def _call(self, call: OpCall, known: dict[SsaValue, Tensor]) -> list[Any]:
        results = super()._call(call, known)
        if call.kind in ("rand", "uniform") and call.outputs[0].elements <= MOST_TOSSES:
            self.has_tossed = True
            low, high = call.get("from") or 0, call.get("to") or 1
            results[0].fill_(low + (high - low) * self._chance)
        return results


class StepEvaluator(DataEvaluator):
    """Knows every value of a real step, and moves the generators as eager PyTorch would.

    Python may read, seed or rewind a generator between two ops, so each draw is made as it is
    recorded. The plan later draws again from the state that it found.
    """

    def __init__(self, room_bytes: Callable[[], float]) -> None:
        super().__init__(room_bytes)
        self.states: dict[int, Any] = {}
        """The generator as each draw found it."""

    def drawn(self, call: OpCall) -> None:
        if call.phase != "forward" or not call.outputs:
            return
        assert call.draw is not None
        needed_bytes = sum(value.size_bytes for value in call.inputs + call.outputs)
        if self._frontier and needed_bytes + self._held_bytes() > self._room_bytes():
            self.release()
        if call.kind in _DRAWN_BY_SHAPE or "attention" in call.kind:
            with on_real_tensors():
                inputs = {value: value.blank().zero_() for value in call.inputs}
        else:
            inputs = {value: self(value) for value in call.inputs}
        with on_real_tensors():
            self.states[call.draw] = generator_of(call).clone_state()
            Evaluator._call(self, call, inputs)

    def _call(self, call: OpCall, known: dict[SsaValue, Tensor]) -> list[Any]:
        if call.draw not in self.states:
            return super()._call(call, known)
        with rewound(generator_of(call), self.states[call.draw]):
            return super()._call(call, known)


@contextmanager
def on_real_tensors() -> Iterator[None]:
    """Autocast's casts were recorded as ops, so it must not add more."""
    with (
        internals.real_tensors(),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield


def _peak_bytes(calls: Sequence[OpCall], kept: set[SsaValue]) -> int:
    """Of what these calls make, if each result is freed after its last reader."""
    last = {value.base: call for call in calls for value in call.inputs + call.outputs}
    lasting, alive = {value.base for value in kept}, set[SsaValue]()
    held_bytes = peak_bytes = 0
    for call in calls:
        if not call.view:
            alive.update(call.outputs)
            held_bytes += sum(value.size_bytes for value in call.outputs)
        peak_bytes = max(peak_bytes, held_bytes + GENERATOR_STATE_BYTES * call.may_draw)
        for base in {value.base for value in call.inputs + call.outputs} & alive - lasting:
            held_bytes -= base.size_bytes * (last[base] is call)
    return peak_bytes
