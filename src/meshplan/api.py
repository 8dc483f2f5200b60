"""`plan` and `search`."""

from typing import Any

from meshplan.adapters.captures import CAPTURE_FLAGS, captured, is_source
from meshplan.schemas.devices import Devices
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.plan import Plan
from meshplan.schemas.runtime import OWN_RUNTIME
from meshplan.schemas.studies import DEFAULT_MAX_SOLVES, SetupAnswer, SetupRequest
from meshplan.schemas.units import parse_length

CAPTURED_ROWS = 2


def plan(
    graph: Graph,
    devices: str | Devices,
    memory: str | int | float | None = None,
    *,
    time_limit: str | float | None = None,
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
    _as_graph(graph, "plan")
    asked = JobRequest.of(graph, devices, memory, time_limit, options)
    if server is not None:
        from meshplan.client import Client

        with Client(server) as client:
            return client.solve(asked).require_plan()

    from meshplan.simulator.resolve import resolve_job_request
    from meshplan.solver.process.supervisor import solve_supervised

    return solve_supervised(graph, resolve_job_request(asked)).require_plan()


def search(
    graph: Graph | str,
    devices: str | Devices,
    memory: str | int | float | None = None,
    *,
    global_batch: int,
    micro_batch: int | None = None,
    schedule: str | None = None,
    time_limit: str | float | None = None,
    max_solves: int = DEFAULT_MAX_SOLVES,
    server: str | None = None,
    **options: Any,
) -> SetupAnswer:
    """Finds the degrees of parallelism, the pipeline and the micro-batch that train fastest.

    Args:
        graph: The step, captured at any batch above 1. Or an `hf:` or `py:` source, which is
            captured once and then read from a cache.
        devices: As for `plan`.
        memory: As for `plan`.
        global_batch: The rows per optimizer step.
        micro_batch: Fixes the rows per data-parallel rank and pass.
        schedule: Tries only pipelines of this schedule: `gpipe`, `1f1b`, `interleaved-1f1b` or
            `looped-bfs`.
        time_limit: The seconds for each solve. By default, a search by degrees gives each 2 to 25,
            and ends after about 90 s of solves; one over meshes gives each 60.
        max_solves: The most set-ups to solve. Above the default, no total time ends the search.
        server: The URL of a service, whose workers then share the solves.
        **options: As for `plan`, but for `accumulate` and `objective`. `degrees`, such as
            `"tp=8,pp=4"`, fixes those that it names. With `mesh`, only that mesh is tried.
            A source also takes the flags of `meshplan capture`, such as `seq=8192`.

    Returns:
        The best set-up's `plan`, and the `graph` at its batch; both are None if none has a plan.
        `search` lists the set-ups, each with the reason why it lost, and the gap over them all.

    Raises:
        InputError: If an argument is wrong, no set-up can run, or the graph cannot be rewritten
            for other batches.
        MissingExtraError: If there is no `server`, and the `solver` extra is not installed.
        ServiceError: If the service cannot be reached, or refuses a call.
    """
    from meshplan.simulator.restated import restated

    if isinstance(graph, str) and is_source(graph):
        graph = graph_to_search(graph, **{n: options.pop(n) for n in CAPTURE_FLAGS if n in options})
    graph = restated(_as_graph(graph, "search"), options.get("runtime") or OWN_RUNTIME)
    job = JobRequest.of(graph, devices, memory, time_limit, options)
    fixed = {"micro_batch": micro_batch, "schedule": schedule}
    asked = SetupRequest.around(job, global_batch=global_batch, max_solves=max_solves, **fixed)
    if server is not None:
        from meshplan.client import Client

        with Client(server) as client:
            return client.search(asked)

    from meshplan.solver.collector import patient_collector
    from meshplan.solver.process.pool import SolverPool
    from meshplan.solver.studies.setups import search_setups

    with SolverPool() as pool, patient_collector():
        return search_setups(graph, asked, pool.solve, lanes=pool.lanes)


def graph_to_search(source: str, **flags: Any) -> Graph:
    """Captures a source, or finds it in the cache, at a batch from which others can be made."""
    given = {name: value for name, value in flags.items() if value is not None}
    if "seq" in given:
        given["seq"] = parse_length(given["seq"])
    return captured(source, **{"batch": CAPTURED_ROWS} | given)


def _as_graph(graph: object, function: str) -> Graph:
    if not isinstance(graph, Graph):
        raise InputError(
            f"{function}() takes a Graph, not a {type(graph).__name__}. "
            "Make one with meshplan.capture(model, args) or meshplan.Graph.load(path)."
        )
    return graph
