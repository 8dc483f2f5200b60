"""Runs one forward and backward pass on fake tensors, and returns it as a program."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from meshplan.adapters.pytorch import aliases, huggingface, internals, kernels, structure
from meshplan.adapters.pytorch.aliases import Alias
from meshplan.adapters.pytorch.cuda_choices import cuda_choices
from meshplan.adapters.pytorch.experts import routed_experts
from meshplan.adapters.pytorch.failures import explained
from meshplan.adapters.pytorch.folding import known_tensor
from meshplan.adapters.pytorch.invocation import Invocation
from meshplan.adapters.pytorch.ordering import arrange, with_write_backs
from meshplan.adapters.pytorch.program import Program, Value
from meshplan.adapters.pytorch.recorder import Recorder
from meshplan.adapters.pytorch.recurrent import recurrent_layers_as_cells
from meshplan.adapters.pytorch.scopes import Scopes
from meshplan.adapters.pytorch.settings import Settings, device_of
from meshplan.adapters.pytorch.stand_ins import full_precision_ids, standing_in
from meshplan.schemas.errors import InputError

OUTPUT = "output"
"""The root of the paths of what a model returns."""
_RESTING_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "bf16-mixed": torch.float32}


def trace(
    model: nn.Module, forward: Callable[..., Any], invocation: Invocation, settings: Settings
) -> Program:
    internals.check_version()
    device = device_of(model, *invocation.tensors().values())
    if device.type != settings.target or settings.portable:
        device = torch.device("cpu")
    with ExitStack() as stack:
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(settings.mode == "train"))
        stack.enter_context(internals.checkpoints_ignored())
        stack.enter_context(recurrent_layers_as_cells(model))
        if device.type != settings.target:
            stack.enter_context(cuda_choices())
        if settings.routes_experts:
            stack.enter_context(routed_experts())
        if settings.loss_only:
            stack.enter_context(huggingface.without_cache(model))
        stack.enter_context(internals.fake_tensors())
        stack.enter_context(explained())
        return _Tracer(model, invocation, settings, device).run(forward)


def find_loss(returned: Any) -> str | None:
    """The path of the loss: a scalar that is the only output, or is called `loss`."""
    tensors = structure.tensors_in(returned, OUTPUT, into_objects=False)
    for path in (OUTPUT, f"{OUTPUT}.loss"):
        if path in tensors and tensors[path].dim() == 0 and tensors[path].is_floating_point():
            return path
    return None


class _Tracer:
    def __init__(
        self, model: nn.Module, invocation: Invocation, settings: Settings, device: torch.device
    ) -> None:
        self.model, self.invocation, self.settings, self.device = (
            model,
            invocation,
            settings,
            device,
        )
        self.scopes = Scopes()
        self.recorder = Recorder(device, settings.target, self.scopes.current)
        self.tape = self.recorder.tape
        self.norm_ids = full_precision_ids(model)
        self.filled_arguments: tuple[str, ...] = ()
        self.values: dict[Tensor, Value] = {}
        self.parameters = {n: self._parameter(n, t) for n, t in model.named_parameters()}
        self.buffers = {name: self._buffer(tensor) for name, tensor in model.named_buffers()}
        self.inputs = {path: self._input(tensor) for path, tensor in invocation.tensors().items()}

    def run(self, forward: Callable[..., Any]) -> Program:
        with self.recorder:
            stand_ins = self._stand_ins()
        with standing_in(self.model, stand_ins), self.scopes.following(self.model):
            returned = self._forward(forward)
            self._note_replaced_buffers()
            fakes = structure.tensors_in(returned, OUTPUT)
            if not fakes:
                raise InputError("The model returned no tensor. Return its loss or its outputs.")
            outputs = self._outputs(fakes)
            incoming, gradients = self._backward(returned, fakes)
        changed = {v: a.value for v, a in self.recorder.lasting.items() if a.value is not v}
        calls = with_write_backs(self.tape.calls, changed)
        calls = arrange(calls, list(outputs.values()), list(gradients.values()))
        read = {value for call in calls for value in call.inputs}
        return Program(
            calls=calls,
            device=self.device,
            inputs=self._values_of(self.inputs),
            parameters=self._values_of(self.parameters),
            buffers=self._values_of(self.buffers),
            constants={v: t for v, t in self.recorder.constants.items() if v in read},
            outputs=outputs,
            differentiable=frozenset(path for path, fake in fakes.items() if fake.requires_grad),
            incoming=incoming,
            gradients=gradients,
            returned=returned,
            filled_arguments=self.filled_arguments,
        )

    def _values_of(self, fakes: Mapping[str, Tensor]) -> dict[str, Value]:
        return {name: self.values[fake] for name, fake in fakes.items()}

    def _fake(self, tensor: Tensor, dtype: torch.dtype | None, is_input: bool = False) -> Tensor:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise InputError("Sparse and nested tensors cannot be captured. Use dense ones.")
        layout = Value.like(tensor)
        if not (is_input and tensor.device.type == "cpu"):
            layout.device = self.device
        if dtype is not None and tensor.is_floating_point():
            layout.dtype = dtype
        fake = layout.blank()
        if is_input and not layout.is_dense:  # the runtime packs such an input
            fake = fake.contiguous()
        fake.requires_grad_(tensor.requires_grad and self.settings.mode == "train")
        if isinstance(tensor, nn.Parameter):
            fake = nn.Parameter(fake, fake.requires_grad)
        self.values[fake] = self.recorder.given(fake)
        return fake

    def _parameter(self, name: str, tensor: Tensor) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            raise InputError(f"The parameter {name!r} has no shape yet. Run the model once first.")
        fake = self._fake(tensor, _RESTING_DTYPES.get(self.settings.precision or ""))
        self.values[fake].role = "parameter"
        return fake

    def _buffer(self, tensor: Tensor) -> Tensor:
        precision = self.settings.precision if id(tensor) in self.norm_ids else None
        return self._fake(tensor, _RESTING_DTYPES.get(precision or ""))

    def _input(self, tensor: Tensor) -> Tensor:
        return self._fake(tensor, None, is_input=True)

    def _stand_ins(self) -> dict[int, Tensor]:
        stand_ins = {id(t): self.buffers[name] for name, t in self.model.named_buffers()}
        for name, tensor in self.model.named_parameters():
            fake = self.parameters[name]
            is_cast = self.settings.precision == "bf16-mixed" and id(tensor) not in self.norm_ids
            with self.scopes.inside(name.rpartition(".")[0]):
                stand_ins[id(tensor)] = self._cast(fake) if is_cast else fake
        return stand_ins

    def _cast(self, fake: Tensor) -> Tensor:
        precision = self.settings.precision
        if precision is None or not fake.is_floating_point():
            return fake
        return fake.to(torch.float32 if precision == "fp32" else torch.bfloat16)

    def _forward(self, forward: Callable[..., Any]) -> Any:
        def known(fake: Tensor) -> Tensor | None:
            recorder = self.recorder
            return known_tensor(recorder.read(fake), recorder.constants, recorder.lasting)

        with huggingface.unpacked_positions(known), self.recorder:
            # Nothing is shared, or the model might leave fake tensors in the user's objects.
            for_model = self.invocation.on(lambda p, _: self._cast(self.inputs[p]), share=False)
            for_loss = self.invocation.on(lambda p, _: self.inputs[p])
            given = set(for_model.tensors().values())
            returned = for_loss.call_loss(self.settings.loss_fn, for_model.call_model(forward))
        stored = (path for path, tensor in for_model.tensors().items() if tensor not in given)
        self.filled_arguments = tuple(dict.fromkeys(path.partition(".")[0] for path in stored))
        loss = find_loss(returned)
        if self.settings.loss_fn is not None and loss is None:
            raise InputError("loss_fn must return a scalar tensor. End it with .mean() or .sum().")
        if self.settings.loss_only and loss is not None:
            return structure.replace_tensors(
                returned, OUTPUT, lambda p, t: t if p == loss else None
            )
        return returned

    def _note_replaced_buffers(self) -> None:
        """Treats `self.average = ...` as a write to that buffer."""
        for name, tensor in self.model.named_buffers():
            fake = self.buffers.get(name)
            if fake is None or tensor is fake:
                continue
            if (tensor.shape, tensor.dtype) != (fake.shape, fake.dtype):
                raise InputError(
                    f"The model replaces its buffer {name!r} with one of another shape or dtype. "
                    "Run the model once first, so that the buffer has its final form."
                )
            alias = self.recorder.lasting[self.values[fake]]
            aliases.write(self.tape, alias, self.recorder.read(tensor))

    def _outputs(self, fakes: Mapping[str, Tensor]) -> dict[str, Value]:
        """Each output is made by the step, even if the model returns what it was given."""
        values = {path: self.recorder.read(fake) for path, fake in fakes.items()}
        return {p: v if v.base.maker else self.tape.copy(v, v) for p, v in values.items()}

    def _backward(
        self, returned: Any, fakes: Mapping[str, Tensor]
    ) -> tuple[dict[str, Value], dict[Value, Value]]:
        if self.settings.mode == "infer":
            return {}, {}
        loss = find_loss(returned)
        # Tensors inside other objects, such as a key-value cache, are not trained through.
        plain = structure.tensors_in(returned, OUTPUT, into_objects=False) or fakes
        starts = [path for path in ([loss] if loss else plain) if fakes[path].requires_grad]
        leaves = [t for t in (*self.parameters.values(), *self.inputs.values()) if t.requires_grad]
        if not starts or not leaves:
            raise InputError(
                "No output of the model depends on a parameter that needs a gradient. "
                "Unfreeze a parameter, or capture with mode='infer'."
            )
        self.tape.phase, self.tape.scope = "backward", ""
        seeds = {path: self._incoming(fakes[path]) for path in starts}
        incoming = {path: self.recorder.read(seed) for path, seed in seeds.items()}
        with torch.autocast(self.device.type, enabled=False), self.recorder:
            found = torch.autograd.grad(
                [fakes[path] for path in starts], leaves, list(seeds.values()), allow_unused=True
            )
        pairs = zip(leaves, found, strict=True)
        gradients = {self.values[t]: self.recorder.read(g) for t, g in pairs if g is not None}
        read = {value.base for call in self.tape.calls if not call.view for value in call.inputs}
        return incoming, self._owning_their_memory(gradients, taken={*incoming.values(), *read})

    def _incoming(self, output: Tensor) -> Tensor:
        seed = torch.empty_like(output, requires_grad=False)
        call = self.tape.record(kernels.incoming_gradient, {}, seed)
        call.impure = True
        self.recorder.bind(seed, Alias(call.outputs[0]))
        return seed

    def _owning_their_memory(
        self, gradients: dict[Value, Value], taken: set[Value]
    ) -> dict[Value, Value]:
        """Each gradient becomes a `.grad`, which lies like its parameter and is the user's own."""
        for leaf, gradient in gradients.items():
            base = gradient.base
            is_own = base.maker and base.maker.phase == "backward" and base not in taken
            if not (is_own and gradient.lies_like(leaf) and base.size_bytes == leaf.size_bytes):
                self.tape.scope = gradient.maker.scope if gradient.maker else ""
                gradients[leaf] = self.tape.copy(gradient, leaf)
            taken.add(gradients[leaf].base)
        return gradients
