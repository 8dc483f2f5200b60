"""Records the ATen ops that eager PyTorch runs on fake tensors, as calls that change nothing."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from meshplan.adapters.pytorch import internals, kernels, symbols
from meshplan.adapters.pytorch.internals import FakeLayout, OpOverload, schema
from meshplan.adapters.pytorch.program import Kernel, OpCall, SsaValue, flatten, substitute
from meshplan.adapters.pytorch.record import aliases
from meshplan.adapters.pytorch.record.aliases import Alias
from meshplan.adapters.pytorch.record.evaluation import (
    Evaluator,
    StepEvaluator,
    UnknownValueError,
    on_real_tensors,
)
from meshplan.adapters.pytorch.record.rewrites import REWRITES
from meshplan.adapters.pytorch.record.shapes import Answers, fake_result
from meshplan.adapters.pytorch.record.tape import is_view, try_out
from meshplan.adapters.pytorch.variants import out_of_place
from meshplan.schemas.errors import InputError

aten = torch.ops.aten
_DEVICE = torch.ops.prim.device.default
_BATCH_NORMS = frozenset({"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"})


class Recorder(internals.TorchDispatchMode):
    """The dispatch mode of a trace, which writes each ATen op to the tape."""

    def __init__(
        self,
        mode: Any,
        device: torch.device,
        target: str,
        scope: Callable[[], str],
        evaluator: Evaluator,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.mode = mode
        self.evaluator, self.tape = evaluator, evaluator.tape
        evaluator.in_use = lambda: {self.alias(fake).value for fake in self.referenced()}
        self.is_live = isinstance(evaluator, StepEvaluator)
        """Whether this is a real step, and not a trial."""
        self.lasting: dict[SsaValue, Alias] = {}
        """The tensors that outlive the step, so that a change to one must be written back."""
        self.fakes: dict[SsaValue, Tensor] = {}
        """Of the given values."""
        self.assigned: list[Tensor] = []
        """The fakes whose `.data` was replaced."""
        self.tracking: list[Any] = []
        """Each op with what autograd tracked of it. Together they imply the backward pass."""
        self.has_python_backward = False
        """Whether backward runs the user's Python, which no record of forward implies."""
        self._device, self._target, self._scope = device, target, scope
        self._aliases: dict[int, Alias] = {}
        self._by_place: dict[tuple[Any, ...], Alias] = {}
        self._fake_by_id: dict[int, Tensor] = {}
        self._reals: dict[int, Tensor] = {}
        self._held: list[Tensor] = []  # so that no id is used twice
        self._behind: dict[SsaValue, tuple[Tensor, Any]] = {}
        self._draws = 0
        self._answers: Answers | None = None if mode.shape_env is None else {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """PyTorch would wrap each dispatch to keep Dynamo out, which is off already."""
        return False

    def given(self, real: Tensor, fake: Tensor) -> SsaValue:
        """Introduces a tensor that exists before the step."""
        value = SsaValue.like(fake)
        if fake.requires_grad and not real.is_leaf and value.is_dense:
            with internals.real_tensors(), self.mode, torch.enable_grad():
                leaf, fake = fake, fake.clone()  # it may be written to, and a leaf may not
            self._behind[value] = leaf, fake.grad_fn
        self.lasting[value] = self.bind(fake, Alias(value))
        self.evaluator.tensors[value], self.fakes[value] = real, fake
        self.pair(real, fake)
        return value

    def leaf(self, value: SsaValue) -> Tensor:
        """The fake at which the gradient of a given value arrives."""
        return self._behind[value][0] if value in self._behind else self.fakes[value]

    def tracked_writes(self) -> list[SsaValue]:
        """The given values to which something with a gradient was written."""
        nodes = {value: node for value, (_, node) in self._behind.items()}
        return [value for value, fake in self.fakes.items() if fake.grad_fn is not nodes.get(value)]

    def pair(self, real: Tensor, fake: Tensor) -> None:
        self._fake_by_id[id(real)], self._reals[id(fake)] = fake, real

    def knows(self, real: Tensor) -> bool:
        return id(real) in self._fake_by_id

    def fake_of(self, tensor: Tensor) -> Tensor:
        """A real tensor that is no parameter, buffer or input is a further input of the step."""
        if internals.is_fake(tensor) or internals.is_transformed(tensor):
            return tensor
        if id(tensor) not in self._fake_by_id:
            with internals.real_tensors():
                require_dense(tensor)
                layout, is_trained = SsaValue.like(tensor), tensor.requires_grad
                if tensor.is_meta or self._device.type == "cpu":
                    layout.device = self._device
            with internals.functions_unintercepted():
                fake = self.blank(layout)
                self.given(tensor, fake.requires_grad_() if is_trained else fake)
        return self._fake_by_id[id(tensor)]

    def blank(self, layout: SsaValue) -> Tensor:
        where = FakeLayout(layout.shape, layout.stride, 0, layout.dtype, layout.device)
        with internals.functions_unintercepted():
            return internals.new_fake(where, None, self.mode)

    def real(self, tensor: Tensor) -> Tensor | None:
        """The user's own tensor, unless this one was made in the step."""
        return self._reals.get(id(tensor)) if internals.is_fake(tensor) else tensor

    def bind(self, fake: Tensor, alias: Alias) -> Alias:
        if id(fake) not in self._aliases:
            self._held.append(fake)
        self._aliases[id(fake)] = self._by_place[_place(fake)] = alias
        return alias

    def read(self, tensor: Tensor) -> SsaValue:
        return aliases.read(self.tape, self.alias(self.fake_of(tensor)))

    def evaluated(self, tensor: Tensor) -> Tensor:
        with internals.functions_unintercepted():
            return self.evaluator(self.read(tensor))

    def assign(self, fake: Tensor, source: Tensor) -> None:
        """`fake.data = source`, after which the views taken before still show the old data."""
        if id(fake) in self._reals and not any(fake is own for own in self.assigned):
            self.assigned.append(fake)
        alias = self.alias(source)
        fake.data = source
        self.bind(fake, alias)

    def effect(self, kernel: Kernel, arguments: dict[str, Any], results: list[Tensor]) -> None:
        """Records a call that must run once, whether or not its results are read."""
        call = self.tape.record(kernel, arguments, results)
        call.impure = True
        for fake, value in zip(results, call.outputs, strict=True):
            self.bind(fake, Alias(value))

    def referenced(self) -> list[Tensor]:
        """The fakes to which something other than the recorder refers."""
        counts = internals.python_references(self._held)
        own = Counter(map(id, chain(self._fake_by_id.values(), self.fakes.values(), self.assigned)))
        return [fake for fake, n in zip(self._held, counts, strict=True) if n > own[id(fake)]]

    def materialise(self, fakes: list[Tensor], reals: list[Tensor]) -> None:
        """Each fake becomes its real tensor, wherever Python holds it, and the reverse."""
        heirs = {}
        for fake, real in zip(fakes, reals, strict=True):
            internals.exchange(fake, real)
            heirs[id(fake)] = real
            if id(fake) in self._aliases:
                self._aliases[id(real)] = self._aliases.pop(id(fake))
            if id(fake) in self._reals:
                self._reals[id(real)] = self._reals.pop(id(fake))
        self._held = [heirs.get(id(fake), fake) for fake in self._held]
        self.fakes = {value: heirs.get(id(fake), fake) for value, fake in self.fakes.items()}
        self._fake_by_id = {key: heirs.get(id(own), own) for key, own in self._fake_by_id.items()}

    def close(self) -> None:
        """Ends the trace and its programs. They hold real tensors, and many reference cycles."""
        for call in self.tape.calls:
            call.results = []
        self.evaluator.in_use = set
        for table in (self._reals, self.evaluator.tensors, self.evaluator.literals):
            table.clear()
        self.evaluator.release()

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if op is _DEVICE:  # most calls ask only this
            return internals.quick_device(args[0])
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs or {})
        self.tape.scope = self._scope()
        recorded = len(self.tape.calls)
        named = dict(zip(schema(op).arguments, args, strict=False)) | (kwargs or {})
        with internals.functions_unintercepted():
            if op is aten.lift_fresh.default:
                return self._literal(args[0])
            result = self._record(op, substitute(named, self.fake_of, Tensor))
            for call in self.tape.calls[recorded:]:
                if not call.view and call.may_draw:
                    call.draw, self._draws = self._draws, self._draws + 1
                    self.evaluator.drawn(call)
        return result

    def _record(self, op: OpOverload, fakes: dict[str, Any]) -> Any:
        def read(fake: Tensor) -> SsaValue:
            self.tracking.append(fake.requires_grad)
            return self.read(fake)

        self.tracking += op, torch.is_grad_enabled()
        self.has_python_backward |= internals.saves_through_hooks()
        arguments = substitute(fakes, read, Tensor)
        if op is aten._local_scalar_dense.default:
            return self.evaluator.scalar(arguments["self"])
        if torch.Tag.data_dependent_output in op.tags:
            reals = substitute(arguments, self.evaluator)
            with on_real_tensors():
                return op(**reals)
        if torch.Tag.inplace_view in op.tags:
            return self._restride(op, fakes, arguments)
        try:
            if schema(op).name.startswith("_ctc_loss"):
                result = self._ctc(fakes)
            else:
                result = fake_result(op, fakes, self._target, self._answers)
        except internals.DATA_DEPENDENT_SHAPE:
            result = self._of_fixed_size(op, arguments)
        if written := _written(op, arguments):
            self._write(op, written, fakes, arguments, result)
        elif is_view(op):
            self._view(op, self.alias(fakes[schema(op).arguments[0]]), arguments, result)
        elif any(isinstance(item, Tensor) for item in flatten(result)):
            values = self._rewrite(op, arguments, result)
            for fake, value in zip(flatten(result), values, strict=True):
                if value is not None:
                    self.bind(fake, Alias(value))
        elif result is None:  # a check, such as that a matrix could be inverted
            self.effect(op, arguments, [])
        return result

    def _ctc(self, fakes: dict[str, Any]) -> Any:
        """The CTC loss has two columns for each label of its longest target, so that is read."""
        chances, lengths = fakes["log_probs"], fakes["target_lengths"]
        if "grad" in fakes:
            return chances.new_empty(chances.shape)
        if isinstance(lengths, Tensor):
            real = self.evaluated(lengths)
            with on_real_tensors():
                lengths = real.tolist()
        steps, rows, _ = chances.shape
        return chances.new_empty(rows), chances.new_empty(rows, steps, 2 * max(lengths) + 1)

    def _of_fixed_size(self, op: OpOverload, arguments: dict[str, Any]) -> Any:
        """The result of an op whose size depends on values that are the same in every step."""

        def known(name: str, value: SsaValue) -> Tensor:
            if name == "self" and "indices" in arguments:
                with on_real_tensors():
                    return value.blank()
            return self.evaluator.folded(value)

        try:
            reals = {
                name: substitute({name: given}, partial(known, name))[name]
                for name, given in arguments.items()
            }
        except UnknownValueError:
            raise internals.DATA_DEPENDENT_SHAPE(op) from None
        with on_real_tensors():
            result = op(**reals)
            layouts = [SsaValue.like(tensor) for tensor in flatten(result)]
        fakes = tuple(map(self.blank, layouts))
        return fakes[0] if isinstance(result, Tensor) else fakes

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
        if id(fakes.get("source")) == id(
            tensor
        ):  # `p.set_(p)`, with which a parametrization begins
            return tensor
        view = out_of_place(op)
        if view is None or not is_view(view):
            raise InputError(f"{op} cannot be captured. Make a new tensor instead.")
        parent = self.alias(tensor)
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
            alias = self.alias(fake)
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
    ) -> list[SsaValue | None]:
        """The op's other results, and then the new values of the tensors that it changes."""
        if len(changed) == 1 and isinstance(arguments[written[0]], SsaValue):
            wanted = SsaValue.like(changed[0])
            call = OpCall(op, arguments, self.tape.phase, self.tape.scope, [wanted])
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

    def alias(self, fake: Tensor) -> Alias:
        alias = self._aliases.get(id(fake)) or self._by_place.get(_place(fake))
        if alias is None:
            raise InputError(
                f"The model uses a tensor of shape {list(fake.shape)} that no recorded op made. "
                "It may be left from an earlier trace: build the model again."
            )
        return alias

    def _literal(self, tensor: Tensor) -> Tensor:
        """The result of `torch.tensor(...)` or `from_numpy`, which is new in each step."""
        if internals.is_fake(tensor):
            return tensor
        with internals.real_tensors():
            tensor = tensor.clone()  # the array behind it may change before the plan reads it
            layout = SsaValue.like(tensor)
        fake = self.blank(layout)
        self.evaluator.tensors[layout] = self.evaluator.literals[layout] = tensor
        self.bind(fake, Alias(layout))
        return fake


def require_dense(tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise InputError("Sparse and nested tensors cannot be captured. Use dense ones.")


def _written(op: OpOverload, arguments: dict[str, Any]) -> tuple[str, ...]:
    names = schema(op).written
    if schema(op).name in _BATCH_NORMS and arguments["training"]:
        names = ("running_mean", "running_var")  # their schemas do not say so
    return tuple(name for name in names if arguments.get(name) is not None)


def _changes_nothing(view: OpCall, value: SsaValue) -> bool:
    source = view.inputs[0]
    if view.kind in ("_conj", "_neg_view") or value.dtype != source.dtype:
        return False
    if view.kind == "strided_view" and view.get("offset"):
        return False
    return value.rank == source.rank and all(
        map(symbols.are_equal, value.shape + value.stride, source.shape + source.stride)
    )


def _place(fake: Tensor) -> tuple[Any, ...]:
    """Identifies the copies of a tensor that autograd makes without running an op."""
    numbers: tuple[Any, ...] = (fake.storage_offset(), *fake.shape, *fake.stride())
    if internals.is_symbolic(fake):
        numbers = tuple(map(symbols.expression, numbers))
    return internals.storage_id(fake), numbers, fake.dtype
