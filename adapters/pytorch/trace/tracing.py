"""Runs one forward pass on fake tensors, and then any backward pass, and returns a program."""

import gc
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from meshplan.adapters.pytorch import internals, kernels
from meshplan.adapters.pytorch.program import SsaValue, TracedProgram
from meshplan.adapters.pytorch.quantized.layers import named_scales, packed_ids
from meshplan.adapters.pytorch.record import aliases, hooks
from meshplan.adapters.pytorch.record.cuda_choices import cuda_choices
from meshplan.adapters.pytorch.record.evaluation import Evaluator
from meshplan.adapters.pytorch.record.interception import Interception
from meshplan.adapters.pytorch.record.recorder import Recorder, require_dense
from meshplan.adapters.pytorch.record.scopes import Scopes
from meshplan.adapters.pytorch.settings import CaptureSettings
from meshplan.adapters.pytorch.swapping import full_precision_ids
from meshplan.adapters.pytorch.trace.heads import logits_among
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Role

OUTPUT = "output"
"""The root of the paths of what a model returns."""
KEPT = "kept"
"""The root of the paths of the tensors that a model stores, as in an attribute."""


def find_loss(plain: Mapping[str, Tensor]) -> str | None:
    """The path of the loss: a scalar that is the only output, or is called `loss`."""
    for path in (OUTPUT, f"{OUTPUT}.loss"):
        if path in plain and plain[path].dim() == 0 and plain[path].is_floating_point():
            return path
    return None


