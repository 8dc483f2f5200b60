"""Turns a plan's steps into one rank's instructions."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.program import Call, Program, Value
from meshplan.runtime import randomness
from meshplan.runtime.assembler import Assembler
from meshplan.runtime.executable import Executable
from meshplan.runtime.frame import Frame, Instruction
from meshplan.runtime.fusing import Fuse
from meshplan.runtime.local_call import LocalCall
from meshplan.runtime.ranks import dtensors
from meshplan.runtime.ranks.buckets import Parcel
from meshplan.runtime.ranks.couriers import courier_for
from meshplan.runtime.ranks.held_back import HeldBack, final_reductions
from meshplan.runtime.ranks.moves import Move, cut_out
from meshplan.runtime.ranks.pending import Unreduced
from meshplan.runtime.ranks.shard_call import shard_call
from meshplan.runtime.ranks.standing_sums import StandingSum, StandingSums
from meshplan.runtime.ranks.team import Team
from meshplan.schemas.layout import PARTIAL, REPLICATED, Layout, Shard, parse_layout
from meshplan.schemas.plan import Deliver, Plan, Run, Start, Step, Wait
from meshplan.simulator.collectives import Hop
from meshplan.simulator.layouts import can_rest, replicated


class RankAssembler(Assembler):
    def __init__(
        self, program: Program, plan: Plan, team: Team, held_back: HeldBack, sums: StandingSums
    ) -> None:
        super().__init__(program, plan, team.device)
        self.team, self._held_back, self._sums = team, held_back, sums
        self._courier = courier_for(team.device)
        self._traced = {v.name: v for call in program.calls for v in call.inputs + call.outputs}
        self._numbers = {call.name: number for number, call in enumerate(program.calls)}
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

    def instruction(self, step: Step) -> Instruction:
        match step:
            case Start():
                return self._start(step)
            case Wait():
                return partial(_wait, step.target)
        return super().instruction(step)

    def local_call(self, call: Call, step: Run) -> LocalCall:
        strategy = tuple(map(self._layout, step.inputs + step.outputs))
        return shard_call(call, self.arguments(call), step.overwrites, strategy, self.team.position)

    def begin_backward(self, frame: Frame) -> None:
        self._sums.switch_to(self._standing)
        self._held_back.begin(self.plan, self._final_reductions.values())
        self._sums.begin_backward(self.plan.phases[0].repeat)

    def _standing_sum(self, step: Start) -> StandingSum:
        gradient = self._whole(step.source)
        layouts = self._layout(step.source), self._layout(step.target)
        return StandingSum(self._leaves[gradient].name, gradient, *layouts, self._move(step))

    def _whole(self, value: int) -> Value:
        return self._traced[self.plan.values[value].tensor]

    def _layout(self, value: int) -> Layout:
        return dtensors.layout_of(self.plan, value)

    def _drawing(self, run: Instruction, call: Call, step: Run) -> Instruction:
        """A seed per op and shard: replicas draw alike, and so does a recompute."""
        along_axes = zip(*map(self._layout, step.inputs + step.outputs), strict=True)
        shard = tuple(
            coordinate if set(placements) != {REPLICATED} else 0
            for placements, coordinate in zip(
                along_axes, self.team.position.coordinates, strict=False
            )
        )
        generator, number = self.generator(call), self._numbers[call.name]

        def draw(frame: Frame) -> None:
            with randomness.seeded(generator, abs(hash((frame.seed, number, shard)))):
                run(frame)

        return draw

    def _move(self, step: Start) -> Move:
        whole, layout, hops = self._whole(step.source), self._layout(step.source), []
        for collective in step.collectives:
            after = parse_layout(collective.layout, whole.shape)
            hops.append(Hop(collective.kind, collective.axis, layout, after))
            layout = after
        wires = self.team.background_wires if step.background else self.team.wires
        return Move(whole, hops, self.team.position, wires)

    def _start(self, step: Start) -> Instruction:
        source, target, is_background = step.source, step.target, step.background
        move, courier = self._move(step), self._courier
        parcel = self._parcels.get(target) if is_background else None

        def send(frame: Frame, tensor: Tensor) -> None:
            if parcel:
                parcel.members[target] = (move, tensor)
            elif is_background:
                frame.arriving[target] = courier.start(move, tensor)
            else:
                frame.values[target] = move(tensor)

        def start(frame: Frame) -> None:
            send(frame, frame.values[source])

        is_final = target in self._final_reductions
        own = self._holding_back(step, move, send) if is_final else start
        return parcel.around(target, own) if parcel else own

    def _holding_back(
        self, step: Start, move: Move, send: Callable[[Frame, Tensor], None]
    ) -> Instruction:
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

        def start(frame: Frame) -> None:
            term = frame.values[step.source]
            earlier = held.take(name)
            if earlier is not None:
                term = earlier.total.add_(term)
            if not held.holds(name):
                send(frame, term)
                return
            held.keep(name, earlier or Unreduced(term.clone(), reduce))
            frame.values[step.target] = move.blank(term.to("meta"))

        return start

    def _receive(self, call: Call, step: Run) -> Instruction:
        team, value = self.team, step.outputs[0]
        whole, layout = call.outputs[0], self._layout(value)
        shape, nearest = team.position.shape(whole.shape, layout), self._nearest(whole, layout)

        def receive(frame: Frame) -> None:
            given = frame.incoming.pop(whole.name, None)
            if given is not None:
                given = dtensors.in_layout(team, given, nearest).to_local()
                if nearest != layout:
                    given = cut_out(given, whole, layout, team.position)
            if given is None or not given.permute(whole.order).is_contiguous():
                made = kernels.empty(shape, whole.order, whole.dtype, self.device)
                given = made.zero_() if given is None else made.copy_(given)
            frame.values[value] = given

        return receive

    def _deliver(self, step: Deliver) -> Instruction:
        team, whole, layout = self.team, self._whole(step.value), self._layout(step.value)
        nearest = layout if whole.role == "gradient" else self._nearest(whole, layout)
        gather = None
        if nearest != layout:
            gather = Move(whole, _gathers(layout), team.position, team.wires)
        is_plain = whole not in self._leaves and not any(isinstance(p, Shard) for p in nearest)

        def deliver(frame: Frame) -> None:
            local = frame.values[step.value]
            if local.is_meta:  # held back
                return
            if gather is not None:
                local = gather(local)
            shown = local if is_plain else dtensors.wrapped(team, local, whole, nearest)
            frame.delivered[whole.name] = shown

        return deliver

    def _nearest(self, whole: Value, layout: Layout) -> Layout:
        """The layout, if a DTensor can express it."""
        mesh = self.team.position.mesh
        return layout if can_rest(layout, whole.shape, mesh) else replicated(mesh)


class RankExecutable(Executable):
    def __init__(self, assembler: RankAssembler, fuse: Fuse | None = None) -> None:
        super().__init__(assembler, fuse)
        if self.backward:
            self.backward[0].instructions.insert(0, assembler.begin_backward)
        self.draws = any(map(randomness.may_draw, self.program.calls))
        self.resting = {n: dtensors.layout_of(self.plan, v) for n, v in self.plan.given.items()}
        self.seed = 0
        """Of the next pass, and the same on every rank."""
        self.has_run = False

    def frame(self, given: Mapping[Value, Tensor]) -> Frame:
        frame = super().frame({v: dtensors.local_part(tensor) for v, tensor in given.items()})
        frame.seed = self.seed
        return frame


def _wait(target: int, frame: Frame) -> None:
    if arrive := frame.arriving.pop(target, None):
        frame.values[target] = arrive()


def _gathers(layout: Layout) -> list[Hop]:
    hops = []
    for axis in reversed(range(len(layout))):
        if layout[axis] != REPLICATED:
            after: Layout = (*layout[:axis], REPLICATED, *layout[axis + 1 :])
            hops.append(Hop("all_gather", axis, layout, after))
            layout = after
    return hops
