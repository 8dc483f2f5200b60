"""`plan` and `search`."""

from typing import Any

from meshplan.schemas.devices import Devices
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.plan import Plan
from meshplan.schemas.studies import DEFAULT_MAX_SOLVES, SetupAnswer, SetupRequest


def plan(
    graph: Graph,
    devices: str | Devices,
    memory: str | int | float | None = None,
    *,
    time_limit: float | None = None,
    server: str | None = None,
    **options: Any,
) -> Plan:
    """Finds the fastest way to run a graph within a memory budget.

    Args:
        graph: The step to plan, from `capture` or `Graph.load`.
        devices: A preset such as `"h100:8"` or `"h100:4x8"` (4 hosts of 8), or a `Devices`.
        memory: The budget per device, as `"40GiB"` or in bytes; by default all of its memory.
        time_limit: The seconds for which to solve; by default 60.
        server: The URL of a service to solve on, in place of a child process.
        **options: The fields of `Options`, such as `mesh=(2, 4)` or `recipe="fsdp/block"`.
            `pins` may also be the path of a file.

    Returns:
        The best plan found, verified. Its `summary` has the predicted time, peak and bound.
        If the solve was cut short, `summary.interrupted` is set and there is a warning.

    Raises:
        NoPlanError: If nothing fits, or nothing was found in time.
        InputError: If an argument is wrong, or the pins cannot hold.
        MissingExtraError: If there is no `server`, and the `solver` extra is not installed.
        SolverError: If the solver kept dying, or passed its memory cap, before it had a plan.
        ServiceError: If the service cannot be reached, or its job fails or is cancelled.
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
    """Finds the mesh and the batch per pass that train a global batch fastest.

    Args:
        graph: The step, captured at any batch above 1.
        devices: As for `plan`.
        memory: As for `plan`.
        global_batch: The rows per optimizer step.
        time_limit: The seconds for each solve; by default 60.
        max_solves: The most set-ups to solve.
        server: The URL of a service, whose workers then solve several set-ups at once.
        **options: As for `plan`, but for `accumulate` and `objective`. With `mesh`, only that
            mesh is tried.

    Returns:
        The best set-up's `plan`, and the `graph` at its batch; both are None if none has a plan.
        `search` lists every set-up, with the cause for each whose solve failed.

    Raises:
        InputError: If an argument is wrong, or the graph cannot be rewritten for other batches.
        MissingExtraError: If there is no `server`, and the `solver` extra is not installed.
        ServiceError: If the service cannot be reached, or refuses a call.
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
