"""`meshplan serve` and `meshplan worker`."""

import threading
from importlib.resources import files
from typing import Annotated

import httpx
import typer
from rich.console import Console

from meshplan.cli.operator import Data, Database, settings_of
from meshplan.cli.planner import solve_on
from meshplan.cli.terminal import complain, say
from meshplan.client import Client
from meshplan.report import render
from meshplan.schemas.errors import InputError, MeshplanError
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest

DEMO_GRAPH = "demo/llama-3-8b.json.gz"
DEMO_REQUEST = {"devices": "h100:8", "memory": "40GiB", "time_limit_s": 30}


def serve(
    host: Annotated[str | None, typer.Option(show_default="127.0.0.1")] = None,
    port: Annotated[
        int | None, typer.Option(help="0 takes a free one.", show_default="8000")
    ] = None,
    data: Data = None,
    workers: Annotated[int | None, typer.Option(help="Solves at once.", show_default="2")] = None,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="With no tokens, allow a host beyond loopback.")
    ] = False,
    demo: Annotated[
        bool, typer.Option("--demo", help="Plan Llama-3-8B through the API, then keep serving.")
    ] = False,
    database: Database = None,
) -> None:
    """Run the REST service, its workers and its plan cache."""
    settings = settings_of(
        data, database, host=host, port=port, workers=workers, no_auth=no_auth or None
    )
    from meshplan.service import server

    def on_listening(url: str) -> None:
        say(f"Serving on {url} with {settings.workers} workers; data in {settings.database_name}")
        if demo:
            threading.Thread(target=_demo, args=(url,), daemon=True).start()

    server.serve(settings.with_default("log_level", "warning") if demo else settings, on_listening)


def worker(
    database: Database = None,
    data: Data = None,
    workers: Annotated[int | None, typer.Option(help="Solves at once.", show_default="1")] = None,
) -> None:
    """Solve the jobs in a service's database, beside any number of other workers."""
    settings = settings_of(data, database, workers=workers).with_default("workers", 1)
    if not settings.workers:
        raise InputError("With 0 workers there is nothing to do. Give --workers 1 or more.")
    from meshplan.service.worker import pool

    started = f"Solving with {settings.workers} workers; data in {settings.database_name}"
    pool.work(settings, lambda: say(started))


def _demo(url: str) -> None:
    graph = Graph.from_bytes(files("meshplan.service").joinpath(DEMO_GRAPH).read_bytes())
    say(f"Demo: planning {graph.title} through the API.\n")
    try:
        # With a transport of its own, httpx ignores any proxy in the environment.
        with Client(url, transport=httpx.HTTPTransport()) as client:
            answer = solve_on(client, JobRequest.parse({"graph": graph} | DEMO_REQUEST))
    except MeshplanError as error:
        complain(error)
        return
    Console().print(render(answer, graph.title))
    say(f"\nThe plan: {url}/v1/plans/{answer.summary.plan_id}")
    say(f"The API:  {url}/docs")
    say("Still serving; Ctrl-C stops.")
