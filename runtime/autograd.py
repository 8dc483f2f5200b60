"""Runs an executable under autograd, as a chain of nodes with one link per gradient.

    outputs <- head <- link <- link <- ...
                        |       |
                    parameter  parameter

Autograd takes each gradient as soon as its link has made it, so accumulation needs no second copy
of all gradients, and hooks and `torch.autograd.grad` work as they do on any graph.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from meshplan.adapters.pytorch import internals, structure
from meshplan.adapters.pytorch.program import Value
from meshplan.adapters.pytorch.tracing import OUTPUT
from meshplan.runtime.executable import Executable, Segment
from meshplan.schemas.errors import InputError


def run_pass(executable: Executable, given: Mapping[Value, Tensor]) -> Any:
    """Runs forward, and returns what the model would, ready for `.backward()`."""
    state = _Pass(executable, given)
    token = None
    for segment in reversed(executable.backward):
        assert segment.leaf is not None
        token = _Link.apply(state, segment, given[segment.leaf], token)  # type: ignore[no-untyped-call]
    outputs = state.forward() if token is None else _Head.apply(state, token)  # type: ignore[no-untyped-call]
    by_path = dict(zip(executable.program.outputs, outputs, strict=True))
    return structure.replace_tensors(executable.program.returned, OUTPUT, lambda p, _: by_path[p])


class _Pass:
    def __init__(self, executable: Executable, given: Mapping[Value, Tensor]) -> None:
        self.executable, self.program = executable, executable.program
        self.frame = executable.frame(given)
        self._versions: dict[int, int] = {}
        self._received: set[str] | None = None

    def token(self) -> Tensor:
        """What joins two nodes. Its device tells autograd on which thread and stream to run."""
        return torch.empty(0, device=self.executable.device)

    def forward(self) -> tuple[Tensor, ...]:
        frame = self.frame
        self.executable.run(self.executable.forward, frame)
        self._versions = {v: internals.version(frame.values[v]) for v in self.executable.watched}
        # Autograd gets aliases: its own objects in the frame would be a reference cycle.
        return tuple(
            frame.delivered[value.name].detach() for value in self.program.outputs.values()
        )

    def receive(self, gradients: tuple[Tensor | None, ...]) -> None:
        pairs = zip(self.program.outputs, gradients, strict=True)
        received = {path: gradient for path, gradient in pairs if gradient is not None}
        self._check_backward(set(received))
        self._received = set(received)
        self.frame.incoming = {self.program.incoming[p].name: g for p, g in received.items()}

    def backward(self, segment: Segment) -> Tensor | None:
        self.executable.run(segment.instructions, self.frame)
        gradient = self.frame.delivered.pop(segment.gradient, None)  # None if it is held back
        if segment is self.executable.backward[-1]:
            self.frame.clear()
        is_unused = segment.outputs and segment.outputs.isdisjoint(self._received or ())
        # Autograd copies a gradient that anything else refers to, so it gets an alias.
        return None if is_unused or gradient is None else gradient.detach()

    def _check_backward(self, paths: set[str]) -> None:
        if self._received is not None:
            raise InputError(
                "A planned step frees its tensors as backward runs, so backward cannot run twice. "
                "Add the losses up and call backward once, or run the forward pass again."
            )
        if torch.is_grad_enabled():
            raise InputError(
                "A planned step has no second derivative. Drop create_graph=True, or compute that "
                "term on the model that was passed to meshplan."
            )
        if unplanned := paths - self.program.incoming.keys():
            raise InputError(
                f"A gradient came back through {min(unplanned)}, but the plan starts its backward "
                f"pass at {', '.join(self.program.incoming)}. Give your whole loss as loss_fn=."
            )
        for value, version in self._versions.items():
            if internals.version(self.frame.values[value]) != version:
                raise InputError(
                    f"{self.executable.plan.values[value].tensor!r} was changed in place after "
                    "the forward pass, and backward needs it. Change a clone, or do so afterwards."
                )


class _Head(torch.autograd.Function):
    """Only hands the gradients on, as autograd holds a node's arguments until it returns."""

    @staticmethod
    def forward(ctx: Any, state: _Pass, token: Tensor) -> tuple[Tensor, ...]:
        ctx.state = state
        ctx.set_materialize_grads(False)
        outputs = state.forward()
        pairs = zip(state.program.outputs, outputs, strict=True)
        ctx.mark_non_differentiable(*(t for p, t in pairs if p not in state.program.differentiable))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, Tensor]:
        ctx.state.receive(gradients)
        return None, ctx.state.token()


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, state: _Pass, segment: Segment, leaf: Tensor, token: Tensor | None
    ) -> Tensor:
        ctx.state, ctx.segment, ctx.is_last = state, segment, token is None
        return state.token()

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> tuple[None, None, Tensor | None, Tensor | None]:
        return None, None, ctx.state.backward(ctx.segment), None if ctx.is_last else token
