"""`meshplan search`: the fastest set-up for a model, some devices and a global batch."""

import contextlib
import gc
import shlex
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from meshplan.cli import flags
from meshplan.cli.inputs import files_of, read_model
from meshplan.cli.terminal import (
    EXIT_STATUSES,
    check_writable,
    live_status,
    noting_interrupts,
    say,
)
from meshplan.report import render
from meshplan.report.answer import render_answer, render_refusal
from meshplan.report.studies import render_setups
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Answer, Plan
from meshplan.schemas.runtime import OWN_RUNTIME
from meshplan.schemas.studies import DEFAULT_MAX_SOLVES, SetupAnswer
from meshplan.searching import Question, Watcher, answer, refusal_of

USUAL_RANK, USUAL_HOST = 16, 8
SETUPS_SHOWN = 3


@flags.takes_capture_flags
def search(
    model: flags.ModelArgument,
    devices: Annotated[str, typer.Option(help=flags.DEVICES_HELP)],
    global_batch: Annotated[
        int | None,
        typer.Option(help="Rows per optimizer step.", show_default="one per device, or a graph's"),
    ] = None,
    largest: flags.LargestFlag = None,
    tokens: flags.TokensFlag = None,
    price: flags.PriceFlag = None,
    micro_batch: flags.MicroBatchFlag = None,
    degrees: Annotated[
        str | None,
        typer.Option(help="Fix some of tp, pp, vpp (stages per rank), cp, ep and etp: tp=8,pp=4."),
    ] = None,
    schedule: flags.ScheduleFlag = None,
    memory: flags.MemoryFlag = None,
    time_limit: Annotated[
        float | None,
        flags.duration_flag(
            "For each solve: 30s, 2m.",
            "2s to 25s, and about 90s for all; 60s over a graph's meshes",
        ),
    ] = None,
    max_solves: Annotated[
        int, typer.Option(help="The most set-ups to solve.")
    ] = DEFAULT_MAX_SOLVES,
    mesh: Annotated[str | None, typer.Option(help="Try this mesh alone: 8x4.")] = None,
    recipe: flags.RecipeFlag = None,
    pins: flags.PinsFlag = None,
    in_flight: flags.InFlightFlag = 1,
    deep: flags.DeepFlag = True,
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
    cache: Annotated[bool, typer.Option(help="Reuse a model's earlier capture and answer.")] = True,
    details: Annotated[
        bool, typer.Option("--details", help="Also show the plan's tables, and every set-up.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the search alone.")] = False,
    *,
    capture: dict[str, Any],
) -> None:
    """Say whether a model fits on some devices, how fast it trains, and with which set-up.

    Exit status: 0 a plan, 2 bad input, 3 no set-up fits, 4 no plan within the limits.
    """
    for path in filter(None, (output, graph_output)):
        check_writable(path, *files_of(model), Path(devices), pins or Path())
    if output and graph_output and output.resolve() == graph_output.resolve():
        raise InputError("The plan and the graph would be one file. Give each its own.")
    options = {
        "mesh": flags.read_mesh(mesh),
        "degrees": degrees,
        "recipe": recipe,
        "pins": pins,
        "in_flight": in_flight,
        "deep": deep,
        "runtime": runtime,
        "tf32": tf32,
        "fused": fused,
        "hold_gradients": hold_gradients,
        "offload": offload,
        "inputs": inputs,
    }
    fields = {"global_batch": global_batch, "micro_batch": micro_batch, "max_solves": max_solves}
    added = fields | {"schedule": schedule, "largest": largest, "tokens": tokens, "price": price}
    read = read_model(model, dim, capture)
    chosen = flags.read_devices(devices, read, capture)
    question = Question(read, chosen, memory, time_limit, options, added, capture, server, cache)
    found = searched(question)
    try:
        if output and found.plan:
            found.plan.save(output)
        if graph_output and found.graph:
            found.graph.save(graph_output)
    finally:  # The figures are worth having even if the disk is full.
        if as_json:
            print(found.search.model_dump_json(indent=2))
        elif found.plan and found.graph:
            _show(found, found.plan, found.graph.title, details)
    if found.plan is None:
        refusal = refusal_of(found.search, question)
        title = read.title if isinstance(read, Graph) else Path(read.partition(":")[2]).name
        console = Console(stderr=as_json)
        console.print(render_refusal(found.search, refusal, title, list(_cures(question, found))))
        if details:
            console.print("", render_setups(found.search))
        raise typer.Exit(EXIT_STATUSES[refusal.status])
    if not as_json:
        for line in _next_steps(found.plan, read if isinstance(read, str) else None, output):
            say(line)


class _Terminal(Watcher):
    """Shows the status. Ctrl-C ends the solves under way, and keeps the best so far."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self._show, self._interrupted = show, threading.Event()

    def is_stopped(self) -> bool:
        return self._interrupted.is_set()

    def show(self, status: str) -> None:
        self._show(status)

    @contextlib.contextmanager
    def solving(self) -> Iterator[None]:
        with noting_interrupts() as self._interrupted:
            yield


def searched(question: Question) -> SetupAnswer:
    with live_status("Searching") as show:
        found = answer(question, _Terminal(show))
    gc.freeze()  # The command is ending, so a last collection would only delay it.
    return found


def _show(found: SetupAnswer, plan: Plan, title: str, details: bool) -> None:
    console = Console()
    if details:
        console.print(
            render(Answer(plan.summary, plan), title), "", render_setups(found.search), ""
        )
    console.print(render_answer(found.search, plan, title))
    if not details and sum(bool(setup.summary) for setup in found.search.setups) > 1:
        console.print("", render_setups(found.search, SETUPS_SHOWN))


def _next_steps(plan: Plan, source: str | None, output: Path | None) -> Iterator[str]:
    file, runtime = shlex.quote(str(output or "plan.json")), plan.request.options.runtime
    again = "ask again with -o plan.json" + " (the answer is cached)" * bool(source)
    yield f"\nWrote {output}. Next:" if output else f"\nNext, {again}, and then:"
    if runtime != "llm-foundry":
        what = "the lines to paste" if runtime == OWN_RUNTIME else f"the launch for {runtime}"
        yield f"  meshplan export {file}  # {what}"
    yield f"  meshplan report {file} -o plan.html  # the whole plan, as a page"
    if source and runtime == OWN_RUNTIME and (ranks := plan.request.devices.count) <= USUAL_HOST:
        launcher = f"torchrun --nproc-per-node {ranks} --no-python " * (ranks > 1)
        yield f"  {launcher}meshplan profile --plan {file} {shlex.quote(source)}  # a trial"


def _cures(question: Question, found: SetupAnswer) -> Iterator[str]:
    """The changes that are likeliest to make it fit."""
    if not found.search.is_refused:
        yield "more time, with --time-limit 2m or --max-solves 16"
    given, capture = question.model, question.capture
    if isinstance(given, str) and given.startswith("hf:") and capture.get("mode") != "infer":
        if "lora" not in capture:
            yield f"--lora {USUAL_RANK}, which trains adapters on frozen weights"
        if "quantize" not in capture:
            yield f"--lora {capture.get('lora', USUAL_RANK)} --quantize nf4, with weights of 4 bits"
    if "seq" in capture and found.search.nearest and not question.fields["largest"]:
        yield "--largest seq, for the longest sequence that fits"
    yield "more devices" + (", or a larger --memory" if question.memory else "")
