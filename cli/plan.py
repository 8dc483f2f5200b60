"""`meshplan plan`."""

import os
import re
import time
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console

from meshplan.cli.inputs import read_input
from meshplan.cli.planner import Planner
from meshplan.cli.terminal import EXIT_STATUSES, Dims, check_writable, command_start, say
from meshplan.report import cost_of_pins, render
from meshplan.schemas.devices import Devices
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.request import NETWORK_KINDS

DEFAULT_DEVICES = {"cuda": "h100", "cpu": "cpu"}
ALL_KINDS = ",".join(NETWORK_KINDS)


def _runtime(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="What the runtime can do")


def plan(
    context: typer.Context,
    graph_file: Annotated[
        Path, typer.Argument(metavar="GRAPH", help="A graph, an ONNX model or a public problem.")
    ],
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
    seed: Annotated[int, typer.Option(help="Of the search's random choices.")] = 0,
    work_limit: Annotated[
        float | None, typer.Option(help="Stop after this much work, in about core-seconds.")
    ] = None,
    recipe: Annotated[str | None, typer.Option(help="Plan exactly this, as fsdp/block.")] = None,
    accumulate: Annotated[int, typer.Option(help="Backward calls per optimizer step.")] = 1,
    in_flight: Annotated[int, typer.Option(help="Forward passes per backward call.")] = 1,
    objective: Annotated[
        Literal["time", "memory"], typer.Option(help="What to minimise.")
    ] = "time",
    pins: Annotated[Path | None, typer.Option(help="A file of choices to fix.")] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also solve without the pins, to show their cost.")
    ] = False,
    what_fits: Annotated[
        float | None,
        typer.Option(
            min=0,
            help="Without a plan: seconds to try other devices, batches and pins; 0 skips that.",
            show_default="what is left of the time limit",
        ),
    ] = None,
    dim: Dims = None,
    deep: Annotated[bool, typer.Option(help="Repeat or reorder ops if nothing else fits.")] = True,
    collectives: Annotated[str, _runtime("The collectives that it has, or none.")] = ALL_KINDS,
    bucketed: Annotated[str, _runtime("Those that it can merge into buckets.")] = ALL_KINDS,
    overlap: Annotated[bool, _runtime("It runs collectives in the background.")] = True,
    reuse: Annotated[bool, _runtime("It writes results over dead inputs.")] = True,
    fused: Annotated[bool, _runtime("It fuses light ops, as torch.compile does.")] = False,
    hold_gradients: Annotated[bool, _runtime("It can reduce gradients once per step.")] = True,
    arena: Annotated[bool, _runtime("It owns its memory: the budget binds the arena.")] = False,
    alignment: Annotated[int, _runtime("Of its offsets, in bytes.")] = 64,
    inputs: Annotated[
        Literal["whole", "local"], _runtime("A rank gets the whole batch, or its own rows.")
    ] = "whole",
    server: Annotated[str | None, typer.Option(help="Solve on the service at this URL.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the plan.")] = None,
    answer_file: Annotated[
        Path | None, typer.Option("--answer", help="Save the answer to a public problem.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary alone.")] = False,
) -> None:
    """Find the fastest way to run a graph within a memory budget.

    Exit status: 0 a plan, 2 bad input, 3 proved not to fit, 4 no plan within the time limit.
    """
    started = command_start()
    if output:
        check_writable(output, graph_file, Path(devices or ""), pins or Path())
    if answer_file:
        check_writable(answer_file, graph_file)
    planner = context.with_resource(Planner(server, started))
    graph = read_input(graph_file, planner.preload, dim)
    if not isinstance(graph, Graph):
        from meshplan.cli.public import Flags, plan_problem

        flags = Flags(memory, time_limit, seed, work_limit, deep, answer_file, as_json)
        return plan_problem(graph, flags, context, started)
    if answer_file:
        raise InputError("--answer is for public problems. Save a graph's plan with -o FILE.")
    if compare and pins is None:
        raise InputError("--compare shows what pins cost. Give them with --pins FILE.")
    options = {
        "mesh": None if mesh is None else read_mesh(mesh),
        "recipe": recipe,
        "accumulate": accumulate,
        "in_flight": in_flight,
        "objective": objective,
        "pins": pins,
        "deep": deep,
        "collectives": _read_kinds(collectives),
        "bucketed": _read_kinds(bucketed),
        "overlap": overlap,
        "reuse": reuse,
        "fused": fused,
        "hold_gradients": hold_gradients,
        "arena": arena,
        "alignment": alignment,
        "inputs": inputs,
        "seed": seed,
        "work_limit": work_limit,
    }
    chosen = DEFAULT_DEVICES[graph.target] if devices is None else read_devices(devices)
    asked = JobRequest.of(graph, chosen, memory, time_limit, options)
    answer = planner.solve(graph, asked)

    try:
        if output and answer.plan:
            answer.plan.save(output)
    finally:  # The figures are worth having even if the disk is full.
        if not as_json:
            Console().print(render(answer, graph.title))
        elif answer.plan:
            print(answer.summary.model_dump_json(indent=2))
    if compare:
        unpinned = JobRequest.of(graph, chosen, memory, time_limit, options | {"pins": ()})
        say(cost_of_pins(answer.summary, planner.solve(graph, unpinned).summary), stderr=as_json)
    if answer.plan is None:
        from meshplan.cli.refusal import refuse

        limit_s = answer.summary.request.time_limit_s
        deadline = started + limit_s if what_fits is None else time.monotonic() + what_fits
        refuse(planner, graph, answer.summary, None if what_fits == 0 else deadline, as_json)
        raise typer.Exit(EXIT_STATUSES[answer.summary.status])
    if not as_json:
        say(f"\nWrote {output}." if output else "\nAdd -o FILE to save the plan.")


def read_devices(text: str) -> str | Devices:
    is_file = os.path.isfile(text) or os.sep in text or Path(text).suffix
    return Devices.load(text) if is_file else text


def _read_kinds(text: str) -> list[str]:
    kinds = text.lower().replace("-", "_").replace(",", " ").split()
    return [] if kinds == ["none"] else kinds


def read_mesh(text: str) -> list[int]:
    if not re.fullmatch(r" *[0-9]{1,9}( *[xX,] *[0-9]{1,9})* *", text):
        raise InputError(f"{text!r} is no mesh. Write axis sizes, outermost first, as in 8x4.")
    return [int(size) for size in re.findall("[0-9]+", text)]
