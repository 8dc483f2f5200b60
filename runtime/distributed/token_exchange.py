"""Sends tokens to their experts' ranks and back, in memory that does not depend on the routing.

`simulator/cost/parallel/experts.py` describes the scheme, and `Prices` counts the buffers here.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from meshplan.adapters.pytorch import routed
from meshplan.adapters.pytorch.program import OpCall
from meshplan.adapters.pytorch.symbols import Numbers
from meshplan.runtime.distributed.collectives.groups import AxisGroup
from meshplan.runtime.distributed.collectives.mesh import RankMesh
from meshplan.runtime.distributed.collectives.position import Position
from meshplan.runtime.lowering.local_call import KernelCall, LocalCall
from meshplan.schemas.degrees import Roles
from meshplan.simulator.cost.parallel.experts import CHOICES, GUEST_ROUNDS, MATRICES, dealing_axes
from meshplan.simulator.cost.strategies import Strategy, exchanging_axes


def exchanging_call(
    call: OpCall, strategy: Strategy, ranks: RankMesh, roles: Sequence[Roles]
) -> LocalCall | None:
    """The op on this rank's shards, if it exchanges rows with other ranks."""
    if call.kind in (routed.DISPATCH, routed.COMBINE):
        axes = dealing_axes(strategy[CHOICES], roles)
    else:
        axes = exchanging_axes(strategy, MATRICES.get(call.kind))
    if not axes:
        return None
    group, slots = ranks.group_over(axes), _slots_by_rank(call, strategy, ranks.position, axes)
    if call.kind in MATRICES:
        return _WithGuests(call, strategy, ranks.position, group, min(slots))
    bins = _Bins(group, slots, call.get("count"), bool(call.get("sums_slots")))
    return bins.dispatch if call.kind == routed.DISPATCH else bins.combine


def _slots_by_rank(
    call: OpCall, strategy: Strategy, position: Position, axes: Sequence[int]
) -> list[int]:
    mesh, own = position
    places = product(*(range(size) if a in axes else [own[a]] for a, size in enumerate(mesh)))
    whole, layout = call.inputs[CHOICES].shape, strategy[CHOICES]
    return [math.prod(Position(mesh, place).shape(whole, layout)) for place in places]


