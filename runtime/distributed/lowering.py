"""Turns a plan's steps into one rank's lines of Python, collectives included."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.program import OpCall, SsaValue, TracedProgram, UnmadeLogits, rewound
from meshplan.adapters.pytorch.symbols import Numbers
from meshplan.runtime.calls.logits import lazy_logits
from meshplan.runtime.distributed.collectives.buckets import BucketCollector
from meshplan.runtime.distributed.collectives.mesh import RankMesh, digest
from meshplan.runtime.distributed.collectives.resharding import Resharding, cut_out
from meshplan.runtime.distributed.collectives.streams import background_stream
from meshplan.runtime.distributed.lone_reads import require_all_reading
from meshplan.runtime.distributed.parameters import dtensors
from meshplan.runtime.distributed.parameters.held_back import HeldBack, final_reductions
from meshplan.runtime.distributed.parameters.pending import Unreduced
from meshplan.runtime.distributed.parameters.standing_sums import StandingSum, StandingSums
from meshplan.runtime.distributed.shard_call import shard_call
from meshplan.runtime.distributed.token_exchange import exchanging_call
from meshplan.runtime.lowering.executable import Executable
from meshplan.runtime.lowering.frame import Frame
from meshplan.runtime.lowering.local_call import LocalCall
from meshplan.runtime.lowering.steps import Fuse, Lowering
from meshplan.schemas.layout import PARTIAL, REPLICATED, Layout, Shard, parse_layout
from meshplan.schemas.plan import Deliver, Plan, Run, Start, Step
from meshplan.simulator.cost.collectives import Hop
from meshplan.simulator.cost.layouts import can_rest, replicated

PASS_SEED = -1
"""In a frame's draws, the seed from which those without their own derive theirs."""
Send = Callable[[Frame, Tensor], Tensor | None]
"""Starts a copy. Gives its target, or None if that arrives in the background."""


