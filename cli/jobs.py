"""`meshplan jobs`."""

from itertools import islice
from typing import Annotated

import typer

from meshplan.cli import listing
from meshplan.cli.listing import DEFAULT_LIMIT, DEFAULT_SERVER, SHORT_HASH, AsJson, Limit, Server
from meshplan.cli.terminal import say
from meshplan.client import Client
from meshplan.report import progress_line
from meshplan.schemas.job import Job, JobState
from meshplan.schemas.units import format_bytes, format_seconds

COLUMNS = ("id", "state", "priority", "created", "graph", "devices", "budget", "result")

JobId = Annotated[str, typer.Argument(metavar="ID")]

app = typer.Typer(name="jobs", help="List, show and cancel a service's jobs.", no_args_is_help=True)


@app.command("list")
def list_jobs(
    state: Annotated[JobState | None, typer.Option(help="Only jobs in this state.")] = None,
    limit: Limit = DEFAULT_LIMIT,
    server: Server = DEFAULT_SERVER,
    as_json: AsJson = False,
) -> None:
    """List the project's jobs, newest first."""
    with Client(server) as client:
        jobs = list(islice(client.list_jobs(state=state), limit))
    if as_json:
        return listing.print_json(jobs)
    listing.print_table(COLUMNS, [_row(job) for job in jobs], "There are no such jobs.")


@app.command()
def show(job_id: JobId, server: Server = DEFAULT_SERVER, as_json: AsJson = False) -> None:
    """Show a job's request, and its progress, plan or error."""
    with Client(server) as client:
        job = client.get_job(job_id)
    if as_json:
        return listing.print_json(job)
    facts = dict(zip(COLUMNS, _row(job), strict=True)) | {
        "graph": job.request.graph_hash,
        "time limit": format_seconds(job.request.time_limit_s),
        "started": listing.local_time(job.started_at) if job.started_at else "",
        "ended": listing.local_time(job.finished_at) if job.finished_at else "",
        "plan": job.plan_id or "",
        "error": job.error.detail if job.error else "",
        "warnings": " ".join(job.summary.warnings) if job.summary else "",
    }
    say("\n".join(f"{name:12}{value}" for name, value in facts.items() if value))


@app.command()
def cancel(job_id: JobId, server: Server = DEFAULT_SERVER, as_json: AsJson = False) -> None:
    """Cancel a job, for everyone who shares it."""
    with Client(server) as client:
        job = client.cancel_job(job_id)
    if as_json:
        return listing.print_json(job)
    say(f"Job {job.id} " + ("is cancelled." if job.state == "cancelled" else f"had {job.state}."))


def _row(job: Job) -> tuple[str, ...]:
    request = job.request
    return (
        job.id,
        job.state,
        str(job.priority),
        listing.local_time(job.created_at),
        request.graph_hash[:SHORT_HASH],
        request.devices.name,
        format_bytes(request.memory_budget_bytes),
        _result(job),
    )


def _result(job: Job) -> str:
    if job.summary:
        return listing.outcome_of(job.summary)
    if job.error:
        return job.error.title
    return progress_line(job.progress) if job.progress and not job.ended else ""