class _Bins:
    """A dispatch or a combine. Two ranks swap equally many rows, so each keeps as many as it had.

    The sizes are known beforehand, so the host never waits for the device.
    """

    def __init__(self, group: AxisGroup, slots: list[int], experts: int, sums_slots: bool) -> None:
        self._group, self._experts, self._sums_slots = group, experts, sums_slots
        own = slots[group.rank]
        self._sizes = [min(own, other) // group.size for other in slots]
        self._sizes[group.rank] += own - sum(self._sizes)

    def dispatch(self, inputs: Sequence[Tensor], numbers: Numbers = (), /) -> Sequence[Tensor]:
        rows, experts = inputs
        slots, places = self._placed(experts)
        sources = torch.empty_like(slots).scatter_(0, places, slots)
        sent = rows.index_select(0, sources // (experts.numel() // len(rows)))
        return [self._group.swap_rows(sent, self._sizes, self._sizes)]

    def combine(self, inputs: Sequence[Tensor], numbers: Numbers = (), /) -> Sequence[Tensor]:
        rows, experts = inputs
        slots, places = self._placed(experts)
        places = torch.empty_like(slots).scatter_(0, slots, places)
        returned = self._group.swap_rows(rows.contiguous(), self._sizes, self._sizes)
        if self._sums_slots:
            return [F.embedding_bag(places.view(experts.shape), returned, mode="sum")]
        return [returned.index_select(0, places)]

    def _placed(self, experts: Tensor) -> tuple[Tensor, Tensor]:
        """The slots, and for each its place among the rows that are sent."""
        ranks = self._group.size
        sizes = torch.tensor(self._sizes).to(experts.device, non_blocking=True)
        homes, slots = (experts.flatten().long() * ranks // self._experts).sort(stable=True)
        firsts = _firsts(homes, ranks)
        nth = torch.arange(len(slots), device=slots.device) - firsts[homes]
        is_guest = nth >= sizes[homes]
        # The guests fill the ends of the bins that have room, one bin after another.
        ends, room_ends = sizes.cumsum(0), (sizes - firsts.diff()).clamp_(min=0).cumsum(0)
        guests = is_guest.cumsum(0).sub_(1)
        hosts = torch.searchsorted(room_ends, guests, right=True).clamp_(max=ranks - 1)
        guests += (ends - room_ends)[hosts]
        return slots, torch.where(is_guest, guests, nth.add_((ends - sizes)[homes]))


class _Round(NamedTuple):
    """The rows that a rank sends to their experts at one time, and how many go to each rank."""

    rows: Tensor
    sent: list[int]
    received: list[int]


class _WithGuests:
    """A routed op on this rank's rows and its experts. Rows for others' experts go in rounds."""

    def __init__(
        self, call: OpCall, strategy: Strategy, position: Position, group: AxisGroup, slots: int
    ) -> None:
        self._group, self._is_matmul = group, call.kind == routed.MATMUL
        self._held = int((call.inputs + call.outputs)[MATRICES[call.kind]].shape[0]) // group.size
        self._quota = max(1, slots // (GUEST_ROUNDS * group.size))
        local = {"skips": True} if self._is_matmul else {"count": self._held}
        self._kernel = KernelCall(call, call.arguments | local)
        layouts = zip(call.outputs[1:], strategy[len(call.inputs) + 1 :], strict=True)
        self._temporaries = [(position.shape(v.shape, layout), v.dtype) for v, layout in layouts]

    def __call__(self, inputs: Sequence[Tensor], numbers: Numbers = (), /) -> Sequence[Tensor]:
        first, experts, second = inputs
        group = self._group
        homes, local = experts.flatten() // self._held, experts % self._held
        is_home = homes == group.rank
        own = local.masked_fill(~is_home[:, None], self._held)
        # The kernel's temporaries are dropped here, and the rounds take their room.
        result = self._kernel([first, own, second], numbers)[0]
        for rows, sent, received in self._rounds(homes.masked_fill_(is_home, group.size)):
            travelling = (first, local) if self._is_matmul else (first, local, second)
            guests = [group.swap_rows(t.index_select(0, rows), sent, received) for t in travelling]
            if self._is_matmul:
                answers = result.new_empty(0, result.shape[1])
                if any(received):
                    answers = self._kernel([*guests, second], numbers)[0]
                result.index_copy_(0, rows, group.swap_rows(answers, received, sent))
                del answers
            elif any(received):
                result += self._kernel(guests, numbers)[0]
            del guests
        return [result, *(result.new_empty(shape, dtype=kind) for shape, kind in self._temporaries)]

    def _rounds(self, homes: Tensor) -> Iterator[_Round]:
        """All ranks learn how many rows each has for each, so all take as many rounds."""
        group, quota = self._group, self._quota
        homes, order = homes.sort(stable=True)
        table = order.new_empty(group.size, group.size)
        group.all_gather(table, _firsts(homes, group.size).diff())
        counts: list[list[int]] = table.tolist()
        sending, receiving = counts[group.rank], [row[group.rank] for row in counts]
        starts = list(accumulate(sending, initial=0))
        for done in range(0, max(map(max, counts)), quota):
            sent, received = (
                [min(quota, max(0, count - done)) for count in own] for own in (sending, receiving)
            )
            parts = [
                order[start + done :][:size] for start, size in zip(starts, sent, strict=False)
            ]
            yield _Round(torch.cat(parts), sent, received)


def _firsts(homes: Tensor, ranks: int) -> Tensor:
    """Where each rank's slots begin in a sorted list, and where the last rank's end."""
    every = torch.arange(ranks + 1, dtype=homes.dtype, device=homes.device)
    return torch.searchsorted(homes, every)
