"""What the commands that open the service's database share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from meshplan.schemas.errors import require_extra

if TYPE_CHECKING:
    from meshplan.service.settings import Settings

Data = Annotated[
    Path | None, typer.Option(help="The folder of a SQLite database.", show_default=".meshplan")
]
Database = Annotated[
    str | None, typer.Option(metavar="URL", help="As postgresql://HOST/NAME; wins over --data.")
]


def settings_of(data: Path | None, database: str | None, **flags: Any) -> "Settings":
    require_extra("server")
    from meshplan.service.settings import Settings

    settings = Settings.resolve(data=data, database=database, **flags)
    # A flag wins over the environment, even if the two name different kinds of database.
    return settings.model_copy(update={"database": None}) if data and not database else settings
