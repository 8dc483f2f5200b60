"""Backups. One is a SQLite file of our own tables, whichever database it came from.

The queue is left out: after a restore, the sweep gives each open job a new ticket.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from meshplan.schemas.errors import InputError
from meshplan.service.db.connections import explained, locked, note_bulk_load, snapshot
from meshplan.service.db.migrations import opened, upgrade_tables
from meshplan.service.db.tables import graphs, jobs, plans, tallies, tokens
from meshplan.service.settings import Settings

TABLES = (graphs, plans, jobs, tokens, tallies)
ROWS_AT_ONCE = 50


def back_up(settings: Settings, file: Path) -> dict[str, int]:
    """Writes a backup, whole or not at all, while the service runs. Counts rows by table."""
    if file.exists():
        raise InputError(f"{file} exists, and a backup overwrites nothing. Choose another name.")
    url = settings.database_url
    if url.drivername == "sqlite" and not os.path.exists(url.database or ""):
        raise InputError(
            f"There is no database in {settings.database_name}. Name it with --data or --database."
        )
    with opened(settings) as engine, explained(f"write {file}"), _scratch(file.parent) as draft:
        upgrade_tables(draft, str(file))
        with snapshot(engine) as source, draft.begin() as target:
            counts = _copy(source, target)
        os.replace(_path_of(draft), file)
    return counts


def restore(settings: Settings, file: Path) -> dict[str, int]:
    """Loads a backup into an empty database, in one transaction. Counts rows by table."""
    with explained(f"restore {file}"), _scratch(None) as copy:
        shutil.copyfile(file, _path_of(copy))  # An older backup is upgraded, but not in place.
        _require_sound(copy, file)
        upgrade_tables(copy, str(file))
        with opened(settings) as engine, locked(engine, "the tables") as target:
            if any(target.execute(sa.select(sa.exists(t.select()))).scalar() for t in TABLES):
                raise InputError(
                    f"The database in {settings.database_name} is not empty, and a restore "
                    "overwrites nothing. Restore into a new one."
                )
            with copy.connect() as source:
                return _copy(source, target)


def _require_sound(backup: sa.Engine, file: Path) -> None:
    with contextlib.suppress(sa.exc.DatabaseError), backup.connect() as connection:
        is_whole = connection.exec_driver_sql("PRAGMA integrity_check").scalar() == "ok"
        if is_whole and sa.inspect(connection).has_table(graphs.name):
            return
    raise InputError(f"{file} is damaged, or is no backup. Use a file from `meshplan backup`.")


def _copy(source: sa.Connection, target: sa.Connection) -> dict[str, int]:
    counts = dict.fromkeys((table.name for table in TABLES), 0)
    for table in TABLES:
        rows = source.execute(table.select().execution_options(yield_per=ROWS_AT_ONCE))
        for batch in rows.mappings().partitions():
            target.execute(table.insert(), [dict(row) for row in batch])
            counts[table.name] += len(batch)
        note_bulk_load(target, table)
    return counts


@contextlib.contextmanager
def _scratch(parent: Path | None) -> Iterator[sa.Engine]:
    """An empty database that only its owner can read."""
    with tempfile.TemporaryDirectory(prefix=".meshplan-", dir=parent) as folder:
        path = Path(folder, "backup.sqlite")
        path.touch(mode=0o600)
        yield sa.create_engine(sa.URL.create("sqlite", database=str(path)), poolclass=sa.NullPool)


def _path_of(engine: sa.Engine) -> str:
    return str(engine.url.database)
