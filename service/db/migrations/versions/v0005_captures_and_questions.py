"""Gives jobs and plans a kind, says which workers can capture, and keeps the pages' questions."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    for table in ("jobs", "plans"):
        op.add_column(table, sa.Column("kind", sa.Text, nullable=False, server_default="solve"))
    op.add_column("workers", sa.Column("captures", sa.Integer, nullable=False, server_default="0"))
    op.create_table(
        "questions",
        sa.Column("project", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("asked", sa.Text, nullable=False),
        sa.Column("course", sa.Text, nullable=False),
        sa.Column("created_at_s", sa.Double, nullable=False),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
        sa.Column("used_at_s", sa.Double, nullable=False),
    )
    op.create_index("questions_by_size", "questions", ["project", "size_bytes"])
    op.create_index("questions_by_use", "questions", ["used_at_s"])
    op.create_index("questions_by_age", "questions", ["project", "created_at_s", "id"])
