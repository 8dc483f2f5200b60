"""Runs the model's own Python under a trace, and finds every tensor that it lets out."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from meshplan.adapters.pytorch import internals, structure
from meshplan.adapters.pytorch.huggingface import patches
from meshplan.adapters.pytorch.invocation import Invocation
from meshplan.adapters.pytorch.quantized.layers import as_stand_ins
from meshplan.adapters.pytorch.record import aliases
from meshplan.adapters.pytorch.record.aliases import Alias
from meshplan.adapters.pytorch.record.evaluation import UnknownValueError
from meshplan.adapters.pytorch.trace.tracing import KEPT, OUTPUT, Trace, find_loss
from meshplan.schemas.errors import InputError


@dataclass
class Effects:
    """What must become of the fakes that outlive forward, once the plan has run."""

    returned: Any = None
    outputs: dict[str, Tensor] = field(default_factory=dict)
    """By path, the fakes that the plan computes."""
    views: list[tuple[Tensor, Tensor, Alias]] = field(default_factory=list)
    """The fakes that only show a real tensor, each with that tensor."""
    assignments: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Real tensors, each with the fake that is its new `.data`."""
    tracked_writes: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Real tensors, each with a fake that was written to it and that has a gradient."""


def run_forward(
    trace: Trace,
    model: nn.Module,
    forward: Callable[..., Any],
    invocation: Invocation,
    *,
    shares_memory: bool,
) -> Effects:
    """Finishes the trace, which must be recording.

    With `shares_memory`, the given tensors are what the model sees, so views of them can be taken.
    """
    trace.give(model, invocation.tensors())
    effects = Effects(_call(trace, model, forward, invocation))
    with internals.functions_unintercepted():
        _note_writes(trace, effects, shares_memory)
        plain = structure.tensors_in(effects.returned, OUTPUT, into_objects=False)
        found = structure.tensors_in(effects.returned, OUTPUT)
        found |= {f"assigned.{i}": fake for i, (_, fake) in enumerate(effects.assignments)}
        kept = [fake for _, fake in effects.tracked_writes] + trace.stored(found.values())
        found |= {f"{KEPT}.{index}": fake for index, fake in enumerate(kept)}
        seen = set()
        for path, fake in found.items():
            if internals.is_fake(fake) and id(fake) not in seen:
                seen.add(id(fake))
                _let_out(trace, effects, path, fake, shares_memory)
    trace.finish(effects.outputs, [path for path in plain if path in effects.outputs])
    return effects


def _call(trace: Trace, model: nn.Module, forward: Any, invocation: Invocation) -> Any:
    recorder, settings = trace.recorder, trace.settings

    def known(fake: Tensor) -> Tensor | None:
        try:
            return recorder.evaluator.folded(recorder.read(fake))
        except UnknownValueError:
            return None

    with ExitStack() as stack:
        stack.enter_context(trace.scopes.following(model))
        stack.enter_context(patches.unpacked_positions(known))
        stack.enter_context(internals.fakes_shown_as(recorder.evaluated))
        stack.enter_context(as_stand_ins(model, settings.target))
        if settings.routes_experts:
            stack.enter_context(patches.routed_experts(settings.exact))
        if settings.loss_only:
            stack.enter_context(patches.without_cache(model))
        # Libraries skip their checks of an argument's data if it is a fake. Those in containers
        # stay real until an op reads them, so that the model changes the caller's own containers.
        output = invocation.on_arguments(recorder.fake_of).call_model(forward)
        for_loss = invocation.on(lambda _, real: trace.uncast(real)) if trace.casts else invocation
        returned = for_loss.call_loss(settings.loss_fn, output)
    if settings.loss_only:
        loss = find_loss(structure.tensors_in(returned, OUTPUT, into_objects=False))
        if loss is not None:
            return structure.replace_tensors(
                returned, OUTPUT, lambda path, own: own if path == loss else None
            )
    return returned


def _note_writes(trace: Trace, effects: Effects, shares_memory: bool) -> None:
    recorder = trace.recorder
    given = {id(real): value for value, real in recorder.evaluator.tensors.items()}
    for fake in recorder.assigned:
        real = recorder.real(fake)
        assert real is not None
        if shares_memory or not recorder.is_live:
            effects.assignments.append((real, fake.detach()))
        elif fake.shape == real.shape:
            aliases.write(trace.tape, recorder.lasting[given[id(real)]], recorder.read(fake))
        else:
            raise InputError(
                "The model gives a parameter or buffer data of another shape. Under mesh= or "
                "precision= it cannot: run the plain model once first."
            )
    for value in recorder.tracked_writes():
        written = recorder.fakes[value].clone()
        effects.tracked_writes.append((recorder.evaluator.tensors[value], written))


def _let_out(trace: Trace, effects: Effects, path: str, fake: Tensor, shares_memory: bool) -> None:
    recorder = trace.recorder
    alias = recorder.alias(fake)
    source = next((v for v, root in recorder.lasting.items() if root is alias.root), None)
    if source is not None and shares_memory:
        effects.views.append((fake, recorder.evaluator.tensors[source], alias))
    elif source is None and fake.requires_grad and fake.is_leaf and recorder.is_live:
        raise InputError(
            f"The model makes and keeps a tensor of shape {list(fake.shape)} that needs a "
            "gradient, such as a new parameter. Make it before the forward pass."
        )
    else:
        effects.outputs[path] = fake
