"""The ranks of a `DeviceMesh`, and the small exchanges that keep them in step."""

import hashlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from meshplan.runtime.distributed.collectives.groups import AxisGroup, GlooGroup, own_group
from meshplan.runtime.distributed.collectives.position import Position
from meshplan.schemas.errors import InputError, NoPlanError
from meshplan.schemas.request import Request
from meshplan.schemas.summary import Summary

_CPU = torch.device("cpu")
_made: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, ...], AxisGroup]] = WeakKeyDictionary()
"""The groups that were made here, under the mesh's own group along their first axis."""


class RankMesh:
    """A device mesh as one rank sees it. A rank is named by its row-major index."""

    def __init__(self, mesh: DeviceMesh) -> None:
        if not isinstance(mesh, DeviceMesh):
            raise InputError(
                f"mesh= takes a DeviceMesh, not a {type(mesh).__name__}. Make one with "
                "torch.distributed.device_mesh.init_device_mesh('cuda', (2, 4))."
            )
        if mesh.device_type not in ("cpu", "cuda"):
            raise InputError(f"The mesh is on {mesh.device_type!r}. Make it on 'cpu' or 'cuda'.")
        place = mesh.get_coordinate()
        if place is None:
            raise InputError("This process is not in the mesh. Give the mesh that holds it.")
        if any((mesh.mesh.diff(dim=axis) < 0).any() for axis in range(mesh.ndim)):
            raise InputError(f"The mesh is {mesh.mesh.tolist()}. List its ranks in rising order.")
        self.mesh, self.size = mesh, mesh.size()
        is_gpu = mesh.device_type == "cuda"
        self.device = torch.device("cuda", torch.cuda.current_device()) if is_gpu else _CPU
        self.axes = [axis for axis, size in enumerate(mesh.shape) if size > 1]
        """The mesh's dims that a plan knows of."""
        self.position = Position(
            tuple(mesh.shape[axis] for axis in self.axes), tuple(place[axis] for axis in self.axes)
        )
        self.groups = [
            (AxisGroup if is_gpu else GlooGroup)(mesh.get_group(axis)) for axis in self.axes
        ]
        # A thread's collectives would fall between the user's own in no fixed order.
        self.background_groups = (
            self.groups if is_gpu else [_new_group(mesh, [axis]) for axis in self.axes]
        )
        # An exchange on a GPU would wait for all the work that is queued there.
        self._host_groups = (
            [_new_group(mesh, [axis]) for axis in self.axes] if is_gpu else self.groups
        )
        self.is_first = not any(place)

    def require_fit(self, request: Request) -> None:
        if request.mesh != self.position.mesh:
            raise InputError(
                f"The plan is for a mesh of {_show(request.mesh)}, but mesh= is "
                f"{_show(self.mesh.shape)}. Give a mesh of that shape, or plan for this one."
            )

    def group_over(self, axes: Sequence[int]) -> AxisGroup:
        """One group of the ranks along these axes. All ranks must first ask for it together."""
        if len(axes) == 1:
            return self.groups[axes[0]]
        return _new_group(self.mesh, [self.axes[axis] for axis in axes], self.device.type == "cuda")

    def exchange(self, *numbers: int) -> list[list[int]]:
        """For each of the numbers, every rank's. All ranks give equally many."""
        if not self.groups:
            return [[number] for number in numbers]
        known = torch.tensor(numbers, dtype=torch.int64, device=_CPU)
        for group in reversed(self._host_groups):
            own, known = known, known.new_empty(group.size * len(known))
            group.all_gather(known, own)
        return known.view(self.size, -1).t().tolist()

    def require_same(self, fact: object, problem: str) -> None:
        """`problem` has a `{}` for the ranks on which the fact is not the first rank's."""
        require_equal(self.exchange(digest(fact))[0], problem)

    def broadcast(self, tensor: Tensor, axes: Sequence[int] | None = None, sender: int = 0) -> None:
        """Overwrites the tensor with the sender's, along all axes unless some are named."""
        packed = tensor.contiguous()
        for axis in reversed(range(len(self.groups))):
            sender, coordinate = divmod(sender, self.groups[axis].size)
            if axes is None or axis in axes:
                self.groups[axis].broadcast(packed, coordinate)
        tensor.copy_(packed)

    def share(self, data: bytes, sender: int = 0) -> bytes:
        """The sender's bytes, on every rank."""
        size = self.exchange(len(data))[0][sender]
        buffer = bytearray(data[:size].ljust(size + 1))  # a tensor cannot wrap an empty one
        on_host = torch.frombuffer(buffer, dtype=torch.uint8)
        on_device = on_host.to(self.device)
        self.broadcast(on_device, sender=sender)
        on_host.copy_(on_device)
        return bytes(buffer[:size])

    def from_first(self, make: Callable[[], bytes]) -> bytes:
        """What the first rank makes, however long it takes, or its error, on every rank."""
        with self.together(), waiting_room([group.process_group for group in self.groups]):
            data = make() if self.is_first else b""
        return self.share(data)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on any rank it fails on all, so none is left waiting."""
        try:
            yield
        except Exception as error:
            self._first_failure(error)
            raise
        if failure := self._first_failure(None):
            raise failure

    def _first_failure(self, own: Exception | None) -> Exception | None:
        (failed,) = self.exchange(own is not None)
        if not any(failed):
            return None
        rank = failed.index(True)
        message = self.share(f"{own}".encode(), rank).decode()
        summary = self.share(own.summary.to_bytes() if isinstance(own, NoPlanError) else b"", rank)
        if summary:
            return NoPlanError(message, Summary.from_bytes(summary))
        return InputError(f"On rank {rank}: {message}")


def _new_group(mesh: DeviceMesh, dims: Sequence[int], is_gpu: bool = False) -> AxisGroup:
    """A group of the ranks along these dims, over gloo unless `is_gpu`. It is made once."""
    own = [mesh.get_group(dim) for dim in dims]
    last = list(range(-len(dims), 0))
    lines = mesh.mesh.movedim(list(dims), last).flatten(last[0])
    lines = lines.reshape(-1, lines.shape[-1])
    if (lines.diff() < 0).any():
        raise InputError(f"The mesh is {mesh.mesh.tolist()}. List its ranks in rising order.")
    members = next(line for line in lines.tolist() if dist.get_rank() in line)
    made = _made.setdefault(own[0], {})
    if tuple(members) not in made:
        backend = dist.get_backend(own[0]) if is_gpu else "gloo"
        group = own_group(lines.tolist(), backend)
        made[tuple(members)] = (AxisGroup if is_gpu else GlooGroup)(group)
    return made[tuple(members)]


def digest(fact: object) -> int:
    """The same in every process, which `hash` is not."""
    return int.from_bytes(hashlib.sha256(repr(fact).encode()).digest()[:7])


def require_equal(by_rank: Sequence[int], problem: str) -> None:
    if others := [str(rank) for rank, number in enumerate(by_rank) if number != by_rank[0]]:
        ranks = ", ".join(others[:8]) + (", ..." if len(others) > 8 else "")
        raise InputError(problem.replace("{}", f"rank{'s' * (len(others) > 1)} {ranks}"))


def _show(mesh: Sequence[int]) -> str:
    return "x".join(map(str, mesh)) or "1"


HEARTBEAT_S, SILENCE_S = 1.0, 60.0
FIRST_POLL_S, LONGEST_POLL_S = 0.001, 0.1
_ARRIVALS, _HEARTBEATS = "meshplan/arrivals", "meshplan/heartbeats"


@contextmanager
def waiting_room(groups: Sequence[dist.ProcessGroup]) -> Iterator[None]:
    """No rank leaves the block, even by an error, before all have ended it.

    `groups` has this rank's group along each axis of the mesh. A rank sends heartbeats to those in
    which it is still awaited. If they stop, it has died, and the others go on to their next
    collective, which reports that.
    """
    awaited_in, has_left = list(groups), threading.Event()

    def beat() -> None:
        while not has_left.wait(HEARTBEAT_S):
            for group in list(awaited_in):
                group.get_group_store().add(_HEARTBEATS, 1)

    threading.Thread(target=beat, name="meshplan-heartbeat", daemon=True).start()
    try:
        yield
    finally:
        try:
            while awaited_in:
                _meet(awaited_in.pop())
        finally:
            has_left.set()


def _meet(group: dist.ProcessGroup) -> None:
    store, size = group.get_group_store(), group.size()
    # The count is never reset: each meeting takes it to the next multiple of the group's size.
    complete = -(-store.add(_ARRIVALS, 1) // size) * size
    heartbeats, heard_s, poll_s = 0, time.monotonic(), FIRST_POLL_S
    while store.add(_ARRIVALS, 0) < complete and time.monotonic() - heard_s < SILENCE_S:
        time.sleep(poll_s)
        poll_s = min(2 * poll_s, LONGEST_POLL_S)
        if (count := store.add(_HEARTBEATS, 0)) != heartbeats:
            heartbeats, heard_s = count, time.monotonic()
