"""Opens the database and brings its tables up to date."""

from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from meshplan.schemas.errors import InputError
from meshplan.service.queue import migrate_queue
from meshplan.service.settings import Settings

BUSY_TIMEOUT_S = 30


def connect(settings: Settings) -> sa.Engine:
    return sa.create_engine(
        settings.database_url,
        # A writer that takes its lock at the start waits its turn; a later upgrade could fail.
        connect_args={"timeout": BUSY_TIMEOUT_S, "isolation_level": "IMMEDIATE"},
        pool_size=8,
        max_overflow=-1,
    )


def migrate(settings: Settings) -> None:
    """Creates or upgrades the database. One from a newer meshplan is refused untouched."""
    config = Config()
    folder = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", folder.replace("%", "%%"))
    engine = connect(settings)
    try:
        settings.data.mkdir(parents=True, exist_ok=True)
        with engine.begin() as connection:
            # sqlite3 begins no transaction for DDL, so a crash could leave half the tables.
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
        with engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")  # Readers then never wait.
    except CommandError as error:
        raise InputError(
            f"The database in {settings.data} was made by a newer meshplan ({error}). "
            "Upgrade meshplan, or choose another folder with --data."
        ) from None
    except (OSError, sa.exc.DBAPIError) as error:
        cause = error.strerror if isinstance(error, OSError) else error.orig
        raise InputError(
            f"Cannot keep a database in {settings.data}: {cause}. "
            "Choose another folder with --data."
        ) from None
    finally:
        engine.dispose()
    migrate_queue(settings.database_url)
