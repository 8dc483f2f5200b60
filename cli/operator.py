"""The operator's commands, which open the service's database: serve, worker, backup, tokens."""

import contextlib
import threading
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from meshplan.cli.listings import local_time, print_table
from meshplan.cli.planner import solve_on
from meshplan.cli.terminal import check_writable, complain, say
from meshplan.report import render
from meshplan.schemas.errors import InputError, MeshplanError, require_extra
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest

if TYPE_CHECKING:
    from meshplan.service.db.tokens import Tokens
    from meshplan.service.settings import Settings

DEMO_GRAPH = "demo/llama-3-8b.json.gz"
DEMO_REQUEST = {"devices": "h100:8", "memory": "40GiB", "time_limit_s": 30}

Data = Annotated[
    Path | None, typer.Option(help="The folder of a SQLite database.", show_default=".meshplan")
]
Database = Annotated[
    str | None,
    typer.Option(metavar="URL", help="A database, as postgresql://HOST/NAME; wins over --data."),
]


def settings_of(data: Path | None, database: str | None, **flags: Any) -> "Settings":
    require_extra("server")
    from meshplan.service.settings import Settings

    settings = Settings.resolve(data=data, database=database, **flags)
    # A flag wins over the environment, even if the two name different kinds of database.
    return settings.model_copy(update={"database": None}) if data and not database else settings


def serve(
    host: Annotated[
        str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(help="The port to listen on; 0 takes a free one.", show_default="8000"),
    ] = None,
    data: Data = None,
    workers: Annotated[
        int | None, typer.Option(help="The solves that run at once.", show_default="2")
    ] = None,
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
    workers: Annotated[
        int | None, typer.Option(help="The solves that run at once.", show_default="1")
    ] = None,
) -> None:
    """Solve the jobs in a service's database, beside any number of other workers."""
    settings = settings_of(data, database, workers=workers).with_default("workers", 1)
    if not settings.workers:
        raise InputError("With 0 workers there is nothing to do. Give --workers 1 or more.")
    from meshplan.service.worker import pool

    started = f"Solving with {settings.workers} workers; data in {settings.database_name}"
    pool.work(settings, lambda: say(started))


def _demo(url: str) -> None:
    import httpx

    from meshplan.client import Client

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
    say(f"\nAsk your own question: {url}")
    say(f"This plan's report:    {url}/v1/plans/{answer.summary.plan_id}/report")
    say(f"The API:               {url}/docs")
    say("Still serving; Ctrl-C stops.")


def backup(
    file: Annotated[Path, typer.Argument(help="The backup's file, which must be new.")],
    data: Data = None,
    database: Database = None,
) -> None:
    """Save a service's graphs, plans, jobs and tokens in one file, while it runs."""
    settings = settings_of(data, database)
    check_writable(file)
    from meshplan.service.db.backup import back_up

    say(f"Wrote {file}: {_contents(back_up(settings, file))}.")


def restore(
    file: Annotated[Path, typer.Argument(help="A file from `meshplan backup`.")],
    data: Data = None,
    database: Database = None,
) -> None:
    """Load a backup into an empty database, of either kind."""
    settings = settings_of(data, database)
    from meshplan.service.db.backup import restore as load

    say(f"Restored into {settings.database_name}: {_contents(load(settings, file))}.")


def _contents(counts: dict[str, int]) -> str:
    return ", ".join(f"{counts[name]:,} {name}" for name in ("graphs", "plans", "jobs", "tokens"))


tokens = typer.Typer(name="tokens", help="Create, list and revoke tokens.", no_args_is_help=True)


@tokens.command()
def create(
    project: Annotated[
        str,
        typer.Argument(help="The token's project. What was stored with no token is in `default`."),
    ],
    data: Data = None,
    database: Database = None,
) -> None:
    """Print a new token. From the first one on, the service needs a token on every call."""
    with _tokens(data, database) as stored:
        print(stored.create(project))
    place = settings_of(data, database).database_name
    say(f"Keep it now: {place} holds only its hash. Clients read MESHPLAN_TOKEN.", stderr=True)


@tokens.command("list")
def list_tokens(data: Data = None, database: Database = None) -> None:
    """List the tokens' ids and projects."""
    with _tokens(data, database) as stored:
        rows = [
            (token.id, token.project, local_time(token.created_at), token.state)
            for token in stored.all()
        ]
    print_table(("id", "project", "created", "state"), rows, "There are no tokens.")


@tokens.command()
def revoke(
    token: Annotated[str, typer.Argument(help="The token's id, or the token itself.")],
    data: Data = None,
    database: Database = None,
) -> None:
    """Revoke a token. When this returns, no server accepts it."""
    with _tokens(data, database) as stored:
        stored.revoke(token)
    say("Revoked.")


@contextlib.contextmanager
def _tokens(data: Path | None, database: str | None) -> Iterator["Tokens"]:
    settings = settings_of(data, database)
    from meshplan.service.db.connections import explained
    from meshplan.service.db.migrations import opened
    from meshplan.service.db.tokens import Tokens

    with opened(settings) as engine, explained(f"use the database in {settings.database_name}"):
        yield Tokens(engine)
