"""`meshplan frontier`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from meshplan.cli.inputs import read_graph
from meshplan.cli.plan import DEFAULT_DEVICES, read_devices, read_mesh
from meshplan.cli.planner import Planner
from meshplan.cli.terminal import Dims, ExitStatus, check_writable, say
from meshplan.schemas.document import write_file
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.plan import Plan
from meshplan.schemas.studies import DEFAULT_SOLVES, Frontier, FrontierRequest
from meshplan.schemas.summary import Summary
from meshplan.solver.studies.frontier import first_request, frontier_of, next_request, start_for


def frontier(
    graph_file: Annotated[Path, typer.Argument(metavar="GRAPH", help="A graph or an ONNX model.")],
    devices: Annotated[str | None, typer.Option(help="As for `plan`.")] = None,
    mesh: Annotated[str | None, typer.Option(help="As for `plan`.")] = None,
    memory: Annotated[str | None, typer.Option(help="Go no higher than this budget.")] = None,
    solves: Annotated[int, typer.Option(help="The most budgets to solve for.")] = DEFAULT_SOLVES,
    time_limit: Annotated[
        float | None, typer.Option(help="Seconds for each solve.", show_default="20")
    ] = None,
    accumulate: Annotated[int, typer.Option(help="Backward calls per optimizer step.")] = 1,
    in_flight: Annotated[int, typer.Option(help="As for `plan`.")] = 1,
    pins: Annotated[Path | None, typer.Option(help="A file of choices to fix.")] = None,
    fused: Annotated[bool, typer.Option(help="As for `plan`.")] = False,
    dim: Dims = None,
    server: Annotated[str | None, typer.Option(help="Solve on the service at this URL.")] = None,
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
    options = {"mesh": mesh and read_mesh(mesh), "accumulate": accumulate, "pins": pins}
    options |= {"in_flight": in_flight, "fused": fused}
    chosen = DEFAULT_DEVICES[graph.target] if devices is None else read_devices(devices)
    job = JobRequest.of(graph, chosen, memory, time_limit, options)
    fields = {name: getattr(job, name) for name in JobRequest.model_fields.keys() - {"format"}}
    found, top = _trace(graph, FrontierRequest.parse(fields | {"solves": solves}), server)

    if as_json:
        print(found.model_dump_json(indent=2))
    if not found.points:
        for line in (ends(found), *found.warnings):
            say(line, stderr=as_json)
        is_proved = top.status == "infeasible"
        raise typer.Exit(ExitStatus.DOES_NOT_FIT if is_proved else ExitStatus.NO_PLAN_IN_TIME)
    if not as_json:
        Console().print(frontier_text(found, graph.title))
    if csv_file:
        write_file(csv_file, frontier_csv(found))
    if output:
        write_file(output, frontier_page(found, graph.title))


def _trace(graph: Graph, asked: FrontierRequest, server: str | None) -> tuple[Frontier, Summary]:
    """Also gives the first solve's summary. Ctrl-C ends a local one with the points so far."""
    first = first_request(asked)
    done: list[Summary] = []
    plans: dict[str | None, Plan | None] = {}
    with Planner(server, None) as planner:
        planner.preload(graph.to_bytes())
        while not planner.was_interrupted and (request := next_request(first, done, asked.solves)):
            say(f"Solve {len(done) + 1} of at most {asked.solves}.", "dim", stderr=True)
            neighbour = start_for(request, done)
            start = plans[neighbour.plan_id] if neighbour else None
            answer = planner.solve(graph, JobRequest.for_request(graph, request), start)
            done.append(answer.summary)
            plans[answer.summary.plan_id] = answer.plan
    return frontier_of(first, done, ended=True), done[0]
