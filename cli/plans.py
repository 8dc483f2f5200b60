"""`meshplan plans`."""

import re
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from meshplan.cli import listing
from meshplan.cli.listing import DEFAULT_LIMIT, DEFAULT_SERVER, SHORT_HASH, AsJson, Limit, Server
from meshplan.cli.terminal import check_writable, say
from meshplan.client import Client
from meshplan.report import render
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Answer
from meshplan.schemas.summary import Summary
from meshplan.schemas.units import format_bytes

COLUMNS = ("id", "graph", "devices", "budget", "peak", "result")

app = typer.Typer(name="plans", help="List and show a service's plans.", no_args_is_help=True)


@app.command("list")
def list_plans(
    graph: Annotated[str | None, typer.Argument(help="A graph's file or hash.")] = None,
    devices: Annotated[str | None, typer.Option(help="A preset, or the devices' name.")] = None,
    memory: Annotated[str | None, typer.Option(help="Only plans whose peak fits this.")] = None,
    limit: Limit = DEFAULT_LIMIT,
    server: Server = DEFAULT_SERVER,
    as_json: AsJson = False,
) -> None:
    """List the stored plans of a graph, or of the project, newest first."""
    if graph is not None and not re.fullmatch("[0-9a-f]{64}", graph):
        graph = Graph.load(graph).hash
    with Client(server) as client:
        plans = list(islice(client.list_plans(graph, devices=devices, memory=memory), limit))
    if as_json:
        return listing.print_json(plans)
    listing.print_table(COLUMNS, [_row(plan) for plan in plans], "There are no such plans.")


@app.command()
def show(
    plan_id: Annotated[str, typer.Argument(metavar="ID")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the plan.")] = None,
    server: Server = DEFAULT_SERVER,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary alone.")] = False,
) -> None:
    """Show a stored plan, as `meshplan plan` does."""
    if output:
        check_writable(output)
    with Client(server) as client:
        plan = client.get_plan(plan_id)
    if as_json:
        listing.print_json(plan.summary)
    else:
        Console().print(render(Answer(plan.summary, plan)))
    if output:
        plan.save(output)
        say(f"\nWrote {output}.", stderr=as_json)


def _row(summary: Summary) -> tuple[str, ...]:
    return (
        summary.plan_id or "",
        summary.graph_hash[:SHORT_HASH],
        summary.request.devices.name,
        format_bytes(summary.memory_budget_bytes),
        format_bytes(summary.peak_bytes or 0),
        listing.outcome_of(summary),
    )
