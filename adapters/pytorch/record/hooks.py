"""Records a backward hook as an op, so that its Python runs on real gradients in each backward."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from meshplan.adapters.pytorch import internals, kernels
from meshplan.adapters.pytorch.record.recorder import Recorder

_Gradients = tuple[Tensor | None, ...]


def register_hook(recorder: Recorder, fake: Tensor, hook: Callable[..., Any]) -> RemovableHandle:
    def run(gradients: list[Tensor]) -> list[Tensor]:
        result = hook(gradients[0]) if handle.id in registered else None
        return gradients if result is None else [result]

    recorder.has_python_backward = True
    handle: RemovableHandle = fake.register_hook(  # type: ignore[no-untyped-call]
        lambda gradient: None if gradient is None else _recorded(recorder, run, [gradient])[0]
    )
    registered = internals.tensor_hooks(fake)
    return handle


def retain_grad(recorder: Recorder, fake: Tensor) -> None:
    """The fake has become a real tensor by then, if the user has kept it."""
    reference = weakref.ref(fake)

    def retain(gradient: Tensor) -> None:
        if (tensor := reference()) is not None and not internals.is_fake(tensor):
            tensor.grad = gradient

    register_hook(recorder, fake, retain)


def module_hook(recorder: Recorder, hook: Callable[..., Any], is_pre: bool) -> Callable[..., Any]:
    """A hook may replace its first tuple: the gradients of the inputs, or of the outputs."""

    def on_fakes(module: nn.Module, *groups: _Gradients) -> _Gradients | None:
        present = [[gradient is not None for gradient in group] for group in groups]

        def regrouped(gradients: list[Tensor]) -> list[_Gradients]:
            rest = iter(gradients)
            return [tuple(next(rest) if there else None for there in own) for own in present]

        def run(gradients: list[Tensor]) -> list[Tensor]:
            result = hook(module, *regrouped(gradients))
            if result is None:
                return gradients
            new = [own for own, there in zip(result, present[0], strict=True) if there]
            old = gradients[: len(new)]
            new = [a.zero_() if b is None else b for a, b in zip(old, new, strict=True)]
            return new + gradients[len(new) :]

        fakes = [gradient for group in groups for gradient in group if gradient is not None]
        first = regrouped(_recorded(recorder, run, fakes))[0]
        return first if is_pre or any(present[0]) else None

    return on_fakes


def _recorded(recorder: Recorder, hook: Any, gradients: list[Tensor]) -> list[Tensor]:
    results = [torch.empty_like(gradient) for gradient in gradients]
    arguments = {"hook": hook, "gradients": list(map(recorder.read, gradients))}
    recorder.effect(kernels.backward_hook, arguments, results)
    return results
