"""Runs an executable under autograd, as a chain of nodes with one link per group of gradients.

    outputs <- head <- link <- link <- ...
                        |       |
                   parameters  parameters

Autograd takes each gradient as soon as its link has made it, so accumulation needs no second copy
of all gradients, and hooks and `torch.autograd.grad` work as they do on any graph.

A pass can drop what it keeps and run forward again, with the same draws and without its writes. So
backward can follow another plan than forward did, or run twice.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.program import UnmadeLogits
from meshplan.adapters.pytorch.symbols import Numbers
from meshplan.runtime.calls.logits import lazy_logits, made, unchanged
from meshplan.runtime.calls.traced import Traced
from meshplan.runtime.lowering.executable import Executable
from meshplan.runtime.lowering.frame import Frame
from meshplan.schemas.errors import InputError


class PassOwner(Protocol):
    """What keeps the passes of a model within its budget."""

    def for_backward(self, own: "Pass", starts: set[str]) -> Executable: ...

    def placed(self, executable: Executable, given: list[Tensor | None]) -> list[Tensor | None]: ...


@runtime_checkable
class ShardsLogits(Protocol):
    """An executable that delivers the operands of unmade logits in shards."""

    def lazy_logits(
        self, unmade: UnmadeLogits, shards: Callable[[], Mapping[str, Tensor]], numbers: Numbers
    ) -> Tensor: ...


class Pass:
    """One forward pass and its backward, with the tensors that it keeps in between."""

    def __init__(self, host: PassOwner, traced: Traced, executable: Executable) -> None:
        self.executable = executable
        self.traced: Traced | None = traced
        """None once backward cannot run again."""
        self.backward_id: int | None = None
        """Of the last call of `backward` that reached it."""
        self._host = host
        self._frame = Frame(traced.draws)
        self._steps: Iterator[None] | None = None
        self._given: list[Any] = []
        self._versions: list[int] = []
        self._snapshots: dict[int, Tensor] = {}
        self._watched: dict[str, tuple[Tensor, int]] = {}
        self._interior: dict[str, Callable[[], Tensor | None]] = {}
        self._made = 0
        program = executable.program
        operands = {path for own in program.unmade.values() for path in own.operands.values()}
        self.paths = [path for path in (*program.outputs, *program.unmade) if path not in operands]
        """Of the outputs that the loop gets."""

    @property
    def keeps_tensors(self) -> bool:
        return self._steps is not None

    @property
    def held_bytes(self) -> int:
        footprint = self.executable.footprint
        if self.keeps_tensors:
            return footprint.kept_bytes
        return footprint.input_bytes + footprint.output_bytes

    def run(self) -> dict[str, Tensor]:
        """Runs forward, and returns the outputs by path, ready for `.backward()`."""
        assert self.traced is not None
        executable, token = self.executable, None
        given = self._host.placed(executable, self.traced.given)
        self._given = [own if own is None else made(own) for own in executable.local(given)]
        carried = {
            place: _Carried.apply(self, place, tensor)  # type: ignore[no-untyped-call]
            for place in executable.carried
            if (tensor := given[place]) is not None and not tensor.is_leaf
        }
        for planned in reversed(executable.groups):
            if group := [place for place in planned if place not in carried]:
                token = _Link.apply(self, group, token, *[given[place] for place in group])  # type: ignore[no-untyped-call]
        tensors = self.forward() if token is None else _Head.apply(self, token)  # type: ignore[no-untyped-call]
        if token is None:
            self.finish()
        outputs = dict(zip(self.paths, tensors, strict=True))
        for place, own in carried.items():
            for path in executable.program.differentiable - executable.carried[place]:
                outputs[path] = _Joined.apply(outputs[path], own)  # type: ignore[no-untyped-call]
        return outputs

    def watch(self, outputs: dict[str, Tensor]) -> None:
        """Is told the tensors that the loop gets."""
        interior = self.executable.program.interior
        self._interior = {path: weakref.ref(outputs[path]) for path in interior}

    def token(self) -> Tensor:
        """What joins two nodes. Its device tells autograd on which thread and stream to run."""
        return torch.empty(0, device=self.executable.device)

    def forward(self) -> tuple[Tensor, ...]:
        executable, given = self.executable, self._given
        delivered = self._forward(given)
        if executable.written and executable.is_plain:
            torch.autograd.graph.increment_version([given[place] for place in executable.written])
        self._versions = [0 if own is None else internals.version(own) for own in given]
        self._snapshots = {place: delivered[name] for place, name in executable.snapshots.items()}
        # Autograd gets aliases: its own objects in the frame would be a reference cycle.
        outputs = {v.name: delivered[v.name].detach() for v in executable.program.outputs.values()}
        self._watched = {
            name: (outputs[name], internals.version(outputs[name]))
            for name in executable.watched_outputs
            if name in outputs
        }
        found = {path: outputs[v.name].detach() for path, v in executable.program.outputs.items()}
        found |= {path: self._lazy(own, found) for path, own in executable.program.unmade.items()}
        return tuple(found[path] for path in self.paths)

    def evict(self) -> None:
        """Frees what forward kept. Backward will run it again."""
        self._steps, self._watched = None, {}

    def receive(self, gradients: tuple[Tensor | None, ...]) -> None:
        pairs = zip(self.paths, gradients, strict=True)
        received = {path: gradient for path, gradient in pairs if gradient is not None}
        self._check_backward()
        executable = self._host.for_backward(self, set(received))
        self.backward_id, self._made = internals.backward_id(), 0
        if self.keeps_tensors:
            self._check_unchanged(executable.watched)
        else:
            self._repeat_forward(executable)
        frame, incoming = self._frame, executable.program.incoming
        frame.incoming = {incoming[path].name: own for path, own in received.items()}
        frame.received = sum(1 << place for place, path in enumerate(incoming) if path in received)
        internals.after_backward(self.evict if internals.backward_retains_graph() else self.finish)

    def backward(self, group: list[int], is_last: bool) -> list[Tensor | None]:
        executable, frame = self.executable, self._frame
        wanted = max([executable.order.get(place, 0) for place in group])
        if self.keeps_tensors:
            self._advance(len(executable.order) + 1 if is_last else wanted)
        gradients = []
        for place in group:
            # On several ranks there is none if it is held back.
            gradient = frame.delivered.pop(executable.gradients.get(place, ""), None)
            sources = executable.sources.get(place, 0)
            is_unused = sources and not sources & frame.received
            # Autograd copies a gradient that anything else refers to, so it gets an alias.
            gradients.append(None if is_unused or gradient is None else gradient.detach())
        if is_last:
            self.evict()
        return gradients

    def finish(self) -> None:
        self.evict()
        self.traced, self._given, self._snapshots, self._frame = None, [], {}, Frame({})

    def _lazy(self, unmade: UnmadeLogits, outputs: dict[str, Tensor]) -> Tensor:
        assert self.traced is not None
        executable, numbers = self.executable, self.traced.numbers
        bases = {executable.program.outputs[path].base for path in unmade.operands.values()}
        given = zip(executable.program.given, self.traced.given, strict=True)
        frozen = {value.name: own for value, own in given if value in bases and own is not None}
        operands = unchanged({name: outputs[p] for name, p in unmade.operands.items()}, frozen)
        if isinstance(executable, ShardsLogits):
            return executable.lazy_logits(unmade, operands, numbers)
        return lazy_logits(unmade, operands, numbers, executable.device)

    def _forward(self, given: list[Any]) -> dict[str, Tensor]:
        assert self.traced is not None
        self._steps, self._made = self.executable.start(given, self.traced.numbers, self._frame), -1
        self._advance(0)
        delivered, self._frame.delivered = self._frame.delivered, {}
        return delivered

    def _repeat_forward(self, executable: Executable) -> None:
        assert self.traced is not None
        places = range(len(self._given))
        self._check_unchanged([p for p in places if p not in self.executable.written])
        first = dict(enumerate(self._given)) if not executable.plan.request.mesh else {}
        given = [(first | self._snapshots).get(p, own) for p, own in enumerate(self.traced.given)]
        self.executable, self._frame = executable, Frame(self._frame.draws, writes=False)
        self._forward(executable.local(self._host.placed(executable, given)))

    def _advance(self, gradients: int) -> None:
        """Runs the code until it has made so many gradients."""
        kind = self.executable.device.type
        if torch.is_grad_enabled() or torch.is_autocast_enabled(kind):
            # Autocast's casts were captured as ops, so it must not add more.
            with torch.no_grad(), torch.autocast(kind, enabled=False):
                return self._advance(gradients)
        assert self._steps is not None
        with internals.below_autograd(self.executable.is_plain):
            while self._made < gradients:
                next(self._steps, None)
                self._made += 1
        return None

    def _check_backward(self) -> None:
        if self.traced is None:
            raise InputError(
                "A step frees its tensors as backward runs, so backward cannot run twice. Add the "
                "losses up and call backward once, or pass retain_graph=True to the first call."
            )
        if torch.is_grad_enabled():
            raise InputError(
                "A planned step has no second derivative. Drop create_graph=True, or compute that "
                "term within the model's forward or loss_fn."
            )
        for path, reference in self._interior.items():
            output = reference()
            if output is not None and (output.retains_grad or internals.tensor_hooks(output)):
                raise InputError(
                    f"The gradient of {path} flows within the plan, where a hook or retain_grad() "
                    "that is added after the forward pass cannot see it. Add it in forward, or in "
                    "a forward hook."
                )

    def _check_unchanged(self, places: list[int]) -> None:
        given, names = self._given, self.executable.program.given
        changed = [
            names[place].name
            for place in places
            if given[place] is not None and internals.version(given[place]) != self._versions[place]
        ]
        changed += [n for n, (own, v) in self._watched.items() if internals.version(own) != v]
        if changed:
            raise InputError(
                f"{changed[0]!r} was changed in place after the forward pass, and backward needs "
                "it. Change a clone, or do so afterwards."
            )


class _Head(torch.autograd.Function):
    """Only hands the gradients on, as autograd holds a node's arguments until it returns."""

    @staticmethod
    def forward(ctx: Any, own: Pass, token: Tensor) -> tuple[Tensor, ...]:
        ctx.state = own
        ctx.set_materialize_grads(False)
        outputs, program = own.forward(), own.executable.program
        pairs = zip(own.paths, outputs, strict=True)
        ctx.mark_non_differentiable(*(t for p, t in pairs if p not in program.differentiable))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, Tensor]:
        ctx.state.receive(gradients)
        return None, ctx.state.token()


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Pass, group: list[int], token: Tensor | None, *_: Tensor) -> Tensor:
        ctx.state, ctx.group, ctx.is_last = own, group, token is None
        return own.token()

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.state.backward(ctx.group, ctx.is_last)
        return None, None, None if ctx.is_last else token, *gradients


class _Carried(torch.autograd.Function):
    """The link of a tensor from an earlier step, such as a running total of losses.

    Only the outputs that use it lead here, since its own graph may have been freed. It is made
    before the other nodes, so autograd runs it after them.
    """

    @staticmethod
    def forward(ctx: Any, own: Pass, place: int, _: Tensor) -> Tensor:
        ctx.state, ctx.place = own, place
        return own.token()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.state.backward_id != internals.backward_id():
            raise InputError(
                "A gradient is asked for through a tensor that the model kept from an earlier "
                "step, but for none of the model's parameters. Add one to the inputs."
            )
        return None, None, *ctx.state.backward([ctx.place], False)


class _Joined(torch.autograd.Function):
    """An output that also leads to a token."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, token: Tensor) -> Tensor:
        ctx.token = token.detach()
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, ctx.token
