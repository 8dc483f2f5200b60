"""Records the ATen ops that eager PyTorch runs on fake tensors, as calls that change nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshplan.adapters.pytorch import aliases, internals, kernels
from meshplan.adapters.pytorch.aliases import Alias
from meshplan.adapters.pytorch.folding import known_scalar
from meshplan.adapters.pytorch.internals import OpOverload, schema
from meshplan.adapters.pytorch.program import Call, Value, flatten
from meshplan.adapters.pytorch.rewrites import REWRITES
from meshplan.adapters.pytorch.shapes import fake_result
from meshplan.adapters.pytorch.tape import Tape, is_view, try_out
from meshplan.adapters.pytorch.variants import out_of_place
from meshplan.schemas.errors import InputError

aten = torch.ops.aten
_DEVICE = torch.ops.prim.device.default
_BATCH_NORMS = frozenset({"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"})


class Recorder(internals.TorchDispatchMode):
    def __init__(self, device: torch.device, target: str, scope: Callable[[], str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape = Tape()
        self.constants: dict[Value, Tensor] = {}
        self.lasting: dict[Value, Alias] = {}
        """The tensors that outlive the step, so that a change to one must be written back."""
        self._device, self._target, self._scope = device, target, scope
        self._aliases: dict[int, Alias] = {}
        self._by_place: dict[tuple[Any, ...], Alias] = {}
        self._stand_ins: dict[int, Tensor] = {}
        self._held: list[Tensor] = []  # so that no id is used twice

    def given(self, fake: Tensor) -> Value:
        """Introduces a tensor that exists before the step."""
        value = Value.like(fake)
        self.lasting[value] = self.bind(fake, Alias(value))
        return value

    def bind(self, fake: Tensor, alias: Alias) -> Alias:
        self._aliases[id(fake)] = self._by_place[_place(fake)] = alias
        self._held.append(fake)
        return alias

    def read(self, tensor: Tensor) -> Value:
        return aliases.read(self.tape, self._alias(self._fake(tensor)))

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if op is _DEVICE:  # most calls ask only this
            return internals.quick_device(args[0])
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs or {})
        self.tape.scope = self._scope()
        if op is aten.lift_fresh.default:
            return self._literal(args[0])
        named = dict(zip(schema(op).arguments, args, strict=False)) | (kwargs or {})
        fakes = _map_tensors(named, self._fake)
        arguments = _map_tensors(fakes, self.read)
        if op is aten._local_scalar_dense.default:
            known = known_scalar(arguments["self"], self.constants, self.lasting)
            return op(**fakes) if known is None else known
        if torch.Tag.inplace_view in op.tags:
            return self._restride(op, fakes, arguments)
        result = fake_result(op, fakes, self._target)
        if written := _written(op, arguments):
            self._write(op, written, fakes, arguments, result)
        elif is_view(op):
            self._view(op, self._alias(fakes[schema(op).arguments[0]]), arguments, result)
        elif any(isinstance(item, Tensor) for item in flatten(result)):
            values = self._rewrite(op, arguments, result)
            for fake, value in zip(flatten(result), values, strict=True):
                if value is not None:
                    self.bind(fake, Alias(value))
        return result

    def _rewrite(self, op: OpOverload, arguments: dict[str, Any], result: Any) -> Any:
        call = self.tape.record(op, arguments, result)
        if (rewrite := REWRITES.get(schema(op).name)) is not None:
            self.tape.calls.pop()
            if (values := rewrite(self.tape, call)) is not None:
                return values
            self.tape.calls.append(call)
        return call.results

    def _view(self, op: OpOverload, parent: Alias, arguments: dict[str, Any], result: Any) -> None:
        source = parent.value
        if op is aten.as_strided.default:
            stated = arguments.get("storage_offset")
            offset = 0 if stated is None else stated - source.offset
            layout = {"size": arguments["size"], "stride": arguments["stride"], "offset": offset}
            call = self.tape.record(kernels.strided_view, {"source": source} | layout, result)
        else:
            call = self.tape.record(op, arguments, result)
        for index, (fake, value) in enumerate(zip(flatten(result), call.outputs, strict=True)):
            if schema(op).name in ("detach", "alias") or _changes_nothing(call, value):
                self.bind(fake, parent)
            else:
                self.bind(fake, Alias(value, parent, call, index, parent.root.writes))

    def _restride(self, op: OpOverload, fakes: dict[str, Any], arguments: dict[str, Any]) -> Tensor:
        """An op such as `squeeze_`, after which a tensor is a view of what it was."""
        tensor: Tensor = fakes["self"]
        view = out_of_place(op)
        if view is None or not is_view(view):
            raise InputError(f"{op} cannot be captured. Make a new tensor instead.")
        parent = self._alias(tensor)
        op(**fakes)
        self._view(view, parent, arguments, tensor)
        return tensor

    def _write(
        self,
        op: OpOverload,
        written: tuple[str, ...],
        fakes: dict[str, Any],
        arguments: dict[str, Any],
        result: Any,
    ) -> None:
        changed: list[Tensor] = flatten([fakes[name] for name in written])
        values = self._without_writing(op, written, arguments, changed)
        others = [r for r in flatten(result) if not any(r is tensor for tensor in changed)]
        for fake, value in zip(others, values[: -len(changed)], strict=False):
            if value is not None:
                self.bind(fake, Alias(value))
        for fake, value in zip(changed, values[-len(changed) :], strict=True):
            assert value is not None
            alias = self._alias(fake)
            if alias.value.shape == value.shape:
                aliases.write(self.tape, alias, value)
            else:  # an empty tensor, given as out=
                self.bind(fake, Alias(value))

    def _without_writing(
        self,
        op: OpOverload,
        written: tuple[str, ...],
        arguments: dict[str, Any],
        changed: list[Tensor],
    ) -> list[Value | None]:
        """The op's other results, and then the new values of the tensors that it changes."""
        if len(changed) == 1 and isinstance(arguments[written[0]], Value):
            wanted = Value.like(changed[0])
            call = Call(op, arguments, self.tape.phase, self.tape.scope, [wanted])
            rewrite = REWRITES.get(schema(op).name)
            if rewrite and (values := rewrite(self.tape, call)):
                return list(values)
            # Random numbers are drawn in memory order, so only a copy draws the same ones.
            if not call.random and (twin := out_of_place(op)):
                read = {k: v for k, v in arguments.items() if k in schema(twin).arguments}
                result = try_out(twin, read)
                if (result.shape, result.dtype) == (wanted.shape, wanted.dtype):
                    return self.tape.record(twin, read, result).results
        return self.tape.call(kernels.OnCopies(op, written), **arguments).results

    def _alias(self, fake: Tensor) -> Alias:
        alias = self._aliases.get(id(fake)) or self._by_place.get(_place(fake))
        if alias is None:
            raise InputError(
                f"The model uses a tensor of shape {list(fake.shape)} that no recorded op made. "
                "It may be left from an earlier trace: build the model again."
            )
        return alias

    def _fake(self, tensor: Tensor) -> Tensor:
        """A real tensor that is no parameter, buffer or input is a constant of the step."""
        if internals.is_fake(tensor):
            return tensor
        if id(tensor) not in self._stand_ins:
            if tensor.requires_grad and torch.is_grad_enabled():
                raise InputError(_STRAY_PARAMETER.format(list(tensor.shape)))
            layout = Value.like(tensor)
            if tensor.is_meta or self._device.type == "cpu":
                layout.device = self._device
            fake = self._stand_ins[id(tensor)] = layout.blank()
            self.constants[self.given(fake)] = tensor
        return self._stand_ins[id(tensor)]

    def _literal(self, tensor: Tensor) -> Tensor:
        """The result of `torch.tensor(...)`, which is new in each step."""
        if internals.is_fake(tensor):
            return tensor
        fake = Value.like(tensor).blank()
        self.constants[self.bind(fake, Alias(Value.like(fake))).value] = tensor
        return fake


