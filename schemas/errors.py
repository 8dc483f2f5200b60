"""The exceptions, and the check that an optional dependency is installed."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from meshplan.schemas.summary import Summary


class MeshplanError(Exception):
    """The base of every error that meshplan raises on purpose."""


class InputError(MeshplanError):
    """A document, model or argument is wrong. The message names the cause and the cure."""


class InvalidPlanError(MeshplanError):
    """A plan is illegal for its graph, or misstates its figures.

    Attributes:
        code: The rule that it breaks, such as `over_budget`, if the verifier found the fault.
    """

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class MissingExtraError(MeshplanError):
    """An optional dependency is not installed. The message names the install command."""


class NoPlanError(MeshplanError):
    """A solve ended without a plan.

    Attributes:
        summary: Its `status` is `infeasible` or `unknown`, and its `min_memory_bytes` is a budget
            that would do, if one was found.
    """

    def __init__(self, message: str, summary: Summary) -> None:
        super().__init__(message)
        self.summary = summary


Extra = Literal["solver", "server", "torch", "onnx"]

_SOLVER_MODULES = ("highspy", "ortools", "psutil")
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
