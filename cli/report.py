"""`meshplan report` and `meshplan timeline`: a saved plan, for people to look at."""

from pathlib import Path
from typing import Annotated

import typer

from meshplan.cli.inputs import read_graph
from meshplan.cli.terminal import Dims, check_writable, say
from meshplan.schemas.document import write_file
from meshplan.schemas.errors import InvalidPlanError
from meshplan.schemas.plan import Plan

PlanFile = Annotated[Path, typer.Argument(metavar="PLAN", help="From `meshplan plan -o`.")]


def report(
    plan_file: PlanFile,
    output: Annotated[Path, typer.Option("--output", "-o", help="The page's file.")],
    title: Annotated[str, typer.Option(help="The model's name, for the heading.")] = "",
) -> None:
    """Write a plan as one HTML page. Needs neither the graph nor a solver."""
    from meshplan.report.page import report_page

    check_writable(output, plan_file)
    write_file(output, report_page(Plan.load(plan_file), title))
    say(f"Wrote {output}.")


def timeline(
    graph_file: Annotated[Path, typer.Argument(metavar="GRAPH")],
    plan_file: PlanFile,
    output: Annotated[Path, typer.Option("--output", "-o", help="Gzipped if it ends in .gz.")],
    dim: Dims = None,
) -> None:
    """Write a plan's predicted timeline in the Chrome trace format, for Perfetto."""
    from meshplan.report.trace import chrome_trace
    from meshplan.simulator.timeline import timeline as lay_out

    check_writable(output, graph_file, plan_file)
    graph, plan = read_graph(graph_file, dim), Plan.load(plan_file)
    try:
        write_file(output, chrome_trace(plan, lay_out(graph, plan)))
    except InvalidPlanError as error:
        raise InvalidPlanError(f"{plan_file} is not valid: {error}") from None
    say(f"Wrote {output}.")
