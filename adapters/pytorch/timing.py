"""Times kernels on this machine, and with that the ops of a captured step."""

import statistics
import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from meshplan.adapters.ops.calls import CHUNKED_LOSS
from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.program import OpCall, SsaValue, substitute
from meshplan.adapters.pytorch.step import CapturedStep
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph

ROUNDS = 5
LEAST_ROUND_S = 1e-3
MOST_REPEATS = 200


def median_time_s(run: Callable[[], object], device: torch.device) -> float:
    """Short kernels run many in a row, as in a step, so a GPU's queue stays full."""
    run()
    repeats = min(int(LEAST_ROUND_S / mean_time_s(run, device, 1)) + 1, MOST_REPEATS)
    return statistics.median(mean_time_s(run, device, repeats) for _ in range(ROUNDS))


def mean_time_s(run: Callable[[], object], device: torch.device, repeats: int) -> float:
    _drain(device)
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    _drain(device)
    return (time.perf_counter() - start) / repeats


def present_device(kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError("There is no CUDA device to measure. Use a machine with one, or the CPU.")
    return torch.device("cuda", torch.cuda.current_device())


def with_timed_ops(step: CapturedStep) -> CapturedStep:
    """Each distinct op runs alone, on made-up values. The user's generators are left as found."""
    traced, device = step.program.device, present_device(step.settings.target)
    device = traced if traced.type == device.type else device
    likenesses = {call.name: _likeness(call) for call in filter(_can_time, step.program.calls)}
    distinct = {likenesses[c.name]: c for c in step.program.calls if c.name in likenesses}
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.no_grad(), torch.autocast(device.type, enabled=False):
        rounds = [
            {likeness: _call_time_s(call, traced, device) for likeness, call in distinct.items()}
            for _ in range(1 if gpus else ROUNDS)
        ]
    times_s = {
        name: statistics.median(own[likeness] or 0 for own in rounds)
        for name, likeness in likenesses.items()
    }
    ops = tuple(
        op.model_copy(update={"time_s": times_s.get(op.name) or op.time_s}) for op in step.graph.ops
    )
    fields = {name: getattr(step.graph, name) for name in Graph.model_fields}
    return replace(step, graph=Graph(**fields | {"ops": ops}))


def _can_time(call: OpCall) -> bool:
    """The work of a grouped matmul lies in its offsets, and a user's op may have side effects.

    A chunked loss is priced by its variants.
    """
    is_aten = call.op is None or call.op.namespace == "aten"
    is_kernel = not (call.view or call.impure or call.kernel is kernels.incoming_gradient)
    return is_aten and is_kernel and call.kind not in ("_grouped_mm", CHUNKED_LOSS)


def _likeness(call: OpCall) -> Hashable:
    return call.kernel, repr(substitute(call.arguments, lambda v: (v.shape, v.stride, v.dtype)))


def _call_time_s(call: OpCall, traced: torch.device, device: torch.device) -> float | None:
    try:
        arguments = substitute(
            call.arguments, lambda v: _made_up(v, device if v.device == traced else v.device)
        )
        if arguments.get("device") == traced:
            arguments["device"] = device
        if "generator" in arguments:
            arguments["generator"] = None
        run = partial(call.kernel, **arguments)
        # A CPU that repeated the op would find it all in its caches, which a step does not.
        return mean_time_s(run, device, 1) if device.type == "cpu" else median_time_s(run, device)
    except torch.OutOfMemoryError:
        raise InputError(
            f"The op {call.name!r} does not fit on one device, so it cannot be timed. Capture a "
            "smaller batch, or leave the ops untimed."
        ) from None
    except (RuntimeError, IndexError):  # it refuses the values, as an integer division does zeros
        return None


def _made_up(value: SsaValue, device: torch.device) -> Tensor:
    """Zero is a valid index, and numbers just under 1 take no kernel's slow path."""
    span = 1 + sum((size - 1) * step for size, step in zip(value.shape, value.stride, strict=True))
    memory = torch.zeros(span if value.elements else 0, dtype=value.dtype, device=device)
    if value.dtype.is_floating_point:
        memory.uniform_(0.5, 1)
    return memory.as_strided(value.shape, value.stride)


def _drain(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
