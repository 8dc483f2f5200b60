"""Plan sharding, recomputation and buffer reuse for a training step.

graph = meshplan.capture(model, args, kwargs)
plan = meshplan.plan(graph, devices="h100:8", memory="60GiB")
"""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from meshplan.schemas.devices import Devices
from meshplan.schemas.errors import (
    Extra,
    InputError,
    InvalidPlanError,
    MeshplanError,
    MissingExtraError,
    NoPlanError,
    require_extra,
)
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.plan import Plan
from meshplan.schemas.studies import DEFAULT_MAX_SOLVES, SetupAnswer, SetupRequest
from meshplan.schemas.summary import Summary

if TYPE_CHECKING:
    from meshplan.adapters.pytorch import capture
    from meshplan.client import Client, ServiceError
    from meshplan.runtime import apply, optimize
    from meshplan.simulator import verify
    from meshplan.solver.process.supervisor import SolverError

__version__ = version("meshplan")
__all__ = [
    "Client",
    "Devices",
    "Graph",
    "InputError",
    "InvalidPlanError",
    "JobRequest",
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
    "optimize",
    "plan",
    "search",
    "verify",
]

# Imported on first use, from this module and with this extra.
_LAZY: dict[str, tuple[str, Extra | None]] = {
    "capture": ("meshplan.adapters.pytorch", "torch"),
    "apply": ("meshplan.runtime", "torch"),
    "optimize": ("meshplan.runtime", "torch"),
    "verify": ("meshplan.simulator", None),
    "Client": ("meshplan.client", None),
    "ServiceError": ("meshplan.client", None),
    "SolverError": ("meshplan.solver.process.supervisor", None),
}


def plan(
    graph: Graph,
    devices: str | Devices,
    memory: str | int | float | None = None,
    *,
    time_limit: float | None = None,
    server: str | None = None,
    **options: Any,
) -> Plan:
    """The fastest verified plan within `memory` per device that `time_limit` seconds can find.

    Solves in a child process, or on the service at the URL `server`. The options are the fields
    of `schemas.request.Options`, such as `mesh=(2, 4)` and `recipe="fsdp/block"`. Without a
    plan, raises `NoPlanError`, whose `summary` gives the least memory that would do.
    """
    _require_graph(graph, "plan")
    asked = JobRequest.of(graph, devices, memory, time_limit, options)
    if server is not None:
        from meshplan.client import Client

        with Client(server) as client:
            return client.solve(asked).require_plan()

    from meshplan.simulator.resolve import resolve_job_request
    from meshplan.solver.process.supervisor import solve_supervised

    return solve_supervised(graph, resolve_job_request(asked)).require_plan()


def search(
    graph: Graph,
    devices: str | Devices,
    memory: str | int | float | None = None,
    *,
    global_batch: int,
    time_limit: float | None = None,
    max_solves: int = DEFAULT_MAX_SOLVES,
    server: str | None = None,
    **options: Any,
) -> SetupAnswer:
    """Tries meshes and batches per pass for `global_batch` rows per step, each as `plan` would.

    The answer has the best `plan` and its `graph`, or None for both, and every set-up in `search`.
    """
    _require_graph(graph, "search")
    job = JobRequest.of(graph, devices, memory, time_limit, options)
    asked = SetupRequest.around(job, global_batch=global_batch, max_solves=max_solves)
    if server is not None:
        from meshplan.client import Client

        with Client(server) as client:
            return client.search(asked)

    from meshplan.solver.process.supervisor import SolverProcess
    from meshplan.solver.studies.setups import search_setups

    with SolverProcess() as solver:
        return search_setups(
            graph, asked, lambda graph, request, _: solver.solve(graph.to_bytes(), request)
        )


def _require_graph(graph: object, function: str) -> None:
    if not isinstance(graph, Graph):
        raise InputError(
            f"{function}() takes a Graph, not a {type(graph).__name__}. "
            "Make one with meshplan.capture(model, args) or meshplan.Graph.load(path)."
        )


if not TYPE_CHECKING:  # Type checkers would take it to mean that any name exists.

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'meshplan' has no attribute {name!r}")
        module, extra = _LAZY[name]
        if extra:
            require_extra(extra)
        return getattr(import_module(module), name)
