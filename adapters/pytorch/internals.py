"""Every use of PyTorch's private API, so that a new release is checked in one place."""

import gc
import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from meshplan.schemas.errors import MissingExtraError

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket", "TorchDispatchMode"]

OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 16)
DATA_DEPENDENT_VALUE = fake_tensor.DataDependentOutputException
DATA_DEPENDENT_SHAPE = fake_tensor.DynamicOutputShapeException
NO_SHAPE_FUNCTION = fake_tensor.UnsupportedOperatorException
BatchNorm = nn.modules.batchnorm._BatchNorm


class Schema(NamedTuple):
    name: str
    """Such as `add`, or `library.op` outside ATen."""
    arguments: tuple[str, ...]
    positional: int
    types: tuple[str, ...]
    defaults: dict[str, Any]
    written: tuple[str, ...]
    returns_view: bool
    returns: tuple[str, ...]


class FakeLayout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device


def check_version() -> None:
    """Refuses a newer release too: a change in a private API can make gradients wrong, silently."""
    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    if not OLDEST_TORCH <= version <= NEWEST_TORCH:
        oldest, newest = (f"{major}.{minor}" for major, minor in (OLDEST_TORCH, NEWEST_TORCH))
        raise MissingExtraError(
            f"This meshplan works with PyTorch {oldest} to {newest}, not {torch.__version__}. "
            f"Install one of those, as with: pip install 'torch=={newest}.*'"
        )


@cache
def schema(op: OpOverload) -> Schema:
    arguments = op._schema.arguments
    return Schema(
        name=op._schema.name.removeprefix("aten::").replace("::", "."),
        arguments=tuple(a.name for a in arguments),
        positional=sum(not a.kwarg_only for a in arguments),
        types=tuple(str(a.type) for a in arguments),
        defaults={a.name: a.default_value for a in arguments if a.has_default_value()},
        written=tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write),
        returns_view=any(r.alias_info and not r.alias_info.is_write for r in op._schema.returns),
        returns=tuple(str(r.type) for r in op._schema.returns),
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


def is_transformed(tensor: Tensor) -> bool:
    """Whether it is a wrapper of `vmap` or `grad`, which the ops below it take off."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def has_known_value(fake: Any) -> bool:
    return fake.constant is not None


def is_symbolic(tensor: Any) -> bool:
    return bool(tensor._has_symbolic_sizes_strides)


def quick_device(tensor: Tensor) -> torch.device:
    """On a fake tensor, `.device` takes a round through the dispatcher and every mode."""
    return tensor.fake_device if isinstance(tensor, fake_tensor.FakeTensor) else tensor.device


def fake_layout(fake: Any) -> FakeLayout:
    return FakeLayout(
        fake.shape, fake.stride(), fake.storage_offset(), fake.dtype, fake.fake_device
    )


def new_fake(layout: FakeLayout, base: Tensor | None, mode: Any = None) -> Tensor:
    """A fake tensor made without running an op, in the memory of `base` if that is given."""
    mode = mode or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    shape, stride, offset, dtype, device = layout
    with torch._C._DisableTorchDispatch():
        meta = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        if base is not None:
            meta.set_(base.untyped_storage(), offset, shape, stride)
    return fake_tensor.FakeTensor(mode, meta, device)


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def fake_mode(shape_env: Any = None) -> fake_tensor.FakeTensorMode:
    """With a shape environment sizes may be symbolic, but still never depend on data."""
    mode = fake_tensor.FakeTensorMode(
        allow_non_fake_inputs=True, allow_fallback_kernels=False, shape_env=shape_env
    )
    mode.cache_enabled = False  # the cache in `record/shapes.py` is quicker
    return mode


@contextmanager
def fake_tensors(mode: fake_tensor.FakeTensorMode) -> Iterator[None]:
    """New tensors have shapes, strides and a device, but no memory."""
    log = logging.getLogger(fake_tensor.__name__)
    with (
        replaced(log, "disabled", True),  # it logs each error that it also raises
        mode,
        # The backward of a changed view then repeats the view, where as_strided has no rule.
        torch.autograd.grad_mode._force_original_view_tracking(True),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


@contextmanager
def real_tensors() -> Iterator[None]:
    functions = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    for _ in functions:
        torch._C._pop_torch_function_stack()
    try:
        with _disable_current_modes():
            yield
    finally:
        for mode in functions:
            torch._C._push_on_torch_function_stack(mode)


def symbolic_shape_functions() -> AbstractContextManager[None]:
    """Those written in C++ would fix a symbol to its present value."""
    return torch._C._EnablePythonDispatcher()


def functions_unintercepted() -> AbstractContextManager[None]:
    return torch._C.DisableTorchFunction()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for a while, in a tenth of the time of `unittest.mock.patch`."""
    own = vars(owner)
    was_own, old = name in own, own.get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, old) if was_own else delattr(owner, name)


