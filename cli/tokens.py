"""`meshplan tokens`. It works on the database itself, so it needs no token of its own."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from meshplan.cli.listing import local_time, print_table
from meshplan.cli.operator import Data, Database, settings_of
from meshplan.cli.terminal import say

if TYPE_CHECKING:
    from meshplan.service.db.tokens import Tokens

app = typer.Typer(name="tokens", help="Create, list and revoke tokens.", no_args_is_help=True)


@app.command()
def create(
    project: Annotated[str, typer.Argument(help="What was stored with no token is in `default`.")],
    data: Data = None,
    database: Database = None,
) -> None:
    """Print a new token. From the first one on, the service needs a token on every call."""
    with _tokens(data, database) as tokens:
        print(tokens.create(project))
    place = settings_of(data, database).database_name
    say(f"Keep it now: {place} holds only its hash. Clients read MESHPLAN_TOKEN.", stderr=True)


@app.command("list")
def list_tokens(data: Data = None, database: Database = None) -> None:
    """List the tokens' ids and projects."""
    with _tokens(data, database) as tokens:
        rows = [
            (token.id, token.project, local_time(token.created_at), token.state)
            for token in tokens.all()
        ]
    print_table(("id", "project", "created", "state"), rows, "There are no tokens.")


@app.command()
def revoke(
    token: Annotated[str, typer.Argument(help="Its id, or the token itself.")],
    data: Data = None,
    database: Database = None,
) -> None:
    """Revoke a token. When this returns, no server accepts it."""
    with _tokens(data, database) as tokens:
        tokens.revoke(token)
    say("Revoked.")


@contextlib.contextmanager
def _tokens(data: Path | None, database: str | None) -> Iterator["Tokens"]:
    settings = settings_of(data, database)
    from meshplan.service.db.connections import explained
    from meshplan.service.db.migrations import opened
    from meshplan.service.db.tokens import Tokens

    with opened(settings) as engine, explained(f"use the database in {settings.database_name}"):
        yield Tokens(engine)
