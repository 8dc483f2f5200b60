"""The file of a SQLite database: making it, and finding damage in it."""

import contextlib
import fcntl
import logging
import os
import sqlite3
import stat
import time
from pathlib import Path

import sqlalchemy as sa

from meshplan.schemas.errors import InputError
from meshplan.service.db.connections import BUSY_TIMEOUT_S, FAILURES, is_damage, is_sqlite
from meshplan.service.problems import DAMAGE

SMALLEST_PAGE_BYTES = 512
CHECKING_SHARE = 0.01

log = logging.getLogger("meshplan.integrity")


def prepare_file(path: Path) -> None:
    """Makes the file if there is none, and keeps it from other users.

    SQLite takes an empty file for a new database, which would have no tokens. A new one gets its
    first page under a lock, so an empty one has lost its content.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        if not path.exists():
            path.touch(mode=0o600)
            with _own_engine(path).connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")
    finally:
        os.close(folder)
    if is_emptied(path):
        raise InputError(f"{path} is empty. {DAMAGE} Or delete it, to start with no tokens.")
    for suffix in ("", "-wal", "-shm"):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            mode = os.stat(file := f"{path}{suffix}").st_mode
            if not mode & stat.S_IWGRP:  # Only an operator who means to share it sets that.
                os.chmod(file, mode & stat.S_IRWXU)


class Integrity:
    """Reads a whole SQLite database for damage, now and then. PostgreSQL is left to its tools."""

    def __init__(self, engine: sa.Engine) -> None:
        self.is_damaged = False
        self._path = Path(engine.url.database or "") if is_sqlite(engine) else None
        self._due = 0.0
        with contextlib.suppress(*FAILURES):
            self.check()

    def check(self) -> None:
        """Does nothing if the last check was so long that this one would take too much time."""
        if self._path is None or (began := time.monotonic()) < self._due:
            return
        was_damaged, self.is_damaged = self.is_damaged, not _is_whole(self._path)
        self._due = began + (time.monotonic() - began) / CHECKING_SHARE
        if self.is_damaged and not was_damaged:
            log.error(DAMAGE)


def _is_whole(path: Path) -> bool:
    """Indexes that merely differ from their tables are rebuilt, as their rows cannot be changed."""
    if is_emptied(path):
        return False
    try:
        with _own_engine(path).begin() as connection:
            if connection.exec_driver_sql("PRAGMA integrity_check(1)").scalar() == "ok":
                return True
            if connection.exec_driver_sql("PRAGMA quick_check(1)").scalar() != "ok":
                return False
            log.error("A row differs from its index, which is rebuilt. Check the database's disk.")
            connection.exec_driver_sql("REINDEX")
            return True
    except FAILURES as error:
        if is_damage(error):
            return False
        raise


def is_emptied(path: Path) -> bool:
    return not path.exists() or path.stat().st_size < SMALLEST_PAGE_BYTES


def _own_engine(path: Path) -> sa.Engine:
    """Each of its connections is new, so it reads the file and no cached page."""
    return sa.create_engine(
        "sqlite://", creator=lambda: sqlite3.connect(path, BUSY_TIMEOUT_S), poolclass=sa.NullPool
    )
