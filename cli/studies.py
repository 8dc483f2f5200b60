"""`meshplan frontier` and `meshplan search`: the commands that run a series of solves."""

import itertools
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from meshplan.cli import flags
from meshplan.cli.inputs import read_graph
from meshplan.cli.planner import Planner
from meshplan.cli.terminal import EXIT_STATUSES, ExitStatus, check_writable, live_status, say
from meshplan.report import render
from meshplan.report.studies import render_setups
from meshplan.schemas.document import write_file
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.plan import Answer, Plan
from meshplan.schemas.request import Request
from meshplan.schemas.runtime import OWN_RUNTIME
from meshplan.schemas.studies import (
    DEFAULT_MAX_SOLVES,
    DEFAULT_SOLVES,
    FrontierRequest,
    SetupAnswer,
    SetupRequest,
    SetupSearch,
)
from meshplan.solver.studies.frontier import FrontierStudy, first_request
from meshplan.solver.studies.setups import search_setups
from meshplan.solver.studies.study import run_study


def frontier(
    graph_file: flags.GraphFile,
    devices: flags.DevicesFlag = None,
    mesh: flags.MeshFlag = None,
    memory: Annotated[str | None, typer.Option(help="Go no higher than this budget.")] = None,
    solves: Annotated[int, typer.Option(help="The most budgets to solve for.")] = DEFAULT_SOLVES,
    time_limit: Annotated[
        float | None, typer.Option(help="Seconds for each solve.", show_default="20")
    ] = None,
    accumulate: flags.AccumulateFlag = 1,
    in_flight: flags.InFlightFlag = 1,
    pins: flags.PinsFlag = None,
    runtime: flags.RuntimeFlag = OWN_RUNTIME,
    tf32: flags.Tf32Flag = False,
    fused: flags.FusedFlag = False,
    offload: flags.OffloadFlag = True,
    dim: flags.DimFlag = None,
    server: flags.ServerFlag = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the chart as an HTML page.")
    ] = None,
    csv_file: Annotated[Path | None, typer.Option("--csv", help="Save the points as CSV.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the frontier alone.")] = False,
) -> None:
    """Show step time against memory, from the least that fits to where more stops helping."""
    from meshplan.report.frontier import ends, frontier_csv, frontier_text
    from meshplan.report.page import frontier_page

    for path in filter(None, (output, csv_file)):
        check_writable(path, graph_file, Path(devices or ""), pins or Path())
    graph = read_graph(graph_file, dim)
    options: dict[str, object] = {"mesh": flags.read_mesh(mesh), "accumulate": accumulate}
    options |= {"in_flight": in_flight, "fused": fused, "offload": offload}
    options |= {"runtime": runtime, "tf32": tf32, "pins": pins}
    chosen = flags.read_devices(devices, graph)
    job = JobRequest.of(graph, chosen, memory, time_limit, options)
    study = FrontierStudy(first_request(FrontierRequest.around(job, solves=solves)), solves)
    numbers = itertools.count(1)
    with Planner(server, None) as planner:

        def solve(graph: Graph, request: Request, start: Plan | None) -> Answer:
            say(f"Solve {next(numbers)} of at most {solves}.", "dim", stderr=True)
            return planner.solve_trial(graph, request, start)

        planner.preload(graph.to_bytes())
        attempts, _ = run_study(study, graph, solve, lambda: planner.was_interrupted)
    found, top = study.result(attempts), attempts[0].summary

    if as_json:
        print(found.model_dump_json(indent=2))
    if not found.points:
        for line in (ends(found), *found.warnings):
            say(line, stderr=as_json)
        is_proved = top and top.status == "infeasible"
        raise typer.Exit(ExitStatus.DOES_NOT_FIT if is_proved else ExitStatus.NO_PLAN_IN_TIME)
    if not as_json:
        Console().print(frontier_text(found, graph.title))
    if csv_file:
        write_file(csv_file, frontier_csv(found))
    if output:
        write_file(output, frontier_page(found, graph.title))


def search(
    graph_file: Annotated[
        Path,
        typer.Argument(metavar="GRAPH", help="A graph or an ONNX model, at any batch above 1."),
    ],
    devices: Annotated[str, typer.Option(help="A preset such as h100:4x8, or a devices file.")],
    global_batch: Annotated[int, typer.Option(help="Rows per optimizer step.")],
    memory: flags.MemoryFlag = None,
    time_limit: Annotated[
        float | None, typer.Option(help="Seconds for each solve.", show_default="60")
    ] = None,
    max_solves: Annotated[
        int, typer.Option(help="The most set-ups to solve.")
    ] = DEFAULT_MAX_SOLVES,
    mesh: Annotated[str | None, typer.Option(help="Try this mesh alone: 8x4.")] = None,
    recipe: flags.RecipeFlag = None,
    pins: flags.PinsFlag = None,
    in_flight: flags.InFlightFlag = 1,
    runtime: flags.RuntimeFlag = OWN_RUNTIME,
    tf32: flags.Tf32Flag = False,
    fused: flags.FusedFlag = False,
    hold_gradients: flags.HoldGradientsFlag = True,
    offload: flags.OffloadFlag = True,
    inputs: flags.InputsFlag = "whole",
    dim: flags.DimFlag = None,
    server: flags.ServerFlag = None,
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
        "mesh": flags.read_mesh(mesh),
        "recipe": recipe,
        "pins": pins,
        "in_flight": in_flight,
        "runtime": runtime,
        "tf32": tf32,
        "fused": fused,
        "hold_gradients": hold_gradients,
        "offload": offload,
        "inputs": inputs,
    }
    job = JobRequest.of(graph, flags.read_devices(devices, graph), memory, time_limit, options)
    asked = SetupRequest.around(job, global_batch=global_batch, max_solves=max_solves)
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
    """Searches on this machine. Ctrl-C during a solve ends that, and keeps the best so far."""
    with Planner(None, None) as planner:

        def solve(graph: Graph, request: Request, start: Plan | None) -> Answer:
            mesh, passes = "x".join(map(str, request.mesh or (1,))), request.options.accumulate
            say(f"Trying mesh {mesh} with --accumulate {passes}.", "dim", stderr=True)
            return planner.solve_trial(graph, request, start)

        return search_setups(graph, asked, solve, lambda: planner.was_interrupted)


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
