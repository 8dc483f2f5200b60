"""`meshplan plan`, and what it does when nothing fits."""

import time
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console

from meshplan.cli import flags
from meshplan.cli.inputs import files_of, read_input, source_in
from meshplan.cli.planner import Planner, graph_for
from meshplan.cli.search import searched
from meshplan.cli.terminal import EXIT_STATUSES, check_writable, command_start, say
from meshplan.report import cost_of_pins, render
from meshplan.report.answer import describe_largest, describe_run
from meshplan.report.studies import describe_remedies
from meshplan.schemas.document import write_file
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.plan import Answer, explain_no_plan
from meshplan.schemas.request import NETWORK_KINDS
from meshplan.schemas.runtime import OWN_RUNTIME
from meshplan.schemas.studies import TrainingRun
from meshplan.schemas.summary import Summary
from meshplan.schemas.units import parse_price, parse_tokens
from meshplan.searching import Question, is_search, refusal_of
from meshplan.solver.studies.remedies import RemedyStudy
from meshplan.solver.studies.study import run_study

ALL_KINDS = ",".join(NETWORK_KINDS)
Amounts = tuple[int | None, float | None]
"""The tokens to train on, and the price of a device hour."""


@flags.takes_capture_flags
def plan(
    context: typer.Context,
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A graph, an ONNX model or a public problem; or hf:NAME, a config.json or "
            "py:MODULE:FACTORY, whose capture is cached.",
        ),
    ],
    devices: flags.DevicesFlag = None,
    mesh: flags.MeshFlag = None,
    degrees: flags.DegreesFlag = None,
    memory: flags.MemoryFlag = None,
    time_limit: Annotated[
        float | None, flags.duration_flag("How long to solve: 30s, 2m.", "60s")
    ] = None,
    seed: Annotated[int, typer.Option(help="The seed of the search's random choices.")] = 0,
    work_limit: Annotated[
        float | None, typer.Option(help="Stop after this much work, in about core-seconds.")
    ] = None,
    recipe: flags.RecipeFlag = None,
    accumulate: flags.AccumulateFlag = 1,
    in_flight: flags.InFlightFlag = 1,
    objective: Annotated[
        Literal["time", "memory"], typer.Option(help="What to minimise.")
    ] = "time",
    pins: flags.PinsFlag = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also solve without the pins, to show their cost.")
    ] = False,
    what_fits: Annotated[
        float | None,
        flags.duration_flag(
            "Without a plan: how long to try other devices, batches and pins; 0 skips that.",
            "what is left of the time limit",
        ),
    ] = None,
    dim: flags.DimFlag = None,
    deep: flags.DeepFlag = True,
    global_batch: Annotated[
        int | None, typer.Option(help="Rows per optimizer step: plan the set-up that search finds.")
    ] = None,
    micro_batch: flags.MicroBatchFlag = None,
    schedule: flags.ScheduleFlag = None,
    largest: flags.LargestFlag = None,
    tokens: flags.TokensFlag = None,
    price: flags.PriceFlag = None,
    runtime: flags.RuntimeFlag = OWN_RUNTIME,
    tf32: flags.Tf32Flag = False,
    collectives: Annotated[
        str, flags.runtime_flag("The collectives that the runtime has, or none.")
    ] = ALL_KINDS,
    bucketed: Annotated[
        str, flags.runtime_flag("The collectives that it can merge into buckets.")
    ] = ALL_KINDS,
    overlap: Annotated[
        bool, flags.runtime_flag("The runtime runs collectives in the background.")
    ] = True,
    reuse: Annotated[
        bool, flags.runtime_flag("The runtime writes results over dead inputs.")
    ] = True,
    fused: flags.FusedFlag = False,
    hold_gradients: flags.HoldGradientsFlag = True,
    shard_state: Annotated[
        bool, flags.runtime_flag("The runtime can shard the optimizer's state alone: ZeRO-1.")
    ] = True,
    offload: flags.OffloadFlag = True,
    arena: Annotated[
        bool, flags.runtime_flag("The runtime owns its memory, so the budget binds the arena.")
    ] = False,
    alignment: Annotated[
        int, flags.runtime_flag("The bytes of which every offset is a multiple.")
    ] = 64,
    inputs: flags.InputsFlag = "whole",
    server: flags.ServerFlag = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the plan.")] = None,
    answer_file: Annotated[
        Path | None, typer.Option("--answer", help="Save the answer to a public problem.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary alone.")] = False,
    *,
    capture: dict[str, Any],
) -> None:
    """Find the fastest way to run a graph within a memory budget.

    Exit status: 0 a plan, 1 the solver or the service failed, 2 bad input, 3 proved not to fit,
    4 no plan within the time limit.
    """
    started = command_start()
    if output:
        check_writable(output, *files_of(model), Path(devices or ""), pins or Path())
    if answer_file:
        check_writable(answer_file, *files_of(model))
    amounts = (
        None if tokens is None else parse_tokens(tokens),
        None if price is None else parse_price(price),
    )
    planner = context.with_resource(Planner(server, started))
    read = source_in(model, dim, capture) or read_input(Path(model), planner.preload, dim)
    if not isinstance(read, Graph | str):
        from meshplan.cli.public import ProblemFlags, plan_problem

        given = ProblemFlags(memory, time_limit, seed, work_limit, deep, answer_file, as_json)
        return plan_problem(read, given, context, started)
    if answer_file:
        raise InputError("--answer is for public problems. Save a graph's plan with -o FILE.")
    if compare and pins is None:
        raise InputError("--compare shows what pins cost. Give them with --pins FILE.")
    options = {
        "mesh": flags.read_mesh(mesh),
        "degrees": degrees,
        "recipe": recipe,
        "accumulate": accumulate,
        "in_flight": in_flight,
        "objective": objective,
        "pins": pins,
        "deep": deep,
        "runtime": runtime,
        "tf32": tf32,
        "collectives": _read_kinds(collectives),
        "bucketed": _read_kinds(bucketed),
        "overlap": overlap,
        "reuse": reuse,
        "fused": fused,
        "hold_gradients": hold_gradients,
        "shard_state": shard_state,
        "offload": offload,
        "arena": arena,
        "alignment": alignment,
        "inputs": inputs,
        "seed": seed,
        "work_limit": work_limit,
    }
    chosen = flags.read_devices(devices, read, capture)
    fields = {"global_batch": global_batch, "micro_batch": micro_batch}
    added = fields | {"schedule": schedule, "largest": largest}
    if is_search(options, added):
        if compare:
            raise InputError("--compare is for one solve. Leave it out, or the options of search.")
        planner.close()
        question = Question(read, chosen, memory, time_limit, options, added, capture, server)
        return _plan_by_search(question, output, amounts, as_json)
    graph = graph_for(read, capture, chosen, options)
    if graph is not read:
        planner.start_afresh()
        started = time.monotonic()
    answer = planner.solve(graph, JobRequest.of(graph, chosen, memory, time_limit, options))
    _deliver(answer, graph.title, output, amounts, as_json)
    if compare:
        unpinned = JobRequest.of(graph, chosen, memory, time_limit, options | {"pins": ()})
        say(cost_of_pins(answer.summary, planner.solve(graph, unpinned).summary), stderr=as_json)
    if answer.found is None:
        limit_s = answer.summary.request.time_limit_s
        deadline = started + limit_s if what_fits is None else time.monotonic() + what_fits
        _refuse(planner, graph, answer.summary, None if what_fits == 0 else deadline, as_json)
        raise typer.Exit(EXIT_STATUSES[answer.summary.status])
    if not as_json:
        say(f"\nWrote {output}." if output else "\nAdd -o FILE to save the plan.")


