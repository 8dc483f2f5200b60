"""Runs a plan in PyTorch."""

from meshplan.schemas.errors import require_extra

require_extra("torch")

from meshplan.runtime.api import apply, optimize  # noqa: E402

__all__ = ["apply", "optimize"]
