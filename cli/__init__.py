"""The `meshplan` command: parse, call, print. One file per subcommand."""

from meshplan.cli.app import main

__all__ = ["main"]
