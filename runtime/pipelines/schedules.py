"""A rank's stages as `torch.distributed.pipelining` drives them.

Its schedules say when to compute, to send and to receive. Its own stages would make room for all
micro-batches at once, and its schedules keep what they send until the step ends. So these stages
post the transfers themselves, at the same points, and free each one's memory when it is done.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import pipelining

from meshplan.adapters.pytorch import internals
from meshplan.runtime.calls.traced import Traced
from meshplan.runtime.pipelines.mesh import PipelineMesh
from meshplan.runtime.pipelines.stages import StageFrame, Term
from meshplan.runtime.pipelines.steps import PipelinedStep
from meshplan.schemas.pipeline import LOOPED_SCHEDULES, ScheduleName
from meshplan.simulator.pipeline.course import Timetable

_CLASSES: dict[ScheduleName, Any] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved-1f1b": pipelining.ScheduleInterleaved1F1B,
    "looped-bfs": pipelining.ScheduleLoopedBFS,
}
Sums = dict[str, tuple[Term, Tensor]]


class MicroBatch(NamedTuple):
    traced: Traced
    step: PipelinedStep


class Outcome(NamedTuple):
    """What a rank's passes leave."""

    sums: list[Sums]
    """Of each of its stages."""
    loss: Tensor
    scale: Tensor
    """What makes the sums the gradients of that loss."""


class Schedule:
    """Runs this rank's part of every step."""

    def __init__(self, table: Timetable, mesh: PipelineMesh) -> None:
        self._table, self._mesh = table, mesh
        self._make()

    def run(self, micro_batches: Sequence[MicroBatch]) -> Outcome:
        mesh, link = self._mesh, _Link(self._mesh, pairs_up=self._table.schedule == "1f1b")
        run = _Run(micro_batches, link, _WeightedLoss(mesh.device, len(micro_batches)))
        for stage in self._stages:
            stage.run = run
        try:
            # The loss is a part of the last stage's plan, so the targets are only for show.
            self._schedule.step(target=torch.empty(len(micro_batches), 0), return_outputs=False)
            link.finish()
        except BaseException:
            self._make()  # it holds the state of half a step
            raise
        finally:
            for stage in self._stages:
                stage.run = None
        figures = run.loss.figures(micro_batches[0].step.weighting.is_sum)
        mesh.group.broadcast(figures, mesh.size - 1)
        return Outcome([run.sums[number] for number in sorted(run.sums)], *figures)

    def _make(self) -> None:
        table, mesh = self._table, self._mesh
        self._stages = [_Stage(number, table.stages, mesh) for number in table.stages_of(mesh.rank)]
        own = self._stages if table.schedule in LOOPED_SCHEDULES else self._stages[0]
        self._schedule = _CLASSES[table.schedule](
            own, table.micro_batches, loss_fn=lambda _, target: target, scale_grads=False
        )


class _Posted:
    """Transfers under way. It keeps their tensors until they are done."""

    def __init__(self, ops: list[dist.P2POp]) -> None:
        self._ops, self._works = ops, dist.batch_isend_irecv(ops) if ops else []

    def wait(self) -> None:
        for work in self._works:
            work.wait()
        self._ops, self._works = [], []


class _Link:
    """This device's transfers. In each direction, one at most is leaving."""

    def __init__(self, mesh: PipelineMesh, pairs_up: bool) -> None:
        """With `pairs_up`, a send goes with the next receive: two that cross would block a GPU."""
        self._mesh, self._pairs_up = mesh, pairs_up
        self._due: dict[int, list[dist.P2POp]] = {}
        self._leaving: dict[int, _Posted] = {}

    def send(self, tensors: Mapping[str, Tensor], direction: int) -> None:
        self._post([])
        if earlier := self._leaving.pop(direction, None):
            earlier.wait()
        self._due[direction] = self._ops(dist.isend, tensors, direction)
        if not self._pairs_up:
            self._post([])

    def receive(self, blanks: Mapping[str, Tensor], direction: int) -> _Posted:
        return self._post(self._ops(dist.irecv, blanks, -direction))

    def finish(self) -> None:
        self._post([])
        for posted in self._leaving.values():
            posted.wait()

    def _post(self, receives: list[dist.P2POp]) -> _Posted:
        posted = _Posted([op for ops in self._due.values() for op in ops] + receives)
        self._leaving |= dict.fromkeys(self._due, posted)
        self._due = {}
        return posted

    def _ops(self, kind: Any, tensors: Mapping[str, Tensor], offset: int) -> list[dist.P2POp]:
        """Both ends go by name, and move bytes, since no backend takes every dtype."""
        mesh, own = self._mesh, (tensors[name] for name in sorted(tensors))
        flat = (t.as_strided((t.numel(),), (1,)).view(torch.uint8) for t in own if t.numel())
        peer, group = mesh.peer(mesh.rank + offset), mesh.group.process_group
        return [dist.P2POp(kind, tensor, peer, group) for tensor in flat]


