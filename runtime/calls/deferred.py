"""Runs the model's Python in every step, on fake tensors, and then the plan on the real ones.

This serves all that Dynamo cannot trace as one graph. The Python sees true values wherever it reads
one, and every fake that it has stored or returned becomes a real tensor in its place.
"""

from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from functools import cache, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from meshplan.adapters.pytorch import structure
from meshplan.adapters.pytorch.invocation import Invocation
from meshplan.adapters.pytorch.program import SsaValue, TracedProgram
from meshplan.adapters.pytorch.record import aliases
from meshplan.adapters.pytorch.record.evaluation import StepEvaluator
from meshplan.adapters.pytorch.record.failures import explained
from meshplan.adapters.pytorch.settings import CaptureSettings
from meshplan.adapters.pytorch.symbols import Slot
from meshplan.adapters.pytorch.trace.forward import Effects, run_forward
from meshplan.adapters.pytorch.trace.tracing import OUTPUT, Trace
from meshplan.runtime.calls.logits import LazyLogits
from meshplan.runtime.calls.traced import Traced
from meshplan.schemas.errors import InputError

BACKWARDS_KEPT = 128
Backwards = dict[Hashable, tuple[Hashable, list[Any]]]
"""By all that is known of a forward pass, the key and the numbers of the whole step."""
_FIXED = frozenset({"dim", "dims", "dim0", "dim1", "order", "reduction"})
"""The integers that say what an op does, and not how much."""
_LAYOUT = ("stride of a value", "offset of a value")


class DeferredStep:
    """One call whose Python runs on fake tensors, before the plan runs on real ones."""

    def __init__(
        self, settings: CaptureSettings, device: torch.device, evaluator: StepEvaluator
    ) -> None:
        self._trace, self._evaluator = Trace(settings, device, evaluator), evaluator
        self._effects = Effects()

    def __del__(self) -> None:
        self._trace.recorder.close()

    def record(
        self,
        model: nn.Module,
        forward: Callable[..., Any],
        invocation: Invocation,
        starts: Collection[str],
        shares_memory: bool,
        backwards: Backwards,
    ) -> Traced:
        """Runs forward. Backward is traced too, unless an equal forward pass is in `backwards`."""
        trace = self._trace
        try:
            with explained(is_live=True), trace.recording():
                self._effects = run_forward(
                    trace, model, forward, invocation, shares_memory=shares_memory
                )
        except Exception:
            if shares_memory:
                self._salvage()
            raise
        self._evaluator.release()
        first_half = trace.forward_program()
        if trace.recorder.has_python_backward:
            return self.traced(starts)
        key, numbers = _fingerprint(first_half)
        key = (key, *numbers, *trace.recorder.tracking, frozenset(starts), trace.starts)
        if key in backwards:
            given: list[Tensor | None] = [
                self._evaluator.tensors[value] for value in first_half.given
            ]
            key, numbers = backwards[key]
            whole, draws = cache(partial(self.traced, starts)), self._evaluator.states
            return Traced(key, given, numbers, lambda: whole().program(), self.traced, draws=draws)
        traced = self.traced(starts)
        if len(traced.given) == len(first_half.given):
            backwards[key] = traced.key, list(traced.numbers)
            if len(backwards) > BACKWARDS_KEPT:
                del backwards[next(iter(backwards))]
        return traced

    def traced(self, starts: Collection[str]) -> Traced:
        trace = self._trace
        forward_calls = len(trace.tape.calls)
        with explained(is_live=True), trace.recording():
            program = trace.program(starts)
            made = {value for call in trace.tape.calls[forward_calls:] for value in call.outputs}
            if any(
                trace.recorder.alias(own).value.base in made
                for own in trace.stored(trace.outputs.values())
            ):
                raise InputError(
                    "The model stores a tensor during backward, as in a custom Function or a hook "
                    "on a grad_fn. Store it from a hook made by Tensor.register_hook instead."
                )
        self._evaluator.release()
        key, numbers = _fingerprint(program)
        given: list[Tensor | None] = [self._evaluator.tensors[value] for value in program.given]
        copy = partial(_with_slots, program)
        return Traced(key, given, numbers, copy, self.traced, draws=self._evaluator.states)

    def result(self, outputs: dict[str, Tensor], plain: Callable[[Tensor], Tensor]) -> Any:
        """Puts the plan's outputs wherever the fakes are. They become the dictionary's values."""
        effects, trace = self._effects, self._trace
        returned = effects.returned
        # An object cannot become a DTensor, so the containers that hold such a one are copied.
        sharded = {path for path, own in outputs.items() if type(own) not in (Tensor, LazyLogits)}
        others = {id(effects.outputs[path]): path for path in sharded}
        if others:
            returned = structure.replace_tensors(
                returned,
                OUTPUT,
                lambda _, own: outputs[others[id(own)]] if id(own) in others else own,
            )
        paths = [p for p in outputs if p not in sharded or not p.startswith(OUTPUT)]
        fakes, reals = [effects.outputs[p] for p in paths], [plain(outputs[p]) for p in paths]
        trace.recorder.materialise(fakes, reals)
        trace.outputs.update(zip(paths, reals, strict=True))
        outputs.update(zip(paths, fakes, strict=True))
        for real, written in effects.tracked_writes:
            real.copy_(written)
        shown = [_view(real, alias, fake.requires_grad) for fake, real, alias in effects.views]
        trace.recorder.materialise([fake for fake, _, _ in effects.views], shown)
        for real, data in effects.assignments:
            real.data = data
        self._effects = Effects()
        return returned

    def _salvage(self) -> None:
        """After an exception, the model holds what it would by then, without gradients."""
        recorder = self._trace.recorder
        with suppress(Exception):
            fakes = recorder.referenced()
            with self._trace.recording():
                reals = [recorder.evaluated(fake) for fake in fakes]
            changed = [(v, a.value) for v, a in recorder.lasting.items() if a.value is not v]
            for given, last in [(given, self._evaluator(last)) for given, last in changed]:
                self._evaluator.tensors[given].detach().copy_(last)
            recorder.materialise(fakes, [real.detach() for real in reals])