def _deliver(
    answer: Answer, title: str, output: Path | None, amounts: Amounts, as_json: bool
) -> None:
    try:
        if output and (plan_json := answer.plan_json):
            write_file(output, plan_json)
    finally:  # The figures are worth having even if the disk is full.
        if not as_json:
            Console().print(render(answer, title))
        elif answer.found:
            print(answer.summary.model_dump_json(indent=2))
    if run := TrainingRun.of(answer.summary, *amounts):
        say(f"\n{describe_run(run)}.", stderr=as_json)


def _plan_by_search(
    question: Question, output: Path | None, amounts: Amounts, as_json: bool
) -> None:
    found = searched(question)
    summary = found.plan.summary if found.plan else refusal_of(found.search, question)
    _deliver(
        Answer(summary, found.plan),
        found.graph.title if found.graph else "",
        output,
        amounts,
        as_json,
    )
    if found.plan is None:
        if as_json:
            print(summary.model_dump_json(indent=2))
        raise typer.Exit(EXIT_STATUSES[summary.status])
    if found.search.largest:
        say(f"\n{describe_largest(found.search.largest)}", stderr=as_json)
    if not as_json:
        say(f"\nWrote {output}." if output else "\nAdd -o FILE to save the plan.")


def _read_kinds(text: str) -> list[str]:
    kinds = text.lower().replace("-", "_").replace(",", " ").split()
    return [] if kinds == ["none"] else kinds


def _refuse(
    planner: Planner, graph: Graph, refusal: Summary, deadline: float | None, as_json: bool
) -> None:
    """Says what would fit, from checks that end by `deadline`; with none, it checks nothing."""
    if as_json:
        say(explain_no_plan(refusal), stderr=True)
    try:
        if deadline is not None and not planner.was_interrupted:
            study = RemedyStudy(graph, refusal.request)
            if (left_s := deadline - time.monotonic()) > study.check_s:
                note = f"\nLooking for what would fit, for up to {left_s:.0f} s."
                say(f"{note} Ctrl-C ends that, and --what-fits 0 skips it.", "dim", stderr=True)

            def should_stop() -> bool:
                return planner.was_interrupted or time.monotonic() + study.check_s > deadline

            attempts, _ = run_study(study, graph, planner.solve_trial, should_stop)
            remedies = study.result(attempts)
            refusal = refusal.model_copy(update={"remedies": remedies.found})
            if advice := describe_remedies(*remedies, study.check_s):
                say(f"\n{advice}", stderr=as_json)
    finally:  # The refusal stands, whatever becomes of the checks.
        if as_json:
            print(refusal.model_dump_json(indent=2))