class Trace:
    """One step's trace: `give` it tensors, run forward, `finish`, and ask for a `program`."""

    def __init__(
        self,
        settings: CaptureSettings,
        device: torch.device,
        evaluator: Evaluator,
        shape_env: Any = None,
    ) -> None:
        internals.check_version()
        self.settings, self.device, self.scopes = settings, device, Scopes()
        mode = internals.fake_mode(shape_env)
        self.recorder = Recorder(mode, device, settings.target, self.scopes.current, evaluator)
        self.tape = self.recorder.tape
        self.outputs: dict[str, Tensor] = {}
        self.loss: str | None = None
        self.starts: frozenset[str] = frozenset()
        """The outputs at which backward is expected to start."""
        self._values: dict[str, SsaValue] = {}
        self._passed: dict[SsaValue, Tensor] = {}
        """The real tensors given to an `autograd.Function`, whose arguments no mode can swap."""
        self.casts: dict[SsaValue, tuple[aliases.Alias, SsaValue]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(internals.collector_paused())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(self.settings.mode == "train"))
            stack.enter_context(internals.compilers_off())
            stack.enter_context(internals.checkpoints_ignored())
            hook = partial(hooks.module_hook, self.recorder)
            stack.enter_context(internals.module_backward_hooks_as(hook))
            if self.device.type != self.settings.target:
                stack.enter_context(cuda_choices())
            stack.enter_context(internals.fake_tensors(self.recorder.mode))
            stack.enter_context(self.recorder)
            stack.enter_context(Interception(self.recorder))
            yield

    def give(
        self, model: nn.Module, inputs: Mapping[str, Tensor], layouts: Mapping[int, SsaValue] = {}
    ) -> None:
        """Makes the fakes, while recording. `layouts` has the symbolic ones, by `id`."""
        resting, computing = self.settings.resting_dtype, self.settings.computing_dtype
        in_full, packed = full_precision_ids(model), packed_ids(model)
        give = partial(self._give, layouts=layouts)
        with internals.functions_unintercepted():
            tensor: Tensor
            for name, tensor in model.named_parameters():
                if nn.parameter.is_lazy(tensor):
                    raise InputError(
                        f"The parameter {name!r} has no shape yet. Run the model once first."
                    )
                if id(tensor) in packed:
                    give(name, "parameter", tensor, None)
                    continue
                keeps_dtype = self.settings.keeps_dtype(tensor) and id(tensor) not in in_full
                value = give(name, "parameter", tensor, None if keeps_dtype else resting)
                if id(tensor) not in in_full:
                    with self.scopes.inside(name.rpartition(".")[0]):
                        self._cast(value, computing)
            for name, tensor in (*model.named_buffers(), *named_scales(model)):
                give(name, "buffer", tensor, resting if id(tensor) in in_full else None)
            for path, tensor in inputs.items():
                self._cast(give(path, "input", tensor, None), computing)

    def uncast(self, tensor: Tensor) -> Tensor:
        """The fake of an input in its own dtype, which is how the loss gets it."""
        tensors = self.recorder.evaluator.tensors
        return next(self.recorder.fakes[v] for v, real in tensors.items() if real is tensor)

    def stored(self, returned: Iterable[Tensor]) -> list[Tensor]:
        """The fakes that the model has stored somewhere, once it has returned."""
        known = set(map(id, returned))
        if all(id(fake) in known for fake in self.recorder.referenced()):
            return []
        gc.collect(0)
        return [fake for fake in self.recorder.referenced() if id(fake) not in known]

    def finish(self, outputs: Mapping[str, Tensor], plain: Collection[str]) -> None:
        """Ends forward, while recording. `plain` are the outputs that lie in no other object."""
        if not outputs:
            raise InputError("The model returned no tensor. Return its loss or its outputs.")
        with internals.functions_unintercepted():
            self.outputs = {path: self.recorder.fake_of(own) for path, own in outputs.items()}
            self.loss = find_loss({path: self.outputs[path] for path in plain})
            if self.settings.loss_fn is not None and self.loss is None:
                raise InputError(
                    "loss_fn must return a scalar tensor. End it with .mean() or .sum()."
                )
            self.tape.scope = ""
            for value, (alias, cast) in self.casts.items():
                if alias.value is not cast:  # the model wrote to its parameter or input
                    aliases.write(self.tape, self.recorder.lasting[value], alias.value)
            for path, fake in self.outputs.items():
                value = self.recorder.read(fake)  # it is made by the step, even if it was given
                self._values[path] = value if value.base.maker else self.tape.copy(value, value)
            # Tensors inside returned objects, such as a key-value cache, are not trained through.
            starts = [self.loss] if self.loss else plain or list(outputs)
            is_scalar = (self.outputs[p].requires_grad and not self._values[p].rank for p in starts)
            if not (self.loss or self.settings.exact) and any(is_scalar):  # as in (logits, loss)
                logits = logits_among(self._values, self.tape.calls)
                starts = [path for path in starts if path not in logits]
            starts = [*starts, *(path for path in outputs if path.startswith(KEPT))]
            self.starts = frozenset(path for path in starts if self.outputs[path].requires_grad)
        self.tape.phase = "backward"

    def forward_program(self) -> TracedProgram:
        """The forward pass alone."""
        recorder = self.recorder
        with internals.functions_unintercepted():
            trainable = {path: own for path, own in self.outputs.items() if own.requires_grad}
            leaves, interior = self._reached(trainable)
        return TracedProgram(
            calls=[call for call in self.tape.calls if call.phase == "forward"],
            device=self.device,
            given=list(recorder.evaluator.tensors),
            outputs=dict(self._values),
            loss=self.loss,
            differentiable=frozenset(trainable),
            interior=interior,
            leaves=leaves,
            incoming={},
            gradients={},
            changed={v: a.value for v, a in recorder.lasting.items() if a.value is not v},
            exact=self.settings.exact,
        )

    def program(self, starts: Collection[str] = ()) -> TracedProgram:
        """With backward from the expected outputs and from these. It must be recording."""
        forward, earlier = self.forward_program(), len(self.tape.calls)
        starts = forward.differentiable & {*self.starts, *starts}
        with internals.functions_unintercepted():
            ordered = [path for path in self.outputs if path in starts]
            incoming, gradients = self._backward(ordered, forward.leaves)
        # An earlier backward pass may have taken views that this one reads.
        calls = [
            call
            for number, call in enumerate(self.tape.calls)
            if number >= earlier or call.phase == "forward" or call.view
        ]
        if len(forward.given) < len(self.recorder.evaluator.tensors):
            forward = self.forward_program()
        return replace(forward, calls=_runnable(calls), incoming=incoming, gradients=gradients)

    def _give(
        self,
        name: str,
        role: Role,
        tensor: Tensor,
        dtype: torch.dtype | None,
        layouts: Mapping[int, SsaValue],
    ) -> SsaValue:
        require_dense(tensor)
        layout = layouts.get(id(tensor)) or SsaValue.like(tensor)
        if not (role == "input" and layout.device.type == "cpu"):
            layout.device = self.device
        if dtype is not None and layout.dtype.is_floating_point:
            layout.dtype = dtype
        fake = self.recorder.blank(layout)
        fake.requires_grad_(tensor.requires_grad and self.settings.mode == "train")
        value = self.recorder.given(tensor, fake)
        value.name, value.role = name, role
        return value

    def _cast(self, value: SsaValue, dtype: torch.dtype | None) -> None:
        if dtype is not None and value.dtype.is_floating_point and value.dtype != dtype:
            recorder = self.recorder
            cast = recorder.fakes[value].to(dtype)
            recorder.pair(recorder.evaluator.tensors[value], cast)
            self.casts[value] = (recorder.alias(cast), recorder.read(cast))

    def _reached(self, outputs: Mapping[str, Tensor]) -> tuple[list[SsaValue], frozenset[str]]:
        """The given values that lie before some output, and the outputs that lie before another."""
        recorder, reals = self.recorder, self.recorder.evaluator.tensors
        nodes = {path: get_gradient_edge(fake).node for path, fake in outputs.items()}
        earlier = {real.grad_fn for real in reals.values()}
        before: set[Any] = set()
        waiting = list(nodes.values())
        while waiting:
            for node, _ in waiting.pop().next_functions:
                if node is not None and node not in before:
                    before.add(node)
                    waiting += [] if node in earlier else [node]
        met = {*before, *nodes.values()}
        recorder.has_python_backward |= any(isinstance(n, BackwardCFunction) for n in met - earlier)
        ends = {id(getattr(node, "variable", node)) for node in met}
        self._passed = {v: own for v, own in reals.items() if id(own.grad_fn or own) in ends}
        leaves = [v for v in recorder.fakes if id(recorder.leaf(v)) in ends or v in self._passed]
        return leaves, frozenset(path for path, node in nodes.items() if node in before)

    def _backward(
        self, starts: list[str], leaves: list[SsaValue]
    ) -> tuple[dict[str, SsaValue], dict[SsaValue, SsaValue]]:
        if not starts or not leaves:
            return {}, {}
        self.tape.scope = ""
        seeds = {p: torch.empty_like(self.outputs[p], requires_grad=False) for p in starts}
        for seed in seeds.values():
            self.recorder.effect(kernels.incoming_gradient, {}, [seed])
        incoming = {path: self.recorder.read(seed) for path, seed in seeds.items()}
        ends = [*((leaf, self.recorder.leaf(leaf)) for leaf in leaves), *self._passed.items()]
        with (
            torch.autocast(self.device.type, enabled=False),
            internals.hooks_removed(self._passed.values()),
        ):
            found = torch.autograd.grad(
                [self.outputs[path] for path in starts],
                [tensor for _, tensor in ends],
                list(seeds.values()),
                retain_graph=True,
                allow_unused=True,
            )
        sums: dict[SsaValue, Tensor] = {}
        for (leaf, _), own in zip(ends, found, strict=True):
            if own is not None:
                sums[leaf] = sums[leaf] + own if leaf in sums else own
        gradients = {leaf: self.recorder.read(sums[leaf]) for leaf in leaves if leaf in sums}
        read = {value.base for call in self.tape.calls if not call.view for value in call.inputs}
        return incoming, self._owning_their_memory(gradients, taken={*incoming.values(), *read})

    def _owning_their_memory(
        self, gradients: dict[SsaValue, SsaValue], taken: set[SsaValue]
    ) -> dict[SsaValue, SsaValue]:
        """Each gradient becomes a `.grad`, which lies like its parameter and is the user's own."""
        for leaf, gradient in gradients.items():
            base = gradient.base
            is_own = base.maker and base.maker.phase == "backward" and base not in taken
            if not (is_own and gradient.lies_like(leaf) and base.size_bytes == leaf.size_bytes):
                self.tape.scope = gradient.maker.scope if gradient.maker else ""
                gradients[leaf] = self.tape.copy(gradient, leaf)
            taken.add(gradients[leaf].base)
        return gradients


def _runnable(calls: list[Any]) -> list[Any]:
    """Leaves out the views of values that only an earlier backward pass made."""
    kept: dict[Any, None] = {}
    for call in calls:
        if not call.view or (maker := call.inputs[0].maker) is None or maker in kept:
            kept[call] = None
    return list(kept)
