"""`meshplan frontier`: step time against memory, from a series of solves."""

import itertools
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from meshplan.cli import flags
from meshplan.cli.inputs import files_of, read_model
from meshplan.cli.planner import Planner, graph_for
from meshplan.cli.terminal import ExitStatus, check_writable, say
from meshplan.schemas.document import write_file
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.plan import Answer, Plan
from meshplan.schemas.request import Request
from meshplan.schemas.runtime import OWN_RUNTIME
from meshplan.schemas.studies import (
    DEFAULT_SOLVES,
    FrontierRequest,
)
from meshplan.solver.studies.frontier import FrontierStudy, first_request
from meshplan.solver.studies.study import run_study


@flags.takes_capture_flags
def frontier(
    model: flags.ModelArgument,
    devices: flags.DevicesFlag = None,
    mesh: flags.MeshFlag = None,
    memory: Annotated[str | None, typer.Option(help="Go no higher than this budget.")] = None,
    solves: Annotated[int, typer.Option(help="The most budgets to solve for.")] = DEFAULT_SOLVES,
    time_limit: Annotated[
        float | None, flags.duration_flag("For each solve: 30s, 2m.", "20s")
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
    *,
    capture: dict[str, Any],
) -> None:
    """Show step time against memory, from the least that fits to where more stops helping."""
    from meshplan.report.frontier import ends, frontier_csv, frontier_text
    from meshplan.report.page import frontier_page

    for path in filter(None, (output, csv_file)):
        check_writable(path, *files_of(model), Path(devices or ""), pins or Path())
    given = read_model(model, dim, capture)
    options: dict[str, object] = {"mesh": flags.read_mesh(mesh), "accumulate": accumulate}
    options |= {"in_flight": in_flight, "fused": fused, "offload": offload}
    options |= {"runtime": runtime, "tf32": tf32, "pins": pins}
    chosen = flags.read_devices(devices, given, capture)
    graph = graph_for(given, capture, chosen, options)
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
