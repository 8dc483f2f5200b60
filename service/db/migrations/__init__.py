"""Brings a database's tables up to date, through the Alembic revisions in `versions/`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from meshplan.schemas.errors import InputError
from meshplan.service.db.connections import cause_of, connect, is_damage, is_sqlite, locked
from meshplan.service.db.integrity import prepare_file
from meshplan.service.db.queue import migrate_queue
from meshplan.service.problems import DAMAGE
from meshplan.service.settings import Settings

FOLDER = Path(__file__).parent


def migrate(settings: Settings) -> None:
    """Creates or upgrades the database. One of an unknown revision is refused untouched."""
    with _kept(settings) as engine:
        upgrade_tables(engine, settings.database_name)
        if is_sqlite(engine):
            with engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")  # Readers then never wait.
        migrate_queue(engine)


@contextlib.contextmanager
def opened(settings: Settings) -> Iterator[sa.Engine]:
    """The database, for a command. It is not upgraded, as an older service may be using it."""
    with _kept(settings) as engine, engine.connect() as connection:
        is_new = revision_of(connection, settings.database_name) is None
    if is_new:
        migrate(settings)
    engine = connect(settings)
    try:
        yield engine
    finally:
        engine.dispose()


def revision_of(connection: sa.Connection, name: str) -> str | None:
    """The revision of the tables, if there are any. An unknown one is refused."""
    revision = MigrationContext.configure(connection).get_current_revision()
    known = (script.revision for script in ScriptDirectory(FOLDER).walk_revisions())
    if revision is not None and revision not in known:
        raise InputError(
            f"The database in {name} was made by a newer meshplan, or before the first release "
            f"(revision {revision}). Open it with the meshplan that made it, or with a newer one."
        )
    return revision


def upgrade_tables(engine: sa.Engine, name: str, revision: str = "head") -> None:
    """Runs the revisions in one transaction, so that a crash leaves no half of one."""
    config = Config()
    config.set_main_option("script_location", str(FOLDER).replace("%", "%%"))
    with locked(engine, "the tables") as transaction:
        revision_of(transaction, name)
        config.attributes["connection"] = transaction
        command.upgrade(config, revision)


@contextlib.contextmanager
def _kept(settings: Settings) -> Iterator[sa.Engine]:
    """The database, whose file is made if need be. Its failures become a command's message."""
    engine = connect(settings)
    try:
        if is_sqlite(engine):
            prepare_file(Path(engine.url.database or ""))
        yield engine
    except (OSError, sa.exc.DBAPIError) as error:
        other = "folder with --data" if settings.database is None else "database with --database"
        cure = DAMAGE if is_damage(error) else f"Mend that, or choose another {other}."
        raise InputError(
            f"Cannot keep a database in {settings.database_name}: {cause_of(error)}. {cure}"
        ) from None
    finally:
        engine.dispose()
