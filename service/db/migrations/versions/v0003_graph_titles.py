"""A graph's title, for the pages. Graphs from before are shown by their hash."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("graphs", sa.Column("title", sa.Text, nullable=False, server_default=""))