class RankLowering(Lowering):
    def __init__(
        self,
        program: TracedProgram,
        plan: Plan,
        ranks: RankMesh,
        held_back: HeldBack,
        sums: StandingSums,
    ) -> None:
        super().__init__(program, plan, ranks.device)
        self.ranks, self._held_back, self._sums = ranks, held_back, sums
        self._roles = plan.request.roles
        self._stream = background_stream(ranks.device)
        self._traced = {v.name: v for call in program.calls for v in call.inputs + call.outputs}
        self._leaves = {gradient: leaf for leaf, gradient in program.gradients.items()}
        self._collectors = {
            target: collector
            for bucket in plan.buckets
            for collector in [BucketCollector(bucket.targets, self._stream)]
            for target in bucket.targets
        }
        self._final_reductions = {
            target: reduction
            for target, reduction in final_reductions(plan).items()
            if self._whole(reduction.delivered).role == "gradient"
        }
        unmade = program.unmade.values()
        self._operands = {program.outputs[p] for own in unmade for p in own.operands.values()}
        """Of unmade logits. They are delivered as they lie."""
        last = (step for phase in plan.phases if phase.name == "optimizer" for step in phase.steps)
        self._standing = [
            self._standing_sum(step)
            for step in last
            if isinstance(step, Start)
            and step.source == plan.given.get(plan.values[step.source].tensor)
            and PARTIAL in self._layout(step.source)
        ]

    def lines(self, step: Step) -> list[str]:
        if isinstance(step, Start):
            start = self.names.call(self._start(step), "frame", f"v{step.source}")
            return [f"v{step.target} = {start}"]
        return super().lines(step)

    def local_call(self, call: OpCall, step: Run) -> LocalCall:
        strategy = tuple(map(self._layout, step.inputs + step.outputs))
        exchange = exchanging_call(call, strategy, self.ranks, self._roles)
        return exchange or shard_call(
            call, step.overwrites, strategy, self.ranks.position, self.ranks.groups
        )

    def before_backward(self) -> list[str]:
        return [self.names.call(self._begin_backward)]

    def _begin_backward(self) -> None:
        self._sums.switch_to(self._standing)
        self._held_back.begin(self.plan, self._final_reductions.values())
        self._sums.begin_backward(self.plan.phases[0].repeat // self.plan.request.options.in_flight)

    def _standing_sum(self, step: Start) -> StandingSum:
        gradient = self._whole(step.source)
        layouts = self._layout(step.source), self._layout(step.target)
        return StandingSum(self._leaves[gradient].name, gradient, *layouts, self._reshard(step))

    def _whole(self, value: int) -> SsaValue:
        return self._traced[self.plan.values[value].tensor]

    def _layout(self, value: int) -> Layout:
        return dtensors.layout_of(self.plan, value)

    def _drawing(self, call: OpCall, step: Run, generator: str) -> str:
        """A seed per op and shard: replicas draw alike, and so does a recompute."""
        along_axes = zip(*map(self._layout, step.inputs + step.outputs), strict=True)
        shard = tuple(
            coordinate if set(placements) != {REPLICATED} else 0
            for placements, coordinate in zip(
                along_axes, self.ranks.position.coordinates, strict=False
            )
        )
        return self.names.call(partial(_seeded, call.draw, shard), "frame", generator)

    def _reshard(self, step: Start) -> Resharding:
        whole, layout, hops = self._whole(step.source), self._layout(step.source), []
        for collective in step.collectives:
            after = parse_layout(collective.layout, whole.shape)
            hops.append(Hop(collective.kind, collective.axis, layout, after))
            layout = after
        groups = self.ranks.background_groups if step.background else self.ranks.groups
        return Resharding(whole, hops, self.ranks.position, groups)

    def _start(self, step: Start) -> Send:
        target, is_background = step.target, step.background
        reshard, stream = self._reshard(step), self._stream
        collector = self._collectors.get(target) if is_background else None

        def send(frame: Frame, tensor: Tensor) -> Tensor | None:
            if collector:
                collector.members[target] = (reshard, tensor)
            elif is_background:
                frame.arriving[target] = stream.start(reshard, tensor)
            return None if is_background else reshard(tensor)

        own = self._holding_back(step, reshard, send) if target in self._final_reductions else send
        return collector.around(target, own) if collector else own

    def _holding_back(self, step: Start, reshard: Resharding, send: Send) -> Send:
        delivered = self._final_reductions[step.target].delivered
        gradient, layout = self._whole(delivered), self._layout(delivered)
        name, held = self._leaves[gradient].name, self._held_back
        shape = self.ranks.position.shape(gradient.shape, layout)
        like = kernels.empty(shape, gradient.order, gradient.dtype, torch.device("meta"))

        def reduce(total: Tensor) -> DTensor:
            # A gradient fills its base, and lies like its parameter.
            reduced = self._stream.start(reshard, total)() if step.background else reshard(total)
            local = reduced.as_strided(shape, like.stride())
            return dtensors.wrapped(self.ranks, local, gradient, layout)

        def start(frame: Frame, term: Tensor) -> Tensor | None:
            earlier = held.take(name)
            if earlier is not None:
                term = earlier.total.add_(term)
            if not held.holds(name):
                return send(frame, term)
            held.keep(name, earlier or Unreduced(term.clone(), reduce))
            return reshard.blank(term.to("meta"))

        return start

    def _local_shape(self, whole: SsaValue, value: int) -> Sequence[int]:
        return self.ranks.position.shape(whole.shape, self._layout(value))

    def _own_part(self, gradient: str, whole: SsaValue, value: int) -> str:
        ranks, layout = self.ranks, self._layout(value)
        nearest = self._nearest(whole, layout)

        def own_part(given: Tensor | None) -> Tensor | None:
            if given is None:
                return None
            local = dtensors.in_layout(ranks, given, nearest).to_local()
            return local if nearest == layout else cut_out(local, whole, layout, ranks.position)

        return self.names.call(own_part, gradient)

    def _deliver(self, step: Deliver) -> list[str]:
        ranks, whole, layout = self.ranks, self._whole(step.value), self._layout(step.value)
        if whole in self._operands:
            return super()._deliver(step)
        nearest = layout if whole.role == "gradient" else self._nearest(whole, layout)
        gather = None
        if nearest != layout:
            gather = Resharding(whole, _gathers(layout), ranks.position, ranks.groups)
        is_plain = whole not in self._leaves and not any(isinstance(p, Shard) for p in nearest)

        def deliver(frame: Frame, local: Tensor) -> None:
            if local.is_meta:  # held back
                return
            if gather is not None:
                local = gather(local)
            shown = local if is_plain else dtensors.wrapped(ranks, local, whole, nearest)
            frame.delivered[whole.name] = shown

        return [self.names.call(deliver, "frame", f"v{step.value}")]

    def _nearest(self, whole: SsaValue, layout: Layout) -> Layout:
        """The layout, if a DTensor can express it."""
        mesh = self.ranks.position.mesh
        return layout if can_rest(layout, whole.shape, mesh) else replicated(mesh)


class RankExecutable(Executable):
    """One rank's executable. Its collectives are cut to its own sizes, so it serves no others."""

    def __init__(self, lowering: RankLowering, origin: Plan, fuse: Fuse | None = None) -> None:
        super().__init__(lowering, origin, fuse)
        self.is_plain = False
        self.draws = any(call.may_draw for call in self.program.calls)
        self.resting = {n: dtensors.layout_of(self.plan, v) for n, v in self.plan.given.items()}
        self.digest = digest(self.plan.phases)
        self.has_run = False
        self._ranks = lowering.ranks
        delivered = (step.value for step in self.plan.phases[0].steps if isinstance(step, Deliver))
        self._delivered = {
            self.plan.values[value].tensor: dtensors.layout_of(self.plan, value)
            for value in delivered
        }

    def covers(self, numbers: Numbers) -> bool:
        return all(numbers[slot] == size for slot, size in self.limits)

    def local(self, given: Sequence[Tensor | None]) -> list[Tensor | None]:
        return [None if tensor is None else dtensors.local_part(tensor) for tensor in given]

    def lazy_logits(
        self, unmade: UnmadeLogits, shards: Callable[[], Mapping[str, Tensor]], numbers: Numbers
    ) -> Tensor:
        """Each rank gets its own rows. Their first read gathers the operands, on all ranks."""
        ranks, logits = self._ranks, unmade.value
        position = ranks.position
        layout: Layout = (Shard(0, 1, logits.shape[0]),) * len(position.mesh)
        is_dealt = bool(layout) and can_rest(layout, logits.shape, position.mesh)
        wholes = {name: self.program.outputs[path] for name, path in unmade.operands.items()}
        layouts = {name: self._delivered[whole.name] for name, whole in wholes.items()}
        if has_own_rows := is_dealt and layouts["hidden"] == layout:
            del wholes["hidden"]

        def operands() -> dict[str, Tensor]:
            own = dict(shards())
            if any(_gathers(layouts[name]) for name in wholes):
                require_all_reading(ranks.mesh, ("operands", *map(int, logits.shape)))
            for name, whole in wholes.items():
                if hops := _gathers(layouts[name]):
                    own[name] = Resharding(whole, hops, position, ranks.groups)(own[name])
            if is_dealt and not has_own_rows:
                (rows,) = position.ranges(layout).values()
                by_sample = torch.unflatten(own["hidden"], 0, (logits.shape[0], -1))
                own["hidden"] = by_sample[rows.start : rows.stop].flatten(0, 1)
            return own

        if not is_dealt:
            return lazy_logits(unmade, operands, numbers, self.device)
        shape = position.shape(logits.shape, layout)
        local = lazy_logits(unmade, operands, numbers, self.device, shape)
        return dtensors.wrapped(ranks, local, logits, layout)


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
