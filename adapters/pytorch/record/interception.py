"""Catches the model's calls above autograd, where they are still what its Python wrote.

Here a real tensor gives way to its fake, and what reaches no ATen op is dealt with.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.record import hooks
from meshplan.adapters.pytorch.record.recorder import Recorder
from meshplan.schemas.errors import InputError


class UnplannableError(InputError):
    """The model does something that no plan can. The user's line is still to be added."""


_READS_DATA = frozenset({
    Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__repr__, Tensor.__format__,
})  # fmt: skip
_ABOUT_THE_OBJECT = frozenset({
    Tensor.grad.__get__, Tensor.register_hook, Tensor.retain_grad, Tensor.data_ptr,  # type: ignore[union-attr]
    Tensor.register_post_accumulate_grad_hook, Tensor.untyped_storage, Tensor.is_leaf.__get__,  # type: ignore[attr-defined]
})  # fmt: skip
_SETS_REQUIRES_GRAD = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
_SETS_DATA = (Tensor.data.__set__, Tensor.set_)  # type: ignore[attr-defined]
_SETS_GRAD = Tensor.grad.__set__  # type: ignore[union-attr]
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class Interception(TorchFunctionMode):
    """The function mode of a trace, which sees calls before autograd does."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._special: dict[Any, Callable[..., Any]] = {
            **dict.fromkeys(_READS_DATA, self._read_data),
            **dict.fromkeys(_ABOUT_THE_OBJECT, self._about_the_object),
            **dict.fromkeys(_SETS_REQUIRES_GRAD, self._set_requires_grad),
            **dict.fromkeys(_SETS_DATA, self._set_data),
            **dict.fromkeys(_RECURRENT, self._as_cells),
            **dict.fromkeys((Tensor.backward, torch.autograd.backward), self._backward),
            Tensor.grad_fn.__get__: self._grad_fn,  # type: ignore[union-attr]
            _SETS_GRAD: self._set_grad,
            Tensor.__setitem__: self._set_item,
            **dict.fromkeys((Tensor.masked_select, torch.masked_select), self._select_labels),
        }

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if isinstance(function, internals.HigherOrderOperator):
            with self:
                return _higher_order(function.__name__, *args)
        handle: Callable[..., Any] = self._special.get(function, self._plain)
        return handle(function, *args, **kwargs or {})

    def fakes_of(self, given: Any) -> Any:
        kind = type(given)
        if kind is tuple or kind is list:
            return kind([self.fakes_of(item) for item in given])
        if kind is dict:
            return {name: self.fakes_of(item) for name, item in given.items()}
        return self._recorder.fake_of(given) if isinstance(given, Tensor) else given

    def _plain(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        fakes = self.fakes_of(args)
        result = function(*fakes, **self.fakes_of(kwargs) if kwargs else kwargs)
        # `self.count += 1` stores what the op returns, which must be the tensor itself.
        return args[0] if args and result is fakes[0] else result

    def _grad_fn(self, function: Any, /, tensor: Tensor) -> Any:
        self._recorder.has_python_backward = True  # it may get a hook
        return self._plain(function, tensor)

    def _read_data(self, function: Any, /, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        real = self._recorder.evaluated(tensor)
        with internals.real_tensors():
            result = function(real, *args, **kwargs)
        # The array is a copy, so a write to it must fail rather than be lost.
        if function is Tensor.numpy and self._recorder.real(tensor) is None:
            result.flags.writeable = False
        return result

    def _about_the_object(self, function: Any, /, tensor: Tensor, *args: Any) -> Any:
        if (real := self._recorder.real(tensor)) is not None:
            with internals.real_tensors():
                if not self._recorder.is_live and (args or function is Tensor.retain_grad):
                    real = torch.empty(0, requires_grad=True)  # a trial leaves no hook behind
                return function(real, *args)
        if function is Tensor.register_hook:
            return hooks.register_hook(self._recorder, tensor, *args)
        if function is Tensor.retain_grad:
            return hooks.retain_grad(self._recorder, tensor)
        return function(tensor, *args)

    def _set_requires_grad(self, function: Any, /, tensor: Tensor, *args: Any, **kw: Any) -> Any:
        real = self._recorder.real(tensor)
        if real is not None and self._recorder.is_live:
            with internals.real_tensors():
                function(real, *args, **kw)
        return self._plain(function, tensor, *args, **kw)

    def _set_grad(self, function: Any, /, tensor: Tensor, gradient: Tensor | None) -> None:
        real = self._recorder.real(tensor)
        if real is None:
            function(tensor, self.fakes_of(gradient))
        elif self._recorder.is_live:
            gradient = None if gradient is None else self._recorder.evaluated(gradient)
            with internals.real_tensors():
                function(real, gradient)

    def _set_data(self, function: Any, /, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or not isinstance(args[0], Tensor):
            raise UnplannableError(
                "The model points a tensor at a storage{}\nAssign a tensor to its .data instead."
            )
        self._recorder.assign(*self.fakes_of((tensor, *args)))
        return tensor if function is Tensor.set_ else None

    def _set_item(self, function: Any, /, tensor: Tensor, index: Any, value: Any) -> None:
        """The backward of `h[mask] = token` selects rows, whose count depends on the mask."""
        tensor, index, value = self.fakes_of((tensor, index, value))
        is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
        if is_mask and isinstance(value, Tensor) and value.requires_grad:
            rest = tensor.dim() - index.dim()
            while value.dim() > rest and value.shape[0] == 1:
                value = value[0]
            if value.dim() <= rest:
                mask = index.to(tensor.device)[(..., *[None] * rest)]
                tensor.copy_(torch.where(mask, value, tensor))
                return
        function(tensor, index, value)

    def _select_labels(self, function: Any, /, tensor: Tensor, mask: Tensor) -> Tensor:
        """Labels without their padding vary in size, but only as the lengths of a batch do."""
        if tensor.is_floating_point() or tensor.is_complex():
            return self._plain(function, tensor, mask)  # type: ignore[no-any-return]
        tensor, mask = torch.broadcast_tensors(*self.fakes_of((tensor, mask)))  # type: ignore[no-untyped-call]
        first = mask.flatten().to(torch.uint8).argsort(descending=True, stable=True)
        return tensor.flatten()[first[: int(mask.sum())]]

    def _as_cells(self, function: Any, /, *args: Any) -> Any:
        """The fused kernels of cuDNN and oneDNN keep a buffer of a size known only as they run."""
        libraries: tuple[Any, ...] = (torch.backends.cudnn, torch.backends.mkldnn)
        were_enabled = [library.enabled for library in libraries]
        try:
            for library in libraries:
                library.enabled = False
            return self._plain(function, *args)
        finally:
            for library, was_enabled in zip(libraries, were_enabled, strict=True):
                library.enabled = was_enabled

    def _backward(self, *_: Any, **__: Any) -> None:
        raise UnplannableError(
            "The model calls backward() within its forward pass{}\nReturn the loss and call "
            "backward() in the loop, or use torch.autograd.grad there."
        )


def _higher_order(name: str, *args: Any) -> Any:
    """Control flow runs as the Python that it stands for."""
    if name == "cond":
        is_true, if_true, if_false, operands = args
        return (if_true if is_true else if_false)(*operands)
    if name == "while_loop":
        goes_on, body, carried, fixed = args
        while goes_on(*carried, *fixed):
            carried = body(*carried, *fixed)
        return carried
    if name == "flex_attention":
        return internals.flex_attention(*args)
    raise UnplannableError(
        f"The model uses the higher-order op {name}{{}}\nWrite it as a Python loop or branch."
    )
