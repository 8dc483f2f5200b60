"""Brings a database's tables up to date, through the Alembic revisions in `versions/`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from meshplan.schemas.errors import InputError
from meshplan.service.db.connections import cause_of, connect, is_sqlite, locked
from meshplan.service.db.queue import migrate_queue
from meshplan.service.settings import Settings


def migrate(settings: Settings) -> None:
    """Creates or upgrades the database. One of an unknown revision is refused untouched."""
    engine = connect(settings)
    other = "folder with --data" if settings.database is None else "database with --database"
    try:
        if is_sqlite(engine):
            Path(engine.url.database or "").parent.mkdir(parents=True, exist_ok=True)
        upgrade_tables(engine, settings.database_name)
        if is_sqlite(engine):
            with engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")  # Readers then never wait.
        migrate_queue(engine)
    except (OSError, sa.exc.DBAPIError) as error:
        raise InputError(
            f"Cannot keep a database in {settings.database_name}: {cause_of(error)}. "
            f"Mend that, or choose another {other}."
        ) from None
    finally:
        engine.dispose()


def upgrade_tables(engine: sa.Engine, name: str) -> None:
    """Runs the revisions in one transaction, so that a crash leaves no half of one."""
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    try:
        with locked(engine, "the tables") as transaction:
            config.attributes["connection"] = transaction
            command.upgrade(config, "head")
    except CommandError as error:
        raise InputError(
            f"The database in {name} was made by a newer meshplan, or before the first release "
            f"({error}). Open it with the meshplan that made it, or with a newer one."
        ) from None


@contextlib.contextmanager
def opened(settings: Settings) -> Iterator[sa.Engine]:
    """The migrated database, for the length of a command."""
    migrate(settings)
    engine = connect(settings)
    try:
        yield engine
    finally:
        engine.dispose()
