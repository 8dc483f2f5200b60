"""Graphs, plans, jobs and workers."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "graphs",
        sa.Column("project", sa.Text, primary_key=True),
        sa.Column("hash", sa.Text, primary_key=True),
        sa.Column("created_at_s", sa.Double, nullable=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "plans",
        sa.Column("project", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("graph_hash", sa.Text, nullable=False),
        sa.Column("devices", sa.Text, nullable=False),
        sa.Column("peak_bytes", sa.BigInteger, nullable=False),
        sa.Column("created_at_s", sa.Double, nullable=False),
        sa.Column("summary", sa.Text, nullable=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    op.create_index("plans_by_graph", "plans", ["project", "graph_hash", "created_at_s", "id"])
    op.create_table(
        "jobs",
        sa.Column("project", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("cache_key", sa.Text, nullable=False),
        sa.Column("time_limit_s", sa.Double, nullable=False),
        sa.Column("generation", sa.Integer, nullable=False),
        sa.Column("request", sa.Text, nullable=False),
        sa.Column("priority", sa.Integer, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("ticket", sa.Text, nullable=False),
        sa.Column("worker", sa.Text),
        sa.Column("runs", sa.Integer, nullable=False),
        sa.Column("answers", sa.Text),
        sa.Column("progress", sa.Text),
        sa.Column("summary", sa.Text),
        sa.Column("plan_id", sa.Text),
        sa.Column("error", sa.Text),
        sa.Column("created_at_s", sa.Double, nullable=False),
        sa.Column("started_at_s", sa.Double),
        sa.Column("finished_at_s", sa.Double),
    )
    op.create_index(
        "jobs_by_key", "jobs", ["project", "cache_key", "time_limit_s", "generation"], unique=True
    )
    op.create_table(
        "workers",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("beats", sa.BigInteger, nullable=False),
    )
