"""Backups. One is a SQLite file of our own tables, whichever database it came from.

It has that database's revision, since making one changes nothing there. The queue is left out:
after a restore, the sweep gives each open job a new ticket.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from meshplan.schemas.errors import InputError
from meshplan.service.db.connections import (
    connect,
    explained,
    is_sqlite,
    locked,
    note_bulk_load,
    snapshot,
)
from meshplan.service.db.integrity import is_emptied
from meshplan.service.db.migrations import migrate, opened, revision_of, upgrade_tables
from meshplan.service.db.tables import graphs, jobs, plans, questions, tallies, tokens
from meshplan.service.settings import Settings

TABLES = (graphs, plans, jobs, questions, tokens, tallies)
ROWS_AT_ONCE = 50


def back_up(settings: Settings, file: Path) -> dict[str, int]:
    """Writes a backup, whole or not at all, while the service runs. Counts rows by table."""
    if file.exists():
        raise InputError(f"{file} exists, and a backup overwrites nothing. Choose another name.")
    engine, name = connect(settings), settings.database_name
    missing = InputError(f"There is no database in {name}. Name it with --data or --database.")
    if is_sqlite(engine) and is_emptied(Path(_path_of(engine))):
        raise missing
    with explained(f"back up {name} in {file}"), _scratch(file.parent) as draft:
        try:
            with snapshot(engine) as source:
                if (revision := revision_of(source, name)) is None:
                    raise missing
                upgrade_tables(draft, str(file), revision)
                with draft.begin() as target:
                    counts = _copy(source, target)
        finally:
            engine.dispose()
        os.replace(_path_of(draft), file)
    return counts


def restore(settings: Settings, file: Path) -> dict[str, int]:
    """Loads a backup into an empty database, in one transaction. Counts rows by table."""
    with explained(f"restore {file}"), _scratch(None) as copy:
        shutil.copyfile(file, _path_of(copy))  # An older backup is upgraded, but not in place.
        _require_sound(copy, file)
        upgrade_tables(copy, str(file))
        with opened(settings) as engine:
            with engine.connect() as connection:
                _require_empty(connection, settings)
            migrate(settings)
            with locked(engine, "the tables") as target, copy.connect() as source:
                _require_empty(target, settings)
                return _copy(source, target)


def _tables_of(connection: sa.Connection) -> list[sa.Table]:
    """An older revision lacks some."""
    return [table for table in TABLES if sa.inspect(connection).has_table(table.name)]


def _require_empty(connection: sa.Connection, settings: Settings) -> None:
    has_rows = (sa.select(sa.exists().select_from(table)) for table in _tables_of(connection))
    if any(map(connection.scalar, has_rows)):
        raise InputError(
            f"The database in {settings.database_name} is not empty, and a restore overwrites "
            "nothing. Restore into a new one."
        )


def _require_sound(backup: sa.Engine, file: Path) -> None:
    with contextlib.suppress(sa.exc.DatabaseError), backup.connect() as connection:
        is_whole = connection.exec_driver_sql("PRAGMA integrity_check").scalar() == "ok"
        if is_whole and sa.inspect(connection).has_table(graphs.name):
            return
    raise InputError(f"{file} is damaged, or is no backup. Use a file from `meshplan backup`.")


def _copy(source: sa.Connection, target: sa.Connection) -> dict[str, int]:
    """Copies the columns that the source has, as they are stored."""
    counts = dict.fromkeys((table.name for table in TABLES), 0)
    for table in _tables_of(source):
        query = sa.select(sa.text("*")).select_from(table)
        rows = source.execute(query.execution_options(yield_per=ROWS_AT_ONCE))
        insert = sa.table(table.name, *map(sa.column, rows.keys())).insert()
        for batch in rows.mappings().partitions():
            target.execute(insert, [dict(row) for row in batch])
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
