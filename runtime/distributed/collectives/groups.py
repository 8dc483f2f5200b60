"""The collectives along one mesh axis, on contiguous buffers of equal pieces.

Each returns once its result can be used: on a GPU, by later work on the current stream.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from meshplan.adapters.pytorch import internals

Sizes = tuple[list[int] | None, list[int] | None]
"""Of an all-to-all: the bytes from each rank, and those to each."""
_times_made = Counter[str]()
"""By their members and their backend, the groups that only their members have made."""


def own_group(lines: Sequence[Sequence[int]], backend: str) -> dist.ProcessGroup:
    """Makes a group of each line of global ranks, and gives this rank's. All of them must call."""
    if sum(map(len, lines)) == dist.get_world_size():
        group: dist.ProcessGroup = dist.new_subgroups_by_enumeration(lines, backend=backend)[0]  # type: ignore[no-untyped-call]
        return group
    members = next(list(line) for line in lines if dist.get_rank() in line)
    _times_made[key := f"{members} {backend}"] += 1
    # Members meet under the group's name. PyTorch derives it from how many groups each has made,
    # so two that differ in that would wait for each other for ever.
    name = hashlib.sha256(f"{key} {_times_made[key]}".encode()).hexdigest()[:32]
    with internals.naming_groups(f"meshplan{name}"):
        group = dist.new_group(members, backend=backend, use_local_synchronization=True)
    return group


class AxisGroup:
    """The process group along one mesh axis."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.process_group, self.size, self.rank = group, group.size(), group.rank()

    def all_gather(self, pieces: Tensor, own: Tensor) -> None:
        """`own` may be this rank's piece of `pieces`."""
        _all_gather(_bytes(pieces), _bytes(own), group=self.process_group)

    def reduce_scatter(self, own: Tensor, pieces: Tensor) -> None:
        """`own` may be this rank's piece of `pieces`."""
        _reduce_scatter(_numbers(own), _numbers(pieces), group=self.process_group)

    def all_reduce(self, tensor: Tensor) -> None:
        dist.all_reduce(_numbers(tensor), group=self.process_group)

    def all_to_all(self, received: Tensor, sent: Tensor, sizes: Sizes = (None, None)) -> None:
        """The pieces are equal unless their sizes are given."""
        dist.all_to_all_single(_bytes(received), _bytes(sent), *sizes, group=self.process_group)

    def swap_rows(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """An all-to-all of a matrix, with so many rows to and from each rank."""
        result = rows.new_empty(sum(received), rows.shape[1])
        row_bytes = rows.shape[1] * rows.element_size()
        sizes = [count * row_bytes for count in received], [count * row_bytes for count in sent]
        self.all_to_all(result, rows, sizes)
        return result

    def broadcast(self, tensor: Tensor, sender: int) -> None:
        dist.broadcast(_bytes(tensor), group=self.process_group, group_src=sender)


class GlooGroup(AxisGroup):
    """Gloo's threads let go of a collective's tensors at some moment after it has ended.

    That would hold freed buffers into later steps, so gloo is lent aliases that are then emptied.
    """

    def all_gather(self, pieces: Tensor, own: Tensor) -> None:
        with _lent(_bytes(own), *_bytes(pieces).view(self.size, -1)) as (sent, *received):
            dist.all_gather(received, sent, group=self.process_group)

    def reduce_scatter(self, own: Tensor, pieces: Tensor) -> None:
        """Gloo's own is an all-reduce of a hidden copy: twice the traffic, and freed late."""
        received = pieces.new_empty(self.size, own.numel())
        self.all_to_all(received, pieces)
        total = own.view(-1).copy_(received[0])
        for piece in received[1:]:
            total += piece

    def all_reduce(self, tensor: Tensor) -> None:
        with _lent(_numbers(tensor)) as (alias,):
            dist.all_reduce(alias, group=self.process_group)

    def all_to_all(self, received: Tensor, sent: Tensor, sizes: Sizes = (None, None)) -> None:
        with _lent(_bytes(received), _bytes(sent)) as (inbox, outbox):
            dist.all_to_all_single(inbox, outbox, *sizes, group=self.process_group)

    def broadcast(self, tensor: Tensor, sender: int) -> None:
        with _lent(_bytes(tensor)) as (alias,):
            dist.broadcast(alias, group=self.process_group, group_src=sender)


# PyTorch 2.13 renames these two, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@contextmanager
def _lent(*tensors: Tensor) -> Iterator[list[Tensor]]:
    aliases = [tensor.data for tensor in tensors]
    yield aliases
    for alias in aliases:
        alias.set_()  # type: ignore[call-overload]


def _flat(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,))


def _bytes(tensor: Tensor) -> Tensor:
    """What is only moved goes as bytes, since no backend takes every dtype."""
    return _flat(tensor).view(torch.uint8)


def _numbers(tensor: Tensor) -> Tensor:
    return _flat(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
