"""`meshplan search`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console

from meshplan.cli.inputs import read_graph
from meshplan.cli.plan import read_devices, read_mesh
from meshplan.cli.planner import Planner
from meshplan.cli.terminal import EXIT_STATUSES, Dims, check_writable, live_status, say
from meshplan.report import render
from meshplan.report.setups import render_setups
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.plan import Answer
from meshplan.schemas.studies import DEFAULT_MAX_SOLVES, SetupAnswer, SetupRequest, SetupSearch


def search(
    graph_file: Annotated[Path, typer.Argument(metavar="GRAPH", help="At any batch above 1.")],
    devices: Annotated[str, typer.Option(help="A preset such as h100:4x8, or a devices file.")],
    global_batch: Annotated[int, typer.Option(help="Rows per optimizer step.")],
    memory: Annotated[
        str | None, typer.Option(help="The budget per device: 40GiB.", show_default="all of it")
    ] = None,
    time_limit: Annotated[
        float | None, typer.Option(help="Seconds for each solve.", show_default="60")
    ] = None,
    max_solves: Annotated[int, typer.Option(help="Set-ups to solve.")] = DEFAULT_MAX_SOLVES,
    mesh: Annotated[str | None, typer.Option(help="Try this mesh alone: 8x4.")] = None,
    recipe: Annotated[str | None, typer.Option(help="Plan each by this, as fsdp/block.")] = None,
    pins: Annotated[Path | None, typer.Option(help="A file of choices to fix.")] = None,
    in_flight: Annotated[int, typer.Option(help="Forward passes per backward call.")] = 1,
    fused: Annotated[bool, typer.Option(help="The runtime fuses light ops.")] = False,
    hold_gradients: Annotated[
        bool, typer.Option(help="The runtime can reduce gradients once per step.")
    ] = True,
    inputs: Annotated[
        Literal["whole", "local"], typer.Option(help="A rank gets the whole batch, or its rows.")
    ] = "whole",
    dim: Dims = None,
    server: Annotated[str | None, typer.Option(help="Solve on the service at this URL.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the best plan.")
    ] = None,
    graph_output: Annotated[
        Path | None, typer.Option(help="Save the graph at the best plan's batch.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the search alone.")] = False,
) -> None:
    """Find the mesh and the batch per pass that train a global batch fastest.

    Exit status: 0 a plan, 2 bad input, 3 no set-up fits, 4 no plan within the limits.
    """
    sources = (graph_file, Path(devices), pins or Path())
    for path in filter(None, (output, graph_output)):
        check_writable(path, *sources)
    if output and graph_output and output.resolve() == graph_output.resolve():
        raise InputError("The plan and the graph would be one file. Give each its own.")
    graph = read_graph(graph_file, dim)
    options = {
        "mesh": None if mesh is None else read_mesh(mesh),
        "recipe": recipe,
        "pins": pins,
        "in_flight": in_flight,
        "fused": fused,
        "hold_gradients": hold_gradients,
        "inputs": inputs,
    }
    job = JobRequest.of(graph, read_devices(devices), memory, time_limit, options)
    asked = SetupRequest.around(job, global_batch, max_solves)
    found = _search_here(graph, asked) if server is None else _search_on(server, asked)
    try:
        if output and found.plan:
            found.plan.save(output)
        if graph_output and found.graph:
            found.graph.save(graph_output)
    finally:  # The figures are worth having even if the disk is full.
        _show(found, as_json)
    if found.plan is None:
        _refuse(found.search, as_json)


def _search_here(graph: Graph, asked: SetupRequest) -> SetupAnswer:
    """Ctrl-C during a solve ends the search, and keeps the best so far."""
    from meshplan.solver.studies.setups import search_here

    with Planner(None, None) as planner:

        def solve(rewritten: Graph, job: JobRequest) -> Answer:
            mesh = "x".join(map(str, job.options.mesh or (1,)))
            say(
                f"Trying mesh {mesh} with --accumulate {job.options.accumulate}.",
                "dim",
                stderr=True,
            )
            return planner.solve(rewritten, job)

        return search_here(graph, asked, solve, lambda: planner.was_interrupted)


def _search_on(server: str, asked: SetupRequest) -> SetupAnswer:
    from meshplan.client import Client

    with Client(server) as client, live_status("Asking the service") as show:

        def on_update(search: SetupSearch) -> None:
            states = [setup.state for setup in search.setups]
            show(f"Set-ups: {states.count('solved')} solved, {states.count('solving')} under way")

        return client.search(asked, on_update)


def _show(found: SetupAnswer, as_json: bool) -> None:
    if as_json:
        print(found.search.model_dump_json(indent=2))
        return
    if found.plan and found.graph:
        Console().print(render(Answer(found.plan.summary, found.plan), found.graph.title), "")
    Console().print(render_setups(found.search))


def _refuse(search: SetupSearch, as_json: bool) -> None:
    errors = [setup.error for setup in search.setups if setup.error]
    if errors and not any(setup.summary for setup in search.setups):
        raise InputError(errors[0])
    is_proved = all(
        setup.state == "too_large" or (setup.summary and setup.summary.status == "infeasible")
        for setup in search.setups
    )
    if is_proved:
        say("No set-up fits. Raise the budget, or add devices.", "bold", stderr=as_json)
    else:
        say("No plan was found. Allow more time, solves or memory.", "bold", stderr=as_json)
    raise typer.Exit(EXIT_STATUSES["infeasible" if is_proved else "unknown"])
