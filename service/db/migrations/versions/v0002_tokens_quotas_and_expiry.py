"""Tokens and tallies; and for what is stored, its size, checksum and last use."""

import contextlib
import gzip
import hashlib
import json
import time
import zlib
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from alembic import op

from meshplan.schemas.summary import Summary
from meshplan.service.db.cache import plan_columns

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "tokens",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("project", sa.Text, nullable=False),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("created_at_s", sa.Double, nullable=False),
        sa.Column("revoked_at_s", sa.Double),
    )
    op.create_table(
        "tallies",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("label", sa.Text, primary_key=True),
        sa.Column("count", sa.BigInteger, nullable=False),
        sa.Column("total", sa.Double, nullable=False),
    )
    for table in ("graphs", "plans", "jobs"):
        _add(table, "size_bytes", sa.BigInteger, "0")
        _add(table, "used_at_s", sa.Double, "0")
    _add("graphs", "checksum", sa.Text, "")
    _add("graphs", "strategies", sa.BigInteger, "1")
    _add("plans", "checksum", sa.Text, "")
    _add("plans", "family", sa.Text, "")
    _add("plans", "needed_bytes", sa.BigInteger, "0")
    _add("plans", "cost", sa.Double, "0")
    _add("jobs", "graph_hash", sa.Text, "")

    _fill("graphs", "hash", lambda row: _describe_content(row.hash, row.content))
    _fill("plans", "id", _describe_plan)
    _fill("jobs", "id", _describe_job)

    for table in ("graphs", "plans", "jobs"):
        op.create_index(f"{table}_by_size", table, ["project", "size_bytes"])
        op.create_index(f"{table}_by_use", table, ["used_at_s"])
    op.create_index("plans_by_age", "plans", ["project", "created_at_s", "id"])
    op.create_index("plans_by_family", "plans", ["project", "family", "cost", "needed_bytes"])
    op.create_index("jobs_by_age", "jobs", ["project", "created_at_s", "id"])
    op.create_index("jobs_by_state", "jobs", ["state", "project"])
    op.create_index("jobs_by_graph", "jobs", ["project", "graph_hash"])
    op.create_index("jobs_by_plan", "jobs", ["project", "plan_id"])


def _add(table: str, name: str, kind: type[sa.types.TypeEngine[Any]], default: str) -> None:
    op.add_column(table, sa.Column(name, kind, nullable=False, server_default=default))


def _fill(name: str, key: str, describe: Callable[[sa.Row[Any]], dict[str, Any]]) -> None:
    """A row at a time, as contents are large. All count as used now, so none expires at once."""
    connection = op.get_bind()
    table = sa.Table(name, sa.MetaData(), autoload_with=connection)
    for found in connection.execute(sa.select(table.c.project, table.c[key])).mappings().all():
        row = connection.execute(table.select().filter_by(**found)).one()
        values = describe(row) | {"used_at_s": time.time()}
        connection.execute(table.update().filter_by(**found).values(values))


def _describe_content(name: str, content: bytes) -> dict[str, Any]:
    try:
        gzip.decompress(content)
    except (OSError, EOFError, zlib.error):  # With no checksum, its first reader drops it.
        return {"size_bytes": len(content)}
    checksum = hashlib.sha256(name.encode() + content).hexdigest()
    return {"size_bytes": len(content), "checksum": checksum}


def _describe_plan(row: sa.Row[Any]) -> dict[str, Any]:
    values = _describe_content(row.id, row.content)
    with contextlib.suppress(ValueError):  # A damaged summary only keeps it from starting solves.
        summary = Summary.model_validate_json(row.summary)
        values |= plan_columns(summary, summary.planner_version)
    return values


def _describe_job(row: sa.Row[Any]) -> dict[str, Any]:
    return {"graph_hash": json.loads(row.request)["graph_hash"], "size_bytes": len(row.request)}
