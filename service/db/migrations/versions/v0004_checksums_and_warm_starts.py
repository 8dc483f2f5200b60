"""Gives each document in a row a checksum, and a running job a place for its best plan so far."""

import contextlib

import sqlalchemy as sa
from alembic import op
from pydantic import BaseModel, ValidationError

from meshplan.schemas.job import Problem
from meshplan.schemas.request import Request
from meshplan.schemas.summary import Progress, Summary
from meshplan.service.db.tables import with_checksum

revision = "0004"
down_revision = "0003"

ROWS_AT_ONCE = 500


def upgrade() -> None:
    op.add_column("jobs", sa.Column("warm_start", sa.Text))
    _add_checksums("jobs", request=Request, progress=Progress, summary=Summary, error=Problem)
    _add_checksums("plans", summary=Summary)


def _add_checksums(name: str, **models: type[BaseModel]) -> None:
    table, connection = sa.table(name, *map(sa.column, ("project", "id", *models))), op.get_bind()
    key, last = table.c["project", "id"], ("", "")
    update = table.update().filter_by(project=sa.bindparam("owner"), id=sa.bindparam("name"))
    page = table.select().order_by(*key).limit(ROWS_AT_ONCE)
    while rows := connection.execute(page.where(sa.tuple_(*key) > last)).mappings().all():
        changes = [
            {"owner": row["project"], "name": row["id"]}
            | {column: _if_sound(row[column], model) for column, model in models.items()}
            for row in rows
        ]
        connection.execute(update, changes)
        last = rows[-1]["project"], rows[-1]["id"]


def _if_sound(text: str | None, model: type[BaseModel]) -> str | None:
    """A document that is damaged already gets no checksum, and so is found out when it is read."""
    if text is not None:
        with contextlib.suppress(ValidationError):
            model.model_validate_json(text)
            return with_checksum(text)
    return text
