"""The verifier's rules for offsets and ordering edges."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from meshplan.schemas.plan import BUCKET_ALIGNMENT, Plan, Run, Start, Wait
from meshplan.simulator.verifier.in_flight import OtherPasses
from meshplan.simulator.verifier.ledger import Allocation
from meshplan.simulator.verifier.machine import Machine
from meshplan.simulator.verifier.violations import Violation, require


class Tenant(NamedTuple):
    """The allocation that last had a range of addresses."""

    low: int
    high: int
    buffer: Allocation


def check_arena(plan: Plan, machine: Machine, others: OtherPasses) -> int | None:
    """Checks the offsets and edges. Returns the peak with an arena for each pass in flight."""
    arena, ledger = plan.arena, machine.ledger
    if arena is None:
        require(not plan.request.options.arena, Violation.no_arena)
        return None
    require(len(arena.offsets) == len(plan.values), Violation.offset_count)
    workspaces = {workspace.step: workspace for workspace in arena.workspaces}
    offset_of: dict[Allocation, int] = {}
    for buffer in ledger.buffers[machine.standing_count :]:
        if buffer.owner is not None:
            offset = arena.offsets[buffer.owner]
        elif (
            workspace := workspaces.get(buffer.born)
        ) and workspace.size_bytes >= buffer.size_bytes:
            offset = workspace.offset
        else:
            offset = None if buffer.size_bytes else 0
        if offset is None:
            raise Violation.no_offset.error(buffer.tensor)
        require(offset % plan.request.options.alignment == 0, Violation.misaligned, buffer.tensor)
        require(
            offset + buffer.size_bytes <= arena.size_bytes, Violation.out_of_bounds, buffer.tensor
        )
        offset_of[buffer] = offset
    for donor, receiver in machine.overwritten:
        is_in_place = offset_of[donor] == offset_of[receiver]
        require(is_in_place, Violation.not_in_place, receiver.tensor)
    _check_slices(plan, machine, offset_of)
    _check_order(plan, machine, offset_of)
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


def _check_order(plan: Plan, machine: Machine, offset_of: dict[Allocation, int]) -> None:
    """Walks the buffers in order of birth, with the latest tenant of every address."""
    phase_of = [phase.name for phase in plan.phases for _ in phase.steps]
    edges = set(plan.ordering)
    for before, after in edges:
        require(before < after < len(phase_of), Violation.backward_edge)

    def require_edge(before: int, after: int, purpose: str, name: str = "") -> None:
        if (before, after) in edges or before == after or phase_of[before] != phase_of[after]:
            return
        raise Violation.missing_edge.error(purpose.format(name), before, after)

    for donor, receiver in machine.overwritten:
        for reader in donor.users:
            require_edge(reader, receiver.born, "lets {!r} be read before its reuse", donor.tensor)
    lows: list[int] = []
    tenants: list[Tenant] = []
    for buffer, low in offset_of.items():
        if not buffer.size_bytes:
            continue
        high = low + buffer.size_bytes
        first, last = max(bisect_right(lows, low) - 1, 0), bisect_left(lows, high)
        below, above = [], []
        for old in tenants[first:last]:
            other = old.buffer
            if old.high > low:
                if other.died is None or other.died >= buffer.born:
                    raise Violation.overlap.error(other.tensor, buffer.tensor)
                require_edge(
                    other.released_by, buffer.born, "ends {!r} before its reuse", other.tensor
                )
            if old.low < low:
                below.append(Tenant(old.low, min(old.high, low), other))
            if old.high > high:
                above.append(Tenant(high, old.high, other))
        tenants[first:last] = kept = [*below, Tenant(low, high, buffer), *above]
        lows[first:last] = [tenant.low for tenant in kept]

    latest: dict[str, int] = {}
    for at, step in enumerate(plan.steps):
        if isinstance(step, Start):
            require_edge(latest.get("start", at), at, "keeps the collectives in one order")
            latest["start"] = at
        elif isinstance(step, Run) and step.do == "recompute":
            require_edge(latest.get("compute", at), at, "holds the recompute of {!r} back", step.op)
        elif isinstance(step, Run) and step.do == "compute":
            latest["compute"] = at
        if isinstance(step, Run) and (
            (op := machine.ops[step.op]).random or op.impure or op.updates
        ):
            require_edge(latest.get("effect", at), at, "keeps the ops with effects in order")
            latest["effect"] = at
            for slot in op.updates:
                for user in machine.ledger.buffer_of[step.inputs[slot]].users:
                    purpose = "keeps a read of {!r} on its side of an update"
                    require_edge(min(user, at), max(user, at), purpose, op.inputs[slot])
    for ready, recompute in _other_inputs(plan, machine):
        require_edge(ready, recompute, "makes a recompute wait for its reader's other inputs")


def _other_inputs(plan: Plan, machine: Machine) -> Iterator[tuple[int, int]]:
    """Pairs the recomputes just before an op with its operands that were ready before them."""
    ready: dict[Allocation, int] = {}
    recomputes: list[int] = []
    buffer_of = machine.ledger.buffer_of
    for at, step in enumerate(plan.steps):
        if isinstance(step, Wait):
            ready[buffer_of[step.target]] = at
        elif isinstance(step, Run) and step.do != "view":
            if step.do == "recompute":
                recomputes.append(at)
            elif recomputes:
                made = [ready.get(buffer_of[value], at) for value in step.inputs]
                yield from ((m, then) for m in made if m < recomputes[0] for then in recomputes)
                recomputes = []
            ready.update((buffer_of[value], at) for value in step.outputs)
