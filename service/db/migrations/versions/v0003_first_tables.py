"""The tables of release 0.1.0, whose databases are at this revision."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = None


def upgrade() -> None:
    _create_stored(
        "graphs",
        "hash",
        *_required(sa.LargeBinary, "content"),
        *_required(sa.Text, "checksum"),
        *_required(sa.BigInteger, "strategies"),
        sa.Column("title", sa.Text, nullable=False, server_default=""),
    )
    _create_stored(
        "plans",
        "id",
        *_required(sa.Text, "graph_hash", "devices", "checksum", "family", "summary"),
        *_required(sa.BigInteger, "peak_bytes", "needed_bytes"),
        *_required(sa.Double, "cost"),
        *_required(sa.LargeBinary, "content"),
    )
    op.create_index("plans_by_graph", "plans", ["project", "graph_hash", "created_at_s", "id"])
    op.create_index("plans_by_age", "plans", ["project", "created_at_s", "id"])
    op.create_index("plans_by_family", "plans", ["project", "family", "cost", "needed_bytes"])
    _create_stored(
        "jobs",
        "id",
        *_required(sa.Text, "graph_hash", "cache_key", "state", "ticket", "request"),
        *_required(sa.Double, "time_limit_s"),
        *_required(sa.Integer, "generation", "priority", "runs"),
        *_optional(sa.Text, "worker", "answers", "progress", "summary", "plan_id", "error"),
        *_optional(sa.Double, "started_at_s", "finished_at_s"),
    )
    series = ["project", "cache_key", "time_limit_s", "generation"]
    op.create_index("jobs_by_key", "jobs", series, unique=True)
    op.create_index("jobs_by_age", "jobs", ["project", "created_at_s", "id"])
    op.create_index("jobs_by_state", "jobs", ["state", "project"])
    op.create_index("jobs_by_graph", "jobs", ["project", "graph_hash"])
    op.create_index("jobs_by_plan", "jobs", ["project", "plan_id"])
    op.create_table("workers", *_key("id"), *_required(sa.BigInteger, "beats"))
    op.create_table(
        "tokens",
        *_key("id"),
        *_required(sa.Text, "project", "digest"),
        *_required(sa.Double, "created_at_s"),
        *_optional(sa.Double, "revoked_at_s"),
    )
    op.create_table(
        "tallies",
        *_key("name", "label"),
        *_required(sa.BigInteger, "count"),
        *_required(sa.Double, "total"),
    )


def _create_stored(table: str, key: str, *columns: sa.Column[Any]) -> None:
    """Creates a table whose rows belong to a project, count against its quota, and expire."""
    op.create_table(
        table,
        *_key("project", key),
        *_required(sa.BigInteger, "size_bytes"),
        *_required(sa.Double, "created_at_s", "used_at_s"),
        *columns,
    )
    op.create_index(f"{table}_by_size", table, ["project", "size_bytes"])
    op.create_index(f"{table}_by_use", table, ["used_at_s"])


def _key(*names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, sa.Text, primary_key=True) for name in names]


def _required(kind: type[sa.types.TypeEngine[Any]], *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _optional(kind: type[sa.types.TypeEngine[Any]], *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names]
