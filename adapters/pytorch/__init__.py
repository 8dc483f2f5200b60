"""Captures a PyTorch model's training or inference step as a graph, with no weights and no GPU."""

from meshplan.schemas.errors import MissingExtraError

try:
    import torch  # noqa: F401
except ModuleNotFoundError:
    raise MissingExtraError("Capture needs PyTorch. Run: pip install 'meshplan[torch]'") from None

from meshplan.adapters.pytorch.api import capture, capture_source

__all__ = ["capture", "capture_source"]
