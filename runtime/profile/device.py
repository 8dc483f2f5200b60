"""What one device achieves: matmuls, attention, memory traffic and launches."""

import os
import statistics
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from meshplan.adapters.pytorch.describe.graph import dtype_name
from meshplan.adapters.pytorch.timing import mean_time_s, median_time_s
from meshplan.runtime.plans.solved import devices_in_use
from meshplan.schemas.devices import Devices
from meshplan.simulator.cost.dense import BACKWARD_PRODUCTS, FORWARD_PRODUCTS

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MATMUL_SIDES = (128, 256, 512, 1024, 2048, 4096, 8192)
LONG_ENOUGH_S = 0.01
STREAM_BYTES = 2**27
"""Of each operand: more than a cache holds."""
CORE_CACHE_BYTES = 2**21
ATTENTION_SHAPES = {"cpu": (2, 4, 256, 64), "cuda": (4, 16, 4096, 128)}
SWEEPS = 11
WINDOW_S = 0.1
LAUNCHES = 20

Probe = Callable[[], float]
"""Measures one figure once."""


def measured_device(device: torch.device, ranks_on_host: int = 1) -> Devices:
    """What cannot be timed, such as the reserve, is the preset's."""
    with warnings.catch_warnings(record=True) as unknown:
        warnings.simplefilter("always")
        preset = devices_in_use(device, device.type)
    usual = torch.bfloat16 if device.type == "cuda" else torch.float32
    probes = [_attention(usual, device), _stream(device), _launch(device)]
    probes += [_matmul(dtype, device) for dtype in DTYPES]
    # The probes take turns for some seconds, since a machine's speed wanders.
    sweeps = [[probe() for probe in probes] for _ in range(SWEEPS)]
    attention, bandwidth, launch_s, *rates = map(statistics.median, zip(*sweeps, strict=True))
    measured = {
        "flops_per_s": dict(zip(map(dtype_name, DTYPES), rates, strict=True)),
        "peak_flops_per_s": {} if unknown else preset.peak_flops_per_s,
        "attention_efficiency": attention / rates[DTYPES.index(usual)],
        "memory_bandwidth_bytes_per_s": bandwidth,
        "launch_s": launch_s,
        "is_estimate": False,
    }
    if device.type == "cuda":
        measured["name"] = torch.cuda.get_device_name(device)
        # Timing TF32 would take a change to the whole process's settings.
        has_tf32 = preset.tf32_flops_per_s and torch.cuda.get_device_capability(device) >= (8, 0)
        measured["tf32_flops_per_s"] = rates[DTYPES.index(usual)] / 2 if has_tf32 else None
    else:
        host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        measured["name"] = f"cpu, threads: {torch.get_num_threads()}"
        measured["memory_bytes"] = host_bytes // ranks_on_host
        measured["unhidden_share"] = 1  # A core packs a matmul's operands, and then multiplies.
    return Devices.parse(preset.model_dump() | measured)


def _rate(work: float, run: Callable[[], object], device: torch.device) -> Probe:
    """A mean over a window, as a step too sits through every short stall."""
    repeats = int(WINDOW_S / median_time_s(run, device)) + 1
    return lambda: work / mean_time_s(run, device, repeats)


def _matmul(dtype: torch.dtype, device: torch.device) -> Probe:
    """The side doubles until a product is long, which is soon where a dtype is emulated."""
    for side in MATMUL_SIDES:
        left, right = torch.randn(2, side, side, dtype=dtype, device=device)
        if median_time_s(multiply := partial(torch.mm, left, right), device) > LONG_ENOUGH_S:
            break
    return _rate(2 * side**3, multiply, device)


def _attention(dtype: torch.dtype, device: torch.device) -> Probe:
    """Forward and backward, and causal, which counts half."""
    shape = ATTENTION_SHAPES[device.type]
    operands = [torch.randn(shape, dtype=dtype, device=device).requires_grad_() for _ in range(3)]

    def attend() -> None:
        query, key, value = operands
        with torch.enable_grad():
            result = scaled_dot_product_attention(query, key, value, is_causal=True)
        torch.autograd.grad(result, operands, query)

    flops = (FORWARD_PRODUCTS + BACKWARD_PRODUCTS) * operands[0].numel() * shape[2]
    return _rate(flops, attend, device)


def _stream(device: torch.device) -> Probe:
    """Into a result that exists: whether a new one costs page faults is up to malloc."""
    left, right, result = torch.ones(3, STREAM_BYTES // 4, device=device)
    return _rate(3 * STREAM_BYTES, partial(torch.add, left, right, out=result), device)


def _launch(device: torch.device) -> Probe:
    """On the CPU a launch follows a kernel that has driven its code out of the core's caches."""
    one = torch.ones(1, device=device)
    launch = partial(torch.ops.aten.add.Tensor, one, one)
    if device.type == "cuda":
        return partial(median_time_s, launch, device)
    large = torch.rand(CORE_CACHE_BYTES // 4)

    def after_a_kernel_s() -> float:
        large.neg_()
        return mean_time_s(launch, device, 1)

    return lambda: statistics.median(after_a_kernel_s() for _ in range(LAUNCHES))
