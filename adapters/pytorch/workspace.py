"""The memory that a kernel takes while it runs, beyond its results."""

from meshplan.adapters.pytorch.program import Call
from meshplan.adapters.pytorch.settings import Settings


def workspace_bytes(call: Call, settings: Settings) -> int:
    if settings.target == "cuda" and call.kind.endswith("attention_backward"):
        query, key = call.get("query"), call.get("key")
        # The query's gradient is summed in float32; grouped keys and values get one per query head.
        grouped = 2 * key.size_bytes * (query.shape[1] // key.shape[1])
        return int(4 * query.elements + (grouped if query.shape[1] != key.shape[1] else 0))
    return 0
