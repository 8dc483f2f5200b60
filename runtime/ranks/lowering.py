"""Turns a plan's steps into one rank's lines of Python, collectives included."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.draws import rewound
from meshplan.adapters.pytorch.program import Call, Program, Value
from meshplan.adapters.pytorch.symbols import Numbers
from meshplan.runtime.executable import Executable
from meshplan.runtime.frame import Frame
from meshplan.runtime.fusing import Fuse
from meshplan.runtime.local_call import LocalCall
from meshplan.runtime.lowering import Lowering
from meshplan.runtime.ranks import dtensors
from meshplan.runtime.ranks.buckets import Parcel
from meshplan.runtime.ranks.couriers import courier_for
from meshplan.runtime.ranks.held_back import HeldBack, final_reductions
from meshplan.runtime.ranks.moves import Move, cut_out
from meshplan.runtime.ranks.pending import Unreduced
from meshplan.runtime.ranks.shard_call import shard_call
from meshplan.runtime.ranks.standing_sums import StandingSum, StandingSums
from meshplan.runtime.ranks.team import Team, digest
from meshplan.schemas.layout import PARTIAL, REPLICATED, Layout, Shard, parse_layout
from meshplan.schemas.plan import Deliver, Plan, Run, Start, Step, Wait
from meshplan.simulator.cost.collectives import Hop
from meshplan.simulator.cost.layouts import can_rest, replicated

PASS_SEED = -1
"""In a frame's draws, the seed from which those without their own derive theirs."""
Send = Callable[[Frame, Tensor], Tensor | None]
"""Starts a copy. Gives its target, or None if that arrives in the background."""


