"""Runs a few steps of a plan on this machine, and measures their time and memory."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from meshplan.adapters.pytorch import structure
from meshplan.adapters.pytorch.describe.optimizer_learning import named_optimizers
from meshplan.adapters.pytorch.timing import mean_time_s, present_device
from meshplan.adapters.pytorch.trace.tracing import OUTPUT, find_loss
from meshplan.runtime.api import apply
from meshplan.runtime.distributed.collectives.mesh import RankMesh
from meshplan.runtime.distributed.parameters.dtensors import local_part
from meshplan.runtime.measure import peak_bytes
from meshplan.runtime.pipelines.absent import Absent
from meshplan.runtime.planned import runner_of
from meshplan.runtime.profile.machine import started_ranks
from meshplan.runtime.profile.subject import fill, subject_of
from meshplan.schemas.errors import InputError, MeshplanError
from meshplan.schemas.plan import Plan
from meshplan.schemas.units import format_bytes

PATIENCE_S = 60.0
"""No further step is timed once those so far have taken this long."""
LEARNING_RATE = 1e-6


class Measurement(NamedTuple):
    """Each figure is that of the slowest or the fullest rank."""

    step_times_s: tuple[float, ...]
    tensor_bytes: int
    """The peak of all that PyTorch allocated."""
    other_bytes: int
    """What a GPU held beyond PyTorch's allocator: its context, NCCL and other processes."""
    device_name: str
    memory_bytes: int | None
    """All of a GPU's memory."""

    @property
    def step_time_s(self) -> float:
        return statistics.median(self.step_times_s)

    @property
    def peak_bytes(self) -> int:
        return self.tensor_bytes + self.other_bytes


def trial(source: str, plan: Plan, steps: int, report: Callable[[str], None]) -> Measurement:
    """In one process, or in all that `torchrun` started. They must be as many as the plan's."""
    if plan.target == "cuda" and not torch.cuda.is_available():
        raise InputError(
            "The plan is for GPUs, and this machine has none that PyTorch can use. Run it on "
            "those GPUs, or plan for this machine with --devices cpu --target cpu."
        )
    with started_ranks(plan.target) as (ranks, _):
        mesh = init_device_mesh(plan.target, plan.request.mesh) if ranks > 1 else None
        return trial_on(mesh, source, plan, steps, report)


def trial_on(
    mesh: DeviceMesh | None, source: str, plan: Plan, steps: int, report: Callable[[str], None]
) -> Measurement:
    device, ranks = present_device(plan.target), None if mesh is None else RankMesh(mesh)

    def of_all(number: int) -> list[int]:
        return ranks.exchange(number)[0] if ranks else [number]

    try:
        report("Building the model")
        loop = _Loop(source, plan, ranks, device)
        report("Recording the first step")
        loop.step()
        report("Measuring memory")
        tensor_bytes, times_s = loop.peak_bytes(), list[float]()
        while len(times_s) < steps and sum(times_s) < PATIENCE_S:
            report(f"Timing step {len(times_s) + 1} of {steps}")
            of_all(0)  # All begin together.
            times_s.append(max(of_all(round(1e9 * mean_time_s(loop.step, device, 1)))) / 1e9)
    except torch.OutOfMemoryError as error:
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        raise MeshplanError(
            f"The step ran out of memory. Its predicted peak is "
            f"{format_bytes(plan.summary.peak_bytes or 0)}, and this GPU has "
            f"{format_bytes(total_bytes)}, of which {format_bytes(free_bytes)} were left. End any "
            "other process on it, or plan again with a smaller --memory."
        ) from error
    name, other_bytes, memory_bytes = "cpu", 0, None
    if device.type == "cuda":
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        other_bytes = total_bytes - free_bytes - torch.cuda.memory_reserved(device)
        name, memory_bytes = torch.cuda.get_device_name(device), min(of_all(total_bytes))
    fullest = max(zip(of_all(tensor_bytes), of_all(other_bytes), strict=True), key=sum)
    return Measurement(tuple(times_s), *fullest, name, memory_bytes)


class _Loop:
    """The training loop that a plan assumes."""

    def __init__(
        self, source: str, plan: Plan, ranks: RankMesh | None, device: torch.device
    ) -> None:
        record, options = plan.capture, plan.request.options
        assert record is not None
        if record.loss_fn:
            raise InputError(
                "The plan was captured with a loss_fn, which no source names. Plan a source whose "
                "model computes its loss."
            )
        model, call = subject_of(source, plan)
        is_blank = any(parameter.is_meta for parameter in model.parameters())
        if ranks is None:
            fill(model, device, 0) if is_blank else model.to(device)
        if device.type == "cuda" and options.tf32:
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        mesh, compiles = ranks.mesh if ranks else None, options.fused or record.fused
        self._model = apply(model, plan, mesh=mesh, inputs="whole", compile=compiles)
        runner_of(self._model).repeats = True
        if ranks and is_blank:
            fill(self._model, device, ranks.mesh.get_rank())
        self._call, self._device = call.on(lambda _, tensor: tensor.to(device)), device
        self._trains = record.mode == "train"
        self._optimizers = named_optimizers(record.optimizer, self._model) if self._trains else []
        for group in (group for own in self._optimizers for group in own.param_groups):
            group["lr"] = LEARNING_RATE
        is_piped = plan.pipeline is not None  # One call then runs all of a step's passes.
        self._in_flight = 1 if is_piped else options.in_flight
        self._groups = 1 if is_piped else plan.phases[0].repeat // options.in_flight
        autocast = getattr(torch, record.autocast) if record.autocast else None
        self._autocast = partial(torch.autocast, device.type, autocast, enabled=bool(autocast))

    def step(self) -> None:
        for _ in range(self._groups):
            self._passes()
        for optimizer in self._optimizers:
            optimizer.step()
        self._model.zero_grad()

    def peak_bytes(self) -> int:
        """Of one step, once the optimizer has its state."""
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
            self.step()
            return torch.cuda.max_memory_allocated(self._device)
        states = [own.state.values() for own in self._optimizers]
        held = [*self._model.parameters(), *self._model.buffers(), *self._call.tensors().values()]
        held += structure.tensors_in([list(own) for own in states], "").values()
        return peak_bytes(self.step, [local_part(t) for t in held if not isinstance(t, Absent)])

    def _passes(self) -> None:
        with torch.set_grad_enabled(self._trains), self._autocast():
            ends = [_ends(self._call.call_model(self._model)) for _ in range(self._in_flight)]
        if self._trains:
            tensors = [tensor for own in ends for tensor in own]
            torch.autograd.backward(tensors, [torch.ones_like(tensor) for tensor in tensors])


def _ends(returned: object) -> list[Tensor]:
    """Where backward starts: at the loss, or else at every output."""
    outputs = structure.tensors_in(returned, OUTPUT, into_objects=False)
    loss = find_loss(outputs)
    return [outputs[loss]] if loss else [own for own in outputs.values() if own.requires_grad]
