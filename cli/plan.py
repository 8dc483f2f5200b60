"""`meshplan plan`."""

import os
import re
import signal
import threading
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console

from meshplan.cli.terminal import ExitStatus, check_writable, live_status, say
from meshplan.client import Client
from meshplan.report import progress_line, render
from meshplan.schemas.answer import Answer, explain_no_plan
from meshplan.schemas.devices import Devices
from meshplan.schemas.errors import InputError, MissingExtraError
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import Job, JobRequest
from meshplan.simulator.resolve import resolve_job_request
from meshplan.solver.supervisor import solve_supervised

DEFAULT_DEVICES = {"cuda": "h100", "cpu": "cpu"}
EXIT_STATUSES = {"infeasible": ExitStatus.DOES_NOT_FIT, "unknown": ExitStatus.NO_PLAN_IN_TIME}


def plan(
    graph_file: Annotated[Path, typer.Argument(metavar="GRAPH", help="JSON, gzipped or not.")],
    devices: Annotated[
        str | None,
        typer.Option(
            help="A preset such as h100:8 or h100:4x8 (4 hosts of 8), or a devices file.",
            show_default="one h100, or cpu for a cpu graph",
        ),
    ] = None,
    mesh: Annotated[
        str | None,
        typer.Option(help="Axis sizes, outermost first: 8x4.", show_default="one axis per level"),
    ] = None,
    memory: Annotated[
        str | None, typer.Option(help="The budget per device: 40GiB.", show_default="all of it")
    ] = None,
    time_limit: Annotated[float | None, typer.Option(help="Seconds.", show_default="60")] = None,
    recipe: Annotated[str | None, typer.Option(help="Plan exactly this, as fsdp/block.")] = None,
    accumulate: Annotated[int, typer.Option(help="Passes per optimizer step.")] = 1,
    objective: Annotated[
        Literal["time", "memory"], typer.Option(help="What to minimise.")
    ] = "time",
    server: Annotated[str | None, typer.Option(help="Solve on the service at this URL.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the plan.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary alone.")] = False,
) -> None:
    """Find the fastest way to run a graph within a memory budget.

    Exit status: 0 a plan, 2 bad input, 3 proved not to fit, 4 no plan within the time limit.
    """
    if output:
        check_writable(output, graph_file, Path(devices or ""))
    graph = Graph.load(graph_file)
    options = {
        "mesh": None if mesh is None else _read_mesh(mesh),
        "recipe": recipe,
        "accumulate": accumulate,
        "objective": objective,
    }
    chosen = DEFAULT_DEVICES[graph.target] if devices is None else _read_devices(devices)
    asked = JobRequest.of(graph, chosen, memory, time_limit, options)
    if server is None:
        answer = _solve_here(graph, asked)
    else:
        with Client(server) as client:
            answer = solve_on(client, asked)

    try:
        if output and answer.plan:
            answer.plan.save(output)
    finally:  # The figures are worth having even if the disk is full.
        if as_json:
            print(answer.summary.model_dump_json(indent=2))
        else:
            Console().print(render(answer, graph.title))
    if answer.plan is None:
        if as_json:
            say(explain_no_plan(answer.summary), stderr=True)
        raise typer.Exit(EXIT_STATUSES[answer.summary.status])
    if not as_json:
        say(f"\nWrote {output}." if output else "\nAdd -o FILE to save the plan.")


def solve_on(client: Client, asked: JobRequest) -> Answer:
    updates: list[Job] = []
    with live_status("Asking the service") as show:

        def on_update(job: Job) -> None:
            updates.append(job)
            show(f"Solving: {progress_line(job.progress)}" if job.progress else f"Job {job.state}")

        answer = client.solve(asked, on_update)
    if updates[0].ended:
        say("From the service's cache.", "dim", stderr=True)
    return answer


def _solve_here(graph: Graph, asked: JobRequest) -> Answer:
    """Ctrl-C ends the search and keeps its best plan."""
    request = resolve_job_request(asked)
    stop = threading.Event()
    usual_handler = signal.signal(signal.SIGINT, lambda *_: stop.set())
    try:
        with live_status("Solving") as show:
            return solve_supervised(
                graph,
                request,
                on_progress=lambda progress: show(f"Solving: {progress_line(progress)}"),
                should_stop=stop.is_set,
            )
    except MissingExtraError as error:
        raise MissingExtraError(f"{error}\nOr solve on a service, with --server URL.") from None
    finally:
        signal.signal(signal.SIGINT, usual_handler)


def _read_devices(text: str) -> str | Devices:
    is_file = os.path.isfile(text) or os.sep in text or Path(text).suffix
    return Devices.load(text) if is_file else text


def _read_mesh(text: str) -> list[int]:
    if not re.fullmatch(r" *[0-9]{1,9}( *[xX,] *[0-9]{1,9})* *", text):
        raise InputError(f"{text!r} is no mesh. Write axis sizes, outermost first, as in 8x4.")
    return [int(size) for size in re.findall("[0-9]+", text)]
