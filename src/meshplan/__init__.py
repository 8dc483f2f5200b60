"""Plan sharding, recomputation and buffer reuse for a training step.

graph = meshplan.capture(model, args, kwargs)
plan = meshplan.plan(graph, devices="h100:8", memory="60GiB")
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshplan.adapters.exports import Launch, export
    from meshplan.adapters.pytorch import capture
    from meshplan.api import plan, search, verify
    from meshplan.client import Client, ServiceError
    from meshplan.runtime import apply, optimize
    from meshplan.schemas.devices import Devices
    from meshplan.schemas.errors import (
        InputError,
        InvalidPlanError,
        MeshplanError,
        MissingExtraError,
        NoPlanError,
    )
    from meshplan.schemas.graph import Graph
    from meshplan.schemas.job import JobRequest
    from meshplan.schemas.plan import Plan
    from meshplan.schemas.studies import SetupAnswer, SetupRequest
    from meshplan.schemas.summary import Summary
    from meshplan.solver.process.supervisor import SolverError

    __version__: str

__all__ = [
    "Client",
    "Devices",
    "Graph",
    "InputError",
    "InvalidPlanError",
    "JobRequest",
    "Launch",
    "MeshplanError",
    "MissingExtraError",
    "NoPlanError",
    "Plan",
    "ServiceError",
    "SetupAnswer",
    "SetupRequest",
    "SolverError",
    "Summary",
    "apply",
    "capture",
    "export",
    "optimize",
    "plan",
    "search",
    "verify",
]

# Each name is imported on first use, so that a command can start its solver before all else.
_NAMES = {
    "adapters.exports": ("Launch", "export"),
    "adapters.pytorch": ("capture",),
    "api": ("plan", "search", "verify"),
    "client": ("Client", "ServiceError"),
    "runtime": ("apply", "optimize"),
    "schemas.devices": ("Devices",),
    "schemas.errors": (
        "InputError", "InvalidPlanError", "MeshplanError", "MissingExtraError", "NoPlanError",
    ),
    "schemas.graph": ("Graph",),
    "schemas.job": ("JobRequest",),
    "schemas.plan": ("Plan",),
    "schemas.studies": ("SetupAnswer", "SetupRequest"),
    "schemas.summary": ("Summary",),
    "solver.process.supervisor": ("SolverError",),
}  # fmt: skip
_NEED_TORCH = ("adapters.pytorch", "runtime")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "__version__"})


if not TYPE_CHECKING:  # Type checkers would take it to mean that any name exists.

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return import_module("importlib.metadata").version("meshplan")
        module = next((module for module, names in _NAMES.items() if name in names), None)
        if module is None:
            raise AttributeError(f"module 'meshplan' has no attribute {name!r}")
        if module in _NEED_TORCH:
            import_module("meshplan.schemas.errors").require_extra("torch")
        return getattr(import_module(f"meshplan.{module}"), name)
