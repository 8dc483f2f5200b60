"""Connections to SQLite and PostgreSQL, and all that differs between the two."""

import contextlib
import errno
import hashlib
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from meshplan.schemas.errors import InputError, MeshplanError
from meshplan.service.settings import Settings

BUSY_TIMEOUT_S = 30
POOL_SIZE = 4
# With these, a host that vanishes neither blocks its peers on a lock nor leaves them waiting.
POSTGRESQL_DEFAULTS = {
    "application_name": "meshplan",
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "tcp_user_timeout": "30000",
    "options": "-c idle_in_transaction_session_timeout=60s",
}

FAILURES = (sa.exc.DBAPIError, sa.exc.TimeoutError)
"""The database is down, full or busy; the same call may work later."""


def connect(settings: Settings) -> sa.Engine:
    """Text that is not UTF-8 is read with replacements, so one damaged row fails no whole query."""
    url = settings.database_url
    if url.drivername == "sqlite":
        engine = sa.create_engine(
            url,
            # A writer that takes its lock at the start waits its turn; a later upgrade could fail.
            connect_args={"timeout": BUSY_TIMEOUT_S, "isolation_level": "IMMEDIATE"},
            pool_size=2 * POOL_SIZE,
            max_overflow=-1,
            hide_parameters=True,
        )
    else:
        engine = sa.create_engine(
            url.set(query=POSTGRESQL_DEFAULTS | dict(url.query)),
            # A statement prepared while a table is small keeps a plan that reads a whole project.
            connect_args={"prepare_threshold": None},
            pool_size=POOL_SIZE,
            max_overflow=POOL_SIZE,
            hide_parameters=True,
        )
    sa.event.listen(engine, "connect", _set_up_sqlite if is_sqlite(engine) else _set_up_postgresql)
    return engine


def _set_up_sqlite(driver: sqlite3.Connection, _: object) -> None:
    driver.execute("PRAGMA foreign_keys=ON")  # DBOS counts on its deletes to cascade.
    driver.text_factory = _decode


def _set_up_postgresql(driver: Any, _: object) -> None:
    from psycopg.adapt import Loader

    class TextLoader(Loader):
        def load(self, data: Any) -> str:
            return _decode(data)

    if driver.info.encoding == "utf-8":
        driver.adapters.register_loader("text", TextLoader)


def _decode(data: bytes) -> str:
    return str(data, "utf-8", "replace")


def is_sqlite(database: sa.Engine | sa.Connection) -> bool:
    return database.dialect.name == "sqlite"


@contextlib.contextmanager
def locked(engine: sa.Engine, name: str) -> Iterator[sa.Connection]:
    """A transaction that runs after, never beside, any other under the same name."""
    with engine.begin() as transaction:
        if is_sqlite(engine):
            transaction.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            key = int.from_bytes(hashlib.sha256(f"meshplan {name}".encode()).digest()[:7])
            transaction.execute(sa.select(sa.func.pg_advisory_xact_lock(key)))
        yield transaction


@contextlib.contextmanager
def snapshot(engine: sa.Engine) -> Iterator[sa.Connection]:
    """A connection that reads the database as it was at one moment, and blocks no writer."""
    with engine.connect() as connection:
        if is_sqlite(engine):
            connection.exec_driver_sql("BEGIN")
        else:
            connection.execution_options(isolation_level="REPEATABLE READ")
        yield connection


def upsert(database: sa.Connection, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
    return (sqlite.insert if is_sqlite(database) else postgresql.insert)(table)


def note_bulk_load(transaction: sa.Connection, table: sa.Table) -> None:
    """Renews PostgreSQL's statistics. Stale ones make look-ups read a whole project."""
    if not is_sqlite(transaction):
        transaction.exec_driver_sql(f"ANALYZE {table.name}")


def cause_of(error: Exception) -> str:
    """The driver's own words, on one line. They may name hosts, so they are for operators."""
    cause = error.strerror if isinstance(error, OSError) else getattr(error, "orig", error)
    return " ".join(str(cause).split()).rstrip(".")


def is_disk_failure(error: Exception) -> bool:
    """Whether the disk is full or failing. SQLite reports a quota as an error of I/O."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return _code_of(error).startswith(("SQLITE_FULL", "SQLITE_IOERR", "53100"))


def is_damage(error: Exception) -> bool:
    return _code_of(error).startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "XX001", "XX002"))


def _code_of(error: Exception) -> str:
    cause = getattr(error, "orig", None)
    return str(getattr(cause, "sqlite_errorname", None) or getattr(cause, "sqlstate", ""))


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Turns a failure of the database or the disk into a command's message."""
    try:
        yield
    except (OSError, *FAILURES) as error:
        raise MeshplanError(f"Cannot {action}: {cause_of(error)}.") from None


class RowPage(NamedTuple):
    """Some rows of a list, and the cursor of the rest."""

    rows: Sequence[sa.Row[Any]]
    next_cursor: str | None


def read_page(engine: sa.Engine, query: sa.Select[Any], limit: int, cursor: str | None) -> RowPage:
    """Reads one page, newest first, of a query that selects `created_at_s` and `id`.

    A cursor names a row, so later additions shift no page.
    """
    order = (query.selected_columns.created_at_s, query.selected_columns.id)
    query = query.order_by(*(column.desc() for column in order)).limit(limit + 1)
    if cursor is not None:
        query = query.where(sa.tuple_(*order) < _read_cursor(cursor))
    with engine.connect() as connection:
        rows = connection.execute(query).all()
    page = rows[:limit]
    return RowPage(page, f"{page[-1].created_at_s!r}_{page[-1].id}" if rows[limit:] else None)


def _read_cursor(cursor: str) -> tuple[float, str]:
    try:
        created_at_s, row_id = cursor.split("_")
        return float(created_at_s), row_id
    except ValueError:
        raise InputError("The cursor is damaged. Pass `next_cursor` as it came.") from None
