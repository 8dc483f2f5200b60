"""Captures one step of a model."""

import gc
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from meshplan.adapters.pytorch.describe import describe
from meshplan.adapters.pytorch.invocation import Binder, Invocation, LossFunction
from meshplan.adapters.pytorch.program import Program
from meshplan.adapters.pytorch.settings import Settings, default_target, device_of
from meshplan.adapters.pytorch.tracing import trace
from meshplan.adapters.pytorch.user_rules import UserRules
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph

_settings_by_model: WeakKeyDictionary[nn.Module, dict[str, Settings]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Step:
    """A graph, and the program whose calls and values carry the names of its ops and tensors."""

    graph: Graph
    program: Program
    settings: Settings

    def warn(self, loss_cure: str = "Pass loss_fn= to count it.") -> None:
        """Tells the caller's caller what the graph leaves out or had to guess."""
        program, ops = self.program, self.graph.ops
        notes = UserRules(self.settings.rules).unused({op.kind for op in ops})
        if unknown := sorted({op.kind for op in ops if op.rule is None}):
            notes.append(
                f"No rule covers {', '.join(unknown)}: it will run replicated, priced at one FLOP "
                "per element. Give its rule and FLOPs in rules=."
            )
        if program.incoming and all(program.outputs[path].rank for path in program.incoming):
            notes.append(
                "The model returns no loss, so the memory that the loss takes is not in the "
                f"budget. {loss_cure}"
            )
        notes += [
            f"The model stores a tensor in its argument {name!r}. A planned model does so in a "
            "copy: read the tensor from what the model returns."
            for name in program.filled_arguments
        ]
        for note in notes:
            warnings.warn(note, stacklevel=3)


def capture_step(
    model: nn.Module,
    invocation: Invocation,
    settings: Settings,
    forward: Callable[..., Any] | None = None,
) -> Step:
    """`forward` is called in place of the model, if its own hooks have run already."""
    with _collector_paused():
        program = trace(model, forward or model, invocation, settings)
        return Step(describe(program, settings, type(model).__name__), program, settings)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A capture keeps nearly all that it makes, so searching it for garbage only takes time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def example_call(
    model: nn.Module, args: Any, kwargs: Any, loss_fn: LossFunction | None
) -> tuple[Invocation, str]:
    """The user's example inputs, checked and named, and the target that they imply."""
    device_of(model)
    if isinstance(args, Tensor):
        args = (args,)
    if not isinstance(args, tuple | list) or not isinstance(kwargs or {}, Mapping):
        raise InputError(
            "Give the example inputs as a tuple of positional arguments and a dict of keyword "
            "arguments, as in (model, (x,), {'labels': y})."
        )
    invocation = Binder(model, loss_fn).bind(args, kwargs or {})
    return invocation, default_target(device_of(model, *invocation.tensors().values()))


def remember(model: nn.Module, step: Step) -> None:
    """A plan cannot hold a loss function, so `apply` finds it by the model and the graph."""
    _settings_by_model.setdefault(model, {})[step.graph.hash] = step.settings


def remembered(model: nn.Module, graph_hash: str) -> Settings | None:
    return _settings_by_model.get(model, {}).get(graph_hash)