def _view(real: Tensor, alias: aliases.Alias, requires_grad: bool) -> Tensor:
    return aliases.view_of(real.view_as(real) if requires_grad else real.detach(), alias)


def _varies(given: Any, name: str) -> bool:
    if type(given) is int:
        return name not in _FIXED and name not in _LAYOUT
    return type(given) is float or callable(given) or isinstance(given, torch.Generator)


def _with_slots(program: TracedProgram) -> TracedProgram:
    places = count()
    return program.with_numbers(
        lambda given, name: Slot.of(given, next(places)) if _varies(given, name) else given
    )


def _fingerprint(program: TracedProgram) -> tuple[Hashable, list[Any]]:
    """All of a program but its numbers, and those in the order of `_with_slots`."""
    facts: list[Any] = []
    numbers: list[Any] = []
    places: dict[SsaValue, int] = {}

    def note_value(value: SsaValue) -> None:
        places[value] = len(places)
        numbers.extend(value.shape)
        facts.append((value.dtype, value.device, *value.order, *[min(n, 2) for n in value.shape]))

    def note(given: Any, name: str) -> None:
        if isinstance(given, SsaValue):
            facts.append((places[given],))
        elif isinstance(given, list | tuple):
            facts.append(len(given))
            for item in given:
                note(item, name)
        elif _varies(given, name):
            facts.append(type(given))
            numbers.append(given)
        else:
            facts.append(given)

    for value in program.given:
        facts.append(value.name)
        note_value(value)
    for call in program.calls:
        facts += (call.kernel, call.phase, call.draw, *call.arguments)
        for name, given in call.arguments.items():
            note(given, name)
        for value in call.outputs:
            note_value(value)
    for table in (program.outputs, program.incoming):
        facts += [(path, places[value]) for path, value in table.items()]
    for pairs in (program.gradients, program.changed):
        facts += [(places[first], places[second]) for first, second in pairs.items()]
    facts += (program.differentiable, program.interior, *[places[v] for v in program.leaves])
    return tuple(facts), numbers
