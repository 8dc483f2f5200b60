"""Refuses a read of the logits that needs the other ranks, if they do not make it too.

A loop that logs on one rank would otherwise wait for ever, or meet another collective of theirs.
So the ranks first meet in their store, where one that finds itself alone can leave unharmed.
"""

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.program import flatten
from meshplan.runtime.distributed.collectives.mesh import FIRST_POLL_S, LONGEST_POLL_S, digest
from meshplan.schemas.errors import InputError

PATIENCE_S = 20.0
_COLLECTIVES = ("_c10d_functional.all_", "_c10d_functional.reduce_", "_dtensor.shard_dim_")
_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_MEETING: ContextVar["_Meeting | None"] = ContextVar("meeting", default=None)


def require_all_reading(mesh: DeviceMesh, read: object) -> None:
    """`read` tells this read from any other that the rest of the ranks may be making.

    Within one op they meet once, since a rank that pads its shard computes it before the others.
    """
    if meeting := _MEETING.get():
        meeting.convene()
    else:
        _await_all(mesh, read)


def _await_all(mesh: DeviceMesh, read: object) -> None:
    key = f"meshplan/readers/{digest(read)}"
    if not all(_all_arrive(group, key) for group in mesh.get_all_groups()):
        raise InputError(
            f"Rank {dist.get_rank()} reads the logits in a way that needs the other ranks, and "
            f"they have not done so within {PATIENCE_S:g} s. Call `logits = output.logits"
            ".full_tensor()` on every rank, outside any `if rank == 0`, and then use that on one. "
            "If they all do, but far apart, call torch.distributed.barrier() first."
        )


def refuse_lone_reads(logits: Tensor) -> None:
    """Makes this hold for the collectives of DTensor's own ops, on it and on their results."""
    if type(logits) is DTensor:
        logits.__class__ = Logits


class Logits(DTensor):
    """A DTensor whose ranks meet before they communicate."""

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        operands = flatten([*args, *kwargs.values()])
        own = [operand for operand in operands if isinstance(operand, Logits)]
        if function in _BACKWARDS or not own:
            with internals.without_torch_function():
                return function(*args, **kwargs)
        for operand in own:
            operand.__class__ = DTensor  # type: ignore[assignment]
        token = _MEETING.set(meeting := _Meeting(own[0], getattr(function, "__name__", "")))
        try:
            with meeting:
                result = function(*args, **kwargs)
        finally:
            _MEETING.reset(token)
            for operand in own:
                operand.__class__ = Logits
        for made in flatten([result]):
            if all(made is not operand for operand in operands):
                refuse_lone_reads(made)
        return result

    def redistribute(self, *args: Any, **kwargs: Any) -> Any:
        return self.__torch_function__(DTensor.redistribute, (), (self, *args), kwargs)


class _Meeting(internals.TorchDispatchMode):
    """Has the ranks meet before the first collective within it."""

    def __init__(self, logits: DTensor, name: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._mesh, self._read = logits.device_mesh, (name, *logits.shape)
        self._has_met = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # DTensor comes back with its local ops and its collectives
        if str(op).startswith(_COLLECTIVES):
            self.convene()
        return op(*args, **kwargs or {})

    def convene(self) -> None:
        if not self._has_met:
            _await_all(self._mesh, self._read)
            self._has_met = True


def _all_arrive(group: dist.ProcessGroup, key: str) -> bool:
    store, size = group.get_group_store(), group.size()
    # Each meeting takes the count to the next multiple of the group's size.
    complete = -(-store.add(key, 1) // size) * size
    until_s, poll_s = time.monotonic() + PATIENCE_S, FIRST_POLL_S
    while store.add(key, 0) < complete:
        if time.monotonic() > until_s:
            if store.add(key, -1) + 1 < complete:
                return False
            store.add(key, 1)  # The last one came just now.
        time.sleep(poll_s)
        poll_s = min(2 * poll_s, LONGEST_POLL_S)
    return True
