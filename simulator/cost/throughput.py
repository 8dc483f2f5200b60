"""A step time as samples, tokens and useful FLOPs per second."""

from itertools import compress

from meshplan.schemas.graph import Graph
from meshplan.schemas.request import Request
from meshplan.schemas.summary import Throughput
from meshplan.simulator.cost.dense import is_dense, model_flops
from meshplan.simulator.cost.kernels import rate_of, uses_tf32


def throughput(graph: Graph, request: Request, step_time_s: float) -> Throughput | None:
    """The rates of a step. Tokens are the elements of the first batch of integer sequences."""
    if not step_time_s:
        return None
    devices = request.devices
    passes_per_s = graph.passes * request.options.passes / step_time_s
    batched = [t for t in graph.tensors if t.role == "input" and t.batch_dim is not None]
    rows = next((t.shape[t.batch_dim or 0] for t in batched), None)
    tokens = next((t.elements for t in batched if len(t.shape) == 2 and "int" in t.dtype), None)
    peaks = devices.flops_per_s | devices.peak_flops_per_s
    tf32_peak = max(peaks.get("bfloat16", 0.0) / 2, devices.tf32_flops_per_s or 0.0)
    at_peak_s = sum(
        model_flops(op)
        / (tf32_peak if uses_tf32(request, graph, op) else rate_of(peaks, graph, op))
        for op in compress(graph.ops, graph.per_op(is_dense).values())
        if op.phase != "optimizer"
    )
    return Throughput(
        samples_per_s=rows and rows * passes_per_s,
        tokens_per_s=tokens and tokens * passes_per_s,
        model_flops_utilization=at_peak_s * passes_per_s / devices.count,
    )
