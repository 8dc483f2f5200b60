"""`meshplan jobs` and `meshplan plans`: what a service holds, through its API."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer
from rich.cells import cell_len
from rich.console import Console

import meshplan
from meshplan.cli.terminal import check_writable, say
from meshplan.report import plain, progress_line, render
from meshplan.schemas.document import Document
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import Job, JobState
from meshplan.schemas.plan import Answer
from meshplan.schemas.summary import Summary
from meshplan.schemas.units import format_bytes, format_seconds

DEFAULT_SERVER = "http://127.0.0.1:8000"
DEFAULT_LIMIT = 50
SHORT_HASH = 12

Server = Annotated[
    str, typer.Option(metavar="URL", envvar="MESHPLAN_SERVER", help="The service's URL.")
]
Limit = Annotated[int, typer.Option(min=1, max=10**9, help="How many of the newest to list.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], if_empty: str) -> None:
    """Prints a line a row, never wrapped or cut, so that ids can be copied and lines filtered."""
    if not rows:
        return say(if_empty)
    lines = [[plain(cell.replace("\n", " ")).plain for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(line, widths, strict=True)
        print("  ".join(cell + " " * (width - cell_len(cell)) for cell, width in cells).rstrip())


def print_json(content: Document | Sequence[Document]) -> None:
    print(json.dumps(content, indent=2, default=lambda part: part.model_dump(mode="json")))


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def outcome_of(summary: Summary) -> str:
    if summary.step_time_s is None:
        return summary.outcome
    return f"{summary.outcome}, {format_seconds(summary.step_time_s)}"


JOB_COLUMNS = ("id", "state", "priority", "created", "graph", "devices", "budget", "result")

JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id.")]

jobs = typer.Typer(
    name="jobs", help="List, show and cancel a service's jobs.", no_args_is_help=True
)


@jobs.command("list")
def list_jobs(
    state: Annotated[JobState | None, typer.Option(help="Only jobs in this state.")] = None,
    limit: Limit = DEFAULT_LIMIT,
    server: Server = DEFAULT_SERVER,
    as_json: AsJson = False,
) -> None:
    """List the project's jobs, newest first."""
    with meshplan.Client(server) as client:
        found = list(islice(client.list_jobs(state=state), limit))
    if as_json:
        return print_json(found)
    print_table(JOB_COLUMNS, [_job_row(job) for job in found], "There are no such jobs.")


@jobs.command("show")
def show_job(job_id: JobId, server: Server = DEFAULT_SERVER, as_json: AsJson = False) -> None:
    """Show a job's request, and its progress, plan or error."""
    with meshplan.Client(server) as client:
        job = client.get_job(job_id)
    if as_json:
        return print_json(job)
    facts = dict(zip(JOB_COLUMNS, _job_row(job), strict=True)) | {
        "graph": job.request.graph_hash,
        "time limit": format_seconds(job.request.time_limit_s),
        "started": local_time(job.started_at) if job.started_at else "",
        "ended": local_time(job.finished_at) if job.finished_at else "",
        "plan": job.plan_id or "",
        "error": job.error.detail if job.error else "",
        "warnings": " ".join(job.summary.warnings) if job.summary else "",
    }
    say("\n".join(f"{name:12}{value}" for name, value in facts.items() if value))


@jobs.command()
def cancel(job_id: JobId, server: Server = DEFAULT_SERVER, as_json: AsJson = False) -> None:
    """Cancel a job, for everyone who shares it."""
    with meshplan.Client(server) as client:
        job = client.cancel_job(job_id)
    if as_json:
        return print_json(job)
    say(f"Job {job.id} " + ("is cancelled." if job.state == "cancelled" else f"had {job.state}."))


def _job_row(job: Job) -> tuple[str, ...]:
    request = job.request
    return (
        job.id,
        job.state,
        str(job.priority),
        local_time(job.created_at),
        request.graph_hash[:SHORT_HASH],
        request.devices.name,
        format_bytes(request.memory_budget_bytes),
        _result(job),
    )


def _result(job: Job) -> str:
    if job.summary:
        return outcome_of(job.summary)
    if job.error:
        return job.error.title
    return progress_line(job.progress) if job.progress and not job.ended else ""


PLAN_COLUMNS = ("id", "graph", "devices", "budget", "peak", "result")

plans = typer.Typer(name="plans", help="List and show a service's plans.", no_args_is_help=True)


@plans.command("list")
def list_plans(
    graph: Annotated[
        str | None, typer.Argument(help="Only this graph's plans; a file or a hash.")
    ] = None,
    devices: Annotated[
        str | None, typer.Option(help="Only plans for this preset, or devices' name.")
    ] = None,
    memory: Annotated[str | None, typer.Option(help="Only plans whose peak fits this.")] = None,
    limit: Limit = DEFAULT_LIMIT,
    server: Server = DEFAULT_SERVER,
    as_json: AsJson = False,
) -> None:
    """List the stored plans of a graph, or of the project, newest first."""
    if graph is not None and not re.fullmatch("[0-9a-f]{64}", graph):
        graph = Graph.load(graph).hash
    with meshplan.Client(server) as client:
        found = list(islice(client.list_plans(graph, devices=devices, memory=memory), limit))
    if as_json:
        return print_json(found)
    print_table(PLAN_COLUMNS, [_plan_row(plan) for plan in found], "There are no such plans.")


@plans.command("show")
def show_plan(
    plan_id: Annotated[str, typer.Argument(metavar="ID", help="The plan's id.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the plan.")] = None,
    server: Server = DEFAULT_SERVER,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary alone.")] = False,
) -> None:
    """Show a stored plan, as `meshplan plan` does."""
    if output:
        check_writable(output)
    with meshplan.Client(server) as client:
        plan = client.get_plan(plan_id)
    if as_json:
        print_json(plan.summary)
    else:
        Console().print(render(Answer(plan.summary, plan)))
    if output:
        plan.save(output)
        say(f"\nWrote {output}.", stderr=as_json)


def _plan_row(summary: Summary) -> tuple[str, ...]:
    return (
        summary.plan_id or "",
        summary.graph_hash[:SHORT_HASH],
        summary.request.devices.name,
        format_bytes(summary.memory_budget_bytes),
        format_bytes(summary.peak_bytes or 0),
        outcome_of(summary),
    )
