"""The verifier's rules for offsets and ordering edges."""

import math
from bisect import bisect_left, bisect_right
from itertools import pairwise
from typing import Any

from meshplan.schemas.plan import BUCKET_ALIGNMENT, Plan
from meshplan.simulator.verifier.in_flight import OtherPasses
from meshplan.simulator.verifier.ledger import Allocation
from meshplan.simulator.verifier.machine import Machine
from meshplan.simulator.verifier.violations import Violation, require


def check_arena(plan: Plan, machine: Machine, others: OtherPasses) -> int | None:
    """Checks the offsets and edges. Returns the peak with an arena for each pass in flight."""
    arena, ledger = plan.arena, machine.ledger
    if arena is None:
        require(not plan.request.options.arena, Violation.no_arena)
        return None
    require(len(arena.offsets) == len(plan.values), Violation.offset_count)
    workspaces = {workspace.step: workspace for workspace in arena.workspaces}
    offset_of: dict[Allocation, int] = {}
    offsets, arena_bytes, alignment = arena.offsets, arena.size_bytes, machine.options.alignment
    for buffer in ledger.buffers[machine.standing_count :]:
        if buffer.owner is not None:
            offset = offsets[buffer.owner]
        elif (
            workspace := workspaces.get(buffer.born)
        ) and workspace.size_bytes >= buffer.size_bytes:
            offset = workspace.offset
        else:
            offset = None if buffer.size_bytes else 0
        if offset is None:
            raise Violation.no_offset.error(buffer.tensor)
        if offset % alignment:
            raise Violation.misaligned.error(buffer.tensor)
        if offset + buffer.size_bytes > arena_bytes:
            raise Violation.out_of_bounds.error(buffer.tensor)
        offset_of[buffer] = offset
    for donor, receiver in machine.overwritten:
        if offset_of[donor] != offset_of[receiver]:
            raise Violation.not_in_place.error(receiver.tensor)
    _check_slices(plan, machine, offset_of)
    edges = _Edges(plan)
    _check_reuse(machine, offset_of, edges)
    _check_turns(plan, machine, edges)
    given_bytes = sum(buffer.size_bytes for buffer in ledger.buffers[: machine.standing_count])
    return machine.options.in_flight * arena.size_bytes + given_bytes + others.given.total()


def _check_slices(plan: Plan, machine: Machine, offset_of: dict[Allocation, int]) -> None:
    """Checks that a bucket's slices are adjacent: an all-reduce's targets, or else scratch."""
    by_offset = sorted(offset_of, key=offset_of.__getitem__)
    offsets = [offset_of[buffer] for buffer in by_offset]
    for bucket in plan.buckets:
        transfers = [machine.finished[target] for target in bucket.targets]
        is_in_place = [hop.kind for hop in transfers[0].hops] == ["all_reduce"]
        slices = [transfer.target if is_in_place else transfer.scratch for transfer in transfers]
        padding = math.lcm(BUCKET_ALIGNMENT, plan.request.options.alignment)
        for first, second in pairwise(slices):
            gap = offset_of[second] - offset_of[first] - first.size_bytes
            is_padded = (
                offset_of[first] % BUCKET_ALIGNMENT == offset_of[second] % BUCKET_ALIGNMENT == 0
            )
            require(is_padded and 0 <= gap < padding, Violation.bucket_slice, second.tensor)
            # The collective writes the padding too.
            end = offset_of[second]
            for other in by_offset[bisect_left(offsets, end - gap) : bisect_left(offsets, end)]:
                is_apart = other.born > transfers[-1].scratch.released_by or (
                    other.died is not None and other.died < slices[0].born
                )
                require(is_apart or not other.size_bytes, Violation.bucket_padding, other.tensor)


class _Edges:
    """A plan's ordering edges, each of which goes forward."""

    def __init__(self, plan: Plan) -> None:
        self._pairs = set(plan.ordering)
        self._phase_of: list[str] = []
        for phase in plan.phases:
            self._phase_of += [phase.name] * len(phase.steps)
        count = len(self._phase_of)
        are_forward = all([before < after < count for before, after in self._pairs])
        require(are_forward, Violation.backward_edge)

    def require(self, before: int, after: int, purpose: str, name: str = "") -> None:
        if (before, after) in self._pairs or before == after:
            return
        if self._phase_of[before] == self._phase_of[after]:
            raise Violation.missing_edge.error(purpose.format(name), before, after)


def _check_reuse(machine: Machine, offset_of: dict[Allocation, int], edges: _Edges) -> None:
    """Walks the buffers in order of birth, with the latest tenant of every address."""
    for donor, receiver in machine.overwritten:
        for reader in donor.users:
            edges.require(reader, receiver.born, "lets {!r} be read before its reuse", donor.tensor)
    # The addresses from `lows[i]` up to the next belong to `tenants[i]`.
    lows, tenants = [0], list[Allocation | None]([None])
    for buffer, low in offset_of.items():
        if not buffer.size_bytes:
            continue
        high, born = low + buffer.size_bytes, buffer.born
        first = bisect_right(lows, low) - 1
        last = bisect_left(lows, high, first)
        for other in filter(None, tenants[first:last]):
            if other.died is None or other.died >= born:
                raise Violation.overlap.error(other.tensor, buffer.tensor)
            edges.require(other.released_by, born, "ends {!r} before its reuse", other.tensor)
        if last == len(lows) or lows[last] > high:
            lows.insert(last, high)
            tenants.insert(last, tenants[last - 1])
        first += lows[first] < low
        lows[first:last], tenants[first:last] = (low,), (buffer,)


def _check_turns(plan: Plan, machine: Machine, edges: _Edges) -> None:
    """Checks the edges that hold collectives, recomputes and ops with effects in their places."""
    steps: list[Any] = plan.steps
    buffer_of, latest, recomputes = machine.ledger.buffer_of, dict[str, int](), list[int]()
    ready = {buffer: buffer.born for buffer in machine.ledger.buffers[machine.standing_count :]}
    for at, step in enumerate(steps):
        do = step.do
        if do == "start":
            edges.require(latest.get("start", at), at, "keeps the collectives in one order")
            latest["start"] = at
        elif do == "wait":
            ready[buffer_of[step.target]] = at
        elif do == "recompute":
            purpose = "holds the recompute of {!r} back"
            edges.require(latest.get("compute", at), at, purpose, step.op)
            recomputes.append(at)
        elif do == "compute":
            latest["compute"] = at
            if recomputes:
                purpose = "makes a recompute wait for its reader's other inputs"
                for made in [ready.get(buffer_of[value], at) for value in step.inputs]:
                    for recompute in recomputes if made < recomputes[0] else ():
                        edges.require(made, recompute, purpose)
                recomputes = []
        if do in ("compute", "recompute") and (traits := machine.traits[step.op]).has_effects:
            edges.require(latest.get("effect", at), at, "keeps the ops with effects in order")
            latest["effect"] = at
            for updated in (buffer_of[step.inputs[slot]] for slot in traits.updates):
                for user in updated.users:
                    purpose = "keeps a read of {!r} on its side of an update"
                    edges.require(min(user, at), max(user, at), purpose, updated.tensor)
