"""`meshplan report`, `timeline` and `verify`: what can be done with a saved plan."""

from pathlib import Path
from typing import Annotated, Any

import typer

from meshplan import simulator
from meshplan.cli.flags import DimFlag, ModelArgument, takes_capture_flags
from meshplan.cli.inputs import files_of, read_model
from meshplan.cli.terminal import check_writable, say
from meshplan.schemas.document import write_file
from meshplan.schemas.errors import InputError, InvalidPlanError
from meshplan.schemas.plan import Plan
from meshplan.schemas.units import format_bytes, format_seconds
from meshplan.searching import graph_of_plan

PlanFile = Annotated[
    Path, typer.Argument(metavar="PLAN", help="A plan's file, from `meshplan plan -o`.")
]


def report(
    plan_file: PlanFile,
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file to write.")],
    title: Annotated[str, typer.Option(help="The model's name, for the heading.")] = "",
) -> None:
    """Write a plan as one HTML page. Needs neither the graph nor a solver."""
    from meshplan.adapters.exports import export
    from meshplan.report.page import Use, report_page
    from meshplan.simulator.timeline import schedule_of

    check_writable(output, plan_file)
    plan = Plan.load(plan_file)
    try:
        use = Use(export(plan, plan_file=str(plan_file)), str(plan_file))
    except InputError as error:
        use = Use(str(error))
    write_file(output, report_page(plan, title, schedule_of(plan), use))
    say(f"Wrote {output}.")


@takes_capture_flags
def timeline(
    model: ModelArgument,
    plan_file: PlanFile,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The trace's file; gzipped if it ends in .gz.")
    ],
    dim: DimFlag = None,
    *,
    capture: dict[str, Any],
) -> None:
    """Write a plan's predicted timeline in the Chrome trace format, for Perfetto."""
    from meshplan.report.trace import chrome_trace
    from meshplan.simulator.timeline import timeline as lay_out

    check_writable(output, *files_of(model), plan_file)
    found, plan = read_model(model, dim, capture), Plan.load(plan_file)
    graph = graph_of_plan(found, capture, plan)
    try:
        write_file(output, chrome_trace(plan, lay_out(graph, plan)))
    except InvalidPlanError as error:
        raise InvalidPlanError(f"{plan_file} is not valid: {error}") from None
    say(f"Wrote {output}.")


@takes_capture_flags
def verify(
    model: ModelArgument, plan_file: PlanFile, dim: DimFlag = None, *, capture: dict[str, Any]
) -> None:
    """Replay a plan against its graph, and recompute its time and peak. Needs no solver."""
    found, plan = read_model(model, dim, capture), Plan.load(plan_file)
    graph = graph_of_plan(found, capture, plan)
    try:
        replay = simulator.verify(graph, plan)
    except InvalidPlanError as error:
        raise InvalidPlanError(f"{plan_file} is not valid: {error}") from None
    say(
        f"The plan is valid. Predicted: {format_seconds(replay.step_time_s)} per step, and a peak "
        f"of {format_bytes(replay.peak_bytes)} in {format_bytes(plan.request.memory_budget_bytes)}."
    )
