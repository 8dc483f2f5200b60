"""The logits of a chunked loss, which are made only if the loop reads them."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.chunked_loss import whole_logits
from meshplan.adapters.pytorch.program import UnmadeLogits, substitute
from meshplan.adapters.pytorch.symbols import Numbers, Slot
from meshplan.schemas.errors import InputError

aten = torch.ops.aten
_ALIASES = (aten.detach.default, aten.alias.default)


class _Source:
    """The data of some logits and their aliases."""

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self.make: Callable[[], Tensor] | None = make
        self._made: Tensor | None = None

    def tensor(self, device: torch.device) -> Tensor:
        if self.make is not None:
            uncast = torch.autocast(device.type, enabled=False)
            with torch.inference_mode(False), torch.no_grad(), uncast:
                self._made, self.make = self.make(), None
        assert self._made is not None
        return self._made


class LazyLogits(Tensor):
    """A tensor that computes its data when an op first needs it.

    Aliases and casts stay lazy, since libraries cast every output without reading any.
    """

    _source: _Source

    @classmethod
    def of(
        cls, source: _Source, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> "LazyLogits":
        logits = cast(LazyLogits, internals.wrapper(cls, shape, dtype, device))
        logits._source = source
        return logits

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, cls) and (make := first._source.make) is not None:
            shape, device = first.shape, first.device
            if op in _ALIASES or (op is aten.view.default and shape == tuple(args[1])):
                return cls.of(first._source, shape, first.dtype, device)
            if op is aten._to_copy.default and _is_cast(kwargs, device):
                dtype = kwargs["dtype"]
                return cls.of(_Source(lambda: make().to(dtype)), shape, dtype, device)
        if torch.Tag.inplace_view in op.tags and isinstance(first, cls):
            raise InputError(
                f"The logits of a chunked loss cannot change their shape in place, as by {op}. "
                "Use the op that returns a view, or plan with exact=True."
            )
        plain = substitute({"args": args, **kwargs}, made, cls)
        return op(*plain.pop("args"), **plain)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(made(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain: Any = made(self).detach().requires_grad_(self.requires_grad)
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(made(self), memo)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return made(self).__dlpack__(*args, **kwargs)

    def numpy(self, *, force: bool = False) -> Any:
        return made(self).detach().requires_grad_(self.requires_grad).numpy(force=force)

    def tolist(self) -> Any:
        return made(self).tolist()

    def data_ptr(self) -> int:
        return made(self).data_ptr()


def made(tensor: Tensor) -> Tensor:
    """The data of lazy logits, without their history; any other tensor as it is."""
    return tensor._source.tensor(tensor.device) if isinstance(tensor, LazyLogits) else tensor


def lazy_logits(
    unmade: UnmadeLogits,
    operands: Callable[[], Mapping[str, Tensor]],
    numbers: Numbers,
    device: torch.device,
    shape: Sequence[int] | None = None,
) -> Tensor:
    """`operands` gives the whole ones by name. With `shape`, its `hidden` has just those rows."""

    def present(given: Any) -> Any:
        return numbers[given.index] if isinstance(given, Slot) else given

    sizes = list(map(present, unmade.value.shape)) if shape is None else shape
    steps = [(kind, present(given)) for kind, given in unmade.steps]

    def make() -> Tensor:
        own = operands()
        bias = own["bias"].view(-1) if "bias" in own else None
        return whole_logits(own["hidden"], own["weight"], bias, steps).view(sizes)

    return LazyLogits.of(_Source(make), sizes, unmade.value.dtype, device)


def unchanged(
    operands: Mapping[str, Tensor], frozen: Mapping[str, Tensor]
) -> Callable[[], Mapping[str, Tensor]]:
    """Gives the operands for as long as the frozen parameters among them hold what they do now."""
    versions = {name: internals.version(tensor) for name, tensor in frozen.items()}

    def checked() -> Mapping[str, Tensor]:
        for name, tensor in frozen.items():
            if internals.version(tensor) != versions[name]:
                raise InputError(
                    f"These logits were not yet computed, and the frozen {name!r} has changed "
                    "since their forward pass. Clone them before that, or plan with exact=True."
                )
        return operands

    return checked


def _is_cast(options: Mapping[str, Any], device: torch.device) -> bool:
    stays = options.get("device", device) == device and not options.get("pin_memory")
    is_plain = options.get("memory_format") in (None, torch.preserve_format)
    return bool(stays and is_plain and options.get("dtype"))
