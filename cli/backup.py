"""`meshplan backup` and `meshplan restore`."""

from pathlib import Path
from typing import Annotated

import typer

from meshplan.cli.operator import Data, Database, settings_of
from meshplan.cli.terminal import check_writable, say


def backup(
    file: Annotated[Path, typer.Argument(help="A new file.")],
    data: Data = None,
    database: Database = None,
) -> None:
    """Save a service's graphs, plans, jobs and tokens in one file, while it runs."""
    settings = settings_of(data, database)
    check_writable(file)
    from meshplan.service.db.backup import back_up

    say(f"Wrote {file}: {_contents(back_up(settings, file))}.")


def restore(
    file: Annotated[Path, typer.Argument(help="From `meshplan backup`.")],
    data: Data = None,
    database: Database = None,
) -> None:
    """Load a backup into an empty database, of either kind."""
    settings = settings_of(data, database)
    from meshplan.service.db.backup import restore

    say(f"Restored into {settings.database_name}: {_contents(restore(settings, file))}.")


def _contents(counts: dict[str, int]) -> str:
    return ", ".join(f"{counts[name]:,} {name}" for name in ("graphs", "plans", "jobs", "tokens"))