class _WeightedLoss:
    """Sums the losses. The weights' total is not known until the end, so the first stands in."""

    def __init__(self, device: torch.device, micro_batches: int) -> None:
        self._micro_batches = micro_batches
        self._one = torch.ones((), dtype=torch.float64, device=device)
        self._total, self._weight, self._unit = 0 * self._one, 0 * self._one, self._one
        self._is_first = True

    def add(self, loss: Tensor, count: Tensor | None, is_sum: bool) -> Tensor:
        """Gives the gradient at which this loss's backward starts."""
        weight = self._one if count is None else count
        if self._is_first and not is_sum:
            self._unit = self._micro_batches * weight.where(weight > 0, 1)
        self._is_first = False
        self._total, self._weight = self._total + weight * loss, self._weight + weight
        return (weight / self._unit).to(loss.dtype)

    def figures(self, is_sum: bool) -> Tensor:
        """The step's loss, and the factor that its gradients lack."""
        weight = self._one if is_sum else self._weight
        return torch.stack([self._total / weight, self._unit / weight.where(weight > 0, 1)])


@dataclass
class _Run:
    """One step on this rank. Its passes go by their stage and their micro-batch."""

    micro_batches: Sequence[MicroBatch]
    link: _Link
    loss: _WeightedLoss
    sums: dict[int, Sums] = field(default_factory=dict)
    passes: dict[tuple[int, int], tuple[StageFrame, Iterator[None]]] = field(default_factory=dict)
    arriving: dict[tuple[int, int], tuple[_Posted, dict[str, Tensor]]] = field(default_factory=dict)
    leaving: dict[tuple[int, int], dict[str, Tensor]] = field(default_factory=dict)


class _Stage(internals.ScheduledStage):
    """What a schedule calls. The transfers that it is given back are none."""

    def __init__(self, number: int, stages: int, mesh: PipelineMesh) -> None:
        super().__init__(number, stages, mesh.group.process_group, mesh.device)
        self.run: _Run | None = None

    def get_fwd_recv_ops(self, micro_batch: int) -> list[dist.P2POp]:
        return self._receive(micro_batch, "forward", 1)

    def get_bwd_recv_ops(self, micro_batch: int) -> list[dist.P2POp]:
        return self._receive(micro_batch, "backward", -1)

    def get_fwd_send_ops(self, micro_batch: int) -> list[dist.P2POp]:
        return self._send(micro_batch, 1)

    def get_bwd_send_ops(self, micro_batch: int) -> list[dist.P2POp]:
        return self._send(micro_batch, -1)

    def forward_one_chunk(self, micro_batch: int, *_: object, **__: object) -> None:
        run, number = self._running, self.stage_index
        traced, step = run.micro_batches[micro_batch]
        frame = StageFrame(traced.draws, sums=run.sums.setdefault(number, {}))
        with torch.no_grad():
            run.passes[number, micro_batch] = frame, step.codes[number].start(traced, frame)
        self._advance(micro_batch)
        if self.is_last:
            loss = frame.delivered.pop(step.loss.name)
            seed = run.loss.add(loss, frame.count, step.weighting.is_sum)
            frame.incoming = {own.name: seed for own in step.program.incoming.values()}

    def backward_one_chunk(self, micro_batch: int, *_: object, **__: object) -> None:
        self._advance(micro_batch)
        del self._running.passes[self.stage_index, micro_batch]

    @property
    def _running(self) -> _Run:
        assert self.run is not None
        return self.run

    def _advance(self, micro_batch: int) -> None:
        run, key = self._running, (self.stage_index, micro_batch)
        frame, steps = run.passes[key]
        if key in run.arriving:
            posted, blanks = run.arriving.pop(key)
            posted.wait()
            frame.incoming.update(blanks)
            blanks.clear()
        # Autocast's casts were captured as ops, so it must not add more.
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            next(steps, None)
        if frame.sent:
            run.leaving[key], frame.sent = frame.sent, {}

    def _receive(self, micro_batch: int, phase: str, direction: int) -> list[dist.P2POp]:
        run = self._running
        blanks = run.micro_batches[micro_batch].step.codes[self.stage_index].blanks(phase)
        posted = run.link.receive(blanks, direction)
        if blanks:
            run.arriving[self.stage_index, micro_batch] = posted, blanks
        return []

    def _send(self, micro_batch: int, direction: int) -> list[dist.P2POp]:
        run = self._running
        if tensors := run.leaving.pop((self.stage_index, micro_batch), None):
            run.link.send(tensors, direction)
        return []
