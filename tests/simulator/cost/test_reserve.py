"""A plan runs in a model of PyTorch's allocator that is capped at the plan's own peak."""

from pathlib import Path

import pytest

from benchmarks.support.allocations import Loop, cap_bytes, trained
from benchmarks.support.caching_allocator import OutOfMemoryError
from meshplan.adapters.pytorch import capture_source
from meshplan.schemas.request import Options
from meshplan.simulator.cost.presets import preset_devices
from meshplan.simulator.resolve import resolve_request
from meshplan.solver import solve

LLAMA = Path(__file__).parents[3] / "examples/models/llama-3-8b.json"
LENGTHS = (0.61, 0.93, 1, 0.37, 1)
CASES = {
    "one device": ("h100", "72GiB", {}),
    "one axis, accumulating": ("h100:8", None, {"recipe": "fsdp/selective", "accumulate": 2}),
    "two axes": ("h100:2x4", None, {"recipe": "fsdp/none"}),
}


@pytest.fixture(scope="module")
def graph():
    step = {"batch": 8, "seq": 1000, "precision": "bf16", "optimizer": "adamw-fused"}
    return capture_source(f"hf:{LLAMA}", **step)


def planned(graph, devices, memory, options):
    request = resolve_request(graph.hash, devices, memory, 60, Options(work_limit=0.1, **options))
    return solve(graph, request).plan


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sampled(2)
def test_steps_of_several_lengths_run_within_the_peak(graph, case):
    plan = planned(graph, *CASES[case])
    loop = Loop(graph, plan)
    assert trained(loop, LENGTHS, cap_bytes(plan)).peak_reserved_bytes > 0.95 * cap_bytes(plan)
    with pytest.raises(OutOfMemoryError):  # with room for the tensors and for cuBLAS alone
        trained(loop, LENGTHS, plan.summary.peak_bytes - plan.reserve_bytes + 66 * 2**20)
    assert plan.reserve_bytes > preset_devices("h100").reserve_bytes
    if case == "one device":
        with pytest.raises(OutOfMemoryError):
            trained(loop, LENGTHS, cap_bytes(plan), expands=False)