@contextmanager
def fakes_shown_as(real: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """The two methods that read data and that `FakeTensor` keeps from `__torch_function__`."""

    def through(name: str) -> Callable[..., Any]:
        stock, thread = getattr(fake_tensor.FakeTensor, name), threading.get_ident()

        def method(fake: Tensor) -> Any:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if threading.get_ident() != thread or caller.startswith("torch._"):
                return stock(fake)
            tensor = real(fake)
            with real_tensors():
                return getattr(tensor, name)()

        return method

    with (
        replaced(fake_tensor.FakeTensor, "__repr__", through("__repr__")),
        replaced(fake_tensor.FakeTensor, "tolist", through("tolist")),
    ):
        yield


@contextmanager
def hooks_removed(tensors: Iterable[Tensor]) -> Iterator[None]:
    tables = [(table, dict(table)) for own in tensors if (table := own._backward_hooks)]
    try:
        for table, _ in tables:
            table.clear()
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


def module_backward_hooks_as(convert: Callable[[Any, bool], Any]) -> AbstractContextManager[None]:
    """Converts each full backward hook of a module; the flag is set for a pre-hook."""
    base: Any = torch.utils.hooks.BackwardHook
    stock = base.__init__

    def init(own: Any, module: nn.Module, hooks: Any, pre_hooks: Any) -> None:
        if is_faking():
            hooks = [convert(hook, False) for hook in hooks]
            pre_hooks = [convert(hook, True) for hook in pre_hooks]
        stock(own, module, hooks, pre_hooks)

    return replaced(base, "__init__", init)


def saves_through_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def tensor_hooks(tensor: Tensor) -> Mapping[int, Any]:
    return tensor._backward_hooks or {}


def python_references(tensors: list[Tensor]) -> list[int]:
    """For each tensor, how many references Python holds to it besides this list's."""

    def counts(items: list[Any]) -> list[int]:
        # While C++ shares a tensor, the tensor holds one reference to its Python object.
        return [sys.getrefcount(item) - (item._use_count() > 1) for item in items]

    with real_tensors():
        (least,) = counts([torch.empty(0, device="meta")])
        return [count - least for count in counts(tensors)]


def exchange(first: Tensor, second: Tensor) -> None:
    """As `torch.utils.swap_tensors`, which refuses tensors that autograd refers to."""
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    torch._C._swap_tensor_impl(first, second)
    if first._backward_hooks:  # the table stays with the object, and its hooks with the tensor
        first._backward_hooks = None


def below_autograd(is_on: bool) -> AbstractContextManager[None]:
    """Ops skip autograd and its tracking of views and versions."""
    return torch._C._AutoDispatchBelowADInplaceOrView() if is_on else nullcontext()


def unboxed(op: OpOverload) -> Callable[..., Any]:
    """The op without its frame of Python."""
    return op._op


def without_memory(shape: Any, stride: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A plain tensor that may be measured, but never read."""
    tensor = torch.empty(0, dtype=dtype, device=device)
    size_bytes = torch.empty_strided(shape, stride, dtype=dtype, device="meta").untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(0, device, size_bytes.nbytes())
    return tensor.set_(storage, 0, shape, stride)


def wrapper(
    kind: type[Tensor], shape: Any, dtype: torch.dtype, device: torch.device, stride: Any = None
) -> Tensor:
    """A tensor without data, whose class serves every op in `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(kind, shape, stride, dtype=dtype, device=device)


def flex_attention(*args: Any) -> tuple[Tensor, ...]:
    """The kernel that flex attention runs when it is not compiled."""
    from torch._higher_order_ops.flex_attention import sdpa_dense

    return sdpa_dense(*args)


@contextmanager
def collector_paused() -> Iterator[None]:
    """A trace keeps nearly all that it makes, so searching it for garbage only takes time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def compilers_off() -> AbstractContextManager[Any]:
    """A compiled function runs as its Python. Unlike `set_stance`, this works inside one."""
    from torch._dynamo import eval_frame

    return replaced(eval_frame, "_stance", eval_frame.DynamoStance("force_eager"))


def has_forward(model: nn.Module) -> bool:
    """Lightning's modules inherit a `forward` that only raises."""
    forward = getattr(model.forward, "__func__", None)
    return forward is not nn.Module.forward and getattr(forward, "__qualname__", "") != (
        "LightningModule.forward"
    )


@contextmanager
def compiler_fakes() -> Iterator[fake_tensor.FakeTensorMode]:
    """A mode in which to trace for Inductor, whose cache on disk needs the shape environment."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = fake_tensor.FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with torch._guards.tracing(torch._guards.TracingContext(mode)):
        yield mode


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


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def backward_id() -> int:
    """Tells one call of `backward` from another."""
    return torch._C._current_graph_task_id()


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

    module: Any = torch.utils.checkpoint

    def unless_faking(stock: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: None if is_faking() else stock(*args)

    def call(cls: Any, function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        if is_faking():
            return function(*args)
        return super(module.CheckpointFunction, cls).apply(function, preserve_rng_state, *args)

    # Every kind of checkpoint that is not reentrant drops its tensors through this one class.
    hooks = module._checkpoint_hook
    with (
        replaced(hooks, "__enter__", unless_faking(hooks.__enter__)),
        replaced(hooks, "__exit__", unless_faking(hooks.__exit__)),
        replaced(module.CheckpointFunction, "apply", classmethod(call)),
    ):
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


def naming_groups(name: str) -> AbstractContextManager[None]:
    """A context in which a new process group gets this name, and is not counted among the rest."""
    return replaced(
        torch.distributed.distributed_c10d, "_process_group_name", lambda *_, **__: name
    )


def step_without_hooks(optimizer: torch.optim.Optimizer) -> Callable[[], object]:
    """The optimizer's own step, under the wrapper that runs the hooks."""
    step: Callable[..., object] = type(optimizer).step.__wrapped__  # type: ignore[attr-defined]
    return lambda: step(optimizer)


def first_after_step(optimizer: torch.optim.Optimizer, hook: Callable[..., None]) -> None:
    """Registers a hook to run before all others that follow a step."""
    hooks: Any = optimizer._optimizer_step_post_hooks
    hooks.move_to_end(optimizer.register_step_post_hook(hook).id, last=False)


@contextmanager
def meta_stepped_as(target: str) -> Iterator[None]:
    """Optimizers choose for meta tensors the kernels that they would choose on the target."""
    module = sys.modules[torch.optim.Optimizer.__module__]

    def with_meta(name: str) -> AbstractContextManager[None]:
        devices = getattr(module, name)()
        return replaced(module, name, lambda: devices + ["meta"] * (target in devices))

    with (
        with_meta("_get_fused_kernels_supported_devices"),
        with_meta("_get_foreach_kernels_supported_devices"),
    ):
        yield


def allocator_settings() -> str:
    """What the caching allocator was last told; nothing where PyTorch cannot say."""
    return str(getattr(torch._C, "_accelerator_getAllocatorSettings", str)())


def set_allocator_settings(settings: str) -> None:
    """Some settings that are not named go back to their defaults."""
    torch._C._accelerator_setAllocatorSettings(settings)


class ScheduledStage:
    """What the schedules of `torch.distributed.pipelining` ask of a stage besides its passes and
    its transfers. This one has no shapes to infer, no buffers to make and no FSDP to drive."""

    submod = None
    p2p_per_edge = False

    def __init__(self, index: int, count: int, group: Any, device: torch.device) -> None:
        self.stage_index, self.num_stages, self.device = index, count, device
        self.is_first, self.is_last = index == 0, index == count - 1
        self._parent_group, self.group_rank, self.group_size = group, group.rank(), group.size()
        self.stage_index_to_group_rank = {stage: stage % group.size() for stage in range(count)}
        self.args_recv_info: dict[int, Any] = {0: ()}
        self.act_send_info: dict[int, Any] = {}

    def _nothing(self, *args: object, **kwargs: object) -> list[Any]:
        return []

    _prepare_forward_infra = _prepare_backward_infra = _get_init_p2p_neighbors_ops = _nothing
    _clear_unlaunched_fwd_recv = _clear_unlaunched_bwd_recv = release_fwd_send_outputs = _nothing
    perform_reduce_grad = start_gradient_reduction = wait_for_gradient_reduction = _nothing
    clear_runtime_states = scale_grads = _nothing


def watch_loaded_state(hook: Callable[[Tensor, str, Tensor], None]) -> None:
    """Has `load_state_dict` show each tensor of state once it is cast."""
    cast = torch.optim.Optimizer._process_value_according_to_param_policy

    def watched(
        parameter: Tensor, value: Tensor, number: int, groups: Any, key: Any = None
    ) -> Tensor:
        value = cast(parameter, value, number, groups, key)
        hook(parameter, key, value)
        return value

    torch.optim.Optimizer._process_value_according_to_param_policy = staticmethod(watched)  # type: ignore[method-assign,assignment]


def live_optimizers() -> list[torch.optim.Optimizer]:
    """Every optimizer in this process, of which PyTorch keeps no list."""
    return [each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)]
