"""The command's entry point."""

import sys
import warnings
from typing import Annotated

import typer

import meshplan
from meshplan.cli.capture import capture
from meshplan.cli.export import export
from meshplan.cli.frontier import frontier
from meshplan.cli.listings import jobs, plans
from meshplan.cli.operator import backup, restore, serve, tokens, worker
from meshplan.cli.plan import plan
from meshplan.cli.profile import profile
from meshplan.cli.saved_plans import report, timeline, verify
from meshplan.cli.search import search
from meshplan.cli.terminal import ExitStatus, complain, say
from meshplan.schemas.errors import MeshplanError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    capture,
    profile,
    plan,
    search,
    export,
    frontier,
    report,
    timeline,
    verify,
    serve,
    worker,
    backup,
    restore,
):
    app.command()(command)
for group in (jobs, plans, tokens):
    app.add_typer(group)


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Plan sharding, recomputation and buffer reuse for a training step, together."""
    if version:
        print(f"meshplan {meshplan.__version__}")
        raise typer.Exit


def _show_warning(message: Warning | str, *place: object, **details: object) -> None:
    say(f"Warning: {message}", "yellow", stderr=True)


def main() -> None:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(prog_name="meshplan")
    except MeshplanError as error:
        complain(error)
        sys.exit(ExitStatus.of_error(error))
