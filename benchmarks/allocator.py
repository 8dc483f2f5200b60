"""Trains large plans in a model of PyTorch's CUDA allocator, which is capped at each plan's peak.

    python -m benchmarks.allocator [--case GRAPH DEVICES MEMORY]...

Nothing here runs on a GPU. Predicted is the plan's peak without the context and the communicators.
Each ratio is reserved over predicted: at the least cap under which six steps of several lengths
run, with expandable segments and with PyTorch's defaults; and with no cap. A retry empties the
cache, and they are counted in the last step.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import meshplan
from benchmarks.support.allocations import Loop, cap_bytes, trained
from benchmarks.support.caching_allocator import MIB, OutOfMemoryError
from meshplan.schemas.graph import Graph

GIB = 2**30
LLAMA = f"hf:{Path(__file__).parents[1] / 'examples/models/llama-3-8b.json'}"
LENGTHS = (0.83, 1, 0.52, 0.97, 1, 1)
"""Of each step, as a share of the planned one."""
CASES = (
    ({"batch": 3, "seq": 3000, "precision": "bf16", "optimizer": "muon"}, "h100", "60GiB"),
    ({"batch": 1, "seq": 7000, "precision": "bf16", "optimizer": "adamw-8bit"}, "h200", "56GiB"),
    ({"batch": 16, "seq": 2500, "optimizer": "adamw-fused"}, "a100-40gb:8", "38GiB"),
)
TIME_LIMIT_S = 8
PRECISION_BYTES = 64 * MIB


def least_cap_bytes(loop: Loop, low: int, high: int, expands: bool) -> int:
    """By bisection, although a cap that fails may lie just above one that does not."""
    while high - low > PRECISION_BYTES * (1 if expands else 8):
        middle = (low + high) // 2
        try:
            trained(loop, LENGTHS, middle, expands)
            high = middle
        except OutOfMemoryError:
            low = middle
    return high


def row(graph: Graph, devices: str, memory: str) -> str:
    plan = meshplan.plan(graph, devices, memory, time_limit=TIME_LIMIT_S + len(graph.ops) / 2000)
    loop, cap = Loop(graph, plan), cap_bytes(plan)
    live_bytes = max(plan.memory_bytes) - plan.reserve_bytes
    try:
        retries = str(trained(loop, LENGTHS, cap).retries)
    except OutOfMemoryError:
        retries = "OUT OF MEMORY"
    reserved = (
        least_cap_bytes(loop, live_bytes, 2 * cap - live_bytes, expands=True),
        least_cap_bytes(loop, live_bytes, int(1.3 * cap), expands=False),
        trained(loop, LENGTHS, 4 * cap).peak_reserved_bytes,
    )
    ratios = " | ".join(f"{size / cap:.3f}" for size in reserved)
    sizes = f"{live_bytes / GIB:.2f} | {cap / GIB:.2f}"
    return f"| {graph.title} | `{devices}`, {memory} | {sizes} | {ratios} | {retries} |"


def own_cases() -> Iterator[tuple[Graph, str, str]]:
    from meshplan.adapters.pytorch import capture_source

    for step, devices, memory in CASES:
        title = "Llama-3-8B, {batch} x {seq}, {optimizer}".format(**step)
        yield capture_source(LLAMA, **step).model_copy(update={"title": title}), devices, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs=3, action="append", metavar=("GRAPH", "DEVICES", "MEMORY"))
    given = parser.parse_args().case
    print(
        "| step | budget | live, GiB | predicted, GiB | expandable | default | no cap | retries |"
    )
    print("|---" * 8 + "|")
    for case in ((Graph.load(path), *rest) for path, *rest in given) if given else own_cases():
        print(row(*case), flush=True)


if __name__ == "__main__":
    main()
