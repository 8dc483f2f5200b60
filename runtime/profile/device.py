"""What one device achieves: matmuls, attention, memory traffic and launches."""

import os
import warnings
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from meshplan.adapters.pytorch.describe import dtype_name
from meshplan.adapters.pytorch.timing import median_time_s
from meshplan.runtime.solved_plans import devices_in_use
from meshplan.schemas.devices import Devices
from meshplan.simulator.dense import BACKWARD_PRODUCTS, FORWARD_PRODUCTS

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MATMUL_SIDES = (128, 256, 512, 1024, 2048, 4096, 8192)
LONG_ENOUGH_S = 0.01
STREAM_BYTES = {"cpu": 2**21, "cuda": 2**27}
STREAM_RESULTS = 8
ATTENTION_SHAPES = {"cpu": (2, 4, 256, 64), "cuda": (4, 16, 4096, 128)}


def measured_device(device: torch.device, ranks_on_host: int = 1) -> Devices:
    """What cannot be timed, such as the reserve, is the preset's."""
    with warnings.catch_warnings(record=True) as unknown:
        warnings.simplefilter("always")
        preset = devices_in_use(device, device.type)
    rates = {dtype: _matmul_flops_per_s(dtype, device) for dtype in DTYPES}
    usual = torch.bfloat16 if device.type == "cuda" else torch.float32
    one = torch.ones(1, device=device)
    measured = {
        "name": f"cpu, threads: {torch.get_num_threads()}",
        "flops_per_s": {dtype_name(dtype): rate for dtype, rate in rates.items()},
        "peak_flops_per_s": {} if unknown else preset.peak_flops_per_s,
        "attention_efficiency": _attention_flops_per_s(usual, device) / rates[usual],
        "memory_bandwidth_bytes_per_s": _bandwidth_bytes_per_s(device),
        "launch_s": median_time_s(partial(torch.ops.aten.add.Tensor, one, one), device),
    }
    if device.type == "cuda":
        measured["name"] = torch.cuda.get_device_name(device)
    else:
        host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        measured["memory_bytes"] = host_bytes // ranks_on_host
    return Devices.parse(preset.model_dump() | measured)


def _matmul_flops_per_s(dtype: torch.dtype, device: torch.device) -> float:
    """The side doubles until a product is long, which is soon where a dtype is emulated."""
    for side in MATMUL_SIDES:
        left, right = torch.randn(2, side, side, dtype=dtype, device=device)
        time_s = median_time_s(partial(torch.mm, left, right), device)
        if time_s > LONG_ENOUGH_S:
            break
    return 2 * side**3 / time_s


def _attention_flops_per_s(dtype: torch.dtype, device: torch.device) -> float:
    """Forward and backward, and causal, which counts half."""
    shape = ATTENTION_SHAPES[device.type]
    operands = [torch.randn(shape, dtype=dtype, device=device).requires_grad_() for _ in range(3)]

    def attend() -> None:
        query, key, value = operands
        result = scaled_dot_product_attention(query, key, value, is_causal=True)
        torch.autograd.grad(result, operands, query)

    flops = (FORWARD_PRODUCTS + BACKWARD_PRODUCTS) * operands[0].numel() * shape[2]
    with torch.enable_grad():
        return flops / median_time_s(attend, device)


def _bandwidth_bytes_per_s(device: torch.device) -> float:
    """Each result is newly allocated and kept, as those of a forward pass are."""
    size_bytes = STREAM_BYTES[device.type]
    operands = torch.rand(STREAM_RESULTS, 2, size_bytes // 4, device=device)
    time_s = median_time_s(lambda: [left + right for left, right in operands], device)
    return 3 * STREAM_RESULTS * size_bytes / time_s
