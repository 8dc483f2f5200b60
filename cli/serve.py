"""`meshplan serve`."""

import threading
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import httpx
import typer
from rich.console import Console

from meshplan.cli.planner import solve_on
from meshplan.cli.terminal import complain, say
from meshplan.client import Client
from meshplan.report import render
from meshplan.schemas.errors import MeshplanError
from meshplan.schemas.extras import require_extra
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest

DEMO_GRAPH = "demo/llama-3-8b.json.gz"
DEMO_REQUEST = {"devices": "h100:8", "memory": "40GiB", "time_limit_s": 30}


def serve(
    host: Annotated[str | None, typer.Option(show_default="127.0.0.1")] = None,
    port: Annotated[
        int | None, typer.Option(help="0 takes a free one.", show_default="8000")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(help="The database's folder.", show_default=".meshplan")
    ] = None,
    workers: Annotated[int | None, typer.Option(help="Solves at once.", show_default="2")] = None,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Allow a host beyond loopback, open to anyone.")
    ] = False,
    demo: Annotated[
        bool, typer.Option("--demo", help="Plan Llama-3-8B through the API, then keep serving.")
    ] = False,
) -> None:
    """Run the REST service, its workers and its plan cache."""
    require_extra("server")
    from meshplan.service import server
    from meshplan.service.settings import Settings

    settings = Settings.resolve(
        host=host, port=port, data=data, workers=workers, no_auth=no_auth or None
    )

    def on_listening(url: str) -> None:
        say(f"Serving on {url} with {settings.workers} workers; data in {settings.data}")
        if demo:
            threading.Thread(target=_demo, args=(url,), daemon=True).start()

    server.serve(settings, on_listening)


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
