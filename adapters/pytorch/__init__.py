"""Captures a PyTorch model's training or inference step as a graph, with no weights and no GPU."""

from meshplan.schemas.errors import require_extra

require_extra("torch")

from meshplan.adapters.pytorch.api import capture, capture_source  # noqa: E402

__all__ = ["capture", "capture_source"]