_STRAY_PARAMETER = (
    "The step uses a tensor of shape {} that needs a gradient, but is neither an input nor a "
    "parameter of the model. Register it as an nn.Parameter of the model, or detach it."
)


def _written(op: OpOverload, arguments: dict[str, Any]) -> tuple[str, ...]:
    names = schema(op).written
    if schema(op).name in _BATCH_NORMS and arguments["training"]:
        names = ("running_mean", "running_var")  # their schemas do not say so
    return tuple(name for name in names if arguments.get(name) is not None)


def _changes_nothing(view: Call, value: Value) -> bool:
    source = view.inputs[0]
    if view.kind in ("_conj", "_neg_view") or value.dtype != source.dtype:
        return False
    if view.kind == "strided_view" and view.get("offset"):
        return False
    return (value.shape, value.stride) == (source.shape, source.stride)


def _place(fake: Tensor) -> tuple[Any, ...]:
    """Identifies the copies of a tensor that autograd makes without running an op."""
    return internals.storage_id(fake), fake.storage_offset(), fake.shape, fake.stride(), fake.dtype


def _map_tensors(arguments: dict[str, Any], convert: Callable[[Tensor], Any]) -> dict[str, Any]:
    def visit(given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [visit(item) for item in given]
        return convert(given) if isinstance(given, Tensor) else given

    return {name: visit(given) for name, given in arguments.items()}
