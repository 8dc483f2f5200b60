"""Captures one step of a model."""

import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from meshplan.adapters.pytorch import internals, kernels
from meshplan.adapters.pytorch.describe.graph import describe
from meshplan.adapters.pytorch.describe.inlining import inline
from meshplan.adapters.pytorch.describe.rules import UserRules
from meshplan.adapters.pytorch.invocation import Binder, Invocation, LossFunction
from meshplan.adapters.pytorch.program import SsaValue, TracedProgram
from meshplan.adapters.pytorch.quantized.layers import undo_repacking
from meshplan.adapters.pytorch.record.evaluation import TrialEvaluator, UnknownValueError
from meshplan.adapters.pytorch.record.failures import explained
from meshplan.adapters.pytorch.settings import CaptureSettings, default_target, device_of
from meshplan.adapters.pytorch.trace.chance import CHANCES, steer
from meshplan.adapters.pytorch.trace.forward import run_forward
from meshplan.adapters.pytorch.trace.ordering import arrange
from meshplan.adapters.pytorch.trace.tracing import Trace
from meshplan.adapters.pytorch.trace.undo import undone
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph

_settings_by_model: WeakKeyDictionary[nn.Module, dict[str, CaptureSettings]] = WeakKeyDictionary()


@dataclass(frozen=True)
class CapturedStep:
    """A graph, and the program whose calls and values carry the names of its ops and tensors."""

    graph: Graph
    program: TracedProgram
    settings: CaptureSettings

    @classmethod
    def of(
        cls,
        program: TracedProgram,
        settings: CaptureSettings,
        model: nn.Module,
        trained: Collection[str] = (),
    ) -> "CapturedStep":
        """Arranges and names the program. `trained` are the parameters that other steps train."""
        with internals.collector_paused():
            arrange(program)
            if settings.fused:
                inline(program, settings.target)
            graph = describe(program, settings, type(model).__name__, trained)
        return cls(graph, program, settings)

    def warn(self, loss_cure: str = "Pass loss_fn= to count it.") -> None:
        """Tells the caller's caller what the graph leaves out or had to guess."""
        program, ops = self.program, self.graph.ops
        notes = UserRules(self.settings.rules).unused({op.kind for op in ops})
        unknown = {op.kind for op in ops if op.rule is None and op.outputs}
        if unknown := unknown - {kernels.backward_hook.__name__}:
            notes.append(
                f"No rule covers {', '.join(sorted(unknown))}: it will run replicated, priced at "
                "one FLOP per element. Give its rule and FLOPs in rules=."
            )
        if program.incoming and all(program.outputs[path].rank for path in program.incoming):
            notes.append(
                "The model returns no loss, so the memory that the loss takes is not in the "
                f"budget. {loss_cure}"
            )
        for note in notes:
            warnings.warn(note, stacklevel=3)


def capture_step(
    model: nn.Module,
    invocation: Invocation,
    settings: CaptureSettings,
    forward: Callable[..., Any] | None = None,
) -> tuple[CapturedStep, dict[SsaValue, Tensor]]:
    """Tries the step, and undoes what its Python changed. Also gives the tensors that it was given.

    `forward` is called in place of the model, if its own hooks are not part of the step.
    """
    invocation = invocation.packed()
    device = device_of(model, *invocation.tensors().values())
    if device.type != settings.target:
        device = torch.device("cpu")
    roots = (model, settings.loss_fn, invocation.arguments)

    def trial(chance: float) -> tuple[CapturedStep, dict[SsaValue, Tensor], bool]:
        evaluator = TrialEvaluator(chance)
        trace = Trace(settings, device, evaluator)
        with internals.collector_paused(), undone(*roots):
            has_drawn = steer(chance)
            with explained(), trace.recording():
                run_forward(trace, model, forward or model, invocation, shares_memory=False)
                program = trace.program()
            is_chancy = has_drawn() or evaluator.has_tossed
        _fill_caches(trace)
        return CapturedStep.of(program, settings, model), evaluator.tensors, is_chancy

    step, tensors, is_chancy = trial(CHANCES[0])
    for chance in CHANCES[1:] if is_chancy else ():
        with suppress(InputError):  # code need not work for draws that never come in practice
            other, other_tensors, _ = trial(chance)
            if _made_bytes(other.program) > _made_bytes(step.program):
                step, tensors = other, other_tensors
    require_gradients(step.program, settings)
    return step, tensors


def _made_bytes(program: TracedProgram) -> int:
    return sum(v.size_bytes for call in program.calls if not call.view for v in call.outputs)


def require_gradients(program: TracedProgram, settings: CaptureSettings) -> None:
    if settings.mode == "train" and not program.incoming:
        raise InputError(
            "No output of the model depends on a parameter that needs a gradient. "
            "Unfreeze a parameter, or capture with mode='infer'."
        )


def _fill_caches(trace: Trace) -> None:
    """A table that the model memoised where no undo reaches, as by `lru_cache`, becomes real."""
    trace.outputs.clear()
    recorder = trace.recorder
    for fake in trace.stored(()):
        with suppress(UnknownValueError):
            value = recorder.evaluator.folded(recorder.alias(fake).value)
            internals.exchange(fake, value.detach())


def example_call(
    model: nn.Module, args: Any, kwargs: Any, loss_fn: LossFunction | None
) -> tuple[Invocation, str]:
    """The user's example inputs, checked and named, and the target that they imply."""
    device_of(model)
    undo_repacking(model)
    if isinstance(args, Tensor):
        args = (args,)
    if not isinstance(args, tuple | list) or not isinstance(kwargs or {}, Mapping):
        raise InputError(
            "Give the example inputs as a tuple of positional arguments and a dict of keyword "
            "arguments, as in (model, (x,), {'labels': y})."
        )
    if not internals.has_forward(model):
        inner = next((name for name, _ in model.named_children()), "model")
        raise InputError(
            f"{type(model).__name__} has no forward method. Give the module that your step calls, "
            f"as in module.{inner} = meshplan.optimize(module.{inner}, ...)."
        )
    invocation = Binder(model, loss_fn).bind(args, kwargs or {})
    return invocation, default_target(device_of(model, *invocation.tensors().values()))


def remember(model: nn.Module, step: CapturedStep) -> None:
    """A plan cannot hold a loss function, so `apply` finds it by the model and the graph."""
    _settings_by_model.setdefault(model, {})[step.graph.hash] = step.settings


def remembered(model: nn.Module, graph_hash: str) -> CaptureSettings | None:
    return _settings_by_model.get(model, {}).get(graph_hash)
