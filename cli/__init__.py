"""The `meshplan` command: parse, call, print. `app` lists the subcommands."""

from meshplan.cli.app import main

__all__ = ["main"]
