"""Every use of PyTorch's private API, so that a new release is checked in one place."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from meshplan.schemas.errors import MissingExtraError

__all__ = ["OpOverload", "OpOverloadPacket", "TorchDispatchMode"]

OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 13)
VALUE_ERRORS = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
NO_SHAPE_FUNCTION = fake_tensor.UnsupportedOperatorException
BatchNorm = nn.modules.batchnorm._BatchNorm


class Schema(NamedTuple):
    name: str
    """Such as `add`, or `library.op` outside ATen."""
    overload: str
    arguments: tuple[str, ...]
    positional: int
    types: tuple[str, ...]
    defaults: dict[str, Any]
    written: tuple[str, ...]
    returns_view: bool
    returns_one_tensor: bool


class FakeLayout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device


def check_version() -> None:
    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    if version < OLDEST_TORCH:
        raise MissingExtraError(
            f"Capture needs PyTorch 2.11 to 2.13, not {torch.__version__}. "
            "Run: pip install 'meshplan[torch]'"
        )
    if version > NEWEST_TORCH:
        warnings.warn(f"meshplan is untested on PyTorch {torch.__version__}.", stacklevel=3)


@cache
def schema(op: OpOverload) -> Schema:
    arguments = op._schema.arguments
    return Schema(
        name=op._schema.name.removeprefix("aten::").replace("::", "."),
        overload=op._overloadname,
        arguments=tuple(a.name for a in arguments),
        positional=sum(not a.kwarg_only for a in arguments),
        types=tuple(str(a.type) for a in arguments),
        defaults={a.name: a.default_value for a in arguments if a.has_default_value()},
        written=tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write),
        returns_view=any(r.alias_info and not r.alias_info.is_write for r in op._schema.returns),
        returns_one_tensor=[str(r.type) for r in op._schema.returns] == ["Tensor"],
    )


def overloads(name: str) -> list[OpOverload]:
    """The ATen kernels of this name; those that only TorchScript knows are left out."""
    packet = getattr(torch.ops.aten, name, None)
    found = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return [op for op in found if torch._C._dispatch_has_kernel(op.name())]


def op_name(op: object) -> str | None:
    """The name that `schema` gives, from any of the objects by which users know an op."""
    op = getattr(op, "_opoverload", op)
    if isinstance(op, OpOverloadPacket):
        op = getattr(op, next(iter(op)))
    return schema(op).name if isinstance(op, OpOverload) else None


def is_fake(tensor: object) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def has_known_value(fake: Any) -> bool:
    return fake.constant is not None


def quick_device(tensor: Tensor) -> torch.device:
    """On a fake tensor, `.device` takes a round through the dispatcher and every mode."""
    return tensor.fake_device if isinstance(tensor, fake_tensor.FakeTensor) else tensor.device


def fake_layout(fake: Any) -> FakeLayout:
    return FakeLayout(
        fake.shape, fake.stride(), fake.storage_offset(), fake.dtype, fake.fake_device
    )


def new_fake(layout: FakeLayout, base: Tensor | None) -> Tensor:
    """A fake tensor made without running an op, in the memory of `base` if that is given."""
    mode: Any = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    shape, stride, offset, dtype, device = layout
    with torch._C._DisableTorchDispatch():
        meta = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        if base is not None:
            meta.set_(base.untyped_storage(), offset, shape, stride)
    return fake_tensor.FakeTensor(mode, meta, device)


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


@contextmanager
def fake_tensors() -> Iterator[None]:
    """New tensors have shapes, strides and a device, but no memory."""
    log = logging.getLogger(fake_tensor.__name__)
    with (
        patch.object(log, "disabled", True),  # it logs each error that it also raises
        fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False),
        # The backward of a changed view then repeats the view, where as_strided has no rule.
        torch.autograd.grad_mode._force_original_view_tracking(True),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


@contextmanager
def real_tensors() -> Iterator[None]:
    with _disable_current_modes():
        yield


@contextmanager
def compiler_fakes() -> Iterator[fake_tensor.FakeTensorMode]:
    """A mode in which to trace for Inductor, whose cache on disk needs the shape environment."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = fake_tensor.FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with torch._guards.tracing(torch._guards.TracingContext(mode)):
        yield mode


@contextmanager
def generated_code() -> Iterator[list[str]]:
    """The source of each module that Inductor generates, or finds in its cache."""
    from torch._inductor.graph import GraphLowering

    sources: list[str] = []
    with patch.object(GraphLowering, "save_output_code", sources.append):
        yield sources


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def version(tensor: Tensor) -> int:
    """Rises whenever the tensor is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def next_autograd_node() -> int:
    """The number that autograd will give to the next node that it makes."""
    return torch._C._autograd._get_sequence_nr()


def running_autograd_node() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def after_backward(action: Callable[[], None]) -> None:
    """Runs once the backward pass that is under way has added all its gradients to `.grad`."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def allocations(profiler: Any) -> list[int]:
    """The bytes of each allocation, and negated of each release, in order."""
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def own_tensors(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The module's live tables of parameters and of buffers."""
    return module._parameters, module._buffers


@contextmanager
def replaced_composites(kernels: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Replaces composite ATen ops on fake CPU tensors, below autocast and above autograd."""

    def on_fakes(name: str) -> Callable[..., Any]:
        def kernel(first: Tensor, *args: Any, **kwargs: Any) -> Any:
            stock = getattr(torch.ops.aten, name).default.decompose
            return (kernels[name] if is_fake(first) else stock)(first, *args, **kwargs)

        return kernel

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in kernels:
            library.impl(name, on_fakes(name), "AutogradCPU")
        yield


@contextmanager
def checkpoints_ignored() -> Iterator[None]:
    """Makes `torch.utils.checkpoint` a plain call: what to recompute is the plan's choice."""

    def no_hooks(*args: Any, **kwargs: Any) -> Iterator[None]:
        yield

    def call(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        return function(*args)

    module = torch.utils.checkpoint
    with ExitStack() as stack:
        stack.enter_context(
            patch.object(module, "_checkpoint_without_reentrant_generator", no_hooks)
        )
        stack.enter_context(patch.object(module.CheckpointFunction, "apply", call))
        yield


def gradient_hooks(leaf: Any) -> tuple[dict[int, Callable[..., Any]], ...]:
    """A leaf's live tables of tensor hooks and of post-accumulate-grad hooks."""
    return leaf._backward_hooks or {}, leaf._post_accumulate_grad_hooks or {}


def take_shards(dtensor: Any, other: Any) -> None:
    """Gives a DTensor the local tensor and the placements of another of its shape."""
    dtensor._local_tensor, dtensor._spec = other._local_tensor, other._spec


def without_torch_function() -> Any:
    """A context in which tensor subclasses do not see calls, though their kernels still run."""
    return torch._C.DisableTorchFunctionSubclass()
