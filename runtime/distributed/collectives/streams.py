"""Runs reshards beside the computation: on a thread for the CPU, on a stream for a GPU."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache
from typing import Protocol, TypeVar

import torch
from torch import Tensor

Tensors = TypeVar("Tensors", Tensor, list[Tensor])
_lender: ContextVar[Callable[[Tensor, tuple[int, ...]], Tensor] | None] = ContextVar(
    "lender", default=None
)


class Background(Protocol[Tensors]):
    """A reshard of one tensor, or a bucket of several."""

    def blank(self, source: Tensors, /) -> Tensors: ...

    def fill(self, target: Tensors, source: Tensors, /) -> Tensors: ...


class BackgroundStream(Protocol):
    """A queue of reshards, run in the order in which they start, the same on every rank."""

    def start(self, reshard: Background[Tensors], source: Tensors) -> Callable[[], Tensors]:
        """Returns a function that waits for the reshard and gives its target."""

    def settle(self) -> None:
        """Lets go of the reshards of a pass that was given up half-way."""


@cache
def background_stream(device: torch.device) -> BackgroundStream:
    return _CudaStream(device) if device.type == "cuda" else _Thread()


def staging_for(target: Tensor, *shape: int) -> Tensor:
    """An uninitialised buffer through which a collective fills this target."""
    lend = _lender.get()
    return lend(target, shape) if lend else target.new_empty(shape)


class _Thread:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "meshplan-collectives")

    def start(self, reshard: Background[Tensors], source: Tensors) -> Callable[[], Tensors]:
        target, is_inference = reshard.blank(source), torch.is_inference_mode_enabled()
        operands = [target, source]

        def fill() -> None:
            with torch.inference_mode(is_inference):
                reshard.fill(*operands)
            operands.clear()  # the pool keeps this function for a moment after the wait

        done = self._pool.submit(fill)

        def arrive() -> Tensors:
            done.result()
            return target

        return arrive

    def settle(self) -> None:
        """The thread holds their tensors itself, and later reshards queue behind them."""


class _CudaStream:
    """The allocator keeps a pool for each stream, and what one has cached no other can use.

    So the last hop's staging comes from the computing stream's pool, and is held until the wait, as
    the plan counts it. Earlier hops' would outlive what the plan counts, and stay in this stream's.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        # They belong to the computing stream, which must not reuse them before it has waited.
        self._in_use: dict[torch.cuda.Event, tuple[object, ...]] = {}

    def start(self, reshard: Background[Tensors], source: Tensors) -> Callable[[], Tensors]:
        target = reshard.blank(source)
        computing, lent = self._computing(), []
        targets = target if isinstance(target, list) else [target]
        last = {tensor.untyped_storage().data_ptr() for tensor in targets}

        def lend(filled: Tensor, shape: tuple[int, ...]) -> Tensor:
            if filled.untyped_storage().data_ptr() not in last:
                return filled.new_empty(shape)
            with torch.cuda.stream(computing):
                lent.append(filled.new_empty(shape))
            self._stream.wait_stream(computing)
            return lent[-1]

        self._stream.wait_stream(computing)
        token = _lender.set(lend)
        try:
            with torch.cuda.stream(self._stream):
                reshard.fill(target, source)
        finally:
            _lender.reset(token)
        done = self._stream.record_event()
        self._in_use[done] = (target, source, lent)

        def arrive() -> Tensors:
            self._computing().wait_event(done)
            self._in_use.pop(done, None)
            return target

        return arrive

    def settle(self) -> None:
        if self._in_use:
            self._computing().wait_stream(self._stream)
            self._in_use.clear()

    def _computing(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._device)
