"""`meshplan search`: the fastest set-up for a model, some devices and a global batch."""

import gc
import itertools
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console

from meshplan.adapters.captures import is_source
from meshplan.api import graph_to_search
from meshplan.cli import flags
from meshplan.cli.inputs import read_graph
from meshplan.cli.terminal import (
    EXIT_STATUSES,
    check_writable,
    live_status,
    noting_interrupts,
    say,
)
from meshplan.report import render
from meshplan.report.studies import render_setups
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph, OptimizerName, Precision
from meshplan.schemas.job import JobRequest
from meshplan.schemas.plan import Answer, Plan
from meshplan.schemas.request import Request
from meshplan.schemas.runtime import OWN_RUNTIME
from meshplan.schemas.studies import (
    DEFAULT_MAX_SOLVES,
    SetupAnswer,
    SetupRequest,
    SetupSearch,
)
from meshplan.simulator.restated import restated
from meshplan.solver.collector import patient_collector
from meshplan.solver.process.pool import SolverPool
from meshplan.solver.studies.setups import search_setups


def _capture_flag(*names: str, text: str, default: str | bool = False) -> Any:
    panel = "For an hf: or py: source, as in `meshplan capture`"
    return typer.Option(*names, help=text, show_default=default, rich_help_panel=panel)


def search(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="An hf: or py: source, whose capture is cached; or a graph or an ONNX model, at "
            "any batch above 1.",
        ),
    ],
    devices: Annotated[str, typer.Option(help="A preset such as h100:4x8, or a devices file.")],
    global_batch: Annotated[int, typer.Option(help="Rows per optimizer step.")],
    micro_batch: Annotated[
        int | None, typer.Option(help="Fix the rows per data-parallel rank and pass.")
    ] = None,
    degrees: Annotated[
        str | None,
        typer.Option(help="Fix some of tp, pp, vpp (stages per rank), cp, ep and etp: tp=8,pp=4."),
    ] = None,
    schedule: Annotated[
        str | None,
        typer.Option(help="Try only this pipeline: gpipe, 1f1b, interleaved-1f1b or looped-bfs."),
    ] = None,
    memory: flags.MemoryFlag = None,
    time_limit: Annotated[
        float | None,
        typer.Option(
            help="Seconds for each solve.",
            show_default="2 to 25, and about 90 for all; 60 in a search over meshes",
        ),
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
    seq: Annotated[str | None, _capture_flag(text="The sequence length: 4096, or 8k.")] = None,
    batch: Annotated[int | None, _capture_flag(text="The rows to trace.", default="2")] = None,
    precision: Annotated[
        Precision | None, _capture_flag(text="The dtypes.", default="bf16-mixed")
    ] = None,
    optimizer: Annotated[
        OptimizerName | None, _capture_flag(text="The optimizer to count.", default="adamw")
    ] = None,
    mode: Annotated[
        Literal["train", "infer"] | None, _capture_flag(text="What to trace.", default="train")
    ] = None,
    target: Annotated[
        Literal["cuda", "cpu"] | None, _capture_flag(text="Whose kernels.", default="cuda")
    ] = None,
    exact: Annotated[bool, _capture_flag("--exact", text="Keep eager's bits.")] = False,
    time_ops: Annotated[bool, _capture_flag("--time-ops", text="Time each op here.")] = False,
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
    """Find the degrees of parallelism, the pipeline and the micro-batch that train fastest.

    Exit status: 0 a plan, 2 bad input, 3 no set-up fits, 4 no plan within the limits.
    """
    sources = (
        Path(model.partition(":")[2] if is_source(model) else model),
        Path(devices),
        pins or Path(),
    )
    for path in filter(None, (output, graph_output)):
        check_writable(path, *sources)
    if output and graph_output and output.resolve() == graph_output.resolve():
        raise InputError("The plan and the graph would be one file. Give each its own.")
    capture = {"seq": seq, "batch": batch, "precision": precision, "optimizer": optimizer}
    capture |= {
        "mode": mode,
        "target": target,
        "exact": exact or None,
        "time_ops": time_ops or None,
    }
    options = {
        "mesh": flags.read_mesh(mesh),
        "degrees": degrees,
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
    added = {"global_batch": global_batch, "max_solves": max_solves}
    added_if_given = {"micro_batch": micro_batch, "schedule": schedule}
    with patient_collector():
        graph = restated(_read_model(model, dim, capture), runtime or OWN_RUNTIME)
        job = JobRequest.of(graph, flags.read_devices(devices, graph), memory, time_limit, options)
        asked = SetupRequest.around(job, **added, **added_if_given)
        found = _search_here(graph, asked) if server is None else _search_on(server, asked)
        gc.freeze()  # The command is ending, so a last collection would only delay it.
    try:
        if output and found.plan:
            found.plan.save(output)
        if graph_output and found.graph:
            found.graph.save(graph_output)
    finally:  # The figures are worth having even if the disk is full.
        _show(found, as_json)
    if found.plan is None:
        _refuse(found.search, as_json)


def _read_model(model: str, dims: list[str] | None, capture: dict[str, Any]) -> Graph:
    if not is_source(model):
        for name in (name for name, value in capture.items() if value is not None):
            raise InputError(
                f"--{name.replace('_', '-')} is for an hf: or py: source, and {model} is a file. "
                "Leave it out, or give the source."
            )
        return read_graph(Path(model), dims)
    if dims:
        raise InputError("--dim is for ONNX models, and this is none. Leave it out.")
    with live_status(f"Capturing {model}"):
        return graph_to_search(model, **capture)


def _search_here(graph: Graph, asked: SetupRequest) -> SetupAnswer:
    """Searches on this machine. Ctrl-C ends the solves under way, and keeps the best so far."""
    numbers = itertools.count(1)
    with (
        noting_interrupts() as stop,
        SolverPool(stop.is_set) as pool,
        live_status("Listing the set-ups") as show,
    ):

        def solve(graph: Graph, request: Request, start: Plan | None) -> Answer:
            mesh, options = "x".join(map(str, request.mesh or (1,))), request.options
            what = "a stage" if options.pipelined else "the step"
            show(f"Solve {next(numbers)}: {what} on mesh {mesh}, in {options.passes} passes")
            return pool.solve(graph, request, start)

        return search_setups(graph, asked, solve, stop.is_set, pool.lanes)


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
