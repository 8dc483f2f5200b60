"""One call of a model and its loss, with each argument under the name of its parameter."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from meshplan.adapters.pytorch import structure
from meshplan.adapters.pytorch.program import SsaValue
from meshplan.schemas.errors import InputError

LossFunction = Callable[..., Tensor]
_Parameter = inspect.Parameter
_POSITIONAL = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Invocation:
    """An input has one name, whether it was passed by position or by keyword."""

    arguments: dict[str, Any]
    positional: tuple[str, ...]
    keywords: tuple[str, ...]
    loss_positional: tuple[str, ...] = ()
    loss_keywords: tuple[str, ...] = ()

    def leaves(self) -> Iterator[tuple[str, Any]]:
        for name, given in self.arguments.items():
            yield from structure.leaves(given, name)

    def tensors(self) -> dict[str, Tensor]:
        return {path: leaf for path, leaf in self.leaves() if isinstance(leaf, Tensor)}

    def on(self, convert: Callable[[str, Tensor], Tensor]) -> Self:
        """The same call on other tensors. Only the containers in which one differs are copied."""
        arguments = {
            name: structure.replace_tensors(given, name, convert)
            for name, given in self.arguments.items()
        }
        return replace(self, arguments=arguments)

    def on_arguments(self, convert: Callable[[Tensor], Tensor]) -> Self:
        """As `on`, but only for the arguments that are tensors themselves."""
        arguments = {
            name: convert(given) if isinstance(given, Tensor) else given
            for name, given in self.arguments.items()
        }
        return replace(self, arguments=arguments)

    def packed(self) -> Self:
        """A slice is copied to a block of its own, and ids given as labels too count twice.

        One trace then holds however a batch was cut out or put together.
        """
        seen = set()

        def pack(tensor: Tensor) -> Tensor:
            if tensor.layout != torch.strided or tensor.is_nested:
                return tensor
            if not tensor.is_contiguous() and not SsaValue.like(tensor).is_dense:
                return tensor.contiguous()
            if id(tensor) in seen and not tensor.is_floating_point():
                return tensor.detach()
            seen.add(id(tensor))
            return tensor

        return self.on_arguments(pack)

    def for_model(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self._named(self.positional, self.keywords)

    def for_loss(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self._named(self.loss_positional, self.loss_keywords)

    def call_model(self, model: Callable[..., Any]) -> Any:
        args, kwargs = self.for_model()
        return model(*args, **kwargs)

    def call_loss(self, loss_fn: LossFunction | None, output: Any) -> Any:
        """Without a loss function, the output itself."""
        if loss_fn is None:
            return output
        targets, named = self.for_loss()
        return loss_fn(output, *targets, **named)

    def _named(
        self, positional: Sequence[str], keywords: Sequence[str]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = self.arguments
        return tuple([given[name] for name in positional]), {name: given[name] for name in keywords}


class Binder:
    """Shares a call's arguments between the model and the loss.

    The loss takes the model's output, then the keywords that it names, and for its other
    required parameters the last positional arguments.
    """

    def __init__(self, model: nn.Module, loss_fn: LossFunction | None) -> None:
        self._model = _parameters(model)
        self._loss = [p for p in _parameters(loss_fn)[1:] if p.kind not in _VARIADIC]

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Invocation:
        known = [p.name for p in self._model if p.kind not in _VARIADIC]
        loss_keywords = [p.name for p in self._loss if p.name in kwargs]
        required = [p for p in self._loss if p.default is p.empty and p.kind in _POSITIONAL]
        targets = [p.name for p in required if p.name not in kwargs]
        count = len(args) - len(targets)
        if count < 0 or (targets and count == 0 and not kwargs):
            raise InputError(
                f"loss_fn needs {', '.join(targets)} after the model's output. Pass it as the last "
                "positional argument, or as a keyword argument of that name."
            )
        slots = [p.name for p in self._model if p.kind in _POSITIONAL]
        positional = [slots[i] if i < len(slots) else f"args.{i}" for i in range(count)]
        targets = [f"loss_fn.{name}" if name in positional else name for name in targets]
        if twice := set(positional) & set(kwargs):
            raise InputError(f"{min(twice)!r} is given by position and by keyword. Drop one.")
        given = dict(zip(positional + targets, args, strict=True)) | dict(kwargs)
        first = dict.fromkeys(name for name in known + positional if name in given)
        return Invocation(
            {name: given[name] for name in [*first, *sorted(set(given) - set(first))]},
            tuple(positional),
            tuple(name for name in kwargs if name in known or name not in loss_keywords),
            tuple(targets),
            tuple(loss_keywords),
        )


def _parameters(function: Callable[..., Any] | None) -> list[inspect.Parameter]:
    if function is None:
        return []
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except ValueError:  # a builtin such as torch.sum
        return []
    return list(signature.parameters.values())
