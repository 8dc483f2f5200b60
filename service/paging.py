"""Lists in pages, newest first. A cursor names a row, so later additions shift no page."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from meshplan.schemas.errors import InputError


class Page(NamedTuple):
    rows: Sequence[sa.Row[Any]]
    next_cursor: str | None


def read_page(engine: sa.Engine, query: sa.Select[Any], limit: int, cursor: str | None) -> Page:
    """The query selects `created_at_s` and `id` among its columns."""
    order = (query.selected_columns.created_at_s, query.selected_columns.id)
    query = query.order_by(*(column.desc() for column in order)).limit(limit + 1)
    if cursor is not None:
        query = query.where(sa.tuple_(*order) < _read_cursor(cursor))
    with engine.connect() as connection:
        rows = connection.execute(query).all()
    page = rows[:limit]
    return Page(page, f"{page[-1].created_at_s!r}_{page[-1].id}" if rows[limit:] else None)


def _read_cursor(cursor: str) -> tuple[float, str]:
    try:
        created_at_s, row_id = cursor.split("_")
        return float(created_at_s), row_id
    except ValueError:
        raise InputError("The cursor is damaged. Pass `next_cursor` as it came.") from None
