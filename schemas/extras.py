"""The optional dependencies, and the error for a missing one."""

from importlib.util import find_spec
from typing import Literal

from meshplan.schemas.errors import MissingExtraError

Extra = Literal["solver", "server", "torch", "onnx"]

_SOLVER_MODULES = ("ortools", "psutil")
_SERVER_MODULES = (
    "fastapi",
    "uvicorn",
    "dbos",
    "alembic",
    "pydantic_settings",
    "prometheus_client",
    "python_multipart",
)
_NEEDS: dict[Extra, tuple[str, tuple[str, ...]]] = {
    "solver": ("Solving on this machine", _SOLVER_MODULES),
    "server": ("The service", (*_SERVER_MODULES, *_SOLVER_MODULES)),
    "onnx": ("Reading an ONNX model", ("onnx",)),
    "torch": ("Capturing or running a PyTorch model", ("torch",)),
}


def require_extra(extra: Extra) -> None:
    """Raises `MissingExtraError` unless the extra is installed. Imports none of it."""
    purpose, modules = _NEEDS[extra]
    if missing := [module for module in modules if find_spec(module) is None]:
        raise MissingExtraError(
            f"{purpose} needs {', '.join(missing)}. Run: pip install 'meshplan[{extra}]'"
        )