class RankLowering(Lowering):
    def __init__(
        self, program: Program, plan: Plan, team: Team, held_back: HeldBack, sums: StandingSums
    ) -> None:
        super().__init__(program, plan, team.device)
        self.team, self._held_back, self._sums = team, held_back, sums
        self._courier = courier_for(team.device)
        self._traced = {v.name: v for call in program.calls for v in call.inputs + call.outputs}
        self._leaves = {gradient: leaf for leaf, gradient in program.gradients.items()}
        self._parcels = {
            target: parcel
            for bucket in plan.buckets
            for parcel in [Parcel(bucket.targets, self._courier)]
            for target in bucket.targets
        }
        self._final_reductions = {
            target: reduction
            for target, reduction in final_reductions(plan).items()
            if self._whole(reduction.delivered).role == "gradient"
        }
        last = (step for phase in plan.phases if phase.name == "optimizer" for step in phase.steps)
        self._standing = [
            self._standing_sum(step)
            for step in last
            if isinstance(step, Start)
            and step.source == plan.given.get(plan.values[step.source].tensor)
            and PARTIAL in self._layout(step.source)
        ]

    def lines(self, step: Step) -> list[str]:
        match step:
            case Start():
                start = self.names.call(self._start(step), "frame", f"v{step.source}")
                return [f"v{step.target} = {start}"]
            case Wait():
                target = step.target
                return [
                    f"if {target} in frame.arriving: v{target} = frame.arriving.pop({target})()"
                ]
        return super().lines(step)

    def local_call(self, call: Call, step: Run) -> LocalCall:
        strategy = tuple(map(self._layout, step.inputs + step.outputs))
        return shard_call(call, call.arguments, step.overwrites, strategy, self.team.position)

    def before_backward(self) -> list[str]:
        return [self.names.call(self._begin_backward)]

    def _begin_backward(self) -> None:
        self._sums.switch_to(self._standing)
        self._held_back.begin(self.plan, self._final_reductions.values())
        self._sums.begin_backward(self.plan.phases[0].repeat // self.plan.request.options.in_flight)

    def _standing_sum(self, step: Start) -> StandingSum:
        gradient = self._whole(step.source)
        layouts = self._layout(step.source), self._layout(step.target)
        return StandingSum(self._leaves[gradient].name, gradient, *layouts, self._move(step))

    def _whole(self, value: int) -> Value:
        return self._traced[self.plan.values[value].tensor]

    def _layout(self, value: int) -> Layout:
        return dtensors.layout_of(self.plan, value)

    def _drawing(self, call: Call, step: Run, generator: str) -> str:
        """A seed per op and shard: replicas draw alike, and so does a recompute."""
        along_axes = zip(*map(self._layout, step.inputs + step.outputs), strict=True)
        shard = tuple(
            coordinate if set(placements) != {REPLICATED} else 0
            for placements, coordinate in zip(
                along_axes, self.team.position.coordinates, strict=False
            )
        )
        return self.names.call(partial(_seeded, call.draw, shard), "frame", generator)

    def _move(self, step: Start) -> Move:
        whole, layout, hops = self._whole(step.source), self._layout(step.source), []
        for collective in step.collectives:
            after = parse_layout(collective.layout, whole.shape)
            hops.append(Hop(collective.kind, collective.axis, layout, after))
            layout = after
        wires = self.team.background_wires if step.background else self.team.wires
        return Move(whole, hops, self.team.position, wires)

    def _start(self, step: Start) -> Send:
        target, is_background = step.target, step.background
        move, courier = self._move(step), self._courier
        parcel = self._parcels.get(target) if is_background else None

        def send(frame: Frame, tensor: Tensor) -> Tensor | None:
            if parcel:
                parcel.members[target] = (move, tensor)
            elif is_background:
                frame.arriving[target] = courier.start(move, tensor)
            return None if is_background else move(tensor)

        own = self._holding_back(step, move, send) if target in self._final_reductions else send
        return parcel.around(target, own) if parcel else own

    def _holding_back(self, step: Start, move: Move, send: Send) -> Send:
        delivered = self._final_reductions[step.target].delivered
        gradient, layout = self._whole(delivered), self._layout(delivered)
        name, held = self._leaves[gradient].name, self._held_back
        shape = self.team.position.shape(gradient.shape, layout)
        like = kernels.empty(shape, gradient.order, gradient.dtype, torch.device("meta"))

        def reduce(total: Tensor) -> DTensor:
            # A gradient fills its base, and lies like its parameter.
            reduced = self._courier.start(move, total)() if step.background else move(total)
            local = reduced.as_strided(shape, like.stride())
            return dtensors.wrapped(self.team, local, gradient, layout)

        def start(frame: Frame, term: Tensor) -> Tensor | None:
            earlier = held.take(name)
            if earlier is not None:
                term = earlier.total.add_(term)
            if not held.holds(name):
                return send(frame, term)
            held.keep(name, earlier or Unreduced(term.clone(), reduce))
            return move.blank(term.to("meta"))

        return start

    def _local_shape(self, whole: Value, value: int) -> Sequence[int]:
        return self.team.position.shape(whole.shape, self._layout(value))

    def _own_part(self, gradient: str, whole: Value, value: int) -> str:
        team, layout = self.team, self._layout(value)
        nearest = self._nearest(whole, layout)

        def own_part(given: Tensor | None) -> Tensor | None:
            if given is None:
                return None
            local = dtensors.in_layout(team, given, nearest).to_local()
            return local if nearest == layout else cut_out(local, whole, layout, team.position)

        return self.names.call(own_part, gradient)

    def _deliver(self, step: Deliver) -> list[str]:
        team, whole, layout = self.team, self._whole(step.value), self._layout(step.value)
        nearest = layout if whole.role == "gradient" else self._nearest(whole, layout)
        gather = None
        if nearest != layout:
            gather = Move(whole, _gathers(layout), team.position, team.wires)
        is_plain = whole not in self._leaves and not any(isinstance(p, Shard) for p in nearest)

        def deliver(frame: Frame, local: Tensor) -> None:
            if local.is_meta:  # held back
                return
            if gather is not None:
                local = gather(local)
            shown = local if is_plain else dtensors.wrapped(team, local, whole, nearest)
            frame.delivered[whole.name] = shown

        return [self.names.call(deliver, "frame", f"v{step.value}")]

    def _nearest(self, whole: Value, layout: Layout) -> Layout:
        """The layout, if a DTensor can express it."""
        mesh = self.team.position.mesh
        return layout if can_rest(layout, whole.shape, mesh) else replicated(mesh)


class RankExecutable(Executable):
    """Its collectives are cut to its own sizes, so it serves no others."""

    def __init__(self, lowering: RankLowering, origin: Plan, fuse: Fuse | None = None) -> None:
        super().__init__(lowering, origin, fuse)
        self.is_plain = False
        self.draws = any(call.may_draw for call in self.program.calls)
        self.resting = {n: dtensors.layout_of(self.plan, v) for n, v in self.plan.given.items()}
        self.digest = digest(self.plan.phases)
        self.has_run = False

    def covers(self, numbers: Numbers) -> bool:
        return all(numbers[slot] == size for slot, size in self.limits)

    def local(self, given: Sequence[Tensor | None]) -> list[Tensor | None]:
        return [None if tensor is None else dtensors.local_part(tensor) for tensor in given]


def _seeded(
    draw: Any, shard: tuple[int, ...], frame: Frame, generator: torch.Generator
) -> AbstractContextManager[None]:
    seed = frame.draws[draw] if draw in frame.draws else (frame.draws[PASS_SEED], draw)
    return rewound(generator, abs(hash((seed, shard))))


def _gathers(layout: Layout) -> list[Hop]:
    hops = []
    for axis in reversed(range(len(layout))):
        if layout[axis] != REPLICATED:
            after: Layout = (*layout[:axis], REPLICATED, *layout[axis + 1 :])
            hops.append(Hop("all_gather", axis, layout, after))
            layout = after
    return hops
